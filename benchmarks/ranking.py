"""Ranking at ICFG-PEDES's size. Each method runs in a fresh process, to isolate its peak memory."""

import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

from harness.evaluation.ranking import rank_queries

from .timing import Timing, time_function

SIZE = 19_848
IDENTITY_COUNT = 1000


def _measure_ranking(method: str) -> tuple[float, float, float]:
    """Return the seconds, the extra peak memory in GiB and the mean average precision of `method`."""
    from harness.doctor.speed.reference import rank_by_full_sort

    rng = np.random.default_rng(0)
    identities = rng.integers(0, IDENTITY_COUNT, SIZE)
    scores = rng.standard_normal((SIZE, SIZE), np.float32)
    initial_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    results = {}
    rank: Any = rank_by_full_sort if method == "reference" else rank_queries
    seconds = time_function(
        lambda: results.update(
            rank(scores.T if method == "columns" else scores, identities, identities)
        )
    )
    return (
        seconds,
        (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss) / 2**20,
        float(results["ap"].mean()),
    )


def benchmark_ranking() -> Iterator[Timing]:
    # A spawned process would inherit this one's peak.
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        rows, columns, reference = pool.map(_measure_ranking, ("rows", "columns", "reference"))
    np.testing.assert_allclose(rows[2], reference[2], rtol=1e-4)
    yield Timing(
        f"Ranking {SIZE:,} x {SIZE:,}, by rows",
        rows[0],
        reference[0],
        f"{rows[1]:.2f} GiB beyond the input, reference {reference[1]:.1f}",
    )
    yield Timing(
        f"Ranking {SIZE:,} x {SIZE:,}, by columns",
        columns[0],
        remark=f"{columns[1]:.2f} GiB beyond the input",
    )
