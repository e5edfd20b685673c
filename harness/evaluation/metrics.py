"""Retrieval metrics. Each is a function of the ranks of a query's matches, averaged over queries.

A metric function takes `ranks` [queries, matches], which ascend from 1 and are padded with
infinity, and `relevant_counts` [queries], the number R of matches of each query. It returns a value
in [0, 1] for each query.
"""

from collections.abc import Callable

import numpy as np

from harness.store.record import DIRECTIONS, Metrics

QueryResults = dict[str, np.ndarray]
"""Per-query arrays under keys such as `t2i.rank`: the query's `identity`, the `rank` of its best
match, and its metrics. `t2i.first` is the index of the top-ranked image.
"""


def _compute_precisions(ranks: np.ndarray) -> np.ndarray:
    """Return the precision j / r_j at the j-th match, whose rank is r_j."""
    return np.arange(1, ranks.shape[1] + 1) / ranks


def average_precision(ranks: np.ndarray, relevant_counts: np.ndarray) -> np.ndarray:
    return _compute_precisions(ranks).sum(1) / relevant_counts


def inverse_negative_penalty(ranks: np.ndarray, relevant_counts: np.ndarray) -> np.ndarray:
    """Return the precision at the last match."""
    last = np.isfinite(ranks).sum(1) - 1
    return _compute_precisions(ranks)[np.arange(len(ranks)), last]


def average_precision_at_r(ranks: np.ndarray, relevant_counts: np.ndarray) -> np.ndarray:
    return (
        _compute_precisions(ranks).sum(1, where=ranks <= relevant_counts[:, None]) / relevant_counts
    )


def r_precision(ranks: np.ndarray, relevant_counts: np.ndarray) -> np.ndarray:
    return (ranks <= relevant_counts[:, None]).sum(1) / relevant_counts


FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "mAP": average_precision,
    "mINP": inverse_negative_penalty,
    "mAP@R": average_precision_at_r,
    "R-P": r_precision,
}
_SAME_RUN_DISTANCE = 0.08
"""For CLIP's scores on Flickr8k, a float16 copy is at 0.006 and a bfloat16 copy at 0.05."""
RECALL_CUTOFFS = {"R@1": 1, "R@5": 5, "R@10": 10}
METRICS = (*RECALL_CUTOFFS, *FUNCTIONS)
METRIC_LABELS = [f"{direction} {name}" for direction in DIRECTIONS for name in METRICS] + ["rSum"]
"""The metrics that a table can show. A stored trial lacks those that were added after it ran."""


def _get_query_key(name: str) -> str:
    """Return the key of the per-query values from which the metric `name` is computed."""
    return "rank" if name in RECALL_CUTOFFS else name.removeprefix("m").lower()


def compute_query_metrics(ranks: np.ndarray, relevant_counts: np.ndarray) -> QueryResults:
    """Return the best rank of each query, and its value for each of `FUNCTIONS`."""
    values = {
        _get_query_key(name): function(ranks, relevant_counts)
        for name, function in FUNCTIONS.items()
    }
    return {"rank": ranks[:, 0].astype(np.int32)} | values


def get_query_values(queries: QueryResults, direction: str, name: str) -> np.ndarray:
    """Return each query's value of the metric `name`, in percent."""
    values = queries[f"{direction}.{_get_query_key(name)}"]
    return 100.0 * (values <= RECALL_CUTOFFS[name] if name in RECALL_CUTOFFS else values)


def summarize_queries(queries: QueryResults) -> Metrics:
    """Return the mean of each metric in each direction, and rSum."""
    means = {
        direction: {
            name: float(get_query_values(queries, direction, name).mean())
            for name in METRICS
            if f"{direction}.{_get_query_key(name)}" in queries
        }
        for direction in DIRECTIONS
    }
    return means | {
        "rSum": sum(means[direction][name] for direction in DIRECTIONS for name in RECALL_CUTOFFS)
    }


def have_equal_rankings(left: QueryResults, right: QueryResults) -> bool:
    """Return whether all arrays common to both results are equal, up to rounding."""
    common_keys = left.keys() & right.keys()
    return all(np.allclose(left[key], right[key], rtol=1e-12, atol=0) for key in common_keys)


def is_same_run(left: QueryResults, right: QueryResults) -> bool:
    """Return whether two results differ no more than two roundings of one score matrix do.

    The distance is that of the logarithms of the queries' ranks, relative to their size.
    """
    left_log_ranks, right_log_ranks = (
        np.log(np.concatenate([queries[f"{direction}.rank"] for direction in DIRECTIONS]))
        for queries in (left, right)
    )
    return bool(
        np.abs(left_log_ranks - right_log_ranks).sum() <= _SAME_RUN_DISTANCE * left_log_ranks.sum()
    )
