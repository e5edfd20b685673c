"""Timings of the training steps that `harness doctor --speed` omits, measured with its code."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from harness.doctor.speed.compare import Comparison, compare_steps
from harness.doctor.speed.timing import iter_fast_steps, open_engine
from harness.doctor.speed.workload import build_workload
from harness_models.speed.benchmarks import DEAAN

from .timing import Timing, time_function

_SMALL_SETTINGS = {
    "model.encoder_width": 128,
    "model.encoder_heads": 4,
    "model.encoder_layers": 2,
    "model.image_size": (96, 32),
    "model.interaction_layers": 1,
}


def benchmark_steps() -> Iterator[Timing]:
    small = replace(
        DEAAN, title="DEAAN at width 128", settings=_SMALL_SETTINGS, cpu_batch_size=None
    )
    yield _convert_comparison(compare_steps(small, "fp32"))
    if not torch.cuda.is_available():
        yield _convert_comparison(compare_steps(DEAAN, "bf16"))
        yield _time_matrix_products()


def _convert_comparison(comparison: Comparison) -> Timing:
    if comparison.problem or not (comparison.fast and comparison.plain):
        raise RuntimeError(comparison.problem)
    return Timing(
        f"{comparison.work}, {comparison.precision}",
        comparison.fast.seconds,
        comparison.plain.seconds,
    )


def _time_matrix_products() -> Timing:
    """Estimate the time of a step's matrix products at this processor's peak rate."""
    workload = build_workload(DEAAN, {})
    with open_engine(workload) as engine, FlopCounterMode(display=False) as counter:
        next(iter_fast_steps(engine, workload))
    square = torch.rand(2048, 2048)
    flops_per_second = 2 * 2048**3 / min(time_function(lambda: square @ square) for _ in range(10))
    flop_count = counter.get_total_flops()
    remark = f"{flop_count / 1e9:.0f} GFLOP at {flops_per_second / 1e9:.0f} a second"
    return Timing(
        "DEAAN, a step's matrix products in fp32", flop_count / flops_per_second, remark=remark
    )
