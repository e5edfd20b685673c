"""The resources of each trial, and the number of trials that fit a cluster."""

from dataclasses import dataclass

from harness.errors import InvalidInputError
from harness.suite.schema import Resources
from harness.utils.machine import query_nvidia_driver

NodeResources = dict[str, float]
_MAX_CPUS_PER_GPU_WORKER = 8
"""One core drives the GPU, and the others decode compressed images at over 3,000 pairs a second."""


@dataclass(frozen=True)
class Allocation:
    worker_count: int
    cpus: float
    gpus: float
    """`cpus` and `gpus` are per worker."""
    stall_seconds: float

    @property
    def bundles(self) -> list[NodeResources]:
        bundle = {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}
        return [dict(bundle) for _ in range(self.worker_count)]

    @property
    def workers_per_gpu(self) -> int:
        return int(1 / self.gpus)

    def count_workers_on(self, node: NodeResources) -> int:
        by_cpu = int(node.get("CPU", 0) / self.cpus + 1e-6)
        if not self.gpus:
            return by_cpu
        return min(by_cpu, int(node.get("GPU", 0)) * self.workers_per_gpu)

    def count_concurrent_trials(self, nodes: list[NodeResources]) -> int:
        return sum(map(self.count_workers_on, nodes)) // self.worker_count

    def require_capacity(self, nodes: list[NodeResources]) -> None:
        if not self.count_concurrent_trials(nodes):
            cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
            raise InvalidInputError(
                f"Each trial asks for {self.worker_count} worker(s), with {self.gpus * self.worker_count:g} GPU(s) "
                f"and {self.cpus * self.worker_count:g} core(s) in all. The cluster has {gpus:g} GPU(s) "
                f"and {cpus:g} core(s) available."
            )


def uses_local_gpus(resources: Resources) -> bool:
    return bool(query_nvidia_driver() if resources.gpus is None else resources.gpus)


def allocate_resources(
    resources: Resources, nodes: list[NodeResources], trial_count: int
) -> Allocation:
    """Resolve `resources` against the cluster's `nodes`.

    `trial_count` includes finished trials, so that a resumed sweep keeps its thread count.
    """
    default_gpus = 1.0 if any(node.get("GPU") for node in nodes) else 0.0
    gpus = default_gpus if resources.gpus is None else resources.gpus / resources.rank_count
    eligible_nodes = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpus]
    cpus = resources.cpus or _compute_default_cpus(
        eligible_nodes, gpus, trial_count * resources.rank_count
    )
    return Allocation(resources.rank_count, cpus, gpus, resources.stall_seconds)


def _compute_default_cpus(nodes: list[NodeResources], gpus: float, worker_count: int) -> float:
    if not nodes:
        return 1
    if gpus:
        cpus_per_worker = min(
            _MAX_CPUS_PER_GPU_WORKER, *(node["CPU"] / node["GPU"] * gpus for node in nodes)
        )
        return int(cpus_per_worker) or int(cpus_per_worker * 100) / 100
    min_node_cpus = min(node["CPU"] for node in nodes)
    return max(1, min_node_cpus // -(-worker_count // len(nodes)))
