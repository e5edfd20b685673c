"""Descriptions of a plan: its trials, and the time and space that they need."""

import operator
from collections import Counter
from contextlib import closing
from statistics import mean
from typing import Any

from harness.fingerprint.matching import MatchKind
from harness.planning.plan import Plan
from harness.planning.retention import create_restore_jobs
from harness.reporting.tables.trials import describe_trial
from harness.utils.console import format_bytes, format_count, format_duration


def describe_trials(suite_plan: Plan) -> list[dict[str, Any]]:
    """Return the JSON description of each trial of `suite_plan`."""
    return [
        describe_trial(trial.record, suite_plan.store, trial.is_outdated)
        | {
            "swept": trial.swept_values,
            "data_missing": trial.is_data_missing,
            "waits_for": [record.trial for record in trial.waits_for],
            "accepted": trial.match_kind is MatchKind.ACCEPTED,
            "older": trial.outdated_record.trial if trial.outdated_record else None,
        }
        for trial in suite_plan.get_labelled_trials()
    ]


def summarize_plan(suite_plan: Plan) -> list[str]:
    """Return lines on the number of trials in each state, and the estimated training time."""
    states = Counter(trial.record.state for trial in suite_plan.get_unique_trials())
    counts = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
    lines = [f"{format_count(states.total(), 'distinct trial')}: {counts}."] if states else []
    lines += [
        f"Search for {search.row.variant} on {search.row.data.label}: "
        f"{len(search.journal.search_trials)} of {search.spec.trials or 'any number of'} search trials run, "
        f"then {format_count(search.spec.finalists, 'finalist')} on every seed."
        for search in suite_plan.searches
        if not search.is_finished
    ]
    if suite_plan.get_pending_trials() and (
        optional_ids := {trial.record.trial for trial in suite_plan.reserve_trials}
    ):
        lines.append(
            f"While verdicts are inconclusive, up to {format_count(len(optional_ids), 'more trial')} will follow."
        )
    if retrain_count := len(create_restore_jobs(suite_plan)):
        lines.append(
            f"To train again, as weights are damaged or needed: {format_count(retrain_count, 'trial')}."
        )
    if evaluation_count := sum(
        bool(trial.job and trial.job.reused_record) for trial in suite_plan.get_pending_trials()
    ):
        lines.append(
            f"To test from stored weights, without training: {format_count(evaluation_count, 'trial')}."
        )
    if child_count := sum(bool(t.parent and t.waits_for) for t in suite_plan.get_pending_trials()):
        lines.append(
            "To start from another variant's weights, which will decide their ids: "
            f"{format_count(child_count, 'trial')}."
        )
    return lines + _estimate_time(suite_plan)


def _estimate_time(suite_plan: Plan) -> list[str]:
    """Estimate the time from finished trials of the same model and data, scaled by epochs."""
    waiting = [
        t.record
        for t in suite_plan.get_pending_trials()
        if t.training and not (t.job and t.job.reused_record)
    ]
    if not waiting:
        return []
    epoch_seconds: dict[tuple[str, str], list[float]] = {}
    for record in suite_plan.matcher.finder.records_newest_first:
        if record.kind == "trained" and record.cost:
            seconds = record.cost.seconds / max(1, record.config["train.epochs"])
            epoch_seconds.setdefault((record.family, record.data), []).append(seconds)
    means = {key: mean(samples) for key, samples in epoch_seconds.items()}
    estimates = [
        means[record.family, record.data] * max(1, record.config["train.epochs"])
        for record in waiting
        if (record.family, record.data) in means
    ]
    if not estimates:
        return ["The time can be estimated once a trial of this model has finished on this data."]
    return [
        f"Judging by finished trials, {len(estimates):,} of the {len(waiting):,} to train will take about "
        f"{format_duration(sum(estimates))} one after another."
    ]


def describe_space(suite_plan: Plan) -> list[str]:
    """Return lines on the cache and store space that the unfinished trials need."""
    from harness.planning import space
    from harness.sweep.debug import is_debugger_attached
    from harness.worker.calls import IsolatedCaller
    from harness.worker.fork_client import NO_GPU_VARIABLES

    jobs = [trial.job for trial in suite_plan.get_pending_trials() if trial.job]
    jobs += [
        job
        for s in suite_plan.searches
        if not s.is_finished and s.first_trial.job
        for job in s.create_placeholder_jobs()
    ]
    if not jobs:
        return []
    cache = space.estimate_cache_space(suite_plan, jobs)
    lines = [f"Cache: up to {format_bytes(cache.byte_count)} on each machine."]
    if cache.compressed_splits:
        lines[0] += f" Decoded on the fly: {', '.join(cache.compressed_splits)}."
    stall_seconds = suite_plan.expansion.suite.resources.stall_seconds
    training_jobs = [job for job in jobs if job.is_training]
    with closing(
        IsolatedCaller(stall_seconds, NO_GPU_VARIABLES | {"HF_HUB_OFFLINE": "1"})
    ) as isolated:
        call = operator.call if is_debugger_attached() else isolated
        jobs_by_key = {space.get_size_key(job): job for job in training_jobs}
        size_by_key = {
            key: space.estimate_weights_bytes(job, call) for key, job in jobs_by_key.items()
        }
    sizes = [size_by_key[space.get_size_key(job)] for job in training_jobs]
    if any(sizes):
        lines.append(
            f"Store: about {format_bytes(sum(sizes))} of weights, and up to "
            f"{format_bytes(space.CHECKPOINT_COPIES * max(sizes))} of checkpoints for each running trial."
        )
    if unknown_count := sizes.count(0):
        lines.append(
            f"Store: the size of {format_count(unknown_count, 'trial')} is unknown, since their model "
            "cannot be built yet. `harness run` checks it before training."
        )
    return lines
