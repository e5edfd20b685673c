"""A large batch split into micro-batches, compared with a batch of one micro-batch's size."""

import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from harness.doctor.speed.timing import iter_fast_steps, open_engine
from harness.doctor.speed.workload import build_workload
from harness.model.benchmark import Benchmark
from harness_models.baselines.clip_settings import TbpsClip
from harness_models.speed.reference_clip import compute_global_scores

from .timing import Timing, time_function

_TBPS_CLIP = Benchmark("TBPS-CLIP", TbpsClip, 49_409, compute_global_scores)
_BATCH_SIZE = 320
_MICRO_BATCH_SIZE = 32


def benchmark_micro_batches() -> Iterator[Timing]:
    """Time TBPS-CLIP at the paper's size. Micro-batches run eagerly, so the reference does too."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        reference_seconds, reference_bytes = pool.submit(_measure_step, _MICRO_BATCH_SIZE).result()
        seconds, peak_bytes = pool.submit(_measure_step, _BATCH_SIZE).result()
    remark = (
        f"{seconds / reference_seconds:.2f} times the time, and {peak_bytes / reference_bytes:.2f} times "
        f"the memory: {peak_bytes / 2**30:.2f} GiB for {reference_bytes / 2**30:.2f}"
    )
    yield Timing(f"TBPS-CLIP, a pair of a batch of {_MICRO_BATCH_SIZE}", reference_seconds)
    yield Timing(
        f"TBPS-CLIP, a pair of a batch of {_BATCH_SIZE} in parts of {_MICRO_BATCH_SIZE}",
        seconds,
        remark=remark,
    )


def _measure_step(batch_size: int) -> tuple[float, int]:
    """Return the seconds per pair and the peak memory in bytes, at `batch_size`."""
    overrides = {
        "batch_size": batch_size,
        "micro_batch": _MICRO_BATCH_SIZE,
        "precision": "bf16",
        "capture": False,
    }
    workload = build_workload(
        _TBPS_CLIP, {f"train.{name}": value for name, value in overrides.items()}, 200
    )
    with open_engine(workload) as engine:
        steps = iter_fast_steps(engine, workload)

        def run_step() -> None:
            next(steps)
            if torch.cuda.is_available():
                torch.cuda.synchronize()

        # On a CPU the large batch takes many minutes, so the warm-up time is negligible.
        is_fast = batch_size == _MICRO_BATCH_SIZE or torch.cuda.is_available()
        if is_fast:
            run_step()
        seconds = time_function(run_step, repeats=3 if is_fast else 1)
    if torch.cuda.is_available():
        return seconds / batch_size, torch.cuda.max_memory_allocated()
    return seconds / batch_size, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
