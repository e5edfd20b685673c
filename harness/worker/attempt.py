"""One attempt at a job: its lock, its log and its outcome."""

import io
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum

from harness.errors import InvalidInputError, format_error
from harness.store.locks import LockHeldError, acquire_lock
from harness.store.record import Record
from harness.store.store import LOG_FILE, Store
from harness.train.job import Job, Progress


class AttemptStatus(StrEnum):
    DONE = "done"
    STOPPED = "stopped early"
    LOCKED = "busy"
    """Another sweep holds the trial's lock."""
    FAILED = "failed"
    LOST = "lost"
    """The process died, or its device failed."""
    UNHEALTHY = "unfit"
    """The worker failed its startup checks, before it ran the job."""
    DECLINED = "declined"
    """The worker is on a device that is excluded for this job."""


@dataclass(frozen=True)
class Outcome:
    status: AttemptStatus
    cause: str = ""
    step: str = ""
    """The trial's last heartbeat position, for a cause that has no traceback."""
    level: str | None = None
    """The fast-path level that was being validated."""
    rank: int = 0
    is_killed: bool = False
    """Whether the process was killed externally, by a user or the out-of-memory killer."""
    is_unexplained: bool = False
    """Whether the worker, rather than the trial, might have caused the failure."""
    is_repeated: bool = False
    """Whether the previous trial in the same processes failed with the same cause."""

    @property
    def message(self) -> str:
        return f"{self.cause} ({self.step})" if self.step else self.cause

    def __str__(self) -> str:
        return f"{self.status}: {self.message}" if self.cause else str(self.status)


class AttemptEndedError(Exception):
    """An attempt ended before its work finished. The trial's log already has the details."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


ProgressStream = Generator[Progress | None]
"""The progress of a running job. None means that there is no new progress."""

JobFunction = Callable[[Job, Store, io.StringIO], ProgressStream]


def append_to_log(store: Store, record: Record, text: str) -> None:
    directory = store.get_directory(record)
    with suppress(OSError):  # a full disk must not hide the failure being recorded
        directory.write(LOG_FILE, (directory.read(LOG_FILE) or b"") + text.encode(errors="replace"))


def run_attempt(
    job: Job, store: Store, job_function: JobFunction
) -> Generator[Progress | None, None, Outcome]:
    """Run `job_function` under the trial's lock, yield its progress, and return the outcome."""
    directory = store.get_directory(job.record)
    log = io.StringIO()

    def flush_log() -> None:
        if text := log.getvalue():
            lock.verify_held()
            append_to_log(store, job.record, text)
            log.seek(0)
            log.truncate()

    try:
        with acquire_lock(directory) as lock:
            stored = store.reload_record(job.record)
            if stored and stored.state == "done":
                return Outcome(AttemptStatus.DONE)
            store = store.with_fence(lock.fence)
            try:
                directory.remove_temporary_files()
                store.save_record(job.record.copy_with(state="partial"))
                with closing(job_function(job, store, log)) as steps:
                    for progress in steps:
                        if progress is None or progress.epochs % 1 == 0:
                            flush_log()
                        yield progress
                        lock.verify_held()
            except AttemptEndedError as attempt_error:
                if attempt_error.outcome.status is AttemptStatus.FAILED:
                    lock.verify_held()
                    save_failure(job.record, store, attempt_error.outcome.message)
                return attempt_error.outcome
            finally:
                with suppress(LockHeldError):
                    flush_log()
            return Outcome(AttemptStatus.DONE)
    except LockHeldError:
        return Outcome(AttemptStatus.LOCKED)
    except (OSError, InvalidInputError) as error:  # the store cannot be used
        save_failure(job.record, store, format_error(error))
        return Outcome(AttemptStatus.FAILED, format_error(error), is_unexplained=True)


def save_failure(record: Record, store: Store, reason: str) -> None:
    """Save `record` as failed with `reason`, unless the stored trial is already done."""
    with suppress(OSError, InvalidInputError, LockHeldError):
        stored = store.reload_record(record)
        if not (stored and stored.state == "done"):
            store.save_record(record.copy_with(state="failed", error=reason))
