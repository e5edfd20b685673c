"""Equal scores for identical captions, and for identical images.

A matrix product rounds an entry differently by its position in the matrix. So identical items are
found first, and each gets a copy of the scores of its representative: the first identical item.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from .tiles import Tiles, split_into_groups


class _Group(NamedTuple):
    items: np.ndarray
    source: int
    """The index of the original group that holds the representatives of `items`."""
    offsets: np.ndarray | None
    """The indices of the representatives in that group, or None if the group is unchanged."""


def find_representatives(keys: Iterable[Hashable]) -> np.ndarray:
    """Return, for each of `keys`, the index of the first equal key."""
    first_indices: dict[Hashable, int] = {}
    return np.array(
        [first_indices.setdefault(key, index) for index, key in enumerate(keys)], np.int64
    )


def find_duplicates(representatives: np.ndarray) -> np.ndarray:
    """Return the indices of the items that are not their own representative."""
    return np.flatnonzero(representatives != np.arange(len(representatives)))


def tie_matrix(scores: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Copy, in place, the scores of the representatives `rows` and `columns` to their duplicates."""
    for matrix, representatives in ((scores, rows), (scores.T, columns)):
        duplicates = find_duplicates(representatives)
        matrix[duplicates] = matrix[representatives[duplicates]]
    return scores


def tie_tiles(tiles: Tiles, rows: np.ndarray, columns: np.ndarray) -> Tiles:
    """Return `tiles` with each duplicate moved to the group of its representative, and tied to it.

    `rows` and `columns` hold each item's representative.
    """
    row_groups = _regroup_by_representative(tiles.rows, rows)
    column_groups = _regroup_by_representative(tiles.columns, columns)

    def get_tile(row: int, column: int) -> np.ndarray:
        row_group = row_groups[row]
        column_group = column_groups[column]
        scores = tiles.get_tile(row_group.source, column_group.source)
        for axis, offsets in enumerate((row_group.offsets, column_group.offsets)):
            if offsets is not None:
                scores = scores.take(offsets, axis)
        return scores

    return Tiles(
        [group.items for group in row_groups],
        [group.items for group in column_groups],
        get_tile,
        tiles.dtype,
    )


def _regroup_by_representative(
    groups: list[np.ndarray], representatives: np.ndarray
) -> list[_Group]:
    """Return groups that each read from one of `groups`, and are at most twice the largest's size."""
    order = np.concatenate(groups)
    positions = np.argsort(order)[representatives[order]]
    starts = np.cumsum([0, *map(len, groups)])
    sources = np.searchsorted(starts, positions, side="right") - 1
    by_source = np.split(np.argsort(sources, kind="stable"), np.bincount(sources).cumsum()[:-1])
    max_size = 2 * max(map(len, groups))
    regrouped = []
    for source, members in enumerate(by_source):
        for part in split_into_groups(members, max_size) if len(members) else []:
            offsets = positions[part] - starts[source]
            is_unchanged = np.array_equal(offsets, np.arange(len(groups[source])))
            regrouped.append(_Group(order[part], source, None if is_unchanged else offsets))
    return regrouped
