"""A store of format 1 with plug-ins, a search, evaluations, an accepted edit and built-in models.

Do not regenerate the fixture: commit 44494f1 wrote it from the suites in it.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.store.store import Store
from support import suites
from support.results import make_query_results, save_finished_result

pytestmark = pytest.mark.usefixtures("empty_figures")
FIXTURE = suites.REPOSITORY / "tests/fixtures/released-44494f1.tar.xz"
UNCHANGED_VARIANTS = {"clip", "clip-zero-shot", "vse", "chan", "plain"}


@pytest.fixture(autouse=True)
def extract_fixture(workspace):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall()


def assert_results_are_intact(workspace):
    results = {trial["trial"]: trial["metrics"] for trial in workspace("results", "--json").json}
    assert results == json.loads(Path("expected.json").read_text())


def test_plugin_results_stay_done(workspace):
    for name in ("accepted", "evaluated", "searched"):
        assert ": done." not in workspace.run(f"{name}.yaml").err
        assert set(workspace.get_states(f"{name}.yaml")) == {"done"}
    assert all(trial["accepted"] for trial in workspace.plan("accepted.yaml"))
    assert_results_are_intact(workspace)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("file", "content"), [("scale.json", "6"), ("heads/plain.py", "factor = 3")]
)
def test_plugin_results_are_outdated_by_an_edited_input(workspace, file, content, has_run):
    for name in ("accepted", "evaluated", "searched") if has_run else ():
        workspace.run(f"{name}.yaml")
    Path(file).write_text(content)
    assert set(workspace.get_states("accepted.yaml") + workspace.get_states("evaluated.yaml")) == {
        "new"
    }
    assert "since the search was made" in workspace("plan", "searched.yaml").err
    assert f"+{content}" in workspace("accept", "evaluated.yaml").out


@pytest.mark.parametrize("suite", ["built-in.yaml", "erasing.yaml"])
def test_only_changed_trainings_are_outdated_and_can_be_accepted(workspace, suite):
    for trial in workspace.plan(suite):
        is_unchanged = trial["variant"] in UNCHANGED_VARIANTS
        assert (trial["state"] == "done", trial["older"] is None) == (is_unchanged, is_unchanged)
    assert "older code" in workspace("report").out
    assert "now trains differently" in workspace("accept", suite, "--yes").out
    assert ": done." not in workspace.run(suite).err
    assert_results_are_intact(workspace)


def test_accept_lists_changed_defaults_and_explicit_value_is_new_experiment(workspace):
    assert (
        "The default of model.resize_filter is now bilinear"
        in workspace("accept", "built-in.yaml").out
    )
    trials = workspace.plan("built-in.yaml", "--set", "model.resize_filter=bilinear")
    assert next(trial["older"] for trial in trials if trial["variant"] == "irra") is None


def test_every_built_in_model_loads(workspace):
    regions = np.load("regions/test_ims.npy")[:2]
    for trial in workspace.plan("built-in.yaml", "--accept-old-code"):
        images = (
            ["people/test4.png", "people/test5.png"] if trial["dataset"] == "table" else regions
        )
        assert np.isfinite(harness.load(trial["trial"]).score(["a red coat"], images)).all()


def test_released_store_merges_into_new_store(workspace):
    assert "Added 24 trials" in workspace("merge", "runs", "--store", "new").out
    assert "Added 0 trials" in workspace("merge", "runs", "--store", "new").out
    for name in ("accepted", "evaluated", "searched"):
        assert set(workspace.get_states(f"{name}.yaml", "--store", "new")) == {"done"}


def test_result_that_dropped_encoder_tensors_is_outdated(workspace):
    store = Store("runs")
    record = next(record for record in store.list_records() if record.variant == "clip")
    for unused, state in (("classifier (2 tensors)", "done"), ("head, visual (4 tensors)", "new")):
        store.save_record(record.copy_with(loading_notes=[f"unused starting weights: {unused}"]))
        assert {t["variant"]: t["state"] for t in workspace.plan("built-in.yaml")}["clip"] == state


@pytest.mark.parametrize(
    ("statement", "state"), [("pass", "done"), ("model.text.register_forward_hook(print)", "new")]
)
def test_result_of_plugin_that_modifies_built_in_layers_is_outdated(workspace, statement, state):
    workspace.plugin.write_text(
        "from harness_models.baselines.clip_settings import FineTunedSettings\n"
        "class Mine(FineTunedSettings):\n    name = 'mine'\n    def build(self, data):\n"
        f"        model = super().build(data)\n        {statement}\n        return model\n"
    )
    path = workspace.write_suite(
        datasets=["toy-pedes"], settings=suites.SMALL_SPLIT_SIZES | {"train.batch_size": 8}
    )
    workspace.unload_modules()
    plan = suites.plan_suite(path)
    save_finished_result(
        plan.store, plan.trials[0].record, make_query_results(50), format=1, finished="2026-01-01"
    )
    assert workspace.get_states(path) == [state]
