"""Postprocessing of a query's scores before ranking. No stage uses other test queries.

A `bank` has a row for each item of the gallery, and a column for each training query.
"""

from collections.abc import Callable

import numpy as np
import torch

from .ranking import Stage, reject_nan_scores
from .tiles import ProcessGroup, Tiles

PairScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function from query indices and item indices to the score of each pair."""

_CHUNK_SCORES = 1 << 22


def _split_rows(scores: np.ndarray) -> list[slice]:
    """Return row slices of `scores` that are small enough to copy."""
    chunk_size = max(1, _CHUNK_SCORES // scores.shape[1])
    return [slice(start, start + chunk_size) for start in range(0, len(scores), chunk_size)]


def _reduce_bank_rows(
    bank: Tiles, reduce: Callable[[np.ndarray], np.ndarray], process_group: ProcessGroup
) -> np.ndarray:
    """Apply `reduce` to the rows of `bank`, and return one value per gallery item on every rank."""
    values = np.zeros(sum(map(len, bank.rows)), np.float32)
    for items, strip in bank.iter_strips(process_group):
        for rows in _split_rows(strip):
            values[items[rows]] = reduce(strip[rows])
    return np.sum(process_group.all_gather_object(values), axis=0)


def make_nnn_stage(
    bank: Tiles, neighbour_count: int, weight: float, process_group: ProcessGroup
) -> Stage:
    """Return the nearest-neighbour normalisation of Chowdhury et al. (EMNLP 2024).

    The new score is s(q, g) - `weight` * the mean of the `neighbour_count` largest s(b, g).
    """
    top_k = min(neighbour_count, len(bank.gallery))

    def compute_top_k_mean(scores: np.ndarray) -> np.ndarray:
        return np.sort(np.partition(scores, -top_k, axis=1)[:, -top_k:]).mean(1)

    bias = weight * _reduce_bank_rows(bank, compute_top_k_mean, process_group)

    def subtract_bias(queries: np.ndarray, gallery: np.ndarray, scores: np.ndarray) -> None:
        scores -= bias[gallery]

    return subtract_bias


def make_querybank_stage(bank: Tiles, scale: float, process_group: ProcessGroup) -> Stage:
    """Return the dynamic inverted softmax of Bogolin et al. (CVPR 2022).

    A hub is an item that some bank query ranks first. A query that ranks a hub first is scored by
    s(q, g) - logsumexp_b(`scale` * s(b, g)) / `scale`, and any other query by s(q, g).
    """
    max_scores = np.full(len(bank.gallery), -np.inf, np.float32)

    def compute_logsumexp(scores: np.ndarray) -> np.ndarray:
        np.maximum(max_scores, scores.max(0), out=max_scores)
        return (scale * torch.from_numpy(scores).double()).logsumexp(1).numpy() / scale

    bias = _reduce_bank_rows(bank, compute_logsumexp, process_group)
    max_scores = np.max(process_group.all_gather_object(max_scores), axis=0)
    is_hub = (
        _reduce_bank_rows(bank, lambda scores: (scores == max_scores).any(1), process_group) > 0
    )

    def subtract_bias(queries: np.ndarray, gallery: np.ndarray, scores: np.ndarray) -> None:
        max_hub_scores = scores.max(1, where=is_hub[gallery], initial=-np.inf)
        is_hub_first = max_hub_scores == scores.max(1)
        np.subtract(scores, bias[gallery], out=scores, where=is_hub_first[:, None])

    return subtract_bias


def _compute_cutoffs(scores: np.ndarray, top_k: int) -> np.ndarray:
    """Return [rows, 1] values that only the `top_k` highest `scores` of each row can exceed."""
    reject_nan_scores(scores)
    if top_k >= scores.shape[1]:
        return np.full((len(scores), 1), -np.inf, np.float32)
    return np.partition(scores, -top_k - 1, axis=1)[:, -top_k - 1, None]


def find_rerank_candidates(
    tiles: Tiles, stages: list[Stage], top_k: int, process_group: ProcessGroup
) -> np.ndarray:
    """Return the [2, pairs] queries and items that `make_rerank_stage` scores after `stages`."""
    pairs = []
    for queries, strip in tiles.iter_strips(process_group):
        for stage in stages:
            stage(queries, tiles.gallery, strip)
        for rows in _split_rows(strip):
            chunk_rows, columns = np.nonzero(strip[rows] > _compute_cutoffs(strip[rows], top_k))
            pairs.append(np.stack([queries[rows][chunk_rows], tiles.gallery[columns]]))
    return np.concatenate(process_group.all_gather_list(pairs), axis=1)


def make_rerank_stage(score: PairScorer, top_k: int) -> Stage:
    """Return a stage that reorders each query's `top_k` items by `score`, ahead of all other items.

    Items that tie across the cutoff are all excluded, so that the gallery's order does not matter.
    """

    def rerank_top_k(queries: np.ndarray, gallery: np.ndarray, scores: np.ndarray) -> None:
        for rows in _split_rows(scores):
            chunk = scores[rows]
            cutoff = _compute_cutoffs(chunk, top_k)
            chunk_rows, columns = np.nonzero(chunk > cutoff)
            rerank_scores = score(queries[rows][chunk_rows], gallery[columns])
            reject_nan_scores(rerank_scores)
            dense_ranks = np.unique_inverse(rerank_scores).inverse_indices
            chunk[chunk_rows, columns] = cutoff[chunk_rows, 0].clip(min=1) * (2 + dense_ranks)

    return rerank_top_k
