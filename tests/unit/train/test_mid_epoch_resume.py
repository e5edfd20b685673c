from contextlib import closing
from itertools import islice

import pytest
import torch

from harness.store.store import Store
from harness.train.checkpoint import Checkpoint
from harness.train.execute import execute_job
from harness.train.weights import Weights
from support.emulated_graphs import emulated_gpu
from support.models import build_job, plan_model_job
from support.shards import TOY, generate_samples, plan_job, write_shards

EVERY_STEP = {"train.checkpoint_minutes": 0}
SHORT = {"train.epochs": 2, "train.steps_per_epoch": 2}


def train_until(job, store, step):
    with closing(execute_job(job, store)) as steps:
        next(progress for progress in steps if progress.step >= step)


def finish_training(job, store):
    """Return the first step that was reported, the weights, and the losses of each epoch."""
    steps = [progress.step for progress in execute_job(job, store) if progress.losses]
    record = store.reload_record(job.record)
    return (
        steps[:1],
        Weights.read(record, store).state,
        [p.losses for p in store.load_curve(record)],
    )


def assert_resume_is_exact(job, step):
    _, expected_weights, expected_losses = finish_training(job, Store("unbroken"))
    train_until(job, Store("runs"), step)
    first_steps, weights, losses = finish_training(job, Store("runs"))
    assert first_steps == [step + 1] and losses == expected_losses
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


@pytest.mark.parametrize("step", [1, 7, 14])
@pytest.mark.slow
def test_resume_restores_dropout_buffers_and_counters(step):
    sources = [write_shards("a", generate_samples(10)) | {"weight": 1.6}, TOY]
    settings = EVERY_STEP | {"model.dropout": 0.3, "train.select_by": "rSum"}
    assert_resume_is_exact(plan_job(train_on=sources, settings=settings), step)


@pytest.mark.parametrize("name", ["rde", "rasa", "cdgcn-bigru"])
@pytest.mark.slow
def test_built_in_model_resumes_exactly(name):
    settings = EVERY_STEP | {"train.epochs": 2, "train.steps_per_epoch": 3, "train.batch_size": 8}
    assert_resume_is_exact(plan_model_job(name, settings)[0], 4)


def test_lora_resumes_exactly():
    settings = EVERY_STEP | {"train.epochs": 1, "train.steps_per_epoch": 3, "model.lora_rank": 2}
    assert_resume_is_exact(plan_model_job("blip", settings)[0], 2)


@pytest.mark.slow
def test_resume_is_exact_on_the_fast_path():
    settings = EVERY_STEP | {"train.epochs": 1, "train.steps_per_epoch": 3, "train.batch_size": 8}
    job = plan_model_job("clip", settings)[0]
    with emulated_gpu():
        train_until(job, Store("runs"), 1)
        assert Checkpoint.read(Store("runs").get_directory(job.record)).epoch_state
        results = [finish_training(job, Store(name))[1:] for name in ("runs", "unbroken")]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def list_checkpoint_positions(job, monkeypatch):
    """Train `job`, and return the finished epochs and steps within the next of each checkpoint."""
    positions = []

    def record_position(checkpoint, directory):
        positions.append((len(checkpoint.curve), checkpoint.epoch_state.progress.step_count))

    monkeypatch.setattr(Checkpoint, "write", record_position)
    list(execute_job(job, Store("runs")))
    return positions


def test_short_trial_saves_only_the_last_epoch(monkeypatch):
    assert list_checkpoint_positions(plan_job(settings=SHORT), monkeypatch) == [(2, 0)]


def test_zero_interval_saves_each_step_once(monkeypatch):
    positions = list_checkpoint_positions(plan_job(settings=SHORT | EVERY_STEP), monkeypatch)
    assert positions == [(0, 1), (1, 0), (1, 1), (2, 0)]


@pytest.mark.parametrize("report_count", range(1, 7))
@pytest.mark.slow
def test_trial_stopped_at_any_report_resumes_exactly(report_count):
    job = plan_job(settings=SHORT | {"model.dropout": 0.3})
    _, expected_weights, expected_losses = finish_training(job, Store("unbroken"))
    with closing(execute_job(job, Store("runs"))) as steps:
        *_, last_progress = islice(steps, report_count)
    first_steps, weights, losses = finish_training(job, Store("runs"))
    assert first_steps == ([last_progress.step + 1] if last_progress.step < 4 else [])
    assert losses == expected_losses
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_checkpoint_interval_is_in_no_id():
    assert plan_job(settings=EVERY_STEP).record.trial == plan_job().record.trial


def test_hook_result_in_a_plain_attribute_is_recomputed_from_the_last_epoch(monkeypatch):
    job = plan_job(settings=SHORT)
    model_class = type(build_job(job).model)
    compute_losses = model_class.losses

    def store_scale(model, epoch, training_set):
        model.loss_scale = sum(parameter.detach().norm() for parameter in model.parameters())

    def scale_losses(model, batch):
        return {name: model.loss_scale * x for name, x in compute_losses(model, batch).items()}

    monkeypatch.setattr(model_class, "inspect_training_set", store_scale)
    monkeypatch.setattr(model_class, "losses", scale_losses)
    _, expected_weights, _ = finish_training(job, Store("unbroken"))
    train_until(job, Store("runs"), 3)
    first_steps, weights, _ = finish_training(job, Store("runs"))
    assert first_steps == [3]
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
