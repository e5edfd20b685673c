"""Tracking of a cluster's nodes as they join and leave. Each is inspected before it trains."""

import os
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from harness.errors import InvalidInputError, format_error, format_list
from harness.sweep.allocation import Allocation
from harness.sweep.preflight import NodeInspection, NodeReport, create_store_marker
from harness.utils.cache import EntryFetcher, use_entry_fetcher
from harness.utils.console import print_message
from harness.worker.training import Device

from .autoscaler import Autoscaler
from .data_tasks import create_entry_fetcher
from .environment import FIXED_CLUSTER_VARIABLE, restore_user_home

_REFRESH_SECONDS = 1.0


@dataclass(frozen=True)
class InspectionFailure:
    reason: str


def _inspect_node(
    inspection: NodeInspection, marker_id: str, fetch_entry: EntryFetcher
) -> NodeReport | InspectionFailure:
    """Run `inspection` on the node that executes this Ray task."""
    restore_user_home()
    try:
        with use_entry_fetcher(fetch_entry):
            return inspection.inspect_remote_node(marker_id)
    except InvalidInputError as error:
        return InspectionFailure(str(error))
    except Exception as error:
        return InspectionFailure(format_error(error))


class NodePool(ExitStack):
    def __init__(
        self, allocation: Allocation, inspection: NodeInspection, is_autoscaling: bool
    ) -> None:
        super().__init__()
        self.allocation = allocation
        self.inspection = inspection
        self.autoscaler = Autoscaler() if is_autoscaling else None
        self.node_info: dict[str, dict[str, Any]] = {}
        self.pending_inspections: dict[str, tuple[Any, ExitStack]] = {}
        self.ready_ids: set[str] = set()
        self.unhealthy: dict[str, str] = {}
        self.next_refresh_time = 0.0

    def describe_device(self, device: Device) -> str:
        node = self.node_info[device.node]
        name = f"node {node['NodeName']} ({node['NodeManagerHostname']})"
        return name if device.gpu_id is None else f"GPU {device.gpu_id} of {name}"

    def compute_capacity(self, excluded_devices: Collection[Device] = ()) -> int:
        """Return the number of concurrent trials that fit without `excluded_devices`.

        The actor that idles on an excluded GPU also holds its other GPUs.
        """
        allocation = self.allocation
        alive_nodes = {
            node_id: self.node_info[node_id]["Resources"]
            for node_id in self.ready_ids
            if self.node_info[node_id]["Alive"]
        }
        trial_count = allocation.count_concurrent_trials(list(alive_nodes.values()))
        for device in excluded_devices:
            if device.node in alive_nodes:
                worker_count = allocation.count_workers_on(alive_nodes[device.node])
                if device.gpu_id is not None:
                    worker_count = min(worker_count, allocation.workers_per_gpu)
                trial_count -= -(-worker_count // allocation.worker_count)
        return max(0, trial_count)

    def has_capacity(self, excluded_devices: Collection[Device]) -> bool:
        return self.compute_capacity(excluded_devices) > 0

    def may_grow(self) -> bool:
        return bool(
            self.pending_inspections or (self.autoscaler and self.autoscaler.may_add_nodes())
        )

    def reset_launch_deadline(self) -> None:
        if self.autoscaler:
            self.autoscaler.deadline = None

    def inspect_embedded_node(self) -> NodeReport:
        """Inspect the only node, this machine, in this process so that progress is displayed."""
        self.node_info = {node["NodeID"]: node for node in ray.nodes()}
        report = self.inspection.inspect_local_machine()
        self.ready_ids = set(self.node_info)
        report.print_summary("this machine")
        return report

    def inspect_all_nodes(self) -> NodeReport:
        """Inspect every node, and raise InvalidInputError if any fails. Each fills its caches under a lock."""
        self._inspect_new_nodes()
        results = {
            node_id: self._wait_for_inspection(node_id)
            for node_id in list(self.pending_inspections)
        }
        problems = [
            f"{self.describe_device(Device(node_id))}: {result.reason}"
            for node_id, result in results.items()
            if isinstance(result, InspectionFailure)
        ]
        if problems:
            raise InvalidInputError(
                f"Nothing was trained, because not every node is ready:{format_list(problems)}"
            )
        for node_id, result in results.items():
            self._register_inspection(node_id, result)
        return next(result for result in results.values() if isinstance(result, NodeReport))

    def refresh(self) -> None:
        """Inspect nodes that have joined. One that fails is excluded, and the sweep continues."""
        if time.monotonic() < self.next_refresh_time:
            return
        self.next_refresh_time = time.monotonic() + _REFRESH_SECONDS
        had_capacity = self.has_capacity(())
        self._inspect_new_nodes()
        for node_id, (result_ref, _) in list(self.pending_inspections.items()):
            if ray.wait([result_ref], timeout=0)[0]:
                self._register_inspection(node_id, self._wait_for_inspection(node_id))
        if had_capacity and not self.has_capacity(()):
            if FIXED_CLUSTER_VARIABLE in os.environ:
                print_message("Too few nodes are left for a trial.")
                raise KeyboardInterrupt
            print_message("Too few nodes are left for a trial. Waiting for one to join.")

    def _inspect_new_nodes(self) -> None:
        self.node_info |= {node["NodeID"]: node for node in ray.nodes()}
        for node_id in (
            self.node_info.keys()
            - self.ready_ids
            - self.unhealthy.keys()
            - self.pending_inspections.keys()
        ):
            node = self.node_info[node_id]
            if node["Alive"] and self.allocation.count_workers_on(node["Resources"]):
                exit_stack = self.enter_context(ExitStack())
                marker_id = exit_stack.enter_context(create_store_marker(self.inspection.store))
                strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
                task = ray.remote(num_cpus=0, scheduling_strategy=strategy)(_inspect_node)
                self.pending_inspections[node_id] = (
                    task.remote(self.inspection, marker_id, create_entry_fetcher()),
                    exit_stack,
                )

    def _wait_for_inspection(self, node_id: str) -> NodeReport | InspectionFailure:
        result_ref, exit_stack = self.pending_inspections.pop(node_id)
        with exit_stack:
            try:
                return ray.get(result_ref)
            except ray.exceptions.RayError as error:
                last_line = str(error).strip().splitlines()[-1]
                return InspectionFailure(f"it cannot run the harness ({last_line}).")

    def _register_inspection(self, node_id: str, result: NodeReport | InspectionFailure) -> None:
        if isinstance(result, InspectionFailure):
            self.unhealthy[node_id] = result.reason
            print_message(f"Leaving out {self.describe_device(Device(node_id))}: {result.reason}")
        else:
            self.ready_ids.add(node_id)
            result.print_summary(self.describe_device(Device(node_id)))
