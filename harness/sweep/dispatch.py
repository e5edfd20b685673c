"""Retries after an attempt, and the exclusion of unhealthy devices. Tune and `--debug` share them."""

import typing
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from harness.store.store import Store
from harness.train.job import Job
from harness.utils.console import print_message
from harness.worker.attempt import AttemptStatus, Outcome, save_failure
from harness.worker.training import Device

from .job_queue import JobQueue

_MAX_CONSECUTIVE_FAILURES = 2


class DevicePool(typing.Protocol):
    def describe_device(self, device: Device) -> str: ...

    def has_capacity(self, excluded_devices: Collection[Device]) -> bool:
        """Return whether a trial fits on the devices other than `excluded_devices`."""


class DeviceHealth:
    """Tracks failures by device.

    A device that fails two consecutive trials is suspended until they have been retried elsewhere.
    If one of them finishes there, the device is marked unhealthy. If they fail there too, its
    failures are cleared.
    """

    def __init__(self, pool: DevicePool) -> None:
        self.pool = pool
        self.failures: dict[Device, dict[str, str]] = {}
        """For each device, the error of each trial that it has failed since its last success."""
        self.unhealthy: dict[Device, str] = {}

    def get_excluded_devices(self, trial_id: str | None = None) -> set[Device]:
        """Return the devices on which `trial_id` must not run.

        A device that is only suspected is excluded only if the remaining devices fit a trial.
        """
        excluded = set(self.unhealthy)
        suspended = [
            device
            for device, errors in self.failures.items()
            if len(errors) >= _MAX_CONSECUTIVE_FAILURES
        ]
        previously_failed = [
            device for device, errors in self.failures.items() if trial_id in errors
        ]
        for device in suspended + previously_failed:
            if self.pool.has_capacity(excluded | {device}):
                excluded.add(device)
        return excluded

    def record_failure(self, device: Device, trial_id: str, error_message: str) -> None:
        was_excluded = device in self.get_excluded_devices()
        self.failures.setdefault(device, {})[trial_id] = error_message
        if device in self.get_excluded_devices() and not was_excluded:
            print_message(
                f"Pausing {self.pool.describe_device(device)}, which failed "
                f"{_MAX_CONSECUTIVE_FAILURES} trials in a row, "
                "until they have been tried elsewhere."
            )

    def record_success(self, trial_id: str, devices: Collection[Device]) -> None:
        for device in devices:
            self.failures.pop(device, None)
        for device, errors in list(self.failures.items()):
            if trial_id in errors and len(errors) >= _MAX_CONSECUTIVE_FAILURES:
                self.mark_unhealthy(
                    device, f"it failed a trial that ran elsewhere. {errors[trial_id]}"
                )

    def clear_failures(self, trial_id: str) -> None:
        """Remove the failures of `trial_id` from every device, since the trial was at fault."""
        for errors in self.failures.values():
            errors.pop(trial_id, None)

    def mark_unhealthy(self, device: Device, reason: str) -> None:
        self.failures.pop(device, None)
        if device not in self.unhealthy:
            self.unhealthy[device] = reason
            print_message(f"Leaving out {self.pool.describe_device(device)}: {reason}")

    def describe_unhealthy_devices(self) -> list[str]:
        return [
            f"{self.pool.describe_device(device)}: {reason}"
            for device, reason in self.unhealthy.items()
        ]


MAX_RETRIES = 5
"""The maximum number of restarts from a checkpoint after a trial's process is lost."""


@dataclass(frozen=True)
class JobAssignment:
    """A job and its key in the queue."""

    key: str
    job: Job

    @property
    def trial_id(self) -> str:
        return self.job.record.trial


@dataclass
class _AttemptHistory:
    lost_steps: list[str] = field(default_factory=list)
    excluded_levels: tuple[str, ...] = ()
    suspect_cause: str | None = None


class Dispatcher:
    """Assigns the jobs of a queue, and decides from each outcome whether to retry."""

    def __init__(self, store: Store, health: DeviceHealth) -> None:
        self.store = store
        self.health = health
        self.keys = map(str, count())
        self.history: dict[str, _AttemptHistory] = defaultdict(_AttemptHistory)
        self.trial_errors: set[str] = set()
        """Failure causes that recurred in a new process or on another device."""

    def start_queue(self, queue: JobQueue) -> None:
        self.queue = queue
        self.retries: deque[JobAssignment] = deque()
        self.last_failure: dict[Device, tuple[str, JobAssignment | None]] = {}

    def assign_next_job(self) -> JobAssignment | None:
        if self.retries:
            key = self.retries.popleft().key
        elif not self.queue.start_next_job(key := next(self.keys)):
            return None
        job = self.queue.started[key]
        return JobAssignment(
            key, replace(job, excluded_levels=self.history[job.record.trial].excluded_levels)
        )

    def handle_outcome(
        self, assignment: JobAssignment, outcome: Outcome, devices: Sequence[Device]
    ) -> None:
        """Retry or end `assignment`, and update the health of `devices`.

        `devices` has one entry per worker. It is empty if the actor was lost before it reported.
        """
        device = devices[outcome.rank] if devices else None
        if outcome.status is AttemptStatus.DECLINED:
            self.retries.append(assignment)
        elif outcome.status is AttemptStatus.UNHEALTHY and device:
            self.health.mark_unhealthy(device, outcome.cause)
            self.retries.append(assignment)
        elif outcome.status is AttemptStatus.LOST:
            self._handle_lost_process(assignment, outcome, device)
        elif outcome.is_unexplained and device:
            self._handle_unexplained_failure(assignment, outcome, device)
        else:
            if outcome.status in (AttemptStatus.DONE, AttemptStatus.STOPPED):
                self.health.record_success(assignment.trial_id, devices)
                for used_device in devices:
                    self.last_failure.pop(used_device, None)
            else:
                self.health.clear_failures(assignment.trial_id)
            self.queue.end_job(assignment.key, outcome)

    def _handle_lost_process(
        self, assignment: JobAssignment, outcome: Outcome, device: Device | None
    ) -> None:
        history = self.history[assignment.trial_id]
        if outcome.level:
            history.excluded_levels += (outcome.level,)
            self._retry_job(assignment, outcome.message, f"without the {outcome.level}")
            return
        is_same_step = bool(outcome.step) and outcome.step in history.lost_steps
        history.lost_steps.append(outcome.step)
        if is_same_step:
            self._fail_job(assignment, f"{outcome.cause} (twice {outcome.step})")
        elif len(history.lost_steps) > MAX_RETRIES:
            self._fail_job(
                assignment, f"It was lost {MAX_RETRIES + 1} times. Last: {outcome.message}"
            )
        else:
            self._retry_job(assignment, outcome.message, "from its last checkpoint")
            if device:
                self.health.record_failure(device, assignment.trial_id, outcome.cause)

    def _handle_unexplained_failure(
        self, assignment: JobAssignment, outcome: Outcome, device: Device
    ) -> None:
        """Attribute an exception to the trial, unless `device` raises it for consecutive trials."""
        cause = outcome.cause
        history = self.history[assignment.trial_id]
        if history.suspect_cause == cause:
            self.trial_errors.add(cause)
        previous_cause, previous_assignment = self.last_failure.get(device, (None, None))
        has_other_device = self.health.pool.has_capacity(
            {device, *self.health.get_excluded_devices()}
        )
        is_device_suspect = outcome.is_repeated or (cause == previous_cause and has_other_device)
        if cause in self.trial_errors or history.suspect_cause or not is_device_suspect:
            self.last_failure[device] = (cause, None if history.suspect_cause else assignment)
            self.health.clear_failures(assignment.trial_id)
            self.queue.end_job(assignment.key, outcome)
            return
        self.last_failure[device] = (cause, None)
        affected_assignments = [assignment]
        if previous_assignment and cause == previous_cause:
            self.queue.reopen_job(previous_assignment.key, previous_assignment.job)
            affected_assignments.insert(0, previous_assignment)
        for affected in affected_assignments:
            self.history[affected.trial_id].suspect_cause = cause
            self._retry_job(affected, cause, "in case its worker was at fault")
            self.health.record_failure(device, affected.trial_id, cause)

    def _retry_job(self, assignment: JobAssignment, cause: str, retry_description: str) -> None:
        print_message(
            f"{self.queue.view.describe_job(assignment.job)}: {cause.rstrip('.')}. Trying again {retry_description}."
        )
        self.queue.view.remove_job(assignment.key)
        self.retries.append(assignment)

    def _fail_job(self, assignment: JobAssignment, reason: str) -> None:
        save_failure(assignment.job.record, self.store, reason)
        self.health.clear_failures(assignment.trial_id)
        self.queue.end_job(assignment.key, Outcome(AttemptStatus.FAILED, reason))
