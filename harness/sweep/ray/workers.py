"""A trial's workers on Ray: rank 0 is a child of the trial's actor, and each other rank has a bundle."""

from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from harness.sweep.allocation import Allocation
from harness.worker.group import WorkerGroup
from harness.worker.process import MonitoredProcess, PollResult
from harness.worker.training import Device, Placement

from .environment import restore_user_home


class _WorkerHost(MonitoredProcess):
    """Holds the resources of one worker, and monitors its process."""

    def __init__(self) -> None:
        super().__init__()
        restore_user_home()

    def get_placement(self, allocation: Allocation) -> Placement:
        context = ray.get_runtime_context()
        gpu_id = context.get_accelerator_ids()["GPU"][0] if allocation.gpus else None
        device = Device(context.get_node_id(), gpu_id)
        thread_count = max(1, int(allocation.cpus))
        return Placement(device, ray.util.get_node_ip_address(), thread_count, allocation.gpus)


class _RemoteProcess(MonitoredProcess):
    """A proxy for a `_WorkerHost` actor.

    If that actor is lost, Ray's error also ends the trial's actor, and Tune frees all of its
    bundles.
    """

    def __init__(self, allocation: Allocation, bundle_index: int) -> None:
        group = ray.util.get_current_placement_group()
        actor_class = ray.remote(_WorkerHost).options(
            num_cpus=allocation.cpus,
            num_gpus=allocation.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index),
        )
        self.actor: Any = actor_class.remote()

    def is_running(self) -> bool:
        return ray.get(self.actor.is_running.remote())

    def start(self, variables: dict[str, str], use_terminal: bool = False) -> None:
        ray.get(self.actor.start.remote(variables))

    def send(self, message: Any) -> None:
        self.actor.send.remote(message)

    def poll(self, timeout: float) -> PollResult:
        return ray.get(self.actor.poll.remote(timeout))

    def dump_stacks(self) -> str:
        return ray.get(self.actor.dump_stacks.remote())

    def stop(self) -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(self.actor.stop.remote())

    def kill(self) -> None:
        with suppress(ray.exceptions.RayError):  # its process has died with it
            ray.get(self.actor.kill.remote())


def create_worker_group(allocation: Allocation) -> WorkerGroup:
    local_host = _WorkerHost()
    remote_processes = [
        _RemoteProcess(allocation, bundle_index)
        for bundle_index in range(1, allocation.worker_count)
    ]
    placements = ray.get(
        [process.actor.get_placement.remote(allocation) for process in remote_processes]
    )
    return WorkerGroup(
        [local_host, *remote_processes],
        [local_host.get_placement(allocation), *placements],
        allocation.stall_seconds,
    )
