"""Tests that corrupt files are detected, reported, isolated and rebuilt by `run`."""

import shutil
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest

from harness.store.store import CHECKPOINT_FILE, QUERIES_FILE, RECORD_FILE, WEIGHTS_FILE, Store
from harness.train.execute import execute_job
from harness.utils.cache import get_or_build_entry
from support import suites
from support.workspace import write_pairs_table

pytestmark = pytest.mark.usefixtures("empty_figures")


def zero_bytes(path):
    content = bytearray(path.read_bytes())
    content[-300:-100] = bytes(200)
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter_metric(path):
    path.write_text(path.read_text().replace('"R@10": 100.0', '"R@10": 10.0'))


@pytest.mark.parametrize(
    ("file", "corrupt_file"),
    [
        (RECORD_FILE, truncate_file),
        (RECORD_FILE, Path.unlink),
        (RECORD_FILE, alter_metric),
        (QUERIES_FILE, truncate_file),
        (QUERIES_FILE, Path.unlink),
        (QUERIES_FILE, zero_bytes),
    ],
)
def test_corrupt_result_is_reported_isolated_and_recomputed(workspace, file, corrupt_file):
    path = workspace.write_suite(seeds=[0, 1, 2])
    workspace.run(path)
    before = workspace.plan(path)
    corrupt_trial = before[1]["trial"]
    corrupt_file(Path("runs/trials", corrupt_trial, file))
    Path("runs/store.json").unlink()
    assert workspace.get_states(path) == ["done", "failed", "done"]
    for command in (["results"], ["report"], ["report", path], ["plan", path]):
        output = workspace(*command).out
        assert corrupt_trial in output and "Damaged" in output
    assert (
        "Damaged"
        in workspace("query", corrupt_trial, "a coat", "--plugin", workspace.plugin, status=2).err
    )
    assert workspace.run(path).err.count(": done.") == 1
    assert [t["metrics"] for t in workspace.plan(path)] == [t["metrics"] for t in before]


@pytest.mark.parametrize("by_path", [False, True])
def test_corrupt_weights_are_rejected_and_retrained(workspace, by_path):
    path = workspace.write_suite()
    workspace.run(path)
    (before,) = workspace.plan(path)
    weights = Path("runs/trials", before["trial"], WEIGHTS_FILE)
    zero_bytes(weights)
    assert (
        "damaged"
        in workspace("query", before["trial"], "a coat", "--plugin", workspace.plugin, status=2).err
    )
    init_from = str(weights) if by_path else before["trial"]
    tuned = workspace.write_suite("tuned.yaml", settings={"train.init_from": init_from})
    assert "its weights are damaged" in workspace.run(tuned, status=2).err
    assert workspace.run(path).err.count(": done.") == 1
    assert workspace.plan(path)[0]["weights"] == before["weights"]
    workspace.run(tuned)


@pytest.fixture
def interrupted():
    job, store = (
        suites.plan_suite(suites.write_tiny_suite(settings={"train.epochs": 3})).trials[0].job,
        Store("runs"),
    )
    with closing(execute_job(job, store)) as steps:
        next(progress for progress in steps if progress.epochs == 2)
    return Path(store.get_directory(job.record).get_path(CHECKPOINT_FILE))


def test_checkpoint_is_kept_after_transient_read_error(cli, interrupted):
    before = interrupted.read_bytes()
    with patch("safetensors.safe_open", side_effect=OSError("Stale file handle")):
        assert "Stale file handle" in cli("run", "suite.yaml", "--debug", status=1).err
    assert interrupted.read_bytes() == before
    cli("run", "suite.yaml", "--debug")
    assert "Resuming after epoch 2" in interrupted.with_name("log.txt").read_text()


@pytest.mark.parametrize("corrupt_file", [truncate_file, zero_bytes])
def test_corrupt_checkpoint_is_not_resumed(cli, interrupted, corrupt_file):
    corrupt_file(interrupted)
    cli("run", "suite.yaml", "--debug")
    log = interrupted.with_name("log.txt").read_text()
    assert "checkpoint is damaged" in log and "Resuming" not in log


@pytest.mark.parametrize(
    "corrupt_file", [lambda path: path.write_bytes(b""), truncate_file, Path.unlink]
)
@pytest.mark.parametrize(
    "files", ["images/*/digests.npy", "pixels/*/*.npy", "captions/*/*", "*/*/.manifest"]
)
def test_corrupt_cache_entry_is_rebuilt(workspace, monkeypatch, files, corrupt_file):
    monkeypatch.setenv("HARNESS_CACHE", str(workspace.directory / "own cache"))
    workspace.use_pixel_input()
    path = workspace.write_suite(datasets=[write_pairs_table("d")])
    workspace.run(path)
    cache_files = list(Path("own cache").glob(files))
    for file in cache_files:
        corrupt_file(file)
    workspace.run(path, "--store", "after")
    (before,), (after,) = workspace.plan(path), workspace.plan(path, "--store", "after")
    assert cache_files and (after["trial"], after["metrics"]) == (
        before["trial"],
        before["metrics"],
    )


def test_copied_cache_and_earlier_download_are_not_rebuilt(monkeypatch):
    build_calls = []

    def build_entry(directory):
        build_calls.append((directory / "a").write_text("content"))

    monkeypatch.setenv("HARNESS_CACHE", "first")
    get_or_build_entry("kind", "key", build_entry)
    shutil.copytree("first", "second", copy_function=shutil.copyfile)
    monkeypatch.setenv("HARNESS_CACHE", "second")
    (get_or_build_entry("kind", "key", build_entry) / ".manifest").unlink()
    get_or_build_entry("kind", "key", build_entry, is_download=True).joinpath("a").write_text(
        "CONTENT"
    )
    assert len(build_calls) == 1
    assert (
        get_or_build_entry("kind", "key", build_entry, is_download=True).joinpath("a").read_text()
        == "content"
    )
