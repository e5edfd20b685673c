"""The optimized implementations match the benchmarks' reference implementations."""

import platform
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from harness.doctor.speed.reference import rank_by_full_sort
from harness.evaluation.ranking import rank_queries
from harness.train.step import sum_losses
from harness_models.cdgcn.fine import FineBranch
from harness_models.parts.packing import Packing
from harness_models.speed import reference_cdgcn, reference_clip
from support.models import assert_same_gradients, build_small_model


@pytest.mark.parametrize(
    ("name", "settings", "losses"),
    [
        ("deaan", {"model.context_length": 77}, reference_clip.compute_deaan_losses),
        (
            "deaan",
            {"model.context_length": 77, "model.encoder_layers": 2},
            reference_clip.compute_deaan_losses,
        ),
        ("irra", {"model.context_length": 77}, reference_clip.compute_irra_losses),
        ("cdgcn", {"model.dropout": 0}, reference_cdgcn.compute_losses),
        ("cdgcn-bigru", {"model.dropout": 0}, reference_cdgcn.compute_losses),
        (
            "cdgcn-bigru",
            {"model.dropout": 0, "model.joint_width": 300},
            reference_cdgcn.compute_losses,
        ),
    ],
)
@pytest.mark.parametrize("fixed", [False, True], ids=["counted tokens", "a GPU's fixed shapes"])
@pytest.mark.slow
def test_optimized_step_matches_reference(name, settings, losses, fixed):
    built = build_small_model(name, settings)
    built.model.start_epoch(1)
    batch = built.build_augmenter()(*built.load_raw_batch(fixed=fixed))
    assert not fixed or batch.texts.lengths.sum() < batch.texts.capacity < batch.texts.valid.numel()
    assert_same_gradients(built.model, built.model.losses(batch), losses(built.model, batch))


def test_triangular_factor_scores_match_reference():
    torch.manual_seed(0)
    fine, lengths = FineBranch(300, True), torch.randint(1, 20, (24,))
    words, regions = (F.normalize(torch.randn(24, count, 300), dim=2) for count in (20, 7))
    packing = Packing.of(torch.arange(20) < lengths[:, None])
    for alpha in (2.5, -9):  # sparse as at initialization, then dense and nearly singular
        with torch.no_grad(), patch("torch.linalg.qr", side_effect=torch.linalg.qr) as qr_mock:
            fine.dependency.alpha.fill_(alpha)
            expected = reference_cdgcn.compute_fine_scores(fine, words, lengths.tolist(), regions)
            actual = fine.all_pairs(words, packing, regions, fine.compute_dependency_matrix())
        assert qr_mock.called
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_optimized_ranking_matches_reference():
    random = np.random.default_rng(0)
    identities, scores = random.integers(0, 9, 60), random.normal(size=(60, 60))
    actual, expected = (
        rank_queries(scores, identities, identities),
        rank_by_full_sort(scores, identities, identities),
    )
    for key, values in expected.items():
        np.testing.assert_allclose(actual[key], values, rtol=1e-5)


@pytest.mark.parametrize("name", ["deaan", "irra", "deaan-bilstm", "deaan-ran", "cdgcn", "scan"])
@pytest.mark.slow
def test_step_on_meta_device_has_fixed_shapes_and_no_host_transfers(name):
    """Meta tensors follow the same code paths as GPU tensors and raise an error when read."""
    built = build_small_model(name)
    raw, capacity = built.load_raw_batch(fixed=True)
    model, augmenter = built.model.to("meta"), built.build_augmenter().to("meta")
    for epoch, batch_capacity in ((0, capacity), (1, capacity), (1, None)):
        model.start_epoch(epoch)
        model.zero_grad()
        batch = augmenter({key: tensor.to("meta") for key, tensor in raw.items()}, batch_capacity)
        with patch("torch.autocast"):  # autocast does not support the meta device
            sum_losses(model.losses(batch)).backward()
        assert all(parameter.grad.is_meta for parameter in model.parameters())


_ALLOCATION_SCRIPT = """
import resource, psutil
from harness.utils.memory import retain_freed_memory

def faults():
    before = resource.getrusage(0).ru_minflt
    b"x" * (200 << 20)
    return resource.getrusage(0).ru_minflt - before

with retain_freed_memory():
    first, second, held = faults(), faults(), psutil.Process().memory_info().rss
print(first, second, held - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_and_released_on_exit():
    first_faults, second_faults, released_bytes = map(
        int, subprocess.check_output([sys.executable, "-c", _ALLOCATION_SCRIPT]).split()
    )
    assert second_faults < first_faults / 10 and released_bytes > 150 << 20
