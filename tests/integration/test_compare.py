"""Tests of `harness compare`."""

import pytest

from support import suites
from support.results import fill_store, write_people_suite
from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")


@pytest.fixture
def path():
    variants = {"base": {"model.dair": False}, "ours": {}, "swept": {"vary": {"train.lr": [1, 2]}}}
    path = write_people_suite(variants=variants)
    fill_store(
        suites.plan_suite(path),
        lambda record: (70 if record.variant == "ours" else 40) + record.seed,
    )
    return path


def test_row_comparison_matches_suite_table(cli, path):
    comparison = cli("compare", "base", "ours", "--suite", path, "--json").json
    assert comparison["settings"] == {"model.dair": {"a": False, "b": True}}
    assert (
        comparison["code"]["a"] == comparison["code"]["b"] and len(comparison["b"]["trials"]) == 3
    )
    (results,) = comparison["results"]
    assert results["metrics"]["t2i R@1"] == {"a": 41, "b": 71, "delta": 30}
    cli("report", path)
    interval = read_report_table("comparison")[1]["95% interval"]
    assert f"+30.00 {interval}, better" in cli("compare", "base", "ours", "--suite", path).out
    assert "for this pair alone" in cli("compare", "base", "ours").out


def test_trial_comparison_uses_one_seed_each(cli, path):
    first, second = (trial.record.trial for trial in suites.plan_suite(path).trials[:2])
    output = cli("compare", first[:8], second).out
    assert "The settings are the same." in output and "+1.00, too few seeds" in output


def test_unknown_or_ambiguous_name_is_rejected(cli, path):
    assert "Did you mean ours?" in cli("compare", "base", "our", status=2).err
    assert "swept (lr=2)" in cli("compare", "base", "swept", status=2).err
    assert cli("compare", "swept (lr=1)", "swept (lr=2)", "--json").json["settings"].keys() == {
        "train.lr"
    }


def test_results_on_different_test_sets_are_not_compared(cli, path):
    other = write_people_suite(
        "other.yaml", settings=suites.SMALL_SPLIT_SIZES | {"data.seed": 1}, variants={"there": {}}
    )
    fill_store(suites.plan_suite(other), lambda record: 50)
    assert "no test set in common" in cli("compare", "ours", "there").out


@pytest.mark.slow
def test_model_edit_is_shown_as_diff(workspace):
    path = workspace.write_suite()
    workspace.run(path)
    (before,) = workspace.get_trial_ids(path)
    workspace.edit("scale = 10", "scale = 20")
    workspace.run(path)
    output = workspace("compare", before, *workspace.get_trial_ids(path)).out
    assert "-        scale = 10\n+        scale = 20" in output
