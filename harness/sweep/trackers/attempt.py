"""A running attempt's status and TensorBoard events, which it writes to the store."""

import io
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from harness.errors import format_error
from harness.store.status import STATUS_FILE, Status
from harness.store.store import Store
from harness.train.job import Job, Progress
from harness.worker.attempt import JobFunction, Outcome, ProgressStream, run_attempt

from .events import StepLosses, export_events

_STATUS_SECONDS = 2.0
_STEPS_EXPORT_SECONDS = 20.0
_STEPS_EXPORT_FRACTION = 0.1
"""The export interval as a fraction of the elapsed time, which limits the number of event files."""


class AttemptTracker:
    """Writes status and events on a background thread, since the workers block during each report."""

    def __init__(
        self, job: Job, swept: dict[str, Any], store: Store, job_function: JobFunction
    ) -> None:
        self.job = job
        self.store = store
        self.job_function = job_function
        self.status = Status(swept=swept)
        self.unexported_steps: list[StepLosses] = []
        self.first_step: tuple[float, int] | None = None
        self.written_at = -_STATUS_SECONDS
        self.started_at = time.monotonic()
        self.exported_at = self.started_at
        self.has_new_epoch = False
        self.pending_write: Future[None] | None = None
        self.errors: dict[str, str] = {}

    def start_attempt(self) -> Generator[Progress | None, None, Outcome]:
        return run_attempt(self.job, self.store, self._track_progress)

    def _track_progress(self, job: Job, store: Store, log: io.StringIO) -> ProgressStream:
        """Run `job_function` and track its progress. It runs under the trial's lock, so only one process writes."""
        try:
            with (
                ThreadPoolExecutor(1) as writer,
                closing(self.job_function(job, store, log)) as steps,
            ):
                for progress in steps:
                    if progress:
                        self._update_status(progress)
                    if self.pending_write is None or self.pending_write.done():
                        self._submit_due_writes(writer)
                    yield progress
        finally:
            self._write_status_and_events(None, self.unexported_steps)
            log.writelines(self.errors.values())

    def _update_status(self, progress: Progress) -> None:
        changes: dict[str, Any] = {"step": progress.step, "total_steps": progress.total_steps}
        if progress.losses:
            changes["losses"] = progress.losses
            self.unexported_steps.append(StepLosses(progress.step, time.time(), progress.losses))
        if progress.score is not None:
            changes["validation"] = {self.job.train.select_by: progress.score}
        if progress.epochs % 1 == 0:
            self.has_new_epoch = True
        elif self.first_step is None:  # the speed excludes startup and resumed epochs
            self.first_step = time.monotonic(), progress.step
        if self.first_step and progress.step > self.first_step[1]:
            first_time, first_step = self.first_step
            speed = (progress.step - first_step) / (time.monotonic() - first_time)
            changes["steps_per_second"] = speed
            changes["seconds_left"] = (progress.total_steps - progress.step) / speed
        self.status = self.status.model_copy(update=changes)

    def _submit_due_writes(self, writer: ThreadPoolExecutor) -> None:
        now = time.monotonic()
        if now - self.written_at < _STATUS_SECONDS:
            return
        self.written_at = now
        export_interval = max(
            _STEPS_EXPORT_SECONDS, _STEPS_EXPORT_FRACTION * (now - self.started_at)
        )
        steps = None
        if self.has_new_epoch or now - self.exported_at >= export_interval:
            steps = self.unexported_steps
            self.unexported_steps = []
            self.has_new_epoch = False
            self.exported_at = now
        self.pending_write = writer.submit(self._write_status_and_events, self.status, steps)

    def _write_status_and_events(
        self, status: Status | None, steps: list[StepLosses] | None
    ) -> None:
        """Write `status`, or remove it if None. Export events to TensorBoard unless `steps` is None."""
        record = self.job.record
        with self._log_errors("The status"):
            if status:
                self.store.get_directory(record).write(STATUS_FILE, status.model_dump_json())
            else:
                self.store.get_directory(record).remove(STATUS_FILE)
        if steps is not None and record.kind == "trained":
            with self._log_errors("TensorBoard events"):
                export_events(self.store, record, self.status.swept, steps)

    @contextmanager
    def _log_errors(self, subject: str) -> Iterator[None]:
        """Suppress errors in writing `subject`, and keep the first one for the trial's log."""
        try:
            yield
        except Exception as error:  # S3 clients raise many kinds, with no common base
            self.errors.setdefault(
                subject, f"{subject} could not be written: {format_error(error)}\n"
            )
