"""A cross-encoder's weights, averages and queue do not depend on workers or on a resume."""

import os
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from harness.model import distributed
from harness.model.rng import seed_torch
from harness.store.store import CHECKPOINT_FILE, Store
from harness.train.execute import execute_job
from harness.train.sockets import get_loopback_variables
from harness.train.weights import Weights
from support import suites
from support.models import CROSS_ENCODERS, plan_model_job, train_and_read_state

pytestmark = pytest.mark.slow
SETTINGS = {
    "data.train": 8,
    "data.val": 0,
    "train.epochs": 2,
    "train.steps_per_epoch": 2,
    "train.batch_size": 8,
    "train.epsilon": 1e-3,  # so that Adam does not magnify rounding errors
    "model.redraw_rate": 0.5,
    "test.rerank": 4,
}


def interrupt_in_second_epoch(job, store):
    with closing(execute_job(job, store)) as steps:
        next(progress for progress in steps if progress.epochs > 1)
    assert store.get_directory(job.record).get_size(CHECKPOINT_FILE)


def run_evaluation(path, store):
    """Run the re-ranked evaluation of the suite's first variant, and return its record."""
    job = suites.plan_suite(path, store=store).trials[1].job
    list(execute_job(job, Store(store)))
    return job.record


@pytest.mark.parametrize("name", CROSS_ENCODERS)
def test_resumed_run_with_dropout_equals_unbroken_run(name):
    job, _ = plan_model_job(name, SETTINGS | {"model.bert_dropout": 0.1})
    expected = train_and_read_state(job, Store("unbroken"))
    interrupt_in_second_epoch(job, Store("resumed"))
    assert_close(train_and_read_state(job, Store("resumed")), expected, rtol=0, atol=0)
    assert (expected["queue.identities"] >= 0).all()
    assert not expected["average.text/projection/weight"].equal(expected["text.projection.weight"])


@pytest.mark.parametrize("name", CROSS_ENCODERS)
def test_lora_trains_updates_and_new_layers_and_leaves_the_towers_unchanged(name):
    job, _ = plan_model_job(name, SETTINGS | {"model.lora_rank": 2, "model.lora_targets": "value"})
    state = train_and_read_state(job, Store("runs"))
    seed_torch(job.record.seed)
    initial = (
        job.load_settings()
        .build(Weights.read(Store("runs").reload_record(job.record), Store("runs")).info)
        .state_dict()
    )
    towers = [key for key in initial if key.startswith(("image.", "text.")) and key in state]
    changed = {key for key in towers if not state[key].equal(initial[key])}
    new_layers = ("image.projection.", "text.projection.")
    assert all(
        ".lora." in k or ".crossattention." in k or k.startswith(new_layers) for k in changed
    )
    assert {
        key for key in towers if key.endswith((".up", "crossattention.self.value.weight"))
    } <= changed
    assert {key.split(".")[0] for key in changed if ".lora." in key} == {"image", "text"}


def _run_rank(rank, directory, plans):
    os.environ.update(get_loopback_variables())
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    for name, (job, path) in plans.items():
        options = {"blip": {"zero_stage": 2}, "rasa": {"micro_batch": 2}}[name]
        store = directory / "two"
        list(execute_job(replace(job, train=job.train.model_copy(update=options)), Store(store)))
        distributed.all_gather_object(None)  # rank 0 has stored the result
        run_evaluation(path, store)
    dist.destroy_process_group()


def test_two_workers_resume_and_rerank_with_the_results_of_one(tmp_path):
    plans = {name: plan_model_job(name, SETTINGS, f"{name}.yaml") for name in CROSS_ENCODERS}
    one, two = Store(tmp_path / "one"), Store(tmp_path / "two")
    for job, _ in plans.values():
        interrupt_in_second_epoch(job, two)
    torch.multiprocessing.spawn(_run_rank, (tmp_path, plans), 2)
    for job, path in plans.values():
        expected = train_and_read_state(job, one)
        actual = Weights.read(two.reload_record(job.record), two).state
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        reranked = suites.plan_suite(path, store=tmp_path / "two").trials[1].record
        expected_metrics = one.reload_record(run_evaluation(path, tmp_path / "one")).metrics
        assert reranked.metrics == expected_metrics
        assert expected_metrics["test"] != expected_metrics["first_stage"]
