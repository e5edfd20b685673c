"""A queue of jobs and their outcomes, used by both Tune and `--debug`."""

from collections import deque

from harness.store.status import Status
from harness.train.job import Job, Progress
from harness.worker.attempt import AttemptStatus, Outcome

from .job_graph import JobGraph
from .progress import ProgressView
from .slurm.progress_file import record_progress


class JobQueue:
    """A list of jobs. `SearchQueue` instead creates each job from the results so far.

    When a job in `graph.awaited_ids` is done, the jobs that became ready are added.
    """

    def __init__(self, jobs: list[Job], view: ProgressView, graph: JobGraph | None = None) -> None:
        self.waiting = deque(jobs)
        self.view = view
        self.graph = graph
        self.started: dict[str, Job] = {}
        self.locked_jobs: list[Job] = []
        self.failures: dict[str, str] = {}
        self._done_ids: set[str] = set()
        """The jobs that are done, since the graph was last reloaded."""

    def _add_ready_jobs(self) -> None:
        """Add a parent's children at once. Reloading takes time, so evaluations wait for a free slot."""
        graph = self.graph
        if graph is None or self._done_ids.isdisjoint(
            graph.parent_ids if self.waiting else graph.awaited_ids
        ):
            return
        self._done_ids.clear()
        graph.reload_plan()
        self.waiting.extendleft(reversed(graph.take_ready_jobs()))
        self.view.swept |= graph.get_swept_values()
        self.view.total = (
            self.view.ended_count
            + len(self.started)
            + len(self.waiting)
            + graph.count_waiting_jobs()
        )

    def start_next_job(self, key: str) -> Job | None:
        """Register the next job under `key` and return it, or return None if none is ready."""
        self._add_ready_jobs()
        if not self.waiting:
            return None
        self.started[key] = self.waiting.popleft()
        return self.started[key]

    def report_progress(self, key: str, progress: Progress, status: Status) -> None:
        record_progress()
        self.view.update_job(key, self.started[key], progress, status)

    def end_job(self, key: str, outcome: Outcome) -> None:
        job = self.started.pop(key)
        if outcome.status is AttemptStatus.LOCKED:
            self.locked_jobs.append(job)
            self.view.remove_job(key)
            return
        if outcome.status is AttemptStatus.FAILED:
            self.failures[job.record.trial] = outcome.message
        elif outcome.status is AttemptStatus.DONE:
            self._done_ids.add(job.record.trial)
        record_progress()
        self.view.end_job(key, job, outcome)

    def reopen_job(self, key: str, job: Job) -> None:
        """Mark a failed `job` as started again, for a retry."""
        self.started[key] = job
        self.failures.pop(job.record.trial, None)
        self.view.reopen_job()
