"""Retention and restoration of the weights that a plan needs, and patches to older records."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.errors import InvalidInputError
from harness.fingerprint.code.archive import archive_code
from harness.fingerprint.matching import MatchKind, allocate_id, match_training
from harness.store.maintenance import delete_trials
from harness.store.record import Acceptance, Inputs, Record, RecordPatch, get_timestamp
from harness.store.store import WEIGHTS_FILE, Store, WeightsProblem
from harness.suite.layers import LocatedValue
from harness.suite.rows import DatasetReference, Row
from harness.suite.schema import DatasetEntry
from harness.suite.yaml_document import SourceLocation
from harness.train.job import Job

from .initial_weights import get_weights_trial_id
from .plan import Plan
from .trials import Trial


def get_required_trial_ids(plan: Plan) -> set[str]:
    """Return the ids of all trials whose weights the suite needs, now or once accepted or finished."""
    candidates = [row for search in plan.searches for row in search.get_candidates()]
    trials = plan.get_representative_trials() + plan.reserve_trials + plan.plan_training(candidates)
    return {trial_id for trial in trials for trial_id in _iter_referenced_ids(trial, plan)}


def _iter_referenced_ids(trial: Trial, plan: Plan) -> Iterator[str]:
    reuse = trial.job.reused_record if trial.job else None
    for record in filter(None, (trial.record, trial.planned_record, trial.outdated_record, reuse)):
        yield from filter(None, (record.trial, record.start, *record.members))
    if isinstance(trial.row, Row):
        model = trial.row.config.model
        for name in model.file_names():
            path = trial.row.flat_values[f"model.{name}"]
            if (
                path
                and Path(path).is_absolute()
                and (trial_id := get_weights_trial_id(Path(path), plan.store))
            ):
                yield trial_id


def create_restore_jobs(plan: Plan, all_weights: bool = False) -> list[Job]:
    """Return a job for each finished result whose weights are damaged, or are missing and needed.

    The job runs under a new id, so the finished result is unchanged. See `finish_restoring`.
    """
    store = plan.store
    pending_jobs = [trial.job for trial in plan.get_pending_trials() if trial.job]
    required_ids = {
        name for job in pending_jobs for name in (*job.record.members, job.record.start)
    }
    jobs = []
    for trial in plan.get_unique_trials():
        record = trial.record
        if trial.job and record.state == "done" and record.weights:
            is_needed = all_weights or record.trial in required_ids
            problem = store.check_weights(record, download=is_needed)
            if problem is WeightsProblem.DAMAGED or (problem and is_needed):
                jobs.append((trial.job, record))
    planned_ids = {trial.record.trial for trial in plan.get_unique_trials() if trial.job}
    weight_sources = (job.initial_weights.source for job in pending_jobs if job.initial_weights)
    external_records = {
        s.trial: s for s in weight_sources if isinstance(s, Record) and s.trial not in planned_ids
    }
    for record in external_records.values():
        is_gone = store.check_weights(record) is WeightsProblem.GONE
        if is_gone and not store.find_successor(record) and (job := _recreate_job(record, plan)):
            jobs.append((job, record))
    results = plan.matcher.finder.get_results([job.record for job, _ in jobs])
    restore_jobs = []
    for job, lost_record in jobs:
        trial_id = allocate_id(job.record.base_id, results[job.record.base_id])
        restore_jobs.append(
            replace(job, record=job.record.copy_with(trial=trial_id, supersedes=lost_record.trial))
        )
    return restore_jobs


def finish_restoring(store: Store, jobs: list[Job]) -> Iterator[str]:
    """Move reproduced weights to the result that lost them. Yield a message for each that differs."""
    for job in jobs:
        if job.record.supersedes is None:
            continue
        records = store.get_records([job.record.trial, job.record.supersedes])
        new = records.get(job.record.trial)
        old = records.get(job.record.supersedes)
        if not (new and old and new.state == "done"):
            continue
        if (new.weights, new.metrics) == (old.weights, old.metrics):
            store.get_directory(old).copy_from(store.get_directory(new), WEIGHTS_FILE)
            with suppress(
                InvalidInputError
            ):  # another sweep has locked it; the duplicate is harmless
                delete_trials(store, [new])
        else:
            yield (
                f"Training {old.trial} again gave another result, which different hardware or "
                f"code can cause. Tables now use the new result, {new.trial}. "
                "The former one stays in the store."
            )


def _recreate_job(record: Record, plan: Plan) -> Job | None:
    """Rebuild the job of another suite's `record`. Return None if its code or data has changed."""
    registry = plan.expansion.registry
    location = SourceLocation(record.trial, Path.cwd())
    if (
        record.train_on
        or record.family not in registry.models
        or record.target.name not in registry.datasets
    ):
        return None
    entry = DatasetEntry(name=record.target.name)
    dataset_class = registry.datasets[entry.name]
    data = DatasetReference(
        record.dataset, dataset_class, Path(record.target.root), entry, record.trial
    )
    config = record.config | ({"train.init_from": record.start} if record.start else {})
    settings = {key: LocatedValue(value, location) for key, value in config.items()}
    row = Row(record.variant, registry.models[record.family], data, settings, [record.seed])
    try:
        trial = plan.factory.create_training_trial(row, record.seed)
    except InvalidInputError:
        return None
    assert trial.training
    match = match_training(record, trial.record, trial.training)
    return trial.job if match and match.match_kind is MatchKind.SAME else None


def get_matches(plan: Plan, match_kind: MatchKind) -> list[tuple[Record, Trial]]:
    """Return the stored training and search trials of `match_kind`, each with its planned trial."""
    trials = {
        trial.record.trial: trial for trial in plan.reserve_trials + plan.get_unique_trials()
    }.values()
    trained = [t for t in trials if t.training and t.planned_record and t.match_kind is match_kind]
    stored = plan.store.get_records((trial.record.trial for trial in trained), verify_results=False)
    pairs = [
        (stored[t.record.trial], replace(t, record=t.planned_record))
        for t in trained
        if t.planned_record
    ]
    for search in plan.searches:
        pairs += [
            (match.record, t)
            for match, t in search.matched_trials
            if match.match_kind is match_kind
        ]
    return pairs


def _record_acceptance(
    stored: Record, trial: Trial, inputs: Inputs, by_user: bool, store: Store
) -> None:
    planned = trial.record
    acceptance = Acceptance(
        settings=planned.settings,
        code=planned.code,
        pipeline=planned.pipeline,
        when=get_timestamp(),
        by_user=by_user,
        inputs=inputs,
    )
    if not any(
        (acceptance.key, inputs) == (existing.key, existing.inputs) for existing in stored.accepted
    ):
        store.add_patch(stored.trial, RecordPatch(accepted=[acceptance]))


def accept_outdated_results(plan: Plan) -> None:
    """Record that the plan's outdated results are valid for its code, settings and inputs.

    The inputs are those of the stored run, plus those traced from the edited code.
    """
    traced_inputs: dict[str, Inputs] = {}
    for stored, trial in get_matches(plan, MatchKind.OLDER):
        current_code = trial.current_code
        assert current_code
        settings = trial.record.settings
        if trial.job and current_code.code.user_sources and settings not in traced_inputs:
            from harness.train.inputs import trace_job_inputs

            traced_inputs[settings] = trace_job_inputs(trial.job, plan.store)
        keys = {*current_code.get_inputs(stored), *traced_inputs.get(settings, ())}
        keys.update(key for acceptance in stored.accepted for key in acceptance.inputs or ())
        inputs = current_code.snapshot.get_digests(sorted(keys))
        archive_code(current_code.code, inputs, current_code.snapshot, plan.store)
        _record_acceptance(stored, trial, inputs, True, plan.store)


def update_stored_metadata(plan: Plan) -> None:
    """Store the equivalences, image hashes and provenance that only the suite and data provide.

    The leaderboard uses them, as does matching after later edits.
    """
    for stored, trial in get_matches(plan, MatchKind.EQUAL):
        assert trial.training
        if match := match_training(stored, trial.record, trial.training):
            _record_acceptance(stored, trial, match.inputs, False, plan.store)
    done = {
        t.record.trial: t.record
        for t in plan.get_unique_trials()
        if t.job and t.record.state == "done"
    }
    plan.factory.leak_detector.save_hashes(
        {fingerprint for record in done.values() for fingerprint in record.fingerprints}
    )
    for stored in plan.store.get_records(done, verify_results=False).values():
        planned = done[stored.trial]
        if planned.saw is not None and _summarize_provenance(planned) != _summarize_provenance(
            stored
        ):
            plan.store.add_patch(stored.trial, RecordPatch.from_provenance(planned))


def _summarize_provenance(record: Record) -> object:
    """Return the provenance of `record` without dataset labels, which differ between suites."""
    splits = None if record.saw is None else [(s.images, s.annotations) for s in record.saw]
    return splits, record.leaked, bool(record.unchecked)
