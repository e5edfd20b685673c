"""Re-evaluation of finished trials that lack a newer metric or the inference cost.

If a suite requests one by name, the stored weights are tested again as a separate trial.
"""

from dataclasses import replace

from harness.fingerprint.ids import assign_trial_id
from harness.store.record import Record, flatten_metrics
from harness.suite.rows import Row
from harness.suite.schema import Suite
from harness.utils.hashing import compute_digest

from .matching import TrialMatcher
from .trials import Trial

_COST = "cost"
_RESULT_FIELDS = {
    *("metrics", "epoch", "weights", "queries", "cost", "inference", "environment", "inputs"),
    *(
        "format",
        "pipeline",
        "state",
        "finished",
        "error",
        "accepted",
        "supersedes",
        "duplicate_of",
        "merge_time",
    ),
}


def add_retests(trials: list[Trial], suite: Suite, matcher: TrialMatcher) -> list[Trial]:
    """Return `trials` with a retest for each result that lacks a metric that `suite` requires."""
    required = {metric for table in suite.tables.values() for metric in table.metrics}
    if _COST in (suite.reports or []):
        required.add(_COST)
    if not required:
        return trials
    result = []
    for trial in trials:
        is_retestable = trial.is_in_tables and isinstance(trial.row, Row)
        if is_retestable and (missing := required - _get_available_metrics(trial.record, required)):
            result += [
                replace(trial, is_in_tables=False),
                _create_retest(trial, sorted(missing), matcher),
            ]
        else:
            result.append(trial)
    return result


def _get_available_metrics(record: Record, required: set[str]) -> set[str]:
    if record.state != "done":
        return required
    measured = record.inference.model_fields_set if record.inference else set()
    # Release 0.2.0 did not count the second stage.
    has_cost = "rerank_flops" in measured if record.config.get("test.rerank") else bool(measured)
    return {*flatten_metrics(record.metrics["test"]), *([_COST] if has_cost else [])}


def _create_retest(trial: Trial, missing_metrics: list[str], matcher: TrialMatcher) -> Trial:
    assert trial.current_code
    original = trial.record
    members = trial.members or (original,)
    planned = Record(
        **{
            name: getattr(original, name)
            for name in Record.model_fields
            if name not in _RESULT_FIELDS
        }
    ).copy_with(
        kind="evaluated" if original.kind == "trained" else original.kind,
        members=[member.trial for member in members],
        member_seeds=[member.seed for member in members],
        member_weights=[member.weights for member in members if member.weights],
        settings=compute_digest(original.settings, missing_metrics),
        code=trial.current_code.code.version,
        retest_of=original.trial,
    )
    planned = assign_trial_id(planned)
    job = trial.job
    if job:
        data = job.data.select_splits(["test"])
        job = replace(job, record=planned, data=data, initial_weights=None, reused_record=None)
    (retest,) = matcher.match_trials(
        [replace(trial, record=planned, job=job, training=None, members=members, parent=None)]
    )
    record = retest.record
    if record.state == "done":  # keep the values that only training produces
        metrics = original.metrics | record.metrics
        record = record.copy_with(metrics=metrics, epoch=original.epoch, cost=original.cost)
    return replace(retest, record=record)
