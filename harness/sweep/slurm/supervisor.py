"""The main process of a Slurm job: it starts Ray and the driver, and requeues an unfinished sweep.

Slurm runs it on the job's first node, which becomes Ray's head. Its arguments go to `harness run`.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness.errors import InvalidInputError
from harness.sweep.ray.environment import FIXED_CLUSTER_VARIABLE, generate_auth_variables
from harness.utils.console import format_count, print_message
from harness.worker.calls import STOP_TIMEOUT_SECONDS

from .commands import get_field, run_slurm_command
from .progress_file import PROGRESS_FILE_VARIABLE

_HARNESS = [sys.executable, "-P", "-m", "harness"]
_WATCHDOG = [sys.executable, "-P", "-m", f"{__package__}.watchdog"]
_STOPPED_STATUS = 130
_POLL_SECONDS = 0.2
_START_TIMEOUT_SECONDS = 600.0
_EXIT_TIMEOUT_SECONDS = 20.0


class _Step(subprocess.Popen[bytes]):
    """A job step on one node, with all of the job's resources there. Its output is captured."""

    def __init__(self, host: str, command: list[str]) -> None:
        self.host = host
        self.output_file = tempfile.TemporaryFile()  # noqa: SIM115
        # --mem=0 means all of the job's memory, and with --overlap no step waits for another.
        # --export=ALL forwards Ray's token, regardless of sbatch's --export.
        options = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--overlap", "--whole"]
        options += ["--mem=0", "--cpu-bind=none", "--export=ALL"]
        super().__init__(
            ["srun", *options, *command],
            stdin=subprocess.DEVNULL,
            stdout=self.output_file,
            stderr=subprocess.STDOUT,
        )

    def has_ended(self) -> bool:
        return self.poll() is not None

    def read_output(self) -> str:
        descriptor = self.output_file.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


class _RayNode(_Step):
    def __init__(self, host: str, options: list[str]) -> None:
        # By default, Ray uses every GPU, reserves 30% of the memory for an object store that only
        # settings pass through, and uses the same ports and directory as other jobs on the node.
        defaults = [
            f"--num-gpus={os.environ.get('SLURM_GPUS_ON_NODE', '0')}",
            "--object-store-memory=200000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--dashboard-agent-listen-port=0",
            f"--node-name={host}",
        ]
        super().__init__(host, [*_HARNESS, "node", *defaults, *options])

    def has_started(self) -> bool:
        return "Ray runtime started" in self.read_output()

    def describe_failure(self) -> str:
        """Return the node's output, without the instructions that Ray prints once it has started."""
        output = self.read_output().split("ray_process_exit.log", 1)[-1]
        return f"Ray is not running on {self.host}. Its last output:\n{output.strip()}"


class _StopRequestedError(Exception):
    pass


class Supervisor:
    def __init__(self, job_id: str, run_arguments: list[str], progress_file: Path) -> None:
        self.job_id = job_id
        self.progress_file = progress_file
        self.run_arguments = run_arguments
        self.hosts = run_slurm_command("scontrol", "show", "hostnames").split()
        self.nodes: list[_RayNode] = []
        self.received_signals: set[int] = set()
        for signal_number in (signal.SIGUSR1, signal.SIGTERM):  # SIGUSR1 precedes the time limit
            signal.signal(signal_number, self._handle_signal)
        # At the start of a preemption's grace time, Slurm sends SIGTERM only to the job's steps.
        self.signal_listener = _Step(self.hosts[0], ["sleep", "infinity"])
        self.watchdogs = [_Step(host, _WATCHDOG) for host in self.hosts[1:]]

    def _handle_signal(self, signal_number: int, _: object) -> None:
        self.received_signals.add(signal_number)

    def _is_stop_requested(self) -> bool:
        return bool(self.received_signals) or self.signal_listener.poll() == 128 + signal.SIGTERM

    def run(self) -> int:
        """Run the sweep, requeue the job if it was stopped, and return the driver's exit status."""
        try:
            status = self._run_driver(self._start_cluster())
        except _StopRequestedError:
            status = _STOPPED_STATUS
        except InvalidInputError as error:
            print_message(f"Error: {error}")
            status = 2
        if status and self._should_requeue(status):
            print_message(f"Requeueing job {self.job_id}.")
            run_slurm_command("scontrol", "requeue", self.job_id)
        else:
            self._stop_steps()
        return status

    def _should_requeue(self, status: int) -> bool:
        job = run_slurm_command("scontrol", "show", "job", self.job_id)
        if get_field(job, "PreemptTime") not in ("", "None"):
            return True
        if get_field(job, "JobState") != "RUNNING":  # `scontrol requeue` would undo a `scancel`
            return get_field(job, "Reason") == "TimeLimit" and self._check_progress()
        if status == _STOPPED_STATUS and signal.SIGUSR1 in self.received_signals:
            return self._check_progress()
        # After losing a node, the driver may have refused the remaining ones as too few.
        has_lost_node = get_field(job, "NodeList") != os.environ["SLURM_JOB_NODELIST"]
        return status == _STOPPED_STATUS or (has_lost_node and status != 1)

    def _check_progress(self) -> bool:
        """Return whether another allocation would advance the sweep, and print an error if not.

        The first allocation may be spent on preparing data, which the next finds in the cache.
        """
        if self.progress_file.exists() or not int(os.environ.get("SLURM_RESTART_COUNT", "0")):
            return True
        print_message(
            f"Error: Job {self.job_id} reached its time limit before any trial advanced, so it is "
            "not requeued. Submit it again with a longer --time."
        )
        return False

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for `condition`, at most for the start timeout."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not condition() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if self._is_stop_requested():
                raise _StopRequestedError

    def _start_nodes(self, hosts: list[str], options: list[str]) -> None:
        """Start Ray on `hosts`, and add the nodes that come up to `nodes`."""
        nodes = [_RayNode(host, options) for host in hosts]
        self._wait_until(lambda: all(node.has_started() or node.has_ended() for node in nodes))
        for node in nodes:
            if node.has_started():
                self.nodes.append(node)
            else:
                print_message(node.describe_failure())

    def _start_cluster(self) -> str:
        """Start a Ray node on each host, and return the head's address."""
        head_host, *worker_hosts = self.hosts
        print_message(
            f"Job {self.job_id} starts at {time.strftime('%Y-%m-%d %H:%M:%S')} on "
            f"{format_count(len(self.hosts), 'node')}: {', '.join(self.hosts)}."
        )
        ip = _find_local_ip(worker_hosts[0]) if worker_hosts else "127.0.0.1"
        with socket.create_server(("", 0) if worker_hosts else (ip, 0)) as probe:
            port = probe.getsockname()[1]
        # A single node stays on loopback, and keeps Ray's files in its own scratch directory.
        options = ["--network", f"--temp-dir=/tmp/ray-{self.job_id}"] if worker_hosts else []
        self._start_nodes(
            [head_host], [*options, "--head", f"--node-ip-address={ip}", f"--port={port}"]
        )
        if not self.nodes:
            raise InvalidInputError(f"Ray's head did not start on {head_host}.")
        self._start_nodes(worker_hosts, [*options, f"--address={ip}:{port}"])
        return f"{ip}:{port}"

    def _run_driver(self, address: str) -> int:
        """Run `harness run` until it exits or must stop, and return its exit status."""
        driver = subprocess.Popen(
            [*_HARNESS, "run", "--address", address, *self.run_arguments],
            env=os.environ
            | {FIXED_CLUSTER_VARIABLE: "1", PROGRESS_FILE_VARIABLE: str(self.progress_file)},
        )
        head = self.nodes[0]
        while head in self.nodes:
            if self._is_stop_requested():
                print_message("Slurm is ending this allocation. Saving checkpoints.")
                break
            if driver.poll() is not None:
                return driver.returncode
            for node in [node for node in self.nodes if node.has_ended()]:
                print_message(node.describe_failure())
                self.nodes.remove(node)
            time.sleep(_POLL_SECONDS)
        driver.terminate()
        with suppress(subprocess.TimeoutExpired):
            driver.wait(STOP_TIMEOUT_SECONDS + _EXIT_TIMEOUT_SECONDS)
        return 0 if driver.returncode == 0 else _STOPPED_STATUS

    def _stop_steps(self) -> None:
        """Let the nodes remove their files. A signal to srun would kill its step with SIGKILL."""
        subprocess.run(["scancel", "--signal=INT", self.job_id], capture_output=True)
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while time.monotonic() < deadline and not all(node.has_ended() for node in self.nodes):
            time.sleep(_POLL_SECONDS)


def _find_local_ip(peer_host: str) -> str:
    """Return the IPv4 address from which this node reaches the Slurm node `peer_host`.

    This node's own name is of no use: Debian may map it to 127.0.1.1.
    """
    peer_address = get_field(run_slurm_command("scontrol", "show", "node", peer_host), "NodeAddr")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((peer_address, 1))  # selects a route, and sends nothing
        except OSError as error:
            raise InvalidInputError(
                f"No IPv4 route to {peer_host}, whose NodeAddr is {peer_address}: {error.strerror}."
            ) from error
        return probe.getsockname()[0]


def main() -> None:
    os.environ.update(generate_auth_variables())
    try:
        with tempfile.TemporaryDirectory() as directory:
            progress_file = Path(directory, "progress")
            sys.exit(Supervisor(os.environ["SLURM_JOB_ID"], sys.argv[1:], progress_file).run())
    except InvalidInputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
