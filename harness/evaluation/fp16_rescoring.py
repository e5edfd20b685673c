"""Selective fp32 rescoring, so that an fp16 score matrix ranks as the exact matrix does."""

from collections.abc import Callable

import torch
from torch import Tensor

ExactScorer = Callable[[Tensor, Tensor], Tensor]
"""A function from the row and column indices of pairs to their fp32 scores."""

_MAX_RESCORED_FRACTION = 0.2  # above this, one exact pass over the matrix is faster
_BLOCK_SCORES = 1 << 24


def rescore_near_ties(scores: Tensor, matches: Tensor, score_exactly: ExactScorer) -> bool:
    """Replace in place each of `scores` that could change a match's rank in its row or column.

    `score_exactly` is applied to the `matches`, and to every score within a margin of a match or of
    its row's maximum. The margin is four times the largest observed error, and grows if a rescored
    pair's error exceeds half of it.

    Return False if too many pairs need rescoring, as after a collapse. `scores` is then invalid.
    """
    rows, columns = matches.nonzero().unbind(1)
    # Errors are measured on the matches, and on as many other pairs.
    pending = matches | matches.roll(matches.shape[1] // 2, 1) | ~scores.isfinite()
    rescored = torch.zeros_like(matches)
    margin = 0.0
    while pending_count := int(pending.count_nonzero()):
        if pending_count > _MAX_RESCORED_FRACTION * scores.numel():
            return False
        pairs = pending.nonzero(as_tuple=True)
        values = score_exactly(*pairs)
        error = float((scores[pairs] - values).abs().nan_to_num(0, 0).max())
        scores[pairs] = values
        rescored = rescored | pending
        if margin and 2 * error <= margin:
            break
        margin = 4 * error
        within_margin = (
            _mask_within_margin(scores, rows, columns, margin)
            | _mask_within_margin(scores.T, columns, rows, margin).T
        )
        within_margin |= scores >= scores.amax(1, keepdim=True) - margin
        pending = within_margin & ~rescored
    return True


def _mask_within_margin(scores: Tensor, rows: Tensor, columns: Tensor, margin: float) -> Tensor:
    """Return a mask of the scores within `margin` of an entry (`rows`, `columns`) of the same row."""
    mask = torch.zeros_like(scores, dtype=torch.bool)
    chunk_size = max(1, _BLOCK_SCORES // scores.shape[1])
    for chunk_rows, chunk_columns in zip(
        rows.split(chunk_size), columns.split(chunk_size), strict=True
    ):
        distances = (scores[chunk_rows] - scores[chunk_rows, chunk_columns, None]).abs()
        entry_indices, column_indices = (distances <= margin).nonzero().unbind(1)
        mask[chunk_rows[entry_indices], column_indices] = True
    return mask
