"""A training step with LoRA, compared with one that fine-tunes all the weights."""

import resource
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch

from harness.doctor.speed.timing import iter_fast_steps, open_engine
from harness.doctor.speed.workload import build_workload
from harness.model.benchmark import Benchmark
from harness_models.baselines.clip_settings import FineTunedSettings
from harness_models.speed.reference_clip import compute_global_scores

from .timing import Timing

_CLIP = Benchmark(
    "ViT-B/32",
    FineTunedSettings,
    49_409,
    compute_global_scores,
    settings={"model.clip": "ViT-B-32-quickgelu", "model.image_size": None},
    cpu_batch_size=16,
)
_LORA_SETTINGS: dict[str, dict[str, Any]] = {
    "LoRA of query and value": {"model.lora_rank": 8},
    "LoRA of every target": {
        "model.lora_rank": 8,
        "model.lora_targets": ["query", "key", "value", "output", "mlp"],
    },
}
_STEP_COUNT = 3


def benchmark_lora() -> Iterator[Timing]:
    """Measure each variant in a new process, which isolates its peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        full_seconds, remark = pool.submit(_measure_step, {}).result()
        yield Timing(f"{_CLIP.title}, a step of full fine-tuning", full_seconds, remark=remark)
        for title, overrides in _LORA_SETTINGS.items():
            seconds, remark = pool.submit(_measure_step, overrides).result()
            yield Timing(f"{_CLIP.title}, a step with {title}", seconds, full_seconds, remark)


def _measure_step(overrides: dict[str, Any]) -> tuple[float, str]:
    """Return a step's median seconds, and a remark with the peak memory.

    Without a GPU the seconds are CPU time, summed over the threads.
    """
    has_gpu = torch.cuda.is_available()
    read_clock = time.perf_counter if has_gpu else time.process_time
    workload = build_workload(_CLIP, overrides, 100)
    durations = []
    with open_engine(workload) as engine:
        steps = iter_fast_steps(engine, workload)
        for _ in range(1 + _STEP_COUNT):
            start_time = read_clock()
            next(steps)
            if has_gpu:
                torch.cuda.synchronize()
            durations.append(read_clock() - start_time)
        trained_count = sum(parameter.numel() for parameter in engine.parameters.values())
    if has_gpu:
        peak_bytes = torch.cuda.max_memory_reserved()
    else:
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    remark = f"{peak_bytes / 2**30:.2f} GiB, {trained_count:,} trained values"
    return statistics.median(durations[1:]), remark
