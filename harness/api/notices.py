"""Notices about a plan that are printed before anything runs."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from harness.data.sampling import count_steps_per_epoch
from harness.planning.plan import Plan
from harness.suite.rows import Row
from harness.utils.console import format_count, format_duration


def iter_notices(plan: Plan, suite: Path | None, assignments: list[str]) -> Iterator[str]:
    """Yield the notices about `plan`. `suite` is its file, or None if it was given as a mapping."""
    yield from plan.expansion.notes
    missing_targets = (
        t.record.target for t in plan.trials if t.is_data_missing and t.record.state == "done"
    )
    for name, root in dict.fromkeys((target.name, target.root) for target in missing_targets):
        yield f"{name} was not found, so these are the results stored for its last copy, {root}."
    yield from plan.get_ambiguity_warnings()
    for trial in plan.get_pending_trials():
        if trial.record.damaged:
            yield f"{trial.record.trial}: {trial.record.error}"
    leaking = (trial.record for trial in plan.get_pending_trials() if trial.record.leaked)
    for variant, dataset, count in dict.fromkeys((r.variant, r.dataset, r.leaked) for r in leaking):
        yield f"{variant} is trained or chosen on {count:,} of the test images of {dataset}."
    yield from dict.fromkeys(_check_training(plan))
    yield from _iter_older_code_notices(plan, suite, assignments)


def _check_training(plan: Plan) -> Iterator[str]:
    """Yield each model's warnings about the settings that it is about to be trained with."""
    for trial in plan.get_representative_trials():
        record = trial.record
        if trial.job and trial.job.is_training and record.state != "done":
            assert isinstance(trial.row, Row)
            config = trial.row.config
            step_count = count_steps_per_epoch(trial.job.data.count_epoch_samples(), config.train)
            for warning in config.model.check_training(config.train, step_count):
                yield f"{record.variant} on {record.dataset}: {warning}"


def _iter_older_code_notices(
    plan: Plan, suite: Path | None, assignments: list[str]
) -> Iterator[str]:
    """Yield the notices about stored results and searches from older code."""
    outdated_records = [
        trial.outdated_record
        for trial in plan.get_pending_trials()
        if trial.outdated_record and trial.training
    ]
    for paths in dict.fromkeys(trial.get_changed_inputs() for trial in plan.get_pending_trials()):
        if paths:
            yield f"Inputs of the model's code have changed: {paths}."
    search_count = sum(search.has_outdated_journal for search in plan.searches)
    if outdated_records:
        costs = [record.cost for record in outdated_records if record.cost]
        gpu_hours = sum(cost.gpu_hours for cost in costs)
        cost_text = format_duration(sum(cost.seconds for cost in costs))
        cost_text += f" ({gpu_hours:,.1f} GPU-hours)" if gpu_hours else ""
        yield (
            f"The code has changed: the store has results from older code for "
            f"{format_count(len(outdated_records), 'trial')} of this suite. Training them again takes about "
            f"{cost_text}, one after another."
        )
    if search_count:
        yield f"The code has changed since the search was made for {format_count(search_count, 'row')}."
    if (outdated_records or search_count) and suite is None:
        yield (
            "If the change does not affect them, accept_old_code=True uses them for one call. "
            "To keep them, save the suite as a file and pass it to `harness accept`."
        )
    elif outdated_records or search_count:
        arguments = [
            "harness",
            "accept",
            str(suite),
            *(w for a in assignments for w in ("--set", a)),
        ]
        yield (
            f"If the change does not affect them, `{shlex.join(arguments)}` shows it and keeps them. "
            "--accept-old-code uses them for one command."
        )
