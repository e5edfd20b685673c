"""Timings of the comparison and store maintenance commands, at 24 and 240 trials."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from support import suites
from support.results import make_query_results, save_finished_result

from .timing import Timing, time_command

_QUERY_COUNT = 19_848
"""The query count of ICFG-PEDES, the largest test split in person search."""
_TABLES = {
    "main": {"metrics": ["R@1", "R@5", "R@10", "mAP", "mINP"]},
    "short": {"metrics": ["mAP"], "rows": ["Baseline", "DEAAN"]},
}


def _populate_store(suite: Path, store: str) -> str:
    """Store a synthetic result for every trial of `suite`, and return the last trial's id."""
    rng = np.random.default_rng(0)
    plan = suites.plan_suite(suite, store=store)
    plan.store.create()
    for trial in plan.trials:
        queries = make_query_results(rng.random(_QUERY_COUNT) < 0.6, per_identity=20)
        save_finished_result(plan.store, trial.record, queries)
    return trial.record.trial


def benchmark_upkeep() -> Iterator[Timing]:
    ablation = str(suites.SUITES / "ablation.yaml")
    for seed_count in (3, 30):
        title_suffix = f", {8 * seed_count} trials"
        suite = suites.write_suite(extends=ablation, seeds=list(range(seed_count)), tables=_TABLES)
        trial = _populate_store(suite, "runs")
        rows = ("Baseline", "DEAAN")
        yield time_command("report with tables" + title_suffix, "report", suite)
        yield time_command("compare" + title_suffix, "compare", *rows)
        yield time_command("compare --suite" + title_suffix, "compare", *rows, "--suite", suite)
        yield time_command("merge" + title_suffix, "merge", "runs", "--store", "merged")
        yield time_command("merge, again" + title_suffix, "merge", "runs", "--store", "merged")
        yield time_command("delete" + title_suffix, "delete", trial, "--yes", "--store", "merged")
        yield time_command(
            "accept, with nothing to accept" + title_suffix, "accept", suite, "--yes"
        )
        adaptive_suite = suites.write_suite(
            "growing.yaml", extends=ablation, seeds={"min": 3, "max": seed_count + 1}
        )
        yield time_command("plan with seeds as needed" + title_suffix, "plan", adaptive_suite)
        for directory in ("runs", "merged", "reports"):
            shutil.rmtree(directory)
    yield time_command("show deaan --parameters", "show", "deaan", "--parameters")
    largest = ("--set", "model.clip=ViT-bigG-14", "--set", "model.image_size=null")
    untrained = ("--set", "model.pretrained=false")
    yield time_command(
        "the same of ViT-bigG", "show", "deaan", "--parameters", *largest, *untrained
    )
    yield time_command("doctor", "doctor")
