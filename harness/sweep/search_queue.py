"""Search trials: proposed by Optuna, stopped early by Tune's ASHA, and recorded in a journal."""

import time
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from harness.errors import InvalidInputError
from harness.planning.search import Domain, PlannedSearch, Range
from harness.store.journal import Journal, SearchTrial
from harness.store.locks import DirectoryLock
from harness.store.status import Status
from harness.train.job import Job, Progress
from harness.worker.attempt import AttemptStatus, Outcome

from .job_queue import JobQueue
from .progress import ProgressView

_STARTUP_TRIAL_COUNT = 8


def _create_distribution(domain: Domain) -> Any:
    if isinstance(domain, Range):
        distribution_class = IntDistribution if domain.whole else FloatDistribution
        return distribution_class(domain.low, domain.high, log=domain.log)
    return CategoricalDistribution(range(len(domain)))  # choices may be lists, which Optuna rejects


class SearchQueue(JobQueue):
    def __init__(self, search: PlannedSearch, view: ProgressView, lock: DirectoryLock) -> None:
        super().__init__([], view)
        self.directory = replace(search.directory, fence=lock.fence)
        self.search = search
        search.journal = Journal.read(search.directory)
        self.journal = search.journal
        self.unfinished = [
            search_trial
            for search_trial in self.journal.search_trials
            if search_trial.state == "running"
        ]
        self.search_trials: dict[str, SearchTrial] = {}
        self.start_time = time.monotonic() - self.journal.seconds
        view.ended_count = len(self.journal.search_trials) - len(self.unfinished)

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.distributions = {
            key: _create_distribution(domain) for key, domain in search.space.items()
        }
        self.study = optuna.create_study(direction="maximize")
        for search_trial in self.journal.search_trials:
            self._add_to_study(search_trial)

    def start_next_job(self, key: str) -> Job | None:
        while True:
            self.journal.seconds = time.monotonic() - self.start_time
            if not self.unfinished and self.search.is_budget_exhausted:
                self._save_journal()
                return None
            search_trial = self.unfinished.pop(0) if self.unfinished else self._propose_trial()
            job = self._create_job(search_trial)
            self._save_journal()
            if job:
                self.search_trials[key] = search_trial
                self.started[key] = job
                return job
            self.view.ended_count += 1

    def report_progress(self, key: str, progress: Progress, status: Status) -> None:
        super().report_progress(key, progress, status)
        if progress.score is not None:
            search_trial = self.search_trials[key]
            search_trial.scores = [*search_trial.scores[: int(progress.epochs) - 1], progress.score]
            self._save_journal()

    def end_job(self, key: str, outcome: Outcome) -> None:
        search_trial = self.search_trials[key]
        job = self.started[key]
        super().end_job(key, outcome)
        if (
            outcome.status is AttemptStatus.LOCKED
        ):  # a worker of a killed sweep still holds the lock
            self.unfinished.append(search_trial)
            return
        if outcome.status is AttemptStatus.FAILED:
            search_trial.state = "failed"
            search_trial.error = outcome.message
        else:
            if outcome.status is AttemptStatus.DONE:
                curve = self.search.store.load_curve(job.record)
                search_trial.scores = [
                    point.get_validation_score(job.train.select_by) for point in curve
                ]
            search_trial.state = "complete" if outcome.status is AttemptStatus.DONE else "stopped"
        search_trial.ended = time.monotonic() - self.start_time
        self._add_to_study(search_trial)
        self._save_journal()

    def reopen_job(self, key: str, job: Job) -> None:
        super().reopen_job(key, job)
        self.search_trials[key].state = "running"
        self.search_trials[key].error = None
        self._save_journal()

    def _create_job(self, search_trial: SearchTrial) -> Job | None:
        """Return the job of `search_trial`. Invalid settings fail only that trial, and give None."""
        try:
            job = self.search.create_job(search_trial.point)
        except InvalidInputError as error:
            search_trial.state = "failed"
            search_trial.error = str(error)
            return None
        search_trial.trial = job.record.trial
        self.view.swept[search_trial.trial] = search_trial.point
        return job

    def _propose_trial(self) -> SearchTrial:
        # Seeded by the trial's index, so that a resumed search does not propose its first points again.
        spec = self.search.spec
        seed = (spec.seed * 100_003 + len(self.journal.search_trials)) % 2**32
        if spec.algorithm == "random":
            self.study.sampler = optuna.samplers.RandomSampler(seed)
        else:
            self.study.sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=_STARTUP_TRIAL_COUNT
            )
        proposal = self.study.ask(self.distributions)
        self.study.tell(
            proposal, state=TrialState.FAIL
        )  # `_add_to_study` adds it again with its result
        point = {}
        for key, domain in self.search.space.items():
            value = proposal.params[key]
            if not isinstance(domain, Range):
                value = domain[value]
            elif not domain.whole:  # three digits, which a table can show and a user can type
                value = min(max(float(f"{value:.3g}"), domain.low), domain.high)
            point[key] = value
        self.journal.search_trials.append(SearchTrial(point=point))
        return self.journal.search_trials[-1]

    def _add_to_study(self, search_trial: SearchTrial) -> None:
        if search_trial.state not in ("complete", "stopped") or not search_trial.scores:
            return
        space = self.search.space
        is_complete = search_trial.state == "complete"
        params = {
            key: domain.index(value) if isinstance(domain := space[key], list) else value
            for key, value in search_trial.point.items()
        }
        self.study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
                value=search_trial.score if is_complete else None,
                params=params,
                distributions=self.distributions,
                intermediate_values=dict(enumerate(search_trial.scores)),
            )
        )

    def _save_journal(self) -> None:
        self.journal.seconds = time.monotonic() - self.start_time
        self.journal.write(self.directory)
