"""Tests of the GPU code path on a CPU, with emulated CUDA graphs and fake CUDA tensors.

Neither emulation replaces a measurement on a real GPU.
"""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from harness.evaluation.scoring import ModelScorer
from harness.model.module import Texts
from harness.train.fast_path.capture import find_host_transfers
from harness.train.fast_path.verification import ReferenceStep
from harness.train.snapshot import AttributeSnapshot
from harness.train.step import Step, sum_losses
from harness.utils import devices
from harness_models.cdgcn.network import Cdgcn
from support import fake_cuda
from support.emulated_graphs import emulated_gpu
from support.models import build_job
from support.short_trials import MODELS, plan_short_job, run_short_trial


def run_on_emulated_graphs(job):
    """Assert that `job` on emulated graphs matches the CPU result and replays its graph."""
    expected, expected_losses, expected_state = run_short_trial(job, "on the cpu")
    with emulated_gpu() as graph:
        actual, losses, state = run_short_trial(job, "rehearsed")
    assert_close(losses, expected_losses, rtol=1e-3, atol=1e-4, msg="other losses")
    for direction in ("t2i", "i2t"):
        mean_ap = expected.metrics["test"][direction]["mAP"]
        assert actual.metrics["test"][direction]["mAP"] == pytest.approx(mean_ap, abs=0.5)
    if job.is_training:
        assert actual.environment["fast_path"] == "compiled graph", "stepped down"
        assert graph.replays >= 2 * 6
    return state, expected_state


def run_on_fake_tensors(job, precision):
    built = build_job(job)
    raw, capacity = built.load_raw_batch(fixed=True)
    step = Step(built.model, built.build_augmenter(), precision)
    scorer = ModelScorer(built.model, built.info.vocabulary, fake_cuda.CUDA, precision)
    with fake_cuda.fake_cuda():
        fake_cuda.move_to_cuda(step)
        raw = {name: fake_cuda.make_cuda_like(tensor) for name, tensor in raw.items()}

        def run_forward_backward():
            gradients = fake_cuda.backward(sum_losses(step(raw, capacity)))
            trainable = [p for p in built.model.parameters() if p.requires_grad]
            assert all(gradients.get(parameter) is not None for parameter in trainable)

        for epoch in (0, 1) if job.is_training else ():
            built.model.start_epoch(epoch)
            assert find_host_transfers(run_forward_backward) == []

        batch = step.augmenter(raw, capacity)
        texts = Texts(raw["tokens"], raw["lengths"], raw.get("distances"), capacity)
        images = scorer._encode(lambda: built.model.encode_images(batch.images))
        captions = scorer._encode(lambda: built.model.encode_texts(texts))
        for use_fp16 in (False, True):
            with (
                fake_cuda.ConstantScalarMode(capacity),
                torch.autocast("cuda", torch.float16, use_fp16),
            ):
                scores = scorer.score_features(captions, images)
            assert (scores.shape, scores.device) == ((8, 8), fake_cuda.CUDA)
        if built.model.has_score_pairs():
            assert built.model.score_pairs(captions, images).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_trial_on_emulated_graphs_matches_cpu(name):
    state, expected = run_on_emulated_graphs(plan_short_job(name))
    if name == "distilled":  # verification must not update batch norm, the teacher or the queue
        assert state["teacher.1.num_batches_tracked"] > 0
        assert_close(state, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_step_and_scoring_on_fake_cuda_tensors_stay_on_device(name, precision):
    run_on_fake_tensors(plan_short_job(name), precision)


@pytest.mark.slow
def test_emulation_detects_value_frozen_at_capture():
    """The trial's own verification is disabled, since it would detect the mismatch first."""
    job = plan_short_job("distilled", **{"model.habit": "baked-in value"})
    with (
        patch.object(ReferenceStep, "find_mismatch", return_value=None),
        pytest.raises(AssertionError, match="other losses"),
    ):
        run_on_emulated_graphs(job)


def test_emulation_detects_cpu_tensor_in_step():
    with pytest.raises(RuntimeError, match=r"(?i)device"):
        run_on_fake_tensors(plan_short_job("distilled", **{"model.habit": "cpu tensor"}), "fp32")


@pytest.mark.slow
def test_emulation_detects_stale_cdgcn_graph_after_switch_to_hardest_negatives():
    start_epoch = Cdgcn.start_epoch
    with (
        patch.object(Cdgcn, "start_epoch", lambda *arguments: start_epoch(*arguments) and False),
        patch.object(AttributeSnapshot, "find_changed_names", return_value=[]),
        pytest.raises(AssertionError, match="other losses"),
    ):
        run_on_emulated_graphs(plan_short_job("cdgcn-bigru"))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.cpu(),
        lambda x: x[torch.arange(2)],
        lambda x: torch.ones(4).to(x.device),
        lambda x: x.copy_(torch.ones(4)),
    ],
)
def test_every_host_transfer_is_detected(operation):
    with fake_cuda.fake_cuda():
        x = torch.empty(4, device=fake_cuda.CUDA)
        assert find_host_transfers(lambda: operation(x))
        assert not find_host_transfers(
            lambda: (2 * x + 1).to(torch.bfloat16)[1:].masked_fill(x[1:] > 0, 1)
        )


def test_tensors_created_from_python_lists_are_detected():
    x = torch.arange(4.0)
    assert find_host_transfers(lambda: x[[0, 1]])
    assert find_host_transfers(lambda: torch.tensor([1.0, 2.0], device=x.device))


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_recurrent_layers_are_excluded_from_gpu_autocast(kind):
    with fake_cuda.fake_cuda():
        layer = fake_cuda.move_to_cuda(kind(4, 4))
        with devices.autocast(fake_cuda.CUDA, "bf16"):
            states, _ = layer(torch.empty(3, 2, 4, dtype=torch.bfloat16, device=fake_cuda.CUDA))
    assert states.dtype == torch.float32


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("bf16", True)])
def test_fp32_disables_cudnn_tf32_in_forward_and_backward(precision, tf32):
    tf32_flags = []

    def record_tf32_flag(module, inputs, output):
        tf32_flags.append(torch.backends.cudnn.allow_tf32)
        if output.requires_grad:
            output.register_hook(lambda _: tf32_flags.append(torch.backends.cudnn.allow_tf32))

    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *rest: (
            record_tf32_flag(module, *rest) if type(module) is torch.nn.Linear else None
        )
    ):
        run_short_trial(plan_short_job("distilled", **{"train.precision": precision}), "runs")
    assert np.unique(tf32_flags).tolist() == [tf32]
