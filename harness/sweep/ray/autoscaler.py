"""Waiting for nodes that an autoscaler has yet to start."""

import time

import ray

from harness.suite.schema import Resources
from harness.sweep.allocation import Allocation, NodeResources, allocate_resources
from harness.utils.console import format_count, print_message

from .autoscaler_status import get_autoscaler_status

LAUNCH_TIMEOUT_SECONDS = 30.0
"""An autoscaler polls demand every 5 s. If it launches no node within this timeout, it never will."""


class Autoscaler:
    def __init__(self) -> None:
        self.deadline: float | None = None

    def may_add_nodes(self) -> bool:
        if self.deadline is None or get_autoscaler_status().is_launching:
            self.deadline = time.monotonic() + LAUNCH_TIMEOUT_SECONDS
        return time.monotonic() < self.deadline


def get_alive_node_resources() -> list[NodeResources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def wait_for_capacity(resources: Resources) -> None:
    """Request one trial's `resources`, and wait while the autoscaler launches nodes.

    If `resources.gpus` is None, GPUs are requested first, and CPUs if the autoscaler provides none.
    """
    candidates = [resources]
    if resources.gpus is None:
        candidates = [
            resources.model_copy(update={"gpus": gpus}) for gpus in (resources.rank_count, 0)
        ]
    for candidate in candidates:
        if _request_allocation(allocate_resources(candidate, [], 1)):
            return


def _request_allocation(allocation: Allocation) -> bool:
    """Request `allocation` from the autoscaler, and return whether the cluster now fits it."""
    if allocation.count_concurrent_trials(get_alive_node_resources()):
        return True
    gpu_description = f"{allocation.gpus * allocation.worker_count:g} GPU(s)"
    description = (
        gpu_description if allocation.gpus else format_count(allocation.worker_count, "CPU worker")
    )
    print_message(f"Waiting for the cluster's autoscaler to provide {description}.")
    demand = ray.util.placement_group(allocation.bundles)
    autoscaler = Autoscaler()
    try:
        while not allocation.count_concurrent_trials(get_alive_node_resources()):
            if not autoscaler.may_add_nodes():
                print_message("The autoscaler is not launching a node with these resources.")
                return False
            time.sleep(1)
        return True
    finally:
        ray.util.remove_placement_group(demand)
