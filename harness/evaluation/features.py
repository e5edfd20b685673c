"""The encoded features of a split, grouped by the tiles of the score matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from harness.errors import TrialError
from harness.model import distributed
from harness.model.module import Features
from harness.utils import heartbeat

from .ties import find_representatives
from .tiles import ProcessGroup

_HASH_CHUNK_ELEMENTS = 1 << 22
_HASH_BASE = 1_000_003


def get_world_group() -> ProcessGroup:
    """Return the process group of all ranks of this trial."""
    return ProcessGroup(
        distributed.get_rank(), distributed.get_world_size(), distributed.all_gather_object
    )


def all_reduce_sum(tensor: Tensor, device: torch.device) -> Tensor:
    """Sum `tensor` over all ranks in place, in chunks on `device`, and return it.

    Each rank must have filled in its own entries and left the others at zero.
    """
    if distributed.get_world_size() > 1:
        for chunk in tensor.view(-1).split(1 << 26):
            total = chunk.to(device)
            dist.all_reduce(total)
            chunk.copy_(total)
    return tensor


def concatenate_features(parts: list[Features], device: torch.device) -> Features:
    return {name: torch.cat([part[name].to(device) for part in parts]) for name in parts[0]}


def select_rows(features: Features, rows: Tensor | slice) -> Features:
    return {name: values[rows] for name, values in features.items()}


def count_rows(features: Features) -> int:
    return len(next(iter(features.values())))


def hash_rows(features: Features) -> Tensor:
    """Return an int64 hash [N, 2] of each row of `features`, computed on their device.

    Integer sums are exact in any order, so equal rows have equal hashes in any batch. Zeros that
    pad the second dimension do not change a hash.
    """
    hashes: Tensor | int = 0
    for _, values in sorted(features.items()):
        rows = values.reshape(len(values), -1)
        if rows.is_floating_point():
            rows = (rows.float() + 0).view(torch.int32)  # adding 0 turns -0.0 into 0.0
        multipliers = _make_multipliers(rows.shape[1].bit_length(), rows.device)[:, : rows.shape[1]]
        chunks = rows.split(max(1, _HASH_CHUNK_ELEMENTS // max(1, rows.shape[1])))
        sums = torch.cat([(chunk[:, None].long() * multipliers).sum(2) for chunk in chunks])
        hashes = hashes * _HASH_BASE + sums
    assert isinstance(hashes, Tensor)
    return hashes


@cache
def _make_multipliers(log_count: int, device: torch.device) -> Tensor:
    """Return odd random int64 values [2, 2^log_count], of which a smaller count gives a prefix."""
    values = np.random.PCG64(0).random_raw((1 << log_count, 2)).view(np.int64) | 1
    return torch.tensor(values.T.copy(), device=device)


def find_equal_hashes(hashes: Tensor) -> np.ndarray:
    """Return, for each row of `hashes`, the index of the first equal row."""
    return find_representatives(map(tuple, hashes.tolist()))


class CaptionBlock(NamedTuple):
    """Captions that were encoded together. Different blocks may be padded to different lengths."""

    indices: np.ndarray
    features: Features


@dataclass(frozen=True)
class CaptionGroups:
    """The encoded captions, as a list of blocks for each row of tiles."""

    groups: list[list[CaptionBlock]]
    representatives: np.ndarray
    """For each caption, the index of the first identical one."""

    @classmethod
    def from_blocks(
        cls, groups: list[list[CaptionBlock]], representatives: np.ndarray, max_rows: int
    ) -> CaptionGroups:
        """Merge the blocks of each group that has equal shapes and at most `max_rows` rows.

        One large matrix product is faster than several small ones.
        """
        for blocks in groups:
            indices = np.concatenate([block.indices for block in blocks])
            parts = [block.features for block in blocks]
            shapes = {tuple(values.shape[1:] for values in part.values()) for part in parts}
            if len(shapes) == 1 and len(indices) <= max_rows:
                device = next(iter(parts[0].values())).device
                blocks[:] = [CaptionBlock(indices, concatenate_features(parts, device))]
        return cls(groups, representatives)

    @property
    def indices(self) -> list[np.ndarray]:
        return [np.concatenate([block.indices for block in group]) for group in self.groups]

    @property
    def blocks(self) -> list[CaptionBlock]:
        return [block for group in self.groups for block in group]


@dataclass(frozen=True)
class ImageGroups:
    """The encoded images, with a group of image indices for each column of tiles."""

    indices: list[np.ndarray]
    features: Features
    """The features of all groups, concatenated in order."""

    def get_group_features(self, index: int) -> Features:
        start = index * len(self.indices[0])
        return select_rows(self.features, slice(start, start + len(self.indices[index])))

    @cached_property
    def rows(self) -> np.ndarray:
        """The row of each image in `features`."""
        return np.argsort(np.concatenate(self.indices))

    @cached_property
    def representatives(self) -> np.ndarray:
        """For each image, the index of the first one with the same features."""
        return find_equal_hashes(hash_rows(self.features).cpu()[self.rows])


def call_pair_scorer(
    score: Callable[[Features, Features], Tensor], texts: Features, images: Features
) -> Tensor:
    """Return `score(texts, images)` in fp32. Raise unless it has one value for each of `texts`."""
    heartbeat.send_heartbeat()
    scores = score(texts, images)
    if scores.shape != (count_rows(texts),):
        raise TrialError(
            f"{score.__name__} must return one score for each of {count_rows(texts)} pairs, "
            f"but returned the shape {list(scores.shape)}."
        )
    return scores.float()


@torch.no_grad()
def score_indexed_pairs(
    score: Callable[[Features, Features], Tensor],
    blocks: list[CaptionBlock],
    gallery: Features,
    captions: Tensor,
    images: Tensor,
    batch_size: int,
) -> Tensor:
    """Return the score of each pair (`captions[i]`, `images[i]`), `batch_size` pairs at a time.

    The score is 0 for a caption that is in none of `blocks`.
    """
    device = captions.device
    scores = torch.zeros(len(captions), device=device)
    sorted_captions, pair_order = captions.sort(stable=True)
    for block in blocks:
        caption_indices = torch.tensor(block.indices, device=device)
        starts = torch.searchsorted(sorted_captions, caption_indices)
        counts = torch.searchsorted(sorted_captions, caption_indices, right=True) - starts
        rows = torch.repeat_interleave(counts)
        offsets = torch.arange(len(rows), device=device) - (counts.cumsum(0) - counts)[rows]
        block_pairs = pair_order[starts[rows] + offsets]
        for start in range(0, len(block_pairs), batch_size):
            batch = block_pairs[start : start + batch_size]
            texts = select_rows(block.features, rows[start : start + batch_size])
            scores[batch] = call_pair_scorer(score, texts, select_rows(gallery, images[batch]))
    return scores
