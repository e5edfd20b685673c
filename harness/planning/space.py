"""Estimates of the cache and store space that a plan needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.data.corpus import FeatureRows
from harness.data.image_sources import get_decoded_bytes, should_decode_once
from harness.data.prepare import load_full_vocabulary
from harness.data.text.tokenizers import build_compact_vocabulary
from harness.model.spec import DataInfo, Pixels
from harness.train.job import Job
from harness.utils.cache import get_or_build_entry
from harness.utils.hashing import compute_digest

from .plan import Plan

Caller = Callable[[Callable[[], int]], int]
"""Calls a function that runs a model's code, which may crash."""

CHECKPOINT_COPIES = 8
"""The weights, the best weights and two moments, and the file that replaces them."""
_BYTES_PER_TOKEN = 3
_BYTES_PER_CAPTION = 16  # its length and its image
_ASSUMED_VOCABULARY_SIZE = 10_000  # of a compact vocabulary, before the captions are tokenized


@dataclass(frozen=True)
class CacheSpace:
    byte_count: int
    compressed_splits: list[str]
    """The splits whose images are too many for the cache, and are decoded when they are read."""


def estimate_cache_space(plan: Plan, jobs: list[Job]) -> CacheSpace:
    """Return an upper bound on what `jobs` keep in each machine's cache."""
    sizes: dict[object, int] = {}
    compressed_splits: dict[str, None] = {}
    for job in {(job.record.settings, job.record.data): job for job in jobs}.values():
        needs = job.get_needs()
        width = needs.context_length + 1
        caption_bytes = _BYTES_PER_CAPTION + width * (_BYTES_PER_TOKEN + width * needs.parses)
        text_key = needs.tokenizer, width, needs.parses
        for part in job.data.parts:
            source = plan.factory.pinner.get_source(part)
            sizes[source] = source.get_cached_bytes()
            for name, fingerprint in part.splits.items():
                image_count, caption_count, _ = fingerprint.counts
                sizes[fingerprint.annotations, text_key] = caption_count * caption_bytes
                if name == "train" and (len(job.data.sources) > 1 or part.rewrites):
                    # The concatenated copy, with about as many rewrites as captions in two more.
                    copy_count = 3 if part.rewrites else 1
                    sizes[job.record.data, fingerprint.annotations, text_key] = (
                        copy_count * caption_count * caption_bytes
                    )
                if not isinstance(needs.images, Pixels):
                    continue
                if should_decode_once(
                    image_count, source.get_image_index(name).byte_count, needs.images
                ):
                    sizes[fingerprint.images, needs.images] = get_decoded_bytes(
                        image_count, needs.images
                    )
                else:
                    compressed_splits[f"{source.dataset.name} {name}"] = None
    return CacheSpace(sum(sizes.values()), [*compressed_splits])


def _guess_data_info(job: Job, region_width: int) -> DataInfo:
    needs = job.get_needs()
    vocabulary = (
        build_compact_vocabulary([*map(str, range(_ASSUMED_VOCABULARY_SIZE))])
        if needs.renumbers_tokens
        else load_full_vocabulary(needs)
    )
    return DataInfo(vocabulary, [1] * max(1, _count_identities(job)), region_width)


def _count_identities(job: Job) -> int:
    return sum(part.splits["train"].counts[2] for part in job.data.parts if "train" in part.splits)


def _measure_weights(job: Job, region_width: int) -> int:
    import torch

    from harness.model.lora import has_lora
    from harness.train.optim import freeze_parameters

    info = _guess_data_info(job, region_width)
    with torch.device("meta"):
        model = job.load_settings().build(info)
    freeze_parameters(model, job.train.freeze)
    # Frozen weights are omitted if they are the pretrained ones.
    omits_frozen = (has_lora(model) or job.train.freeze) and not job.initial_weights
    return sum(
        tensor.numel() * tensor.element_size()
        for tensor in model.state_dict(keep_vars=True).values()
        if tensor.requires_grad or not (omits_frozen and isinstance(tensor, torch.nn.Parameter))
    )


def estimate_weights_bytes(job: Job, call: Caller) -> int:
    """Return the approximate size of the weights of `job`, or 0 if its model cannot be built.

    The model is built once for its settings, without memory for its tensors.
    """

    def write_size(directory: Path) -> None:
        name = next(iter(job.data.parts[0].splits))
        images = job.data.parts[0].get_image_index(name).images
        region_width = images.open().shape[2] if isinstance(images, FeatureRows) else 0
        (directory / "bytes").write_text(str(call(partial(_measure_weights, job, region_width))))

    key = compute_digest(
        job.record.family,
        job.model,
        job.train.freeze,
        job.initial_weights is None,
        _count_identities(job),
    )
    try:
        return int((get_or_build_entry("weight-sizes", key, write_size) / "bytes").read_text())
    except Exception, SystemExit:
        # A model that cannot be built is one failed trial, which must not stop the others.
        return 0


def get_size_key(job: Job) -> str:
    """Return a key that is shared by trials whose weights are assumed to have the same size."""
    return compute_digest(job.record.variant, job.record.dataset, job.record.code)


def estimate_store_bytes(sizes: list[int], concurrency: int) -> int:
    """Return the space for weights of `sizes`, with the checkpoints of `concurrency` running trials."""
    return sum(sizes) + CHECKPOINT_COPIES * sum(sorted(sizes)[-concurrency:])
