"""Locks in a local directory. Locks on S3 are tested in test_s3.py."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from harness.errors import InvalidInputError
from harness.store.directory import Directory
from harness.store.locks import acquire_lock, is_locked, require_exclusive_locks


def test_verify_held_does_not_release_lock(tmp_path):
    directory = Directory.from_location(tmp_path)
    with acquire_lock(directory) as lock:
        lock.verify_held()
        assert is_locked(directory)
    assert not is_locked(directory)


def test_lock_check_accepts_flock_and_leaves_no_files(tmp_path):
    require_exclusive_locks(Directory.from_location(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_lock_check_preserves_existing_lock(tmp_path):
    directory = Directory.from_location(tmp_path)
    with acquire_lock(directory):
        require_exclusive_locks(directory)
        assert is_locked(directory)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_file_system_without_flock_is_rejected(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(InvalidInputError, match=r"has no flock .* another --store") as raised:
        require_exclusive_locks(Directory.from_location(tmp_path))
    assert str(tmp_path) in str(raised.value)
    assert list(tmp_path.iterdir()) == []


def test_file_system_with_non_exclusive_flock_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with pytest.raises(InvalidInputError, match="grants one flock twice"):
        require_exclusive_locks(Directory.from_location(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_directory_creation_failure_is_not_reported_as_missing_flock(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInputError, match=r"Cannot acquire a lock .*NotADirectoryError"):
        require_exclusive_locks(Directory.from_location(tmp_path / "file"))


def test_locks_module_imports_no_heavy_library():
    code = "import sys, harness.store.locks; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "polars", "torch"} & set(module_names)
