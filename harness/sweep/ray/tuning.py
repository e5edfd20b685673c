"""Running a queue of jobs with Ray Tune, and stopping search trials early with ASHA."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from harness.errors import InvalidInputError, format_list
from harness.store.journal import SearchTrial
from harness.sweep.dispatch import Dispatcher, JobAssignment
from harness.sweep.job_queue import JobQueue
from harness.worker.attempt import AttemptStatus, Outcome, append_to_log
from harness.worker.calls import STOP_TIMEOUT_SECONDS

from .nodes import NodePool
from .trainable import ActorUpdate, JobActor, JobRequest

_REDUCTION_FACTOR = 3


class _KeyedAshaScheduler(ASHAScheduler):
    """Identifies a search trial by its assignment key, so that a retry is not counted twice."""

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        super().on_trial_add(tune_controller, _create_keyed_trial(trial))

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Any) -> str:
        return super().on_trial_result(tune_controller, _create_keyed_trial(trial), result)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: Any) -> None:
        pass  # the last score has been reported already

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        pass


def _create_keyed_trial(trial: Any) -> SimpleNamespace:
    return SimpleNamespace(trial_id=trial.config["assignment_key"])


def create_asha_scheduler(epochs: int, previous_trials: list[SearchTrial]) -> ASHAScheduler:
    """Return a scheduler for `epochs` epochs that has replayed the scores of `previous_trials`."""
    scheduler = _KeyedAshaScheduler(
        time_attr="epochs",
        metric="score",
        mode="max",
        max_t=epochs + 1,  # a search trial that reaches the last epoch ends normally
        grace_period=max(1, epochs // _REDUCTION_FACTOR**2),
        reduction_factor=_REDUCTION_FACTOR,
    )
    for index, search_trial in enumerate(previous_trials):
        if search_trial.state != "running":
            trial = SimpleNamespace(config={"assignment_key": f"earlier {index}"})
            scheduler.on_trial_add(None, trial)
            for epoch, score in enumerate(search_trial.scores, 1):
                scheduler.on_trial_result(None, trial, {"epochs": epoch, "score": score})
    return scheduler


_MAX_PENDING_TRIALS = 32
_AUTOSCALER_DEMAND = 8


@dataclass
class _TuneSession:
    """The state of one `tune.run` call. Each Tune trial is an attempt, keyed by Tune's trial id."""

    dispatcher: Dispatcher
    nodes: NodePool
    lookahead_count: int
    """The number of attempts that wait for resources. Tune reuses an actor only if one is waiting."""
    attempts: dict[str, JobAssignment] = field(default_factory=dict)
    updates: dict[str, ActorUpdate] = field(default_factory=dict)
    declined: set[str] = field(default_factory=set)
    is_exhausted: bool = False
    trials: list[Any] = field(default_factory=list)
    """Tune's trials."""

    def suggest(self, trial_id: str) -> Any:
        dispatcher = self.dispatcher
        nodes = self.nodes
        health = dispatcher.health
        if (
            len(self.attempts)
            >= nodes.compute_capacity(health.get_excluded_devices()) + self.lookahead_count
        ):
            return None
        assignment = None if self.is_exhausted else dispatcher.assign_next_job()
        if assignment is None:
            self.is_exhausted = True
            return None if self.attempts else tune.search.Searcher.FINISHED
        self.attempts[trial_id] = assignment
        request = JobRequest(
            assignment.job,
            dispatcher.queue.view.get_swept_settings(assignment.job),
            dispatcher.store.root.uri,
            nodes.allocation,
            frozenset(nodes.ready_ids),
            frozenset(health.get_excluded_devices(assignment.trial_id)),
            frozenset(dispatcher.trial_errors),
        )
        return {
            # As bytes, because Tune searches a configuration's containers and copies it many times.
            "request": ray.cloudpickle.dumps(request),
            "assignment_key": assignment.key,
            "bundles": nodes.allocation.bundles,
            "unhealthy_nodes": sorted(nodes.unhealthy),
        }

    def on_result(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Handle an actor's `result`, and return whether Tune should stop the trial and reuse the actor."""
        update: ActorUpdate = result["update"]
        self.updates[trial_id] = update
        if assignment := self.attempts.get(trial_id):
            if update.progress and update.status:
                self.dispatcher.queue.report_progress(
                    assignment.key, update.progress, update.status
                )
            if update.outcome is None:
                return False
            if update.outcome.status is AttemptStatus.DECLINED:
                self.declined.add(trial_id)
            self.end_attempt(trial_id, update.outcome)
        return not self._must_idle(trial_id)

    def _must_idle(self, trial_id: str) -> bool:
        health = self.dispatcher.health
        devices = set(self.updates[trial_id].devices)
        if self.is_exhausted and not self.attempts:
            return False
        if any(device.node in self.nodes.unhealthy for device in devices):
            return False  # no later trial is placed there
        if devices & health.get_excluded_devices() or any(
            actor_device.node not in self.nodes.ready_ids for actor_device in devices
        ):
            return True
        # An actor that declined a job would be assigned the same job again.
        unassigned = [attempt for key, attempt in self.attempts.items() if key not in self.updates]
        unassigned += self.dispatcher.retries
        exclusion_flags = [
            bool(devices & health.get_excluded_devices(assignment.trial_id))
            for assignment in unassigned
        ]
        return trial_id in self.declined and bool(unassigned) and all(exclusion_flags)

    def end_attempt(self, trial_id: str, outcome: Outcome) -> None:
        devices = self.updates[trial_id].devices if trial_id in self.updates else []
        self.is_exhausted = False
        self.dispatcher.handle_outcome(self.attempts.pop(trial_id), outcome, devices)

    def handle_lost_actor(self, trial_id: str, error: str) -> None:
        """Log the last position of a lost actor and end its attempt. Tune provides `error` only as text."""
        step, stack = self.updates[trial_id].last_position if trial_id in self.updates else ("", "")
        if "running low on memory" in error or "OutOfMemoryError" in error:
            cause = "Ray killed its worker, as the node was running out of memory"
            outcome = Outcome(AttemptStatus.LOST, cause, step)
        else:
            last_line = error.strip().rpartition("\n")[2]
            outcome = Outcome(AttemptStatus.LOST, f"Its worker or node was lost: {last_line[:300]}")
        if trial_id in self.updates and len(set(self.updates[trial_id].devices)) > 1:
            del self.updates[trial_id]  # any of its devices may be at fault
        text = f"{error.strip()}\n{outcome.message}.\n{stack}"
        append_to_log(self.dispatcher.store, self.attempts[trial_id].job.record, text)
        self.end_attempt(trial_id, outcome)

    def stop_attempts(self) -> None:
        """Stop the running attempts, and wait until they have written their checkpoints."""
        actors = (t.temporary_state.ray_actor for t in self.trials if t.trial_id in self.attempts)
        calls = [actor.stop.remote() for actor in actors if actor is not None]
        if calls:
            ray.wait(calls, num_returns=len(calls), timeout=STOP_TIMEOUT_SECONDS)

    def require_device(self) -> None:
        """Raise `_NoDeviceLeftError` if too few healthy devices remain. Lost nodes are waited for."""
        health = self.dispatcher.health
        is_stranded = (
            self.attempts and health.unhealthy and not self.nodes.has_capacity(health.unhealthy)
        )
        if not is_stranded:
            self.nodes.reset_launch_deadline()
        elif not self.nodes.may_grow():
            raise _NoDeviceLeftError


class _NoDeviceLeftError(Exception):
    pass


class _Searcher(tune.search.Searcher):
    def __init__(self, session: _TuneSession) -> None:
        super().__init__(metric="score", mode="max")
        self.session = session

    def suggest(self, trial_id: str) -> Any:
        return self.session.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()  # the store is what a sweep resumes from


class _Callback(tune.Callback):
    def __init__(self, session: _TuneSession) -> None:
        self.session = session

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        self.session.trials = trials
        self.session.nodes.refresh()
        self.session.require_device()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if trial.trial_id in self.session.attempts:
            self.session.end_attempt(trial.trial_id, Outcome(AttemptStatus.STOPPED))
        self.session.updates.pop(trial.trial_id, None)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if trial.trial_id in self.session.attempts:
            # `get_error` reads a copy, which exists only after Tune has synchronized its files.
            self.session.handle_lost_actor(trial.trial_id, Path(trial.error_file).read_text())


@dataclass(frozen=True)
class TuneRunner:
    dispatcher: Dispatcher
    nodes: NodePool
    scratch_directory: Path

    def run(self, queue: JobQueue, is_search: bool, scheduler: ASHAScheduler | None) -> None:
        # Pending trials drive the autoscaler, but a search would propose them without new results.
        lookahead_count = _AUTOSCALER_DEMAND if self.nodes.autoscaler and not is_search else 1
        session = _TuneSession(self.dispatcher, self.nodes, lookahead_count)
        self.dispatcher.start_queue(queue)
        max_pending = max(_MAX_PENDING_TRIALS, self.nodes.compute_capacity() + lookahead_count)
        os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(max_pending)
        try:
            tune.run(
                JobActor,
                name=uuid.uuid4().hex,
                storage_path=str(self.scratch_directory / "tune"),
                search_alg=_Searcher(session),
                scheduler=scheduler,
                stop=_Stopper(session),
                num_samples=-1,
                reuse_actors=True,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[_Callback(session)],
                trial_dirname_creator=lambda trial: trial.trial_id,
                raise_on_failed_trial=False,
                verbose=0,
                progress_reporter=tune.CLIReporter(),  # the default in a notebook ignores `verbose`
            )
        except KeyboardInterrupt:
            session.stop_attempts()
            raise
        except _NoDeviceLeftError:
            exclusions = format_list(self.dispatcher.health.describe_unhealthy_devices())
            raise InvalidInputError(f"Too few devices are left to train on:{exclusions}") from None


class _Stopper(tune.Stopper):
    def __init__(self, session: _TuneSession) -> None:
        self.session = session

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.session.on_result(trial_id, result)

    def stop_all(self) -> bool:
        return False

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune saves its state, which nothing ever reads
