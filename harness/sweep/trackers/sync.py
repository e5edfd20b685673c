"""Copying of a sweep's trials from the store to the suite's trackers, on threads of the driver."""

import math
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from harness.errors import InvalidInputError, format_error
from harness.planning.plan import Plan
from harness.store.locks import LockHeldError, is_locked
from harness.store.record import Record
from harness.store.store import TRACKERS_DIRECTORY
from harness.suite.schema import Suite
from harness.utils.console import format_count, print_message
from harness.utils.hashing import compute_digest

from .base import Destination, RunStatus, Tracker, remove_credentials
from .mlflow_tracker import MlflowTracker
from .process import TrackerError, TrackerProcess, TrackerTimeoutError
from .runs import RUN_FILE, RunExporter, RunState
from .wandb_tracker import WandbTracker

TRACKER_CLASSES: dict[str, type[Tracker]] = {c.name: c for c in (WandbTracker, MlflowTracker)}
POLL_SECONDS = 5.0
RETRY_SECONDS = 60.0
INTERRUPT_TIMEOUT_SECONDS = 5.0
"""How long an interrupted sweep waits for its trackers."""
_WAIT_MESSAGE_SECONDS = 3.0
_MAX_CONSECUTIVE_ERRORS = 3
_MAX_CAUSE_LENGTH = 500


def require_trackers(suite: Suite) -> None:
    """Raise `InvalidInputError` unless the library of each of `suite.trackers` is installed."""
    for name in suite.trackers:
        spec = find_spec(name)
        if not (spec and spec.origin):  # W&B's output directory `wandb` is a namespace package
            raise InvalidInputError(
                f"trackers: {name} is not installed. Run `pip install 'retrieval-harness[{name}]'`, "
                "or add `--set trackers=[]`."
            )


class TrackerSync(threading.Thread):
    """Polls the store, and sends to one tracker what it lacks of the trials of `get_plan()`."""

    def __init__(self, tracker_class: type[Tracker], get_plan: Callable[[], Plan]) -> None:
        super().__init__(name=tracker_class.name, daemon=True)
        self.get_plan = get_plan
        self.store = get_plan().store
        self.tracker = TrackerProcess(tracker_class, get_plan().expansion.suite.name)
        self.destination: Destination | None = None
        self.known_ids: set[str] = set()
        self.exporters: dict[str, RunExporter] = {}
        """The stored trials that the tracker does not have in full, by id."""
        self.sweep_ended = threading.Event()
        self.has_sent = False
        self.has_reported_failure = False

    def run(self) -> None:
        while True:
            is_last_pass = self.sweep_ended.is_set()
            wait_seconds = POLL_SECONDS
            try:
                self._add_new_trials()
                self._send_trials(is_last_pass)
            except Exception as error:  # also the store's errors, which have no common base
                self._report_failure(error)
                wait_seconds = RETRY_SECONDS
                if isinstance(error, TrackerTimeoutError):
                    self._release_runs()
                    if self.sweep_ended.wait(RETRY_SECONDS):
                        break  # a last pass could delay the report by another timeout
                    continue
            if is_last_pass:
                break
            self.sweep_ended.wait(wait_seconds)
        self._release_runs()
        self.tracker.process.stop()

    def _release_runs(self) -> None:
        for exporter in self.exporters.values():
            exporter.release()

    def _add_new_trials(self) -> None:
        """Add an exporter for each trial that is new in the store, unless it was sent in full."""
        self.destination = destination = self.destination or self.tracker.call("get_destination")
        key = compute_digest(destination.address, destination.project)
        subdirectory = f"{TRACKERS_DIRECTORY}/{self.name}-{key}"
        new_ids = set(self.store.list_ids()) - self.known_ids
        trials = [t for t in self.get_plan().get_unique_trials() if t.record.trial in new_ids]
        contents = (self.store.root / "trials").read_all(
            [f"{trial.record.trial}/{subdirectory}/{RUN_FILE}" for trial in trials]
        )
        for trial, state in zip(trials, map(RunState.parse, contents), strict=True):
            self.known_ids.add(trial.record.trial)
            if not (state and state.status == "done"):
                directory = self.store.get_directory(trial.record) / subdirectory
                exporter = RunExporter(trial, self.store, directory, self.tracker)
                self.exporters[trial.record.trial] = exporter

    def _send_trials(self, is_last_pass: bool) -> None:
        """Update each run, starting with the open ones. A run that is rejected does not block others."""
        records = self.store.get_records(self.exporters, verify_results=False)
        error_count = 0
        for trial_id in sorted(records, key=lambda name: self.exporters[name].run is None):
            exporter = self.exporters[trial_id]
            status = self._get_status(records[trial_id], is_last_pass)
            try:
                exporter.send_update(records[trial_id], status)
            except LockHeldError:
                exporter.release()
            except Exception as error:
                exporter.release()
                self.exporters[trial_id] = self.exporters.pop(trial_id)  # it is retried last
                error_count += 1
                if isinstance(error, TrackerTimeoutError) or error_count == _MAX_CONSECUTIVE_ERRORS:
                    raise
                self._report_failure(error)
            else:
                error_count = 0
                if status == "done":
                    del self.exporters[trial_id]
                if not self.has_sent and exporter.has_opened_run:
                    self.has_sent = True
                    print_message(f"Sending trials to {self.name}: {self.destination}.")

    def _get_status(self, record: Record, is_last_pass: bool) -> RunStatus | None:
        """Return the status with which to close the run of `record`, or None to keep it open."""
        if record.state == "done":
            # An attempt exports its last steps after the record is saved, and then unlocks it.
            is_exporting = not is_last_pass and is_locked(self.store.get_directory(record))
            return None if is_exporting else "done"
        if record.state == "failed":
            return "failed"
        return "interrupted" if is_last_pass else None

    def _report_failure(self, error: Exception) -> None:
        if self.has_reported_failure:
            return
        self.has_reported_failure = True
        cause = str(error) if isinstance(error, TrackerError) else format_error(error)
        cause = textwrap.shorten(remove_credentials(cause), _MAX_CAUSE_LENGTH)
        location = f" ({self.destination})" if self.destination else ""
        print_message(
            f"The tracker {self.name}{location} failed: "
            f"{cause.rstrip('.')}. No trial is affected. "
            "What it lacks is sent once it works, by this run or the next."
        )


@contextmanager
def sync_trackers(get_plan: Callable[[], Plan]) -> Iterator[None]:
    """Send the trials of `get_plan()` to its suite's trackers during the block, and the rest on exit."""
    names = dict.fromkeys(get_plan().expansion.suite.trackers)
    syncs = [TrackerSync(TRACKER_CLASSES[name], get_plan) for name in names]
    for sync in syncs:
        sync.start()
    try:
        yield
        _finish_syncs(syncs, math.inf)
    finally:
        _finish_syncs(syncs, time.monotonic() + INTERRUPT_TIMEOUT_SECONDS)


def _finish_syncs(syncs: list[TrackerSync], deadline: float) -> None:
    """Start the last pass of each of `syncs`, and wait for it. Its calls time out at `deadline`."""
    for sync in syncs:
        sync.tracker.deadline = deadline
        sync.sweep_ended.set()
    for sync in syncs:
        sync.join(_WAIT_MESSAGE_SECONDS)
        if sync.is_alive() and sync.has_sent and deadline == math.inf:
            print_message(
                f"Waiting for {sync.name} to receive {format_count(len(sync.exporters), 'trial')}."
            )
        sync.join()
