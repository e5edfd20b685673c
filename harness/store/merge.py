"""Merging of another store's results into this one. No finished result is replaced."""

import time
from dataclasses import dataclass, field

from harness.errors import InvalidInputError

from . import legacy
from .directory import Directory
from .journal import Journal
from .locks import LockHeldError, acquire_lock, is_locked
from .record import SEARCH_TRIAL_KIND, Record, RecordPatch, generate_result_ids, have_conflict
from .store import (
    CHECKPOINT_FILE,
    CURVE_FILE,
    INPUTS_FILE,
    LOG_FILE,
    PROFILE_FILE,
    QUERIES_FILE,
    SEARCH_COLLECTION,
    TRACKERS_DIRECTORY,
    WEIGHTS_FILE,
    Store,
    WeightsProblem,
)


@dataclass
class MergeSummary:
    added_ids: set[str] = field(default_factory=set)
    existing_count: int = 0
    messages: list[str] = field(default_factory=list)


def merge_stores(store: Store, source_store: Store) -> MergeSummary:
    """Copy the results of `source_store` that `store` lacks."""
    if not source_store.exists:
        raise InvalidInputError(f"There is no store at {source_store.root.uri}.")
    store.create()
    summary = MergeSummary()
    conflicting_versions = _find_conflicting_versions(store, source_store)
    conflicting_downloads = _find_conflicting_downloads(store, source_store)
    for name in ("sources", "inputs", "seen", "downloads"):
        _copy_missing(source_store.root / name, store.root / name)
    for collection in ("trials", SEARCH_COLLECTION):
        source_records = source_store.get_records(source_store.list_ids(collection), collection)
        target_records = store.get_records(store.list_ids(collection), collection)
        finished: dict[str, list[Record]] = {}
        accepted: dict[tuple[object, ...], Record] = {}
        for record in (record for record in target_records.values() if record.state == "done"):
            finished.setdefault(record.base_id, []).append(record)
            accepted |= {
                (*acceptance.key, record.data, record.seed): record
                for acceptance in record.accepted
            }
        used_ids = {*target_records, *source_records}
        new_ids: dict[str, str] = {}
        # Copy a result after those that it references, so an interrupted merge lacks no member.
        for source in sorted(source_records.values(), key=lambda r: (bool(r.members), r.finished)):
            record = _remap_references(source, source_records, new_ids)
            existing_results = finished.get(record.base_id, [])
            identical = next(
                (
                    result
                    for result in existing_results
                    if _is_same_result(record, result, target_records)
                ),
                None,
            )
            if reason := _get_skip_reason(
                source, source_store, conflicting_versions, conflicting_downloads
            ):
                summary.messages.append(f"{source.trial} was skipped: {reason}")
            elif identical:
                new_ids[source.trial] = identical.trial
                _update_existing_result(source, identical, source_store, store)
                summary.existing_count += source.kind != SEARCH_TRIAL_KIND
            elif source.state != "done" and (existing_results or source.trial in target_records):
                summary.existing_count += source.kind != SEARCH_TRIAL_KIND
            # A duplicate search trial is not copied, since this store's journal does not list it.
            elif not (existing_results and source.kind == SEARCH_TRIAL_KIND):
                if existing_results:
                    ids = generate_result_ids(record.base_id)
                    new_ids[source.trial] = next(
                        trial_id for trial_id in ids if trial_id not in used_ids
                    )
                    used_ids.add(new_ids[source.trial])
                    record = record.copy_with(trial=new_ids[source.trial])
                key = (record.settings, record.code, record.pipeline, record.data, record.seed)
                preferred = existing_results[0] if existing_results else accepted.get(key)
                if preferred and record.state == "done":
                    record = record.copy_with(duplicate_of=preferred.trial, merge_time=time.time())
                    summary.messages.append(
                        f"{source.trial} is another result of a trial that this store has, "
                        f"and was added as {record.trial}. Tables prefer {preferred.trial}."
                    )
                _copy_trial(source, record, source_store, store, summary)
    _merge_searches(source_store.root / "searches", store.root / "searches")
    return summary


def _get_member_weights(record: Record, records: dict[str, Record]) -> list[str] | None:
    return legacy.get_member_weights(record, [records[m] for m in record.members if m in records])


def _remap_references(
    record: Record, source_records: dict[str, Record], new_ids: dict[str, str]
) -> Record:
    """Return `record` with the ids that it references translated by `new_ids`."""
    weights = _get_member_weights(record, source_records)
    return record.copy_with(
        members=[new_ids.get(member, member) for member in record.members],
        member_weights=["unknown"] if weights is None else weights,
        **{
            name: new_ids.get(getattr(record, name), getattr(record, name))
            for name in ("start", "retest_of", "supersedes", "duplicate_of")
        },
    )


def _is_same_result(record: Record, existing: Record, target_records: dict[str, Record]) -> bool:
    return (
        (record.state, record.weights, record.metrics)
        == (existing.state, existing.weights, existing.metrics)
        and record.member_weights in (_get_member_weights(existing, target_records), ["unknown"])
        and not have_conflict(record.inputs, existing.inputs)
    )


def _find_conflicting_versions(store: Store, source_store: Store) -> set[str]:
    """Return the code versions that loaded a file of the same name but different content in each store."""
    versions = set(store.sources.directory.list_names()) & set(
        source_store.sources.directory.list_names()
    )
    return {
        v
        for v in versions
        if have_conflict(
            *(legacy.get_loaded_files(s.sources.directory, v) for s in (store, source_store))
        )
    }


def _find_conflicting_downloads(store: Store, source_store: Store) -> set[str]:
    """Return the hub names that refer to different weights in the two stores."""
    target_digests = store.load_download_digests()
    source_digests = source_store.load_download_digests()
    return {
        name
        for name in target_digests.keys() & source_digests.keys()
        if target_digests[name] != source_digests[name]
    }


def _get_skip_reason(
    record: Record,
    source_store: Store,
    conflicting_versions: set[str],
    conflicting_downloads: set[str],
) -> str | None:
    """Return why `record` cannot be merged, or None if it can."""
    if record.damaged:
        return "it is damaged."
    if legacy.is_legacy(record) and record.code in conflicting_versions:
        return "its model loaded different side files in the two stores."
    if changed := sorted(conflicting_downloads & record.downloads.keys()):
        return f"{changed[0]} was downloaded with different content in the two stores."
    if record.state == "partial" and is_locked(source_store.get_directory(record)):
        return "it is still running."
    return None


def _copy_trial(
    source: Record, record: Record, source_store: Store, store: Store, summary: MergeSummary
) -> None:
    """Copy the files of `source`, and save `record` last, so the trial is not done until complete."""
    names = [
        LOG_FILE,
        PROFILE_FILE,
        CURVE_FILE,
        INPUTS_FILE,
        CHECKPOINT_FILE,
        WEIGHTS_FILE,
        QUERIES_FILE,
    ]
    if (
        source.weights
        and source_store.check_weights(source, download=True) is WeightsProblem.DAMAGED
    ):
        names.remove(WEIGHTS_FILE)
        summary.messages.append(
            f"{source.trial} was copied without its weights, which are damaged."
        )
    try:
        with acquire_lock(store.get_directory(record)) as lock:
            fenced_store = store.with_fence(lock.fence)
            if (current := store.reload_record(record)) and current.state == "done":
                raise LockHeldError  # a sweep has just finished it
            target = fenced_store.get_directory(record)
            fenced_store.save_record(record.copy_with(state="partial"))
            for name in (INPUTS_FILE, CHECKPOINT_FILE, WEIGHTS_FILE):
                target.remove(name)
            for name in names:
                if source_store.get_directory(source).get_size(name) is not None:
                    target.copy_from(source_store.get_directory(source), name)
            fenced_store.save_record(record)
    except LockHeldError:
        summary.messages.append(f"{source.trial} was skipped: it is running in this store.")
        return
    _copy_acceptances(source, record, store)
    if record.kind != SEARCH_TRIAL_KIND:
        summary.added_ids.add(record.trial)
    for name in source_store.get_tensorboard_runs(source):
        target_name = name.removesuffix(source.trial) + record.trial
        _copy_missing(source_store.tensorboard / name, store.tensorboard / target_name)
    _copy_missing(
        source_store.get_directory(source) / TRACKERS_DIRECTORY,
        store.get_directory(record) / TRACKERS_DIRECTORY,
    )


def _update_existing_result(
    source: Record, existing: Record, source_store: Store, store: Store
) -> None:
    """Copy what `existing` lacks from `source`: pruned or damaged weights, acceptances, provenance."""
    lacks_weights = existing.weights and store.check_weights(existing)
    if lacks_weights and source_store.check_weights(source, download=True) is None:
        store.get_directory(existing).copy_from(source_store.get_directory(source), WEIGHTS_FILE)
    _copy_acceptances(source, existing, store)
    if existing.saw is None and source.saw is not None:
        store.add_patch(existing.trial, RecordPatch.from_provenance(source))


def _copy_acceptances(source: Record, target: Record, store: Store) -> None:
    if source.accepted:
        store.add_patch(target.trial, RecordPatch(accepted=source.accepted))


def _merge_searches(source: Directory, target: Directory) -> None:
    """Copy the journals that `target` lacks. Two journals of one search cannot be interleaved."""
    for name in source.list_names():
        if not Journal.read(target / name).search_trials and not is_locked(source / name):
            Journal.read(source / name).write(target / name)


def _copy_missing(source: Directory, target: Directory) -> None:
    """Copy the files that `target` lacks, deepest first, so a manifest follows the files it lists."""
    for name in sorted(
        set(source.list_files()) - set(target.list_files()), key=lambda n: -n.count("/")
    ):
        target.copy_from(source, name)
