"""A directory of data that is expensive to build and safe to delete, shared by a machine's runs."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.errors import InvalidInputError

_MANIFEST_FILE = ".manifest"
Manifest = dict[str, tuple[list[int], str]]
"""For each file of a cache entry, its stat signature (size, mtime, ctime) and its SHA-256."""
EntryFetcher = Callable[[str, str, Path], bool]
"""Copies the entry of a kind and a key from another cache to a directory, if that cache has it."""
_fetchers: list[EntryFetcher] = []


def get_cache_root() -> Path:
    """Return `$HARNESS_CACHE`, or else `harness` in the user's cache directory."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HARNESS_CACHE") or user_cache / "harness").absolute()


@contextmanager
def use_entry_fetcher(fetch: EntryFetcher) -> Iterator[None]:
    """Within the block, try `fetch` before building an entry."""
    _fetchers.append(fetch)
    try:
        yield
    finally:
        _fetchers.remove(fetch)


def list_entry_files(directory: Path) -> dict[str, int]:
    """Return the size of each file of the entry `directory`, or {} if it is missing or corrupt."""
    if not _is_valid_entry(directory, is_download=False):
        return {}
    manifest: Manifest = json.loads((directory / _MANIFEST_FILE).read_bytes())
    return {name: signature[0] for name, (signature, _) in manifest.items()}


def get_or_build_entry(
    kind: str, key: str, build: Callable[[Path], object], is_download: bool = False
) -> Path:
    """Return the cache directory for `key`, calling `build(directory)` if it is missing.

    One process builds the entry while the others wait, and it appears atomically. A corrupt entry
    is rebuilt. So is one without a manifest, unless `is_download`: a download may be impossible to
    repeat.
    """
    directory = get_cache_root() / kind / key
    if _is_valid_entry(directory, is_download):
        return directory
    from filelock import FileLock

    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f"{key}.lock")):
        if not _is_valid_entry(directory, is_download):
            temporary_directory = directory.with_name(f"{key}.draft")
            for stale_directory in (temporary_directory, directory):
                shutil.rmtree(stale_directory, ignore_errors=True)
            temporary_directory.mkdir()
            try:
                if not any(fetch(kind, key, temporary_directory) for fetch in _fetchers):
                    build(temporary_directory)
                _create_manifest(temporary_directory)
                temporary_directory.rename(directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return directory


def _get_stat_signature(path: str) -> list[int]:
    stat = os.lstat(path)
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _sync_and_hash_file(path: str) -> str:
    """Flush `path` to disk and return its SHA-256, or "" for a symbolic link.

    Without the flush, a power failure could lose the content but keep the stat signature.
    """
    if Path(path).is_symlink():
        return ""
    with Path(path).open("rb") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _create_manifest(directory: Path) -> None:
    files = [
        path for path in directory.rglob("*") if not path.is_dir() and path.name != _MANIFEST_FILE
    ]
    manifest = {
        str(p.relative_to(directory)): (_get_stat_signature(str(p)), _sync_and_hash_file(str(p)))
        for p in files
    }
    _write_manifest(directory, manifest)


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    temporary_file = directory / f"{_MANIFEST_FILE}.{os.getpid()}"
    temporary_file.write_text(json.dumps(manifest))
    temporary_file.replace(directory / _MANIFEST_FILE)


def _is_valid_entry(directory: Path, is_download: bool) -> bool:
    """Return whether the files in `directory` match its manifest.

    A file is rehashed only if its stat signature has changed, as after copying the cache.
    """
    try:
        if is_download and not (directory / _MANIFEST_FILE).exists() and any(directory.iterdir()):
            with suppress(OSError):
                _create_manifest(directory)
            return True
        manifest: Manifest = json.loads((directory / _MANIFEST_FILE).read_bytes())
        signatures = {name: _get_stat_signature(f"{directory}/{name}") for name in manifest}
        changed_names = [
            name for name, (signature, _) in manifest.items() if signature != signatures[name]
        ]
        if any(
            _sync_and_hash_file(f"{directory}/{name}") != manifest[name][1]
            for name in changed_names
        ):
            return False
    except OSError, ValueError:
        return False
    if changed_names:
        with suppress(OSError):  # a cache that is shared may be read-only
            _write_manifest(
                directory,
                {name: (signatures[name], file_hash) for name, (_, file_hash) in manifest.items()},
            )
    return True


def require_disk_space(directory: Path, required_bytes: float, description: str) -> None:
    """Raise `InvalidInputError` unless `directory` has `required_bytes` free."""
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InvalidInputError(
            f"Not enough space in {directory}: {description} needs {required_bytes / 1e9:.1f} GB "
            f"and {free_bytes / 1e9:.1f} GB is free."
        )
