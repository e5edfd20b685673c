"""A score matrix as lazily computed tiles, so that it never has to fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

MAX_IN_MEMORY_SCORES = 1 << 27
"""The maximum size of an in-memory matrix: 512 MiB of scores, enough for COCO's 5K test split."""

_STRIP_SCORES = 1 << 26
_MAX_TILE_SIZE = 1024
_IN_MEMORY_TILE_SIZE = 256  # a transposed tile must fit the CPU's cache


def _gather_single_process(value: Any) -> list[Any]:
    return [value]


@dataclass(frozen=True)
class ProcessGroup:
    """The processes over which a ranking is sharded. The result does not depend on their number."""

    rank: int = 0
    size: int = 1
    all_gather_object: Callable[[Any], list[Any]] = _gather_single_process

    def get_local_indices(self, count: int) -> range:
        """Return the indices below `count` that are assigned to this rank."""
        return range(self.rank, count, self.size)

    def all_gather_list[T](self, local_items: list[T]) -> list[T]:
        """Concatenate the `local_items` of all ranks."""
        return [item for items in self.all_gather_object(local_items) for item in items]


SINGLE_PROCESS = ProcessGroup()


def split_into_groups(indices: np.ndarray, group_size: int) -> list[np.ndarray]:
    """Split `indices` into consecutive groups of at most `group_size`."""
    return np.split(indices, range(group_size, len(indices), group_size))


def fits_in_memory(row_count: int, column_count: int) -> bool:
    """Return whether a matrix of this shape is small enough to keep in memory."""
    return row_count * column_count <= MAX_IN_MEMORY_SCORES


def choose_tile_size(row_length: int) -> int:
    """Return the number of rows per tile, for rows of `row_length` scores."""
    return max(1, min(_MAX_TILE_SIZE, _STRIP_SCORES // row_length))


def group_by_identity(identities: np.ndarray, group_size: int) -> list[np.ndarray]:
    """Return groups of indices sorted by identity, so that all matches fall into few tiles."""
    return split_into_groups(np.argsort(identities, kind="stable"), group_size)


@dataclass(frozen=True)
class Tiles:
    """A tiled score matrix.

    `get_tile(i, j)` returns the scores of `rows[i]` against `columns[j]`, and is deterministic.
    """

    rows: list[np.ndarray]
    columns: list[np.ndarray]
    get_tile: Callable[[int, int], np.ndarray]
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009 (a dtype is immutable)

    @classmethod
    def from_matrix(cls, scores: ScoreMatrix, tile_size: int = _IN_MEMORY_TILE_SIZE) -> Tiles:
        """Return `scores` as tiles. An array is split into views of `tile_size` rows and columns."""
        if isinstance(scores, Tiles):
            return scores
        rows, columns = (split_into_groups(np.arange(count), tile_size) for count in scores.shape)

        def get_tile(row: int, column: int) -> np.ndarray:
            return scores[
                row * tile_size : (row + 1) * tile_size,
                column * tile_size : (column + 1) * tile_size,
            ]

        return cls(rows, columns, get_tile, np.result_type(scores.dtype, np.float32))

    @property
    def T(self) -> Tiles:
        return Tiles(self.columns, self.rows, lambda i, j: self.get_tile(j, i).T, self.dtype)

    @cached_property
    def gallery(self) -> np.ndarray:
        """The item in each column of a strip."""
        return np.concatenate(self.columns)

    @cached_property
    def column_positions(self) -> np.ndarray:
        """Each item's column in a strip."""
        return np.argsort(self.gallery)

    def iter_strips(
        self, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield this rank's row groups, each with its scores against the whole gallery.

        The scores are in a buffer that the next iteration overwrites.
        """
        buffer = np.empty((max(map(len, self.rows)), len(self.gallery)), self.dtype)
        for row in process_group.get_local_indices(len(self.rows)):
            strip = buffer[: len(self.rows[row])]
            left = 0
            for column, items in enumerate(self.columns):
                strip[:, left : left + len(items)] = self.get_tile(row, column)
                left += len(items)
            yield self.rows[row], strip


ScoreMatrix = np.ndarray | Tiles
"""An array if the matrix is small or on disk, and otherwise tiles that are computed on demand."""


def average_matrices(matrices: Iterable[ScoreMatrix]) -> ScoreMatrix:
    """Return the mean of `matrices`, which are all arrays or all identically tiled.

    The first array is overwritten.
    """
    remaining = iter(matrices)
    first = next(remaining)
    if isinstance(first, Tiles):
        parts = [first, *map(Tiles.from_matrix, remaining)]

        def compute_tile(row: int, column: int) -> np.ndarray:
            return np.mean([part.get_tile(row, column) for part in parts], axis=0)

        return first if len(parts) == 1 else Tiles(first.rows, first.columns, compute_tile)
    count = 1
    for scores in remaining:
        first += scores
        count += 1
    first /= count
    return first
