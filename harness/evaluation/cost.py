"""Measurement of a trained model's inference cost."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from harness.data.prepare import PreparedSplit
from harness.model.module import Features, Model
from harness.store.record import InferenceCost
from harness.utils import devices
from harness.utils.console import format_count
from harness.utils.machine import get_processor

from .features import select_rows
from .reranking import has_rerank_images
from .scoring import ModelScorer

log = logging.getLogger(__name__)
_MAX_TIMED_QUERIES = 9
_MAX_TIMING_SECONDS = 1.0
_TIMED_GALLERY_BYTES = 1 << 28


class _TensorUsageRecorder(TorchFunctionMode):
    """Records the id of each tensor that is an input to a tensor-valued operation."""

    def __init__(self) -> None:
        super().__init__()
        self.used_ids: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if any(True for _ in _iter_tensors(result)):  # reading a shape or a device does not count
            self.used_ids.update(id(tensor) for tensor in _iter_tensors([args, kwargs]))
        return result


def _iter_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _iter_tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_tensors(item)


@contextmanager
def _enable_flop_counting(model: Model) -> Iterator[None]:
    """Configure `model` for PyTorch's FLOP counter.

    The counter misses fused attention and recurrent layers, and fails on parameters that require
    gradients.
    """
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    backends: dict[Any, bool] = {
        backend: backend.enabled for backend in (torch.backends.mkldnn, torch.backends.cudnn)
    }
    for backend in backends:
        backend.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for backend, was_enabled in backends.items():
            backend.enabled = was_enabled
        for parameter in trainable:
            parameter.requires_grad_(True)


def _count_flops[T](function: Callable[[], T]) -> tuple[T, int]:
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        result = function()
    return result, counter.get_total_flops()


def _count_float_values(features: Features) -> int:
    return sum(values.numel() for values in features.values() if values.is_floating_point())


def get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{get_processor().name}, {format_count(torch.get_num_threads(), 'thread')}"


def measure_inference(
    scoring: ModelScorer, split: PreparedSplit, rerank: int = 0
) -> InferenceCost | None:
    """Measure the cost on the first image of `split` and its caption of median length.

    Returns None if the model raises an error.
    """
    try:
        return _measure_costs(scoring, split, min(rerank, len(split.identities)))
    except Exception:  # a failed measurement must not discard the trial's results
        log.warning("The cost of inference could not be measured.", exc_info=True)
        return None


@torch.no_grad()
def _measure_costs(scoring: ModelScorer, split: PreparedSplit, rerank: int) -> InferenceCost:
    model = scoring.model
    reader = scoring.make_reader(split)
    lengths = split.text.lengths
    caption_indices = np.argsort(lengths, kind="stable")[[len(lengths) // 2]]
    stored_image = split.images[split.image_rows[:1]]
    with _enable_flop_counting(model), _TensorUsageRecorder() as usage:
        image, image_flops = _count_flops(lambda: scoring.encode_image_block(stored_image))
        text, caption_flops = _count_flops(lambda: scoring.encode_texts(reader, caption_indices))
        scoring.score_features(text, image)
        rerank_image, pair_flops = image, 0
        if rerank and has_rerank_images(model):
            rerank_image = scoring.encode_rerank_block(stored_image)
        if rerank:
            _, pair_flops = _count_flops(lambda: model.rerank_pairs(text, rerank_image))

    # A gallery's values do not change the time. A large one is searched in equal chunks.
    image_count = len(split.identities)
    chunk_size = min(
        image_count, max(1, _TIMED_GALLERY_BYTES // (4 * max(1, _count_float_values(image))))
    )
    gallery = _repeat_first_row(image, chunk_size, scoring.device)

    def run_query() -> None:
        features = scoring.encode_texts(reader, caption_indices)
        chunks = (
            select_rows(gallery, slice(image_count - offset))
            for offset in range(0, image_count, chunk_size)
        )
        scores = torch.cat([scoring.score_features(features, chunk)[0] for chunk in chunks])
        top_scores = scores.topk(min(image_count, max(10, rerank))).values
        if rerank:
            with devices.use_precision(scoring.device, "fp32"):
                pair_features = (
                    _repeat_first_row(encoded, rerank, scoring.device)
                    for encoded in (features, rerank_image)
                )
                top_scores = model.rerank_pairs(*pair_features)
        top_scores.cpu()

    return InferenceCost(
        parameters=sum(
            parameter.numel() for parameter in model.parameters() if id(parameter) in usage.used_ids
        ),
        image_flops=image_flops,
        caption_flops=caption_flops,
        rerank_flops=rerank * pair_flops,
        caption_tokens=int(lengths[caption_indices[0]]),
        image_embedding=_count_float_values(image | rerank_image),
        caption_embedding=_count_float_values(text),
        query_seconds=_measure_min_seconds(run_query),
        gallery=image_count,
        hardware=get_hardware_name(scoring.device),
    )


def _repeat_first_row(features: Features, count: int, device: torch.device) -> Features:
    return select_rows(features, torch.zeros(count, dtype=torch.long, device=device))


def _measure_min_seconds(function: Callable[[], None]) -> float:
    """Return the minimum duration of `function`, since concurrent trials can only increase it."""
    function()
    durations: list[float] = []
    while len(durations) < _MAX_TIMED_QUERIES and sum(durations) < _MAX_TIMING_SECONDS:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)
