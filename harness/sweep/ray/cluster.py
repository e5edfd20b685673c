"""Starting a private Ray instance on loopback, or connecting to the user's cluster."""

import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.errors import InvalidInputError, format_error
from harness.utils.machine import get_cpu_count
from harness.utils.tasks import TaskExecutor, use_cluster
from harness.worker.environment import override_environment
from harness.worker.fork_client import preload_cpu_workers

from .environment import (
    create_scratch_directory,
    generate_auth_variables,
    get_client_variables,
    prepare_node_variables,
)
from .process_state import reset_process_state
from .reaper import run_reaper
from .signals import block_sigterm, shut_down_ray

_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only an epoch's end has a score
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # the store is what a sweep resumes from
    "TUNE_FORCE_TRIAL_CLEANUP_S": "60",
    "RAY_AIR_NEW_OUTPUT": "0",
}
# Tune's actors have their own environment, so they cannot use Ray's prestarted workers.
_NO_PRESTART_VARIABLES = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_QUIET_OPTIONS = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_OBJECT_STORE_BYTES = 200 << 20  # only settings pass through it
_JOIN_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class ClusterAddress:
    """The user's cluster."""

    address: str
    min_node_count: int = 0
    """The number of nodes to wait for."""


def is_loopback(address: str) -> bool:
    """Return whether `address` is literally a loopback address, without resolving it.

    On Debian a head node's hostname resolves to 127.0.1.1 even though it is on a network.
    """
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _require_listening(address: str, deadline: float) -> None:
    """Raise InvalidInputError unless `address` accepts a connection by `deadline`. Ray would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit():
        raise InvalidInputError(f"--address {address}: expected `auto`, or the head's HOST:PORT.")
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            return
        except (OSError, OverflowError) as error:
            if time.monotonic() > deadline:
                raise InvalidInputError(
                    f"No Ray cluster answers at {address} ({format_error(error)})."
                ) from error
            time.sleep(1)


def _start_private_ray(scratch_directory: Path) -> None:
    import ray

    variables = prepare_node_variables(scratch_directory, loopback=True) | _NO_PRESTART_VARIABLES
    with override_environment(variables), block_sigterm():
        try:
            ray.init(
                "local",
                num_cpus=get_cpu_count(),
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                **_QUIET_OPTIONS,
            )
        except Exception as error:  # Ray's start-up timeout has no more specific type
            raise InvalidInputError(
                f"Ray did not start on this machine ({format_error(error)}). If the machine is "
                "overloaded, run the command again later. `--debug` trains without Ray."
            ) from error


def _join_cluster(cluster: ClusterAddress, deadline: float) -> None:
    import ray

    try:
        ray.init(cluster.address, **_QUIET_OPTIONS)
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InvalidInputError(
            f"Cannot join the Ray cluster at {cluster.address}: {format_error(error)}"
        ) from error
    while (alive_count := sum(node["Alive"] for node in ray.nodes())) < cluster.min_node_count:
        if time.monotonic() > deadline:
            raise InvalidInputError(
                f"Only {alive_count} of {cluster.min_node_count} nodes joined in {_JOIN_TIMEOUT_SECONDS} s."
            )
        time.sleep(1)


@contextmanager
def connect_to_ray(cluster: ClusterAddress | None, is_cpu_only: bool = False) -> Iterator[Path]:
    """Connect to `cluster`, or start a private Ray, and yield a scratch directory for Tune.

    If the Ray is private and `is_cpu_only`, a fork server imports the workers' modules while Ray
    starts.
    """
    deadline = time.monotonic() + (
        _JOIN_TIMEOUT_SECONDS if cluster and cluster.min_node_count else 0
    )
    if cluster:
        _require_listening(cluster.address, deadline)
    use_loopback = cluster is None or is_loopback(cluster.address)
    reset_process_state(use_loopback)
    variables = (
        get_client_variables(use_loopback)
        | _TUNE_VARIABLES
        | ({} if cluster else generate_auth_variables())
    )
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with (
        create_scratch_directory() as scratch_directory,
        run_reaper(scratch_directory),
        override_environment(variables),
        preload_cpu_workers(scratch_directory) if is_cpu_only and not cluster else nullcontext(),
    ):
        try:
            if cluster:
                _join_cluster(cluster, deadline)
            else:
                _start_private_ray(scratch_directory)
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler prints a stack and exits
            yield scratch_directory
        finally:
            shut_down_ray()


class ClusterConnection(ExitStack):
    """A connection to the user's cluster, opened when first needed.

    Within its block, large datasets are indexed and tokenized by tasks on the cluster.
    """

    def __init__(self, cluster: ClusterAddress) -> None:
        super().__init__()
        self.cluster = cluster
        self._scratch_directory: Path | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        self.enter_context(use_cluster(self._open_executor))
        return self

    def connect(self) -> Path:
        """Connect unless already connected, and return a scratch directory for Tune."""
        if self._scratch_directory is None:
            self._scratch_directory = self.enter_context(connect_to_ray(self.cluster))
        return self._scratch_directory

    def _open_executor(self) -> tuple[TaskExecutor, int]:
        self.connect()
        from .data_tasks import RayExecutor

        executor = RayExecutor()
        return executor, executor.count_cores()
