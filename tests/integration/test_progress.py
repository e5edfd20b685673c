"""Tests of the progress display and TensorBoard logging."""

import io
import re
from contextlib import closing
from pathlib import Path

import pytest
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from harness.sweep.progress import ProgressView
from harness.sweep.trackers import AttemptTracker
from harness.train.job import Progress
from harness.worker.calls import exhaust_generator
from support import suites

pytestmark = pytest.mark.usefixtures("empty_figures")
LOSSES = {"itc": 1.5, "id": 0.25}


@pytest.fixture
def running(monkeypatch):
    """Yield a trial that reports every ten seconds and is paused in its second epoch."""
    clock = [1000.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    plan = suites.plan_suite(
        suites.write_tiny_suite(vary={"model.width": [24]}, settings={"train.epochs": 4})
    )
    plan.store.create()

    def run_job(job, store, log):
        for epochs, score, losses in (
            (0.2, None, {"itc": 9}),
            (1, 41.5, None),
            (1.4, None, LOSSES),
        ):
            yield Progress(epochs, score, step=round(100 * epochs), total_steps=400, losses=losses)
            clock[0] += 10
        yield None

    (trial,) = plan.trials
    tracker = AttemptTracker(trial.job, trial.row.swept_values, plan.store, run_job)
    steps = tracker.start_attempt()
    while next(steps):
        tracker.pending_write.result()
    tracker.pending_write.result()
    yield tracker, steps
    steps.close()


def test_results_shows_progress_of_running_trial(cli, running):
    (trial,) = cli("results", "--json").json
    assert trial["progress"] == {
        "swept": {"model.width": 24},
        "step": 140,
        "total_steps": 400,
        "losses": LOSSES,
        "validation": {running[0].job.train.select_by: 41.5},
        "steps_per_second": 6,
        "seconds_left": pytest.approx(260 / 6),
    }
    output = cli("results").out
    for text in ("width=24", "140/400", "itc 1.5, id 0.25", "41.50", "6.0 steps/s", "43 s"):
        assert text in output
    exhaust_generator(running[1])
    assert cli("results", "--json").json[0]["progress"] is None


def test_progress_view_shows_running_trial(running):
    tracker, _ = running
    view, console = ProgressView("suite", 1), Console(file=io.StringIO(), width=80)
    view.swept = {tracker.job.record.trial: tracker.status.swept}
    view.update_job("key", tracker.job, Progress(1.4), tracker.status)
    console.print(view.render())
    name, position, scores = (line.strip() for line in console.file.getvalue().splitlines()[1:])
    assert name == "tiny width=24 on toy-regions, seed 0"
    assert position == "epoch 2/4, step 140/400, 6.0 steps/s, 43 s left"
    assert scores.endswith("41.50; losses itc 1.5, id 0.25")


@pytest.mark.slow
def test_debug_sends_steps_epochs_and_settings_to_tensorboard(cli):
    path = suites.write_tiny_suite(vary={"model.width": [24]}, settings={"train.epochs": 2})
    cli("run", path, "--debug")
    (directory,) = Path("runs/tensorboard").iterdir()
    assert directory.name.startswith("tiny, width=24, toy-regions, seed 0, t")
    events = EventAccumulator(str(directory)).Reload()
    assert [event.step for event in events.Scalars("validation/t2i R@1")] == [1, 2]
    steps = [event.step for event in events.Scalars("loss by step/contrast")]
    assert steps == list(range(1, len(steps) + 1)) and len(steps) > 2
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["model.width"].number_value == 24


def test_running_search_trial_is_shown_but_excluded_from_results(cli):
    plan = suites.plan_suite(
        suites.write_tiny_suite(search={"space": {"model.width": [8, 24]}, "trials": 2})
    )
    plan.store.create()

    def run_job(job, store, log):
        yield Progress(0.5, step=7, total_steps=28)

    tracker = AttemptTracker(
        plan.searches[0].first_trial.job, {"model.width": 8}, plan.store, run_job
    )
    with closing(tracker.start_attempt()) as steps:
        next(steps)
        tracker.pending_write.result()
        assert re.search(r"tiny \(try\) .* width=8 .* 7/28", cli("results").out)
        assert cli("results", "--json").json == []
