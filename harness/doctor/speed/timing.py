"""Timing of one implementation. Each runs in a new process, which isolates its peak memory."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.data.loader import Loader, TextReader, to_model_input
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.scoring import ModelScorer
from harness.model.benchmark import Benchmark
from harness.train.engine import Engine
from harness.train.step import Step
from harness.train.weights import copy_state
from harness.utils import devices, heartbeat
from harness.utils.memory import retain_freed_memory

from .reference import get_reference_precision, iter_reference_steps, rank_by_full_sort
from .workload import Workload, build_workload

_MAX_ROUNDS = 5
_MAX_TIMING_SECONDS = 20.0
_GPU_STEPS = 20  # per round, so that the GPU can run asynchronously
_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_seconds: float
    peak_bytes: int
    batch_size: int | None = None
    level: str | None = None
    checkpoint_seconds: float | None = None


def _measure_mean_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    heartbeat.send_heartbeat()
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / call_count


def _measure_timing(function: Callable[[], object], gpu_call_count: int = 1) -> Timing:
    """Time `function`: the median of up to five rounds after the first call, fewer if they are slow."""
    has_gpu = torch.cuda.is_available()
    first_seconds = _measure_mean_seconds(function)
    round_seconds: list[float] = []
    deadline = time.monotonic() + _MAX_TIMING_SECONDS
    while not round_seconds or (len(round_seconds) < _MAX_ROUNDS and time.monotonic() < deadline):
        round_seconds.append(_measure_mean_seconds(function, gpu_call_count if has_gpu else 1))
    if has_gpu:  # reserved, since a graph's working memory counts as free between replays
        peak_bytes = torch.cuda.max_memory_reserved()
    else:
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return Timing(statistics.median(round_seconds), first_seconds, peak_bytes)


@contextmanager
def open_engine(inputs: Workload) -> Iterator[Engine]:
    device = devices.get_default_device()
    step = Step(
        devices.move_to_device(inputs.model, device), inputs.augmenter, inputs.train.precision
    )
    with retain_freed_memory(), closing(Engine(step, inputs.train, 1000, device)) as engine:
        engine.start_epoch(1)
        yield engine


def iter_fast_steps(engine: Engine, inputs: Workload) -> Iterator[None]:
    """Run the harness's training loop, including loading, augmentation and fast-path validation."""
    loader = Loader(inputs.split, inputs.info.vocabulary, engine.device)
    for batch in engine.load_epoch(loader, inputs.sample_batches(), 0, 0):
        engine.backward(*batch)
        engine.update_parameters()
        yield


def time_step(benchmark: Benchmark, precision: str, use_fast_path: bool) -> Timing:
    inputs = build_workload(benchmark, {"train.precision": precision})
    if not use_fast_path:
        steps = iter_reference_steps(benchmark, inputs, devices.get_default_device())
        return _measure_timing(partial(next, steps), _GPU_STEPS)
    with open_engine(inputs) as engine:
        timing = _measure_timing(partial(next, iter_fast_steps(engine, inputs)), _GPU_STEPS)
        copy_seconds = [
            _measure_mean_seconds(lambda: (copy_state(inputs.model), engine.get_moments()))
            for _ in range(3)
        ]
        return replace(
            timing,
            batch_size=inputs.train.batch_size,
            level=engine.fast_path.level,
            checkpoint_seconds=statistics.median(copy_seconds),
        )


def time_part(benchmark: Benchmark, precision: str, use_fast_path: bool) -> Timing:
    """Time the eager forward and backward pass of `benchmark.part`."""
    assert benchmark.part
    inputs = build_workload(benchmark, {})
    device = devices.get_default_device()
    model = inputs.model.to(device)
    model.start_epoch(1)
    (raw,) = Loader(inputs.split, inputs.info.vocabulary, device).iter_epoch(
        inputs.sample_batches()[:1], 0, 0
    )
    implementation = benchmark.part.fast if use_fast_path else benchmark.part.plain
    forward = implementation(model, inputs.augmenter.to(device)(*raw))
    precision = precision if use_fast_path else get_reference_precision(benchmark, precision)

    def run_forward_backward() -> None:
        with devices.use_precision(device, precision):
            with devices.autocast(device, precision):
                loss = forward()
            loss.backward()

    if not use_fast_path:
        return _measure_timing(run_forward_backward, 3)
    with retain_freed_memory():
        return replace(_measure_timing(run_forward_backward, 3), batch_size=inputs.train.batch_size)


def time_scoring(
    benchmark: Benchmark, image_count: int, use_fast_path: bool
) -> tuple[Timing, np.ndarray]:
    """Time encoding, scoring and ranking with fp32 encoders. Return the timing and the scores."""
    inputs = build_workload(benchmark, {}, image_count)
    device = devices.get_default_device()
    split = inputs.split
    model = devices.move_to_device(inputs.model, device).eval()
    scores = np.empty(0)

    def run_fast_path() -> None:
        nonlocal scores
        scorer = ModelScorer(model, inputs.info.vocabulary, device).make_scorer(split)
        matrix = scorer(np.arange(len(split.caption_images)), np.arange(image_count))
        assert isinstance(matrix, np.ndarray)
        scores = matrix
        evaluate_scorer(lambda *_: scores, split.identities, split.caption_images)

    def run_reference() -> None:
        nonlocal scores
        with torch.no_grad(), devices.use_precision(device, "fp32"):
            scores = _compute_reference_scores(benchmark, inputs, device).cpu().numpy()
        rank_by_full_sort(scores, split.caption_identities, split.identities)
        rank_by_full_sort(scores.T, split.identities, split.caption_identities)

    if not use_fast_path:
        return _measure_timing(run_reference), scores
    with retain_freed_memory():
        return _measure_timing(run_fast_path), scores


def _compute_reference_scores(
    benchmark: Benchmark, inputs: Workload, device: torch.device
) -> Tensor:
    def split_indices(count: int) -> list[np.ndarray]:
        return np.array_split(np.arange(count), -(-count // _BLOCK_SIZE))

    split = inputs.split
    reader = TextReader(split.text, split.distances, inputs.info.vocabulary)
    texts = (reader.read_texts(rows, device) for rows in split_indices(len(split.caption_images)))
    image_blocks = (split.images[rows] for rows in split_indices(len(split.identities)))
    images = (to_model_input(torch.tensor(block, device=device)) for block in image_blocks)
    return benchmark.plain_scores(inputs.model, texts, images)
