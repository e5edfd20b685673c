"""Tests that finished results are immutable and evaluations are tied to their weights and code."""

import errno
from pathlib import Path
from unittest.mock import patch

import pytest

from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")
NNN = {"test.normalization": "nnn"}


@pytest.fixture
def workspace(workspace):
    """The variable HARDWARE changes the model's results, but not its ids."""
    workspace.insert("imports", "import os")
    workspace.insert("build", "scale += float(os.environ.get('HARDWARE', 0))")
    return workspace


def prune_all(workspace):
    workspace("prune", workspace.write_suite("other.yaml", seeds=[9]), "--yes")


def read_result_files(trial):
    directory = Path("runs/trials", trial["trial"])
    return [
        (directory / name).read_bytes()
        for name in ("record.json", "queries.safetensors", "curve.json")
    ]


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 1)]
)
def test_interrupted_restore_preserves_finished_result(workspace, error, status):
    path = workspace.write_suite()
    workspace.run(path)
    (before,) = workspace.plan(path)
    files = read_result_files(before)
    prune_all(workspace)
    evaluated = workspace.write_suite("evaluated.yaml", settings=NNN)
    with patch("harness.train.execute._store_weights", side_effect=error):
        workspace.run(evaluated, status=status)
    assert workspace.plan(path) == [before] and read_result_files(before) == files

    workspace.run(evaluated)
    assert workspace.plan(path) == [before] and read_result_files(before) == files
    assert [trial["state"] for trial in workspace("results", "--json").json] == ["done", "done"]


def test_diverging_restore_adds_result_with_separate_evaluations(workspace):
    path = workspace.write_suite(vary={"test.normalization": ["none", "nnn"]})
    workspace.run(path)
    first, first_evaluation = workspace.plan(path)
    child = workspace.write_suite("child.yaml", settings={"train.init_from": first["trial"][:9]})
    workspace.run(child)
    files = read_result_files(first)
    prune_all(workspace)
    with patch.dict("os.environ", HARDWARE="30"):
        assert "gave another result" in workspace.run(path, "--restore-weights").err

    second, second_evaluation = workspace.plan(path)
    assert (second["trial"], second["supersedes"]) == (f"{first['trial']}-2", first["trial"])
    assert first_evaluation["member_weights"] == [first["weights"]] != [second["weights"]]
    assert second_evaluation["member_weights"] == [second["weights"]]
    assert read_result_files(first) == files and workspace.get_states(child) == ["done"]
    assert f"replaces {first['trial']}" in Path("reports/suite/README.md").read_text()
    assert second["trial"] in workspace.run(child, "--set", "seeds=[1]", status=2).err

    workspace("report")
    listed_trials = {
        row["First trial"] for row in read_report_table("board", "reports/leaderboard")
    }
    assert listed_trials == {
        second["trial"],
        second_evaluation["trial"],
        *workspace.get_trial_ids(child),
    }
    workspace("delete", second["trial"], second_evaluation["trial"], "--yes")
    assert workspace.plan(path) == [first, first_evaluation]


def test_merging_a_diverged_store_keeps_each_evaluation_with_its_weights(workspace):
    path = workspace.write_suite(vary={"test.normalization": ["none", "nnn"]})
    workspace.run(workspace.write_suite("plain.yaml"))
    with patch.dict("os.environ", HARDWARE="30"):
        workspace.run(path, "--store", "other")
    (local,) = workspace.plan("plain.yaml")
    assert f"added as {local['trial']}-2" in workspace("merge", "other").out
    assert workspace.plan("plain.yaml") == [local] and workspace.get_states(path) == ["done", "new"]

    workspace.run(path)
    assert workspace.plan(path)[1]["member_weights"] == [local["weights"]]
    results = {trial["trial"]: trial for trial in workspace("results", "--json").json}
    evaluations = [trial for trial in results.values() if trial["members"]]
    assert len(evaluations) == 2
    for trial in evaluations:
        assert trial["member_weights"] == [results[trial["members"][0]]["weights"]]
    assert "Added 0 trials" in workspace("merge", "other").out


def test_a_merged_result_does_not_displace_an_accepted_one(workspace):
    path = workspace.write_suite()
    workspace.run(path)
    workspace.insert("settings", "hard: bool = False")
    workspace("accept", path, "--yes")
    before = workspace.plan(path)
    with patch.dict("os.environ", HARDWARE="30"):
        workspace.run(path, "--store", "other")
    assert f"Tables prefer {before[0]['trial']}" in workspace("merge", "other").out
    assert workspace.plan(path) == before

    workspace(
        "delete", before[0]["trial"], "--yes"
    )  # the merged result takes over, and stays in use
    before = workspace.plan(path)
    with patch.dict("os.environ", HARDWARE="60"):
        workspace.run(path, "--store", "third")
    workspace("merge", "third")
    assert workspace.plan(path) == before


def test_merge_copies_tensorboard_runs(workspace):
    workspace.run(workspace.write_suite(), "--store", "other")
    workspace("merge", "other")
    local, merged = (
        {file.relative_to(store) for file in Path(store, "tensorboard").glob("*/*")}
        for store in ("runs", "other")
    )
    assert local == merged != set()


def test_accepting_training_does_not_accept_evaluations(workspace):
    rerank = (
        "    def rerank_pairs(self, texts, images):\n"
        "        return -(texts['global'] * images['global']).sum(1)\n\n"
    )
    workspace.edit("    def losses(", f"{rerank}    def losses(")
    path = workspace.write_suite(settings={"test.rerank": 5, "train.epochs": 5})
    workspace.run(path)
    stale_metrics = workspace.plan(path)[1]["metrics"]["test"]
    workspace.edit("return -(texts", "return (texts")
    assert workspace.get_states(path, "--accept-old-code") == ["done", "done"]
    assert "repeats 1 evaluation" in workspace("accept", path, "--yes").out
    assert workspace.get_states(path) == ["done", "new"]
    for store in ("runs", "fresh"):
        workspace.run(path, "--store", store)
    expected = workspace.plan(path, "--store", "fresh")[1]["metrics"]["test"]
    assert workspace.plan(path)[1]["metrics"]["test"] == expected != stale_metrics
