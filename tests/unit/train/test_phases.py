import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from harness.data.loader import Loader
from harness.store.legacy import upgrade_checkpoint_header
from harness.store.record import InferenceCost, Phase
from harness.store.store import PROFILE_FILE, Store
from harness.train import data_wait, execute, usage
from harness.train.engine import Engine
from harness.train.loop import Trainer
from support.shards import plan_job
from support.suites import write_tiny_suite
from support.workspace import read_report_table

SHORT = {"train.epochs": 2, "train.steps_per_epoch": 3}
STEP_SECONDS = 6 * 3 + 2 * 6
"""Six updates, and the six batches that the model's hook inspects before each epoch."""


@pytest.fixture
def simulated_clock(monkeypatch):
    """Replace the clock with one that only certain functions advance, each by a fixed time."""
    clock = SimpleNamespace(seconds=0.0)
    clock.perf_counter = lambda: clock.seconds
    monkeypatch.setattr(usage, "time", clock)
    monkeypatch.setattr(data_wait, "time", clock)

    def set_duration(owner, name, seconds):
        function = getattr(owner, name)

        def call(*arguments, **keywords):
            clock.seconds += seconds
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    set_duration(Engine, "__init__", 11)
    set_duration(Engine, "load_epoch", 7)
    set_duration(Loader, "_read_batch", 1)
    set_duration(Engine, "update_parameters", 3)
    set_duration(Trainer, "validate", 5)
    set_duration(execute, "_store_weights", 13)
    set_duration(execute, "measure_inference", 17)


def measure_cost(job):
    list(execute.execute_job(job, Store("runs")))
    return Store("runs").reload_record(job.record).cost


@pytest.mark.usefixtures("simulated_clock")
def test_each_second_is_attributed_to_its_phase():
    job = plan_job(settings=SHORT)
    cost = measure_cost(job)
    assert [getattr(cost, phase) for phase in Phase] == [11, 14, 6, STEP_SECONDS, 10, 13, 17]
    assert cost.seconds == 101 and cost.flop_utilization is None
    assert cost.pairs_per_second == job.train.batch_size * 6 / (6 + STEP_SECONDS)


@pytest.mark.usefixtures("simulated_clock")
def test_resumed_trial_includes_the_earlier_attempt():
    job = plan_job(settings=SHORT)
    with closing(execute.execute_job(job, Store("runs"))) as steps:
        next(progress for progress in steps if progress.step == 4)
    cost = measure_cost(job)
    assert [getattr(cost, phase) for phase in Phase] == [22, 21, 6, STEP_SECONDS, 10, 13, 17]


def test_checkpoint_without_phases_keeps_the_time_of_its_epochs():
    header = upgrade_checkpoint_header({"curve": [{"seconds": 2.0}, {"seconds": 3.0}]})
    assert header["phase_seconds"] == {"step_seconds": 5.0}


@pytest.mark.parametrize(
    ("gpu_name", "trained_fraction", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 1, 300 / 989),
        ("NVIDIA H100 PCIe", 1, 300 / 756),
        ("NVIDIA A100-SXM4-80GB", 0, 200 / 312),
        ("Another GPU", 1, None),
    ],
)
def test_flop_utilization(gpu_name, trained_fraction, expected):
    inference = InferenceCost.model_construct(image_flops=45 * 10**9, caption_flops=5 * 10**9)
    utilization = usage.estimate_flop_utilization(inference, trained_fraction, 2000, gpu_name)
    assert utilization == pytest.approx(expected)


@pytest.mark.parametrize("step_count", [1, 5])
def test_profile_traces_up_to_three_steps(step_count):
    job = plan_job(settings={"train.steps_per_epoch": step_count, "train.profile": True})
    measure_cost(job)
    trace = json.loads(Store("runs").get_directory(job.record).read(PROFILE_FILE))
    names = [event["name"] for event in trace["traceEvents"]]
    assert names.count("Optimizer.step#Adam.step") == min(3, step_count)


def test_profile_is_in_no_id():
    assert plan_job(settings={"train.profile": True}).record.trial == plan_job().record.trial


def test_results_and_report_show_the_phases(cli):
    path = write_tiny_suite(seeds=[0, 1])
    cli("run", path, "--debug")
    rates = [trial["cost"]["pairs_per_second"] for trial in cli("results", "--json").json]
    expected = f"{sum(rates) / 2:,.1f}"
    assert expected in cli("results").out and expected in cli("results", path).out
    assert [row["Pairs/s"] for row in read_report_table("phases")] == [expected]


def test_phase_table_omits_rows_that_train_nothing(cli):
    variants = {"Normalised": {"test.normalization": "nnn"}, "Trained": {}}
    cli("run", write_tiny_suite(variants=variants, reports=["comparison"]), "--debug")
    assert [row["Method"] for row in read_report_table("phases")] == ["Trained"]
