"""Second-stage scores of candidate pairs. The batches do not depend on the number of ranks."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from harness.model.module import Features, Model
from harness.utils import devices

from .features import (
    CaptionBlock,
    CaptionGroups,
    ImageGroups,
    all_reduce_sum,
    call_pair_scorer,
    get_world_group,
    score_indexed_pairs,
    select_rows,
)
from .scoring import ModelScorer
from .tiles import split_into_groups

ImageReader = Callable[[np.ndarray], np.ndarray]
"""A function from image indices to the stored images."""

_PAIR_BATCH_SIZE = 256
_SHARD_PAIRS = 1 << 16
_IMAGE_BATCH_SIZE = 16
_MAX_CAPTIONS_PER_CALL = 1024


def has_rerank_images(model: Model) -> bool:
    """Return whether `model` defines `encode_rerank_images`, and so takes pairs grouped by image."""
    return type(model).encode_rerank_images is not Model.encode_rerank_images


@torch.no_grad()
def score_candidates(
    scorer: ModelScorer,
    texts: CaptionGroups,
    gallery: ImageGroups,
    read_images: ImageReader,
    captions: np.ndarray,
    images: np.ndarray,
) -> np.ndarray:
    """Return `Model.rerank_pairs` of each pair (`captions[i]`, `images[i]`), on every rank."""
    scores = torch.zeros(len(captions), device=scorer.device)
    batches = (
        _iter_image_batches(scorer, texts.blocks, read_images, captions, images)
        if has_rerank_images(scorer.model)
        else _iter_pair_batches(scorer, texts.blocks, gallery, captions, images)
    )
    with devices.use_precision(scorer.device, "fp32"):
        for pairs, values in batches:
            scores[pairs] = values
    return all_reduce_sum(scores, scorer.device).cpu().numpy()


def _iter_local_groups(count: int, group_size: int) -> Iterator[np.ndarray]:
    """Yield this rank's groups of the indices below `count`."""
    for group in get_world_group().get_local_indices(-(-count // group_size)):
        yield np.arange(group * group_size, min(count, (group + 1) * group_size))


def _iter_pair_batches(
    scorer: ModelScorer,
    blocks: list[CaptionBlock],
    gallery: ImageGroups,
    captions: np.ndarray,
    images: np.ndarray,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the indices and scores of this rank's pairs, from the features in `gallery`."""
    for pairs in _iter_local_groups(len(captions), _SHARD_PAIRS):
        values = score_indexed_pairs(
            scorer.model.rerank_pairs,
            blocks,
            gallery.features,
            torch.tensor(captions[pairs], device=scorer.device),
            torch.tensor(gallery.rows[images[pairs]], device=scorer.device),
            min(_PAIR_BATCH_SIZE, scorer.model.pairs_per_block),
        )
        yield pairs, values


def _iter_image_batches(
    scorer: ModelScorer,
    blocks: list[CaptionBlock],
    read_images: ImageReader,
    captions: np.ndarray,
    images: np.ndarray,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the indices and scores of this rank's pairs, with each image's captions in one call.

    An image is encoded when its turn comes, so the memory does not grow with the gallery.
    """
    model = scorer.model
    texts = _merge_blocks(blocks)
    distinct_images, counts = np.unique_counts(images)
    image_pairs = np.split(np.argsort(images, kind="stable"), counts.cumsum())
    max_captions = min(_MAX_CAPTIONS_PER_CALL, model.pairs_per_block)
    for group in _iter_local_groups(len(distinct_images), _IMAGE_BATCH_SIZE):
        features = scorer.encode_rerank_block(read_images(distinct_images[group]))
        for row, index in enumerate(group):
            image = select_rows(features, slice(row, row + 1))
            for pairs in split_into_groups(image_pairs[index], max_captions):
                rows = torch.tensor(captions[pairs], device=scorer.device)
                yield pairs, call_pair_scorer(model.rerank_pairs, select_rows(texts, rows), image)


def _merge_blocks(blocks: list[CaptionBlock]) -> Features:
    """Return the features of all `blocks` in caption order, padded with zeros to a common shape."""
    caption_count = sum(len(block.indices) for block in blocks)
    merged = {}
    for name, first in blocks[0].features.items():
        shape = max(block.features[name].shape[1:] for block in blocks)
        merged[name] = first.new_zeros(caption_count, *shape)
        for indices, features in blocks:
            unpadded = merged[name][:, *(slice(size) for size in features[name].shape[1:])]
            unpadded[indices] = features[name]
    return merged
