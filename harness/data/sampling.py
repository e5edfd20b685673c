"""Batch sampling. The order of pairs depends only on the seed and the epoch.

A *sample* is one use of a pair in an epoch. Use k of pair i, counted from 0, is the sample
`i + k * pair_count`, so that a repeated pair is augmented differently each time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.settings import TrainSettings


class SourceSize(NamedTuple):
    pair_count: int
    weight: float = 1.0
    """The mean number of times that an epoch uses each pair."""


def count_epoch_samples(sources: Sequence[SourceSize]) -> int:
    return sum(round(source.pair_count * source.weight) for source in sources)


def count_steps_per_epoch(sample_count: int, train: TrainSettings) -> int:
    return min(sample_count // train.batch_size, train.steps_per_epoch or sample_count)


def _draw_epoch_samples(sources: Sequence[SourceSize], rng: np.random.Generator) -> np.ndarray:
    """Return an epoch's samples. The fractional part of a weight selects a new subset each epoch."""
    total_count = sum(source.pair_count for source in sources)
    parts = []
    offset = 0
    for source in sources:
        pair_count = source.pair_count
        repeat_count, remainder = divmod(count_epoch_samples([source]), pair_count)
        pairs = np.arange(offset, offset + pair_count)
        parts += [pairs + repeat * total_count for repeat in range(repeat_count)]
        if remainder:
            parts.append(rng.choice(pairs, remainder, replace=False) + repeat_count * total_count)
        offset += pair_count
    return np.concatenate(parts)


def sample_epoch_batches(
    identities: np.ndarray,
    train: TrainSettings,
    seed: int,
    epoch: int,
    sources: Sequence[SourceSize] = (),
) -> np.ndarray:
    """Return samples [steps, batch size]. `identities` holds each pair's identity."""
    rng = np.random.default_rng([seed, epoch])
    samples = _draw_epoch_samples(sources or [SourceSize(len(identities))], rng)
    order = samples[rng.permutation(len(samples))]
    if train.sampler == "identity":
        order = _group_by_identity(order, identities[order % len(identities)], train.instances, rng)
    step_count = count_steps_per_epoch(len(samples), train)
    return order[: step_count * train.batch_size].reshape(step_count, train.batch_size)


def _group_by_identity(
    order: np.ndarray, identities: np.ndarray, group_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Reorder the samples `order`, of `identities`, into groups of `group_size` of one identity.

    The groups of each identity are spread evenly over the epoch, and its last one is filled by
    repeating its first samples.
    """
    order = order[np.argsort(identities, kind="stable")]
    _, sample_counts = np.unique(identities, return_counts=True)
    group_counts = -(-sample_counts // group_size)
    owners = np.repeat(np.arange(len(group_counts)), group_counts)
    group_indices = np.arange(len(owners)) - (np.cumsum(group_counts) - group_counts)[owners]
    positions = (group_indices + rng.random(len(group_counts))[owners]) / group_counts[owners]
    offsets = (group_indices[:, None] * group_size + np.arange(group_size)) % sample_counts[
        owners, None
    ]
    groups = order[(np.cumsum(sample_counts) - sample_counts)[owners, None] + offsets]
    return groups[np.argsort(positions)].ravel()


@dataclass(frozen=True)
class RewriteRows:
    """The rewritten captions of a training split, as rows of its tokenized captions."""

    ranges: np.ndarray
    """[pairs, 2]: each pair's first row and end row. They are equal if it has no rewrites."""
    probabilities: np.ndarray

    def select_rows(self, pairs: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the caption row of each of `pairs`, given two uniform `draws` for each."""
        starts, ends = self.ranges[pairs].T
        is_rewritten = (ends > starts) & (draws[:, 0] < self.probabilities[pairs])
        offsets = (draws[:, 1].astype(np.float64) * (ends - starts)).astype(np.int64)
        return np.where(is_rewritten, starts + offsets, pairs)

    def compute_max_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Return the maximum of `lengths` over each pair's own row and its rewrites."""
        max_lengths = lengths[: len(self.ranges)].copy()
        starts, ends = self.ranges.T
        for offset in range(int((ends - starts).max())):
            pairs = np.flatnonzero(starts + offset < ends)
            max_lengths[pairs] = np.maximum(max_lengths[pairs], lengths[starts[pairs] + offset])
        return max_lengths
