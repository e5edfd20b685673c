"""`train.micro_batch` changes a step's memory usage but not its result."""

import threading
from contextlib import closing

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.errors import TrialError
from harness.model.module import Model, cosine
from harness.registry import Registry
from harness.settings import TrainSettings
from harness.store.store import Store
from harness.train.engine import Engine
from harness.train.fast_path.levels import compute_micro_batch_count
from harness.train.step import Step, sum_losses
from support.models import (
    CPU,
    build_job,
    build_small_model,
    compute_engine_gradients,
    plan_hooked_job,
    plan_model_job,
    reads_regions,
    train_and_read_state,
)

TRAINABLE = [name for name in Registry().models.list_names() if Registry().models[name].trains]
CASES = [(name, {}, 1) for name in TRAINABLE] + [
    ("cdgcn-bigru", {}, 0),
    ("chan-bigru", {}, 0),
    ("rde", {"model.batch_statistics": True}, 0),
    ("clip", {"model.losses": ["sigmoid", "identity", "c-itc"]}, 0),
    ("irra", {"train.zero_stage": 2}, 0),
    ("deaan", {"train.zero_stage": 1, "train.activation_checkpointing": True}, 0),
]


def set_micro_batch(train, size):
    return train.model_copy(update={"batch_size": 8, "micro_batch": size})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings", "epoch"), CASES)
def test_micro_batch_gradients_and_buffers_match_full_batch(name, settings, epoch):
    no_dropout = {"model.dropout": 0} if reads_regions(name) else {}
    no_dropout |= {"model.text_dropout": 0} if name == "tbps-clip" else {}
    job, _ = plan_model_job(name, no_dropout | settings)
    full_batch, micro_batched = build_job(job), build_job(job)
    expected = compute_engine_gradients(
        full_batch.model, full_batch, set_micro_batch(job.train, None), epoch
    )
    actual = compute_engine_gradients(
        micro_batched.model, micro_batched, set_micro_batch(job.train, 2), epoch
    )
    assert_close(actual, expected, rtol=2e-3, atol=2e-4)
    assert_close(dict(micro_batched.model.named_buffers()), dict(full_batch.model.named_buffers()))


class Stateful(Model):
    """A model with batch norm, a teacher updated during the step, a queue and a counter."""

    def __init__(self, dropout=0.0, fails=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(dropout))
        self.teacher = nn.Linear(64, 9).requires_grad_(False)
        self.register_buffer("queue", torch.randn(16, 9))
        self.steps, self.fails, self.passes = 0, fails, set()

    def losses(self, batch):
        self.steps += 1
        with torch.no_grad():
            self.teacher.weight.data.lerp_(self.net[0].weight, 0.5)
        features = self.net(batch.images[:, 0])
        self.passes.add((int(batch.samples[0]), features.detach().numpy().round(4).tobytes()))
        if self.fails and 13 in batch.samples:
            raise ValueError("told to fail")
        targets = batch.gather(self.teacher(batch.images[:, 1]))
        self.queue.copy_(torch.cat([targets.detach(), self.queue[:8]]))
        logits = batch.gather(features) @ self.queue.T + cosine(batch.gather(features), self.queue)
        return {"loss": -self.steps * logits.log_softmax(1).diagonal().mean()}


def run_steps(model, built, size, steps=3):
    train = TrainSettings(batch_size=8, micro_batch=size, lr=0.01, epsilon=0.1)
    with closing(Engine(Step(model, built.build_augmenter(), "fp32"), train, 9, CPU)) as engine:
        for _ in range(steps):
            losses = engine.backward(*built.load_raw_batch())
            engine.update_parameters()
    return losses, model.state_dict(), model.steps


def test_model_state_is_updated_once_per_step():
    built = build_job(plan_hooked_job())
    assert_close(run_steps(Stateful(), built, 2), run_steps(Stateful(), built, None))


def test_each_micro_batch_has_the_same_dropout_in_both_of_its_passes():
    built = build_job(plan_hooked_job())
    model = Stateful(dropout=0.5)
    train = TrainSettings(batch_size=8, micro_batch=2)
    with closing(Engine(Step(model, built.build_augmenter(), "fp32"), train, 9, CPU)) as engine:
        for _ in range(2):  # the first step also detects which state the model mutates
            model.passes.clear()
            engine.backward(*built.load_raw_batch())
            engine.update_parameters()
    assert len(model.passes) == 4


def test_micro_batch_error_propagates_without_leaking_threads():
    built, initial_threads = build_job(plan_hooked_job()), set(threading.enumerate())
    with pytest.raises(ValueError, match="told to fail"):
        run_steps(Stateful(fails=True), built, 2)
    for thread in set(threading.enumerate()) - initial_threads:
        if thread.name.endswith("(_run)"):
            thread.join(30)
            assert not thread.is_alive()


def test_batch_norm_in_checkpointed_block_is_rejected():
    built, model = build_job(plan_hooked_job()), Stateful()
    model.blocks = lambda: [model.net]
    train = TrainSettings(batch_size=8, micro_batch=2, activation_checkpointing=True)
    with pytest.raises(TrialError, match="cannot have both"):
        Engine(Step(model, built.build_augmenter(), "fp32"), train, 9, CPU)


def test_queue_of_gathered_rows_keeps_no_autograd_graph():
    built = build_small_model("rasa", {"train.batch_size": 8})
    compute_engine_gradients(built.model, built, set_micro_batch(built.job.train, 4))
    assert [name for name, buffer in built.model.named_buffers() if buffer.requires_grad] == []


def test_saved_activations_are_limited_to_one_micro_batch():
    built, retained = build_small_model("irra"), {}

    def measure_saved_bytes(forward):
        sizes = {}

        def pack(tensor):
            if not isinstance(tensor, nn.Parameter):
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            retained["graph"] = forward()
        return sum(sizes.values())

    step = Step(built.model, built.build_augmenter(), "fp32")
    full_batch_bytes = measure_saved_bytes(lambda: sum_losses(step(*built.load_raw_batch())))
    with closing(Engine(step, set_micro_batch(built.job.train, 2), 9, CPU)) as engine:
        micro_batches = engine.micro_batches
        micro_batches.run_first_pass(built.load_raw_batch()[0])
        assert not any(gathered.local_rows.grad_fn for gathered in micro_batches.gathered)
        assert measure_saved_bytes(lambda: micro_batches(0)) < 0.4 * full_batch_bytes


@pytest.mark.slow
def test_micro_batch_changes_neither_trial_id_nor_trained_weights():
    full_batch_job, micro_batch_job = plan_hooked_job(), plan_hooked_job({"train.micro_batch": 5})
    assert full_batch_job.record.trial == micro_batch_job.record.trial
    assert_close(
        train_and_read_state(micro_batch_job, Store("parts")),
        train_and_read_state(full_batch_job, Store("whole")),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("batch", "size", "ranks", "count"),
    [(320, 32, 1, 10), (320, 30, 4, 4), (7, 3, 1, 7), (8, 99, 2, 1)],
)
def test_micro_batches_are_equal_and_within_requested_size(batch, size, ranks, count):
    assert (
        compute_micro_batch_count(TrainSettings(batch_size=batch, micro_batch=size), ranks) == count
    )
