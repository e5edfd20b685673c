"""Helpers that fill a store with synthetic results for report tests."""

import numpy as np

from harness.evaluation.metrics import summarize_queries
from harness.store.record import Cost

from . import suites


def make_query_results(t2i, i2t=None, count=200, per_identity=2):
    """Return per-query results. `t2i` and `i2t` are R@1 percentages or arrays of hits."""
    queries = {}
    for direction, hits in (("t2i", t2i), ("i2t", t2i if i2t is None else i2t)):
        if np.isscalar(hits):
            hits = np.arange(count) < round(hits * count / 100)
        rank = np.where(hits, 1, 2 + np.arange(len(hits)) % 12).astype(np.int32)
        identity = (np.arange(len(hits)) // per_identity).astype(np.int32)
        queries |= {
            f"{direction}.rank": rank,
            f"{direction}.ap": 1 / rank,
            f"{direction}.inp": 1 / rank,
            f"{direction}.identity": identity,
        }
    return queries


def save_finished_result(store, record, queries, val=None, **changes):
    metrics = {"test": summarize_queries(queries), "val": summarize_queries(val or queries)}
    cost = Cost(seconds=90, gpu_hours=0.5, peak_memory_bytes=2**31, parameters=1_500_000)
    done = record.copy_with(
        state="done", metrics=metrics, cost=cost, selection="by decree", **changes
    )
    store.save_queries(done, queries)
    store.save_record(done)
    return done


def fill_store(plan, score):
    """Store a result for each trial. `score` maps a record to its R@1, or to None to skip it."""
    plan.store.create()
    for trial in plan.get_unique_trials():
        if (value := score(trial.record)) is not None:
            save_finished_result(
                plan.store,
                trial.record,
                value if isinstance(value, dict) else make_query_results(value),
            )


def write_people_suite(name="suite.yaml", **keys):
    """Write a person search suite for synthetic results."""
    base = {
        "model": "deaan",
        "datasets": "toy-pedes",
        "seeds": [0, 1, 2],
        "settings": suites.SMALL_SPLIT_SIZES,
    }
    return suites.write_suite(name, **base | keys)
