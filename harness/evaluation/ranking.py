"""Computation of the ranks of each query's matches.

A match ranks behind every non-match with an equal score, so the gallery's order never matters.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.errors import TrialError
from harness.utils.machine import get_cpu_count

from .metrics import QueryResults, compute_query_metrics
from .tiles import SINGLE_PROCESS, ProcessGroup, Tiles

NO_MATCH = -1
"""The padding value for a query that has fewer matches than others."""


@dataclass(frozen=True)
class Relevance:
    """The matches of each query: query q matches `items[starts[q] : starts[q] + counts[q]]`.

    A query without matches is not evaluated.
    """

    items: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    relevant_counts: np.ndarray
    """The number of matches of each query, including those that are not in the gallery."""

    @classmethod
    def from_identities(cls, queries: np.ndarray, gallery: np.ndarray) -> Relevance:
        order = np.argsort(gallery, kind="stable")
        starts = np.searchsorted(gallery[order], queries, "left")
        counts = np.searchsorted(gallery[order], queries, "right") - starts
        return cls(order, starts, counts, counts)

    @classmethod
    def from_lists(
        cls, matches: Sequence[Sequence[int]], relevant_counts: Sequence[int]
    ) -> Relevance:
        counts = np.array([len(query_matches) for query_matches in matches])
        items = np.array([item for query_matches in matches for item in query_matches], np.int64)
        return cls(items, np.cumsum(counts) - counts, counts, np.array(relevant_counts))

    @property
    def evaluated_queries(self) -> np.ndarray:
        """The indices of the queries that have a match."""
        return np.flatnonzero(self.counts)

    def get_matches(self, queries: np.ndarray) -> np.ndarray:
        """Return the matches [queries, maximum match count] of `queries`, padded with `NO_MATCH`."""
        counts = self.counts[queries, None]
        slots = np.arange(max(1, counts.max()))
        items = self.items.take(self.starts[queries, None] + slots, mode="clip")
        return np.where(slots < counts, items, NO_MATCH)


Judgments = dict[str, Relevance]
"""The relevance in each direction, for a protocol that does not match by identity."""


Stage = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
"""A function (queries, gallery, scores) that modifies the queries' scores against a gallery in
place.
"""

_CHUNK_SCORES = 1 << 21
_CACHED_SCORES = 1 << 18
_MAX_MATCHES_FOR_PASSES = 8  # above this, sorting a row is faster than one pass per match


class RankedQueries(NamedTuple):
    queries: np.ndarray
    values: QueryResults


def compute_ranks(
    queries: np.ndarray, outranking_counts: np.ndarray, relevance: Relevance, gallery_size: int
) -> RankedQueries:
    """Return the results of the `queries` that have a match.

    `outranking_counts` [queries, matches] is the number of non-matches that score at least as high
    as each match of a query, best match first.
    """
    counts = relevance.counts[queries, None]
    match_positions = np.arange(1, outranking_counts.shape[1] + 1)
    # Matches are masked with minus infinity, so a match with that score has counted them too.
    ranks = np.where(
        match_positions <= counts,
        match_positions + np.minimum(outranking_counts, gallery_size - counts),
        np.inf,
    )
    has_match = counts[:, 0] > 0
    return RankedQueries(
        queries[has_match],
        compute_query_metrics(ranks[has_match], relevance.relevant_counts[queries[has_match]]),
    )


def merge_in_query_order(parts: list[RankedQueries]) -> QueryResults:
    """Concatenate the results of `parts`, sorted by query index."""
    order = np.argsort(np.concatenate([part.queries for part in parts]))
    names = parts[0].values
    return {name: np.concatenate([part.values[name] for part in parts])[order] for name in names}


def create_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(8, get_cpu_count()))


def rank_rows(
    tiles: Tiles,
    relevance: Relevance,
    stages: Sequence[Stage] = (),
    process_group: ProcessGroup = SINGLE_PROCESS,
    on_strip: Callable[[np.ndarray, Executor], None] | None = None,
) -> QueryResults:
    """Return the results for each row of `tiles` that has a match.

    `on_strip` is called with each strip, after the scores of its matches are set to minus infinity.
    """
    parts: list[RankedQueries] = []
    chunk_size = max(1, _CHUNK_SCORES // len(tiles.gallery))
    with create_thread_pool() as pool:
        for queries, strip in tiles.iter_strips(process_group):
            for stage in stages:
                stage(queries, tiles.gallery, strip)
            futures = [
                pool.submit(
                    _rank_chunk,
                    queries[start : start + chunk_size],
                    strip[start : start + chunk_size],
                    tiles,
                    relevance,
                )
                for start in range(0, len(queries), chunk_size)
            ]
            parts += [future.result() for future in futures]
            if on_strip:
                on_strip(strip, pool)
    return merge_in_query_order(process_group.all_gather_list(parts))


def rank_queries(
    scores: np.ndarray, queries: np.ndarray, gallery: np.ndarray, tile_size: int | None = None
) -> QueryResults:
    """Rank an in-memory matrix. `queries` and `gallery` are the identities of its rows and columns."""
    tiles = Tiles.from_matrix(scores, tile_size) if tile_size else Tiles.from_matrix(scores)
    results = rank_rows(tiles, Relevance.from_identities(queries, gallery))
    del results["first"]
    return results


def reject_nan_scores(scores: np.ndarray) -> None:
    if np.isnan(scores).any():
        raise TrialError("Some scores are NaN.")


def _rank_chunk(
    queries: np.ndarray, scores: np.ndarray, tiles: Tiles, relevance: Relevance
) -> RankedQueries:
    """Rank a chunk of rows. The matches in `scores` are overwritten with minus infinity."""
    matches = relevance.get_matches(queries)
    rows, slots = np.nonzero(matches != NO_MATCH)
    columns = tiles.column_positions[matches[rows, slots]]
    match_scores = np.full(matches.shape, -np.inf, scores.dtype)
    match_scores[rows, slots] = scores[rows, columns]
    scores[rows, columns] = -np.inf

    row_indices = np.arange(len(queries))
    top_negatives = scores.argmax(1)  # the index of a NaN, if any
    top_negative_scores = scores[row_indices, top_negatives]
    reject_nan_scores(match_scores)
    reject_nan_scores(top_negative_scores)
    is_match_first = match_scores.max(1) > top_negative_scores
    top_items = np.where(
        is_match_first, matches[row_indices, match_scores.argmax(1)], tiles.gallery[top_negatives]
    )

    descending = np.sort(match_scores, axis=1)[:, ::-1]
    count_outranking = (
        _count_in_passes if match_scores.shape[1] <= _MAX_MATCHES_FOR_PASSES else _count_by_sorting
    )
    result = compute_ranks(
        queries, count_outranking(scores, descending), relevance, scores.shape[1]
    )
    result.values["first"] = top_items[relevance.counts[queries] > 0].astype(np.int32)
    return result


def _count_in_passes(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return, for each of a row's `thresholds`, the number of its scores that are at least as high."""
    counts = np.empty(thresholds.shape, np.int64)
    chunk_size = max(1, _CACHED_SCORES // scores.shape[1])
    for start in range(0, len(scores), chunk_size):
        rows = slice(start, start + chunk_size)
        for slot in range(thresholds.shape[1]):
            bits = np.packbits(scores[rows] >= thresholds[rows, slot, None], axis=1)
            counts[rows, slot] = np.bitwise_count(bits).sum(1, dtype=np.uint32)
    return counts


def _count_by_sorting(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    # Sorting values alone is vectorised, and several times faster than argsort.
    pairs = zip(np.sort(scores, axis=1), thresholds, strict=True)
    return scores.shape[1] - np.array(
        [row.searchsorted(row_thresholds) for row, row_thresholds in pairs]
    )
