"""The ranking and the selection of queries, which the figures of both directions share."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.inference.gallery import Gallery

_SAMPLE_SIZE = 2000


def sort_by_score(scores: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Return the indices of `scores`, best first. As in the metrics, a match loses a tie."""
    return np.lexsort((matches, -scores))


def select_queries(
    galleries: Sequence[Gallery],
    candidates: np.ndarray,
    count: int,
    compute_ranks: Callable[[Gallery, np.ndarray], np.ndarray],
) -> list[int]:
    """Return up to `count` evenly spaced `candidates`.

    With several `galleries`, return those on which the first model outranks the others by the
    largest factor, and as many on which they outrank it. `compute_ranks` returns the rank of the
    first match of each candidate that it is given.
    """
    sample_size = _SAMPLE_SIZE if galleries[1:] else count
    sample = candidates[np.unique(np.linspace(0, len(candidates) - 1, sample_size).astype(int))]
    if galleries[1:]:
        first, *others = (np.log(compute_ranks(gallery, sample)) for gallery in galleries)
        order = np.argsort(first - np.mean(others, axis=0), kind="stable")
        sample = sample[np.unique([*order[: count // 2], *order[-count // 2 :]])]
    return sample.tolist()
