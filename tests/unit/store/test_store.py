import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.store.locks import LockHeldError, acquire_lock, is_locked
from harness.store.store import WEIGHTS_FILE, Store
from support import suites

FIXTURE = suites.REPOSITORY / "tests/fixtures/store-1"


def test_format_1_store_fixture_loads_completely(cli):
    """Never regenerate this fixture: it represents existing user stores."""
    shutil.copytree(FIXTURE, "runs")
    expected = json.loads(Path("runs/expected.json").read_text())
    trials = cli("results", "--json").json
    assert {t["trial"]: [t["kind"], t["state"], t["metrics"]] for t in trials} == expected["trials"]
    assert {trial["kind"] for trial in trials} == {"trained", "ensemble", "imported"}
    assert "told to fail" in cli("report").out

    store = Store("runs")
    record = store.find_finished_record(expected["loaded"])
    assert len(store.load_curve(record)) == 2 and len(store.load_queries(record)["t2i.rank"]) == 50
    model = harness.load(record.trial, plugins=[suites.TINY])
    np.testing.assert_allclose(
        model.score(["a red coat"], np.ones((1, 8, 64), np.float32)), expected["score"], rtol=1e-4
    )


def test_store_from_newer_version_is_rejected(cli):
    Path("runs").mkdir()
    Path("runs/store.json").write_text('{"format": 99}')
    for command in (["results"], ["run", suites.write_tiny_suite()], ["report"]):
        assert "format 99, from a newer harness" in cli(*command, status=2).err
    assert Path("runs/store.json").read_text() == '{"format": 99}'


def test_failed_write_preserves_existing_file():
    directory = Store("runs").root
    directory.write("a", "old")
    with pytest.raises(RuntimeError), directory.open_for_writing("a") as path:
        path.write_text("ha")
        raise RuntimeError
    assert directory.read("a") == b"old" and directory.list_names() == ["a"]


def test_lock_is_exclusive():
    directory = Store("runs").root / "x"
    with acquire_lock(directory):
        assert is_locked(directory)
        with pytest.raises(LockHeldError), acquire_lock(directory):
            pass
    assert not is_locked(directory)


@pytest.mark.slow
def test_prune_defaults_to_dry_run_and_removes_only_unreferenced_weights(cli):
    cli("run", suites.write_tiny_suite(seeds=[0, 1, 2]), "--debug")
    before = cli("results", "--json").json
    retained = suites.write_tiny_suite("kept.yaml", seeds=0)
    derived = suites.write_tiny_suite(
        "derived.yaml", settings={"train.init_from": before[1]["trial"]}
    )

    def get_weights_presence():
        return [Path("runs/trials", trial["trial"], WEIGHTS_FILE).exists() for trial in before]

    output = cli("prune", retained, derived).out
    assert (
        before[2]["trial"] in output
        and "Nothing was removed" in output
        and all(get_weights_presence())
    )
    cli("prune", retained, derived, "--yes")
    assert get_weights_presence() == [True, True, False] and cli("results", "--json").json == before
    from_pruned = suites.write_tiny_suite(settings={"train.init_from": before[2]["trial"]})
    assert cli("run", from_pruned, "--debug").err.count(": done.") == 2 and all(
        get_weights_presence()
    )
    cli("prune", retained, derived, "--yes")
    absent = suites.write_suite("absent.yaml", model="deaan", datasets="rstpreid")
    assert "is missing" in cli(
        "prune", absent, "--yes", status=2
    ).err and get_weights_presence() == [
        True,
        True,
        False,
    ]
