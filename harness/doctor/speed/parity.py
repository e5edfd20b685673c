"""Checks that the fast path and the reference give the same losses, gradients and ranks."""

from functools import partial

import numpy as np
from torch import Tensor

from harness.data.loader import Loader
from harness.evaluation.ranking import rank_queries
from harness.model.benchmark import Benchmark
from harness.train.fast_path.verification import ReferenceStep
from harness.train.snapshot import Snapshot
from harness.utils import devices

from .timing import open_engine
from .workload import CAPTIONS_PER_IMAGE, build_workload

_CPU_BATCH_SIZE = 16
_SCORE_TOLERANCE = 1e-4  # relative to the largest score; covers the order of fp32 summation


def find_step_mismatch(benchmark: Benchmark, precision: str) -> str | None:
    """Describe how the fast step differs from the reference, or return None if they agree.

    Dropout is disabled, because its masks depend on the layout of the tokens.
    """
    overrides: dict[str, object] = {"train.precision": precision}
    if "dropout" in benchmark.model.names():
        overrides["model.dropout"] = 0
    device = devices.get_default_device()
    if not devices.is_gpu(device):
        overrides["train.batch_size"] = benchmark.cpu_batch_size or _CPU_BATCH_SIZE
    inputs = build_workload(benchmark, overrides)
    # Compare on the second batch, since the engine validates itself on the first.
    loader = Loader(inputs.split, inputs.info.vocabulary, device)
    batches = inputs.sample_batches()[:2]
    _, (unpadded, _) = loader.iter_epoch(batches, 0, 0)

    def compute_reference_losses() -> dict[str, Tensor]:
        assert benchmark.plain_losses
        batch = inputs.augmenter(unpadded, None)
        with devices.autocast(device, precision):
            return {k: v.float() for k, v in benchmark.plain_losses(inputs.model, batch).items()}

    with open_engine(inputs) as engine, devices.use_precision(device, precision):
        reference = ReferenceStep(
            compute_reference_losses,
            Snapshot(inputs.model, device),
            precision,
            has_same_kernels=False,
        )
        _, batch = engine.load_epoch(loader, batches, 0, 0)
        return reference.find_mismatch(partial(engine.fast_path, *batch))


def find_rank_mismatch(fast_scores: np.ndarray, reference_scores: np.ndarray) -> str | None:
    """Describe the queries whose ranks differ by more than fp32 rounding explains, or return None.

    Both score matrices are [captions, images].
    """
    images = np.arange(reference_scores.shape[1])
    captions = images.repeat(CAPTIONS_PER_IMAGE)
    margin = np.where(
        captions[:, None] == images, _SCORE_TOLERANCE * np.abs(reference_scores).max(), 0
    )
    mismatch_count = 0
    for orient, queries, gallery in (
        (np.asarray, captions, images),
        (np.transpose, images, captions),
    ):
        best, actual, worst = (
            rank_queries(orient(scores), queries, gallery)["rank"]
            for scores in (reference_scores + margin, fast_scores, reference_scores - margin)
        )
        mismatch_count += int(np.sum((actual < best) | (actual > worst)))
    return (
        f"{mismatch_count:,} of {sum(reference_scores.shape):,} queries rank differently"
        if mismatch_count
        else None
    )
