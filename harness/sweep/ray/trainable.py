"""The Tune trainable: an actor that runs one job at a time and is reused for the next."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray import tune

from harness.store.record import SEARCH_TRIAL_KIND
from harness.store.status import Status
from harness.store.store import Store
from harness.sweep.allocation import Allocation
from harness.sweep.trackers import AttemptTracker
from harness.train.job import Job, Progress
from harness.worker.attempt import AttemptStatus, Outcome
from harness.worker.group import WorkerGroup
from harness.worker.training import Device

from .workers import create_worker_group

_REPORT_SECONDS = 2.0
_IDLE_SECONDS = 0.5


@dataclass(frozen=True)
class JobRequest:
    """The job of a Tune trial, and the devices on which it may run."""

    job: Job
    swept: dict[str, Any]
    store_uri: str
    allocation: Allocation
    checked_nodes: frozenset[str]
    excluded_devices: frozenset[Device]
    trial_errors: frozenset[str]

    def is_device_allowed(self, device: Device) -> bool:
        return device.node in self.checked_nodes and device not in self.excluded_devices


@dataclass(frozen=True)
class ActorUpdate:
    devices: list[Device]
    progress: Progress | None = None
    outcome: Outcome | None = None
    last_position: tuple[str, str] = ("", "")
    status: Status | None = None


class JobActor(tune.Trainable):
    """Runs a job, which each `step` advances briefly. Between steps Tune may stop the actor, or it
    may die.

    After the job the actor idles until the driver ends the Tune trial. This keeps other trials off
    a faulty GPU, because the idle actor still holds it.
    """

    group: WorkerGroup | None = None

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        bundles = config["bundles"]
        unhealthy_nodes = config["unhealthy_nodes"]
        if not unhealthy_nodes:
            return tune.PlacementGroupFactory(bundles)
        selector = {"ray.io/node-id": f"!in({','.join(unhealthy_nodes)})"}
        return tune.PlacementGroupFactory(bundles, bundle_label_selector=[selector] * len(bundles))

    def setup(self, config: dict[str, Any]) -> None:
        self.request: JobRequest = ray.cloudpickle.loads(config["request"])
        self.steps: Generator[Progress | None, None, Outcome] | None = None
        self.has_ended = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stop_job()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        self._stop_job()
        if self.group:
            self.group.close()

    def _stop_job(self) -> None:
        if self.steps is not None:
            with closing(self.steps):
                self.steps = None

    def step(self) -> dict[str, Any]:
        self.group = self.group or create_worker_group(self.request.allocation)
        devices = [placement.device for placement in self.group.placements]
        if self.has_ended:
            time.sleep(_IDLE_SECONDS)
            return {"update": ActorUpdate(devices)}
        if all(map(self.request.is_device_allowed, devices)):
            progress, outcome = self._advance_job(self.group)
        else:
            progress = None
            outcome = Outcome(AttemptStatus.DECLINED)
        self.has_ended = outcome is not None
        last_position = (
            self.group.call_monitor.get_last_position() if self.group.call_monitor else ("", "")
        )
        status = self.tracker.status if progress else None
        result: dict[str, Any] = {
            "update": ActorUpdate(devices, progress, outcome, last_position, status)
        }
        # For the scheduler. After the last epoch there is nothing left to stop.
        epochs = self.request.job.train.epochs
        if progress and progress.score is not None and progress.epochs < epochs:
            result |= {"epochs": progress.epochs, "score": progress.score}
        return result

    def _advance_job(self, group: WorkerGroup) -> tuple[Progress | None, Outcome | None]:
        job = self.request.job
        deadline = time.monotonic() + _REPORT_SECONDS
        if self.steps is None:
            job_function = partial(group.train, trial_errors=self.request.trial_errors)
            self.tracker = AttemptTracker(
                job, self.request.swept, Store(self.request.store_uri), job_function
            )
            self.steps = self.tracker.start_attempt()
        progress = None
        try:
            while time.monotonic() < deadline:
                progress = next(self.steps) or progress
                if job.record.kind == SEARCH_TRIAL_KIND and progress and progress.score is not None:
                    break
        except StopIteration as stop:
            return progress, stop.value
        return progress, None
