"""`ray start`, in the same restricted environment as the embedded Ray."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

from harness.errors import InvalidInputError
from harness.utils.machine import get_cpu_count
from harness.utils.processes import kill_process_trees
from harness.worker.calls import STOP_TIMEOUT_SECONDS

from .environment import create_scratch_directory, prepare_node_variables
from .reaper import run_reaper
from .signals import block_sigterm

_POLL_SECONDS = 0.2
_TRIAL_ACTOR_TITLES = ("ray::JobActor", "ray::_WorkerHost")


def disable_client_server(ray_params: Any, is_head: bool) -> None:
    """The hook of `ray start`, which has no option to turn off its client server on port 10001."""
    ray_params.ray_client_server_port = None


def run_node(arguments: list[str], loopback: bool) -> int:
    """Run a head or worker node until it is stopped, and return the exit status."""
    if loopback and "--head" not in arguments:
        raise InvalidInputError(
            "Ray lets only a head stay on loopback. Give --network to every node."
        )
    option_names = {argument.partition("=")[0] for argument in arguments}
    with create_scratch_directory() as scratch:
        variables = {
            "RAY_AUTH_MODE": "token",
            **os.environ,
            **prepare_node_variables(scratch, loopback),
        }
        if not variables.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
            raise InvalidInputError(
                "A cluster needs a secret. Set RAY_AUTH_TOKEN to the same random text for every "
                "node and for `harness run`."
            )
        if "--ray-client-server-port" not in option_names:
            variables.setdefault("RAY_START_HOOK", f"{__name__}.{disable_client_server.__name__}")
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *arguments]
        if "--num-cpus" not in option_names:
            command.append(f"--num-cpus={get_cpu_count()}")
        if "--head" in arguments:
            command += ["--include-dashboard=false", "--disable-usage-stats"]
        with run_reaper(scratch):
            return _supervise_node(command, variables)


def _supervise_node(command: list[str], variables: dict[str, str]) -> int:
    """Run `command` until it exits or a signal arrives. After SIGTERM it waits for the trials."""
    signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: signals.append(number))
    with block_sigterm():
        # In its own process group, so that Ctrl-C does not orphan the processes to be killed.
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, process_group=0
        )
    while not signals:
        if process.poll() is not None:
            return process.returncode
        time.sleep(_POLL_SECONDS)
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while signal.SIGINT not in signals and time.monotonic() < deadline and _is_in_use(process.pid):
        time.sleep(_POLL_SECONDS)
    kill_process_trees([process.pid])
    process.wait()
    return 0


def _is_in_use(pid: int) -> bool:
    """Return whether the node `pid` runs a trial, or is the head of a driver or of another node."""
    local_ports = set()
    client_ports = set()
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(_TRIAL_ACTOR_TITLES):
                return True
            is_gcs = process.name() == "gcs_server"
            for connection in process.net_connections("tcp"):
                local_ports.add(connection.laddr.port)
                if is_gcs and connection.status == psutil.CONN_ESTABLISHED:
                    client_ports.add(connection.raddr[1])
    return not client_ports <= local_ports
