"""Pruning and deletion of trials, and their protection while a sweep needs them."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from harness.errors import InvalidInputError, format_list

from .legacy import find_initial_trial
from .locks import LockHeldError, acquire_lock, is_locked
from .record import Record, get_project_files
from .store import CHECKPOINT_FILE, SEARCH_COLLECTION, WEIGHTS_FILE, Store

_REFERENCES_FILE = "trials.txt"


@contextmanager
def hold_references(store: Store) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yield a function that protects trial ids from removal until the block or the process ends."""
    directory = store.root / "sweeps" / uuid.uuid4().hex
    referenced_ids: set[str] = set()

    def add_references(trial_ids: Iterable[str]) -> None:
        referenced_ids.update(trial_ids)
        directory.write(_REFERENCES_FILE, "\n".join(sorted(referenced_ids)))

    try:
        with acquire_lock(directory):
            yield add_references
    finally:
        directory.remove_all()


def get_referenced_trials(store: Store) -> set[str]:
    """Return the ids of the trials that running sweeps reference."""
    directories = (store.root / "sweeps" / name for name in (store.root / "sweeps").list_names())
    contents = (
        directory.read(_REFERENCES_FILE) or b"" for directory in directories if is_locked(directory)
    )
    return {trial_id for content in contents for trial_id in content.decode().split()}


PrunableFiles = list[tuple[Record, dict[str, int]]]


def find_prunable_files(store: Store, retained_ids: set[str]) -> PrunableFiles:
    """Return the large files, with sizes, of each trial that is not retained, referenced or running."""
    prunable = []
    retained_ids = retained_ids | get_referenced_trials(store)
    for record in store.list_records(verify_results=False):
        directory = store.get_directory(record)
        is_restoring = record.state != "done" and record.supersedes in retained_ids
        if record.trial not in retained_ids and not is_restoring and not is_locked(directory):
            files = {
                name: size
                for name in (WEIGHTS_FILE, CHECKPOINT_FILE)
                if (size := directory.get_size(name))
            }
            if files:
                prunable.append((record, files))
    return prunable


def prune_files(store: Store, prunable: PrunableFiles) -> None:
    """Delete the files in `prunable`, except those of trials that are now locked or referenced."""
    referenced_ids = get_referenced_trials(
        store
    )  # a sweep may have started during the confirmation prompt
    for record, files in prunable:
        directory = store.get_directory(record)
        with suppress(LockHeldError), acquire_lock(directory):
            for name in files if record.trial not in referenced_ids else ():
                directory.remove(name)


def require_no_dependents(store: Store, to_delete: list[Record]) -> None:
    """Raise `InvalidInputError` if a running sweep or another trial depends on `to_delete`."""
    ids = {record.trial for record in to_delete}
    reasons = [
        f"a running sweep needs {trial}" for trial in sorted(ids & get_referenced_trials(store))
    ]
    for stored in store.list_records(verify_results=False):
        if stored.trial not in ids:
            name = f"{stored.trial} ({stored.variant} on {stored.dataset})"
            reasons += [f"{name} evaluates {trial}" for trial in stored.members if trial in ids]
            if source_id := find_initial_trial(stored, ids):
                reasons.append(f"{name} starts from {source_id}")
    if reasons:
        raise InvalidInputError(
            f"Nothing was deleted, because other trials need these. "
            f"Delete the dependent trials too:{format_list(reasons)}"
        )


def delete_trials(store: Store, to_delete: list[Record]) -> None:
    """Delete the trials `to_delete`. Raise `InvalidInputError` if one of them is running.

    An interruption leaves a trial damaged or without weights, and it can be deleted again.
    """
    with ExitStack() as locks:
        for record in to_delete:
            try:
                locks.enter_context(acquire_lock(store.get_directory(record)))
            except LockHeldError:
                raise InvalidInputError(
                    f"Nothing was deleted, because {record.trial} is running."
                ) from None
        for record in to_delete:
            directory = store.get_directory(record)
            store.patches.remove(f"{record.trial}.json")
            for name in store.get_tensorboard_runs(record):
                (store.tensorboard / name).remove_all()
            for name in (CHECKPOINT_FILE, WEIGHTS_FILE):
                directory.remove(name)
            for name in set(directory.list_names()) - {"claim", "claims"}:
                directory.fs.rm(directory.get_path(name), recursive=True)
    for record in to_delete:
        store.get_directory(record).remove_all()
    _remove_orphans(store, to_delete)


def _remove_orphans(store: Store, deleted: list[Record]) -> None:
    """Remove the archived sources, inputs and image hashes that only `deleted` referenced."""
    if get_referenced_trials(store):  # a running sweep's trials may not have records yet
        return
    search_trials = store.get_records(store.list_ids(SEARCH_COLLECTION), SEARCH_COLLECTION).values()
    remaining = [*store.list_records(verify_results=False), *search_trials]
    for version in {r.code for r in deleted if r.code} - {record.code for record in remaining}:
        store.sources.remove_version(version)
    unused = set().union(*(r.fingerprints for r in deleted)) - set().union(
        *(r.fingerprints for r in remaining)
    )
    for name in (store.root / "seen").list_names():
        if unused & set(name.removesuffix(".safetensors").split("-")):
            (store.root / "seen").remove(name)
    for file_digest in _get_input_digests(deleted) - _get_input_digests(remaining):
        store.sources.input_files.remove(file_digest)


def _get_input_digests(records: list[Record]) -> set[str]:
    all_inputs = [record.inputs for record in records]
    all_inputs += [acceptance.inputs or {} for record in records for acceptance in record.accepted]
    return {value for inputs in all_inputs for value in get_project_files(inputs).values()}
