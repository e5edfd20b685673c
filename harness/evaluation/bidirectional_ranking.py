"""Ranking in both directions with a single pass over the scores.

A column's ranks are counts, which can be accumulated strip by strip once the scores of its matches
are known. Those scores are read first, from the same tiles as in the pass, so that ties are exact.
"""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from .metrics import QueryResults
from .ranking import NO_MATCH, Relevance, compute_ranks, merge_in_query_order, rank_rows
from .tiles import ProcessGroup, Tiles

MAX_COLUMN_MATCHES = 64
"""The maximum number of matches of a column. Above it, recomputing the scores is faster than
counting.
"""

# A chunk of this shape fits in the CPU's cache, and a count over its rows fits in one byte.
_CHUNK_ROWS = 32
_CHUNK_COLUMNS = 4096


def rank_both_directions(
    tiles: Tiles, row_relevance: Relevance, column_relevance: Relevance, process_group: ProcessGroup
) -> tuple[QueryResults, QueryResults]:
    """Return the results for the rows and for the columns of `tiles`.

    `row_relevance` and `column_relevance` must describe the same pairs.
    """
    thresholds = _gather_match_scores(tiles, column_relevance, process_group)
    match_counts = column_relevance.counts[tiles.gallery]
    outranking_counts = np.zeros(thresholds.shape, np.int32)

    def count_columns(strip: np.ndarray, left: int) -> None:
        columns = slice(left, left + _CHUNK_COLUMNS)
        slots = range(match_counts[columns].max())
        for top in range(0, len(strip), _CHUNK_ROWS):
            scores = strip[top : top + _CHUNK_ROWS, columns]
            for slot in slots:
                is_at_least = (scores >= thresholds[slot, columns]).view(np.uint8)
                outranking_counts[slot, columns] += is_at_least.sum(0, dtype=np.uint8)

    def count_strip(strip: np.ndarray, pool: Executor) -> None:
        list(pool.map(partial(count_columns, strip), range(0, strip.shape[1], _CHUNK_COLUMNS)))

    row_results = rank_rows(tiles, row_relevance, process_group=process_group, on_strip=count_strip)
    total = np.sum(process_group.all_gather_object(outranking_counts), axis=0).T
    return row_results, merge_in_query_order(
        [compute_ranks(tiles.gallery, total, column_relevance, len(row_relevance.counts))]
    )


def _gather_match_scores(
    tiles: Tiles, column_relevance: Relevance, process_group: ProcessGroup
) -> np.ndarray:
    """Return the scores [matches, strip columns] of each column's matches, in descending order."""
    sizes = [len(rows) for rows in tiles.rows]
    positions = tiles.T.column_positions
    groups = np.repeat(np.arange(len(sizes)), sizes)[positions]
    offsets = np.concatenate([np.arange(size) for size in sizes])[positions]

    match_scores = np.full(
        (len(tiles.gallery), column_relevance.counts.max()), -np.inf, tiles.dtype
    )
    for group in process_group.get_local_indices(len(tiles.columns)):
        items = tiles.columns[group]
        matches = column_relevance.get_matches(items)
        row_groups = np.where(matches == NO_MATCH, NO_MATCH, groups[matches])
        for row_group in np.unique(row_groups[row_groups != NO_MATCH]):
            columns, slots = np.nonzero(row_groups == row_group)
            tile = tiles.get_tile(row_group, group)
            match_scores[items[columns], slots] = tile[offsets[matches[columns, slots]], columns]
    match_scores = np.max(process_group.all_gather_object(match_scores), axis=0)[tiles.gallery]
    return np.ascontiguousarray(np.sort(match_scores, axis=1)[:, ::-1].T)
