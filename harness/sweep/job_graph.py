"""The order of a sweep's jobs: each is ready once the trials whose weights it needs are done."""

from collections.abc import Callable
from typing import Any

from harness.planning.plan import Plan
from harness.planning.retention import create_restore_jobs
from harness.planning.trials import Trial
from harness.train.job import Job


def _get_attempt_key(job: Job) -> str:
    record = job.record
    return repr([record.base_id, record.supersedes, record.members])


class JobGraph:
    """The pending trials of the variants `only` in `plan`.

    Each job is handed out once, even if its result is outdated as soon as it is stored.
    """

    def __init__(self, plan: Plan, only: list[str], protect_trials: Callable[[Plan], None]) -> None:
        """`protect_trials` keeps other commands from removing the weights that a plan needs."""
        self.only = only
        self.protect_trials = protect_trials
        self._attempted_keys: set[str] = set()
        self.set_plan(plan)

    def set_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.selected_plan = plan.select_variants(self.only)
        self.protect_trials(self.selected_plan)
        trials = self.selected_plan.get_pending_trials()
        self.awaited_ids = {record.trial for trial in trials for record in trial.waits_for}
        self.parent_ids = {trial.parent.record.trial for trial in trials if trial.parent}

    def reload_plan(self) -> None:
        self.set_plan(self.plan.reload_results())

    def _is_new(self, job: Job) -> bool:
        return _get_attempt_key(job) not in self._attempted_keys

    def _get_new_trials(self) -> list[Trial]:
        """Return partial trials first, then seed by seed, so that a table fills evenly."""
        trials = (
            t for t in self.selected_plan.get_pending_trials() if t.job and self._is_new(t.job)
        )
        return sorted(
            trials, key=lambda trial: (trial.record.state != "partial", trial.record.seed)
        )

    def take_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return those of `jobs` that were not handed out before, ready to be sent to workers."""
        new_jobs = [*filter(self._is_new, jobs)]
        self._attempted_keys.update(map(_get_attempt_key, new_jobs))
        return [*map(self.plan.factory.attach_side_files, new_jobs)]

    def take_ready_jobs(self) -> list[Job]:
        """Return the new jobs that wait for nothing, or none while weights must be restored first."""
        if any(map(self._is_new, create_restore_jobs(self.selected_plan))):
            return []
        return self.take_jobs([t.job for t in self._get_new_trials() if t.job and not t.waits_for])

    def count_waiting_jobs(self) -> int:
        return len(self._get_new_trials())

    def count_ready_jobs(self) -> int:
        return sum(not trial.waits_for for trial in self._get_new_trials())

    def get_swept_values(self) -> dict[str, dict[str, Any]]:
        return {trial.record.trial: trial.swept_values for trial in self.plan.get_labelled_trials()}
