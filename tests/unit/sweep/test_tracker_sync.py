"""Tests of what is sent to a tracker, and when. The trials are stored without training."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.store.locks import acquire_lock
from harness.store.record import Epoch
from harness.suite.schema import TrackerName
from harness.sweep.trackers import export_events, sync, sync_trackers
from harness.sweep.trackers.events import StepLosses
from harness.sweep.trackers.mlflow_tracker import format_mlflow_key
from harness.sweep.trackers.runs import format_row_label
from support import suites
from support.processes import wait_until
from support.results import make_query_results, save_finished_result
from support.trackers import FileTracker, read_calls

NAME = "tiny, toy-regions, seed {}"


@pytest.fixture
def make_plan(monkeypatch):
    monkeypatch.setitem(sync.TRACKER_CLASSES, "mlflow", FileTracker)
    monkeypatch.setattr(sync, "POLL_SECONDS", 0.05)

    def make(seed_count=1, is_done=True, store="runs"):
        path = suites.write_tiny_suite(seeds=[*range(seed_count)], trackers="MLflow")
        plan = suites.plan_suite(path, store=store)
        plan.store.create()
        for trial in plan.trials if is_done else []:
            save_finished_result(plan.store, trial.record, make_query_results(50))
        return plan

    return make


def send_trials(plan):
    with sync_trackers(lambda: plan):
        pass


def save_epochs(store, record, epoch_count):
    """Store `epoch_count` epochs of two steps each."""
    curve = [Epoch(epoch=n + 1, losses={"a": 1}, lr=1, seconds=1) for n in range(epoch_count)]
    store.save_curve(record, curve)
    steps = [StepLosses(n + 1, 0, {"a": 1}) for n in range(2 * epoch_count)]
    export_events(store, record, {}, steps)


def list_indices(axis):
    return [index for *_, points in read_calls("log") for name, index in points if name == axis]


def test_every_tracker_name_has_a_class():
    assert set(get_args(TrackerName)) == sync.TRACKER_CLASSES.keys()


def test_unknown_tracker_is_rejected(cli):
    output = cli("plan", suites.write_tiny_suite(trackers=["comet"]), status=2).err
    assert re.search(r"suite.yaml.*trackers: .*'wandb' or 'mlflow'", output)


def test_missing_extra_is_an_error_before_training(cli, monkeypatch):
    path = suites.write_tiny_suite(trackers=["wandb"])
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install 'retrieval-harness[wandb]'" in cli("run", path, status=2).err
    assert not Path("runs").exists()
    cli("plan", path)


def test_row_labels_distinguish_rows_and_not_seeds():
    other_dataset = {"name": "toy-regions", "label": "other", "settings": {"data.seed": 1}}
    path = suites.write_tiny_suite(
        seeds=[0, 1], vary={"model.width": [8, 24]}, test_on=[other_dataset], ensemble=2
    )
    labels = [*map(format_row_label, suites.plan_suite(path).get_unique_trials())]
    assert (len(labels), len(set(labels))) == (12, 8)


@pytest.mark.slow
@given(st.text(min_size=1))
def test_any_name_becomes_a_valid_mlflow_key(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow.utils.validation import _validate_metric_name

    for prefix in ("loss/", "x" * 248):
        _validate_metric_name(format_mlflow_key(prefix + name))


@pytest.mark.slow
def test_run_follows_its_trial_through_failure_and_interruption(make_plan):
    plan = make_plan(is_done=False)
    store, record = plan.store, plan.trials[0].record
    with suppress(KeyboardInterrupt), sync_trackers(lambda: plan):
        store.save_record(record.copy_with(state="partial"))
        save_epochs(store, record, 1)
        wait_until(lambda: list_indices("epoch"))
        store.save_record(record.copy_with(state="failed"))
        wait_until(lambda: read_calls("close"))
        store.save_record(record.copy_with(state="partial"))
        save_epochs(store, record, 2)
        raise KeyboardInterrupt
    send_trials(plan)  # there is nothing new
    with sync_trackers(lambda: plan), acquire_lock(store.get_directory(record)):
        save_epochs(store, record, 3)
        save_finished_result(store, record, make_query_results(50))
        wait_until(lambda: 3 in list_indices("epoch"))
        export_events(store, record, {}, [StepLosses(7, 0, {"a": 1})])
    assert [status for *_, status in read_calls("close")] == ["failed", "interrupted", "done"]
    assert len({run_id for run_id, *_ in read_calls("open")}) == 1
    assert (list_indices("epoch"), list_indices("step")) == ([1, 2, 3], [*range(1, 8)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "sent_count"),
    [("raise", "rejected by http://127", 2), ("crash", "status 3", 0), ("hang", "no response", 0)],
)
def test_fault_is_reported_once_and_next_run_catches_up(
    make_plan, capsys, monkeypatch, fault, cause, sent_count
):
    plan = make_plan(4)
    Path("faults.json").write_text(json.dumps({NAME.format(seed): fault for seed in (0, 1)}))
    with monkeypatch.context() as patch:
        if fault == "hang":
            patch.setattr("harness.sweep.trackers.process.CALL_TIMEOUT_SECONDS", 2)
        send_trials(plan)
    (message,) = (line for line in capsys.readouterr().err.splitlines() if "failed" in line)
    assert cause in message and len(read_calls("close")) == sent_count
    Path("faults.json").unlink()
    send_trials(plan)
    assert sorted(name for _, name, _ in read_calls("close")) == [*map(NAME.format, range(4))]


@pytest.mark.slow
def test_tracker_that_recovers_is_used_by_the_same_sweep(make_plan, capsys, monkeypatch):
    monkeypatch.setattr(sync, "RETRY_SECONDS", 0.05)
    plan = make_plan()
    Path("faults.json").write_text(json.dumps({NAME.format(0): "crash"}))
    with sync_trackers(lambda: plan):
        wait_until(lambda: "failed" in capsys.readouterr().err)
        Path("faults.json").unlink()
        wait_until(lambda: read_calls("close"))
    assert "failed" not in capsys.readouterr().err


@pytest.mark.slow
def test_concurrent_sweeps_send_each_trial_once(make_plan):
    plan = make_plan(8)
    with sync_trackers(lambda: plan), sync_trackers(lambda: plan):
        pass
    assert len(read_calls("open")) == len(read_calls("close")) == 8


@pytest.mark.slow
def test_trial_is_sent_again_only_to_another_destination(make_plan, cli, monkeypatch):
    send_trials(make_plan(store="other"))
    cli("merge", "other")
    merged_plan = make_plan(is_done=False)
    send_trials(merged_plan)
    assert len(read_calls("close")) == 1
    monkeypatch.setenv("FILE_TRACKER_ADDRESS", "another server")
    send_trials(merged_plan)
    assert len(read_calls("close")) == 2
