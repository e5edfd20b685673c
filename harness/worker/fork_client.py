"""The client side of the fork server: starting it, and requesting workers from it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from .environment import override_environment
from .fork_server import ForkRequest

NO_GPU_VARIABLES = {"CUDA_VISIBLE_DEVICES": ""}
_ADDRESS_VARIABLE = "HARNESS_FORK_SERVER"
_IMPORT_TIMEOUT_SECONDS = 600.0
_WORKER_MODULES = ["harness.worker.training", "harness.train.execute", "open_clip"]
_TRAINING_MODULES = ["deepspeed", "torch._dynamo"]  # an optimizer imports PyTorch's compiler
_SERVER_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from harness.worker.fork_server import serve; serve(int(sys.argv[1]), sys.argv[2].split())"
)


def preload_cpu_workers(directory: Path, is_training: bool = True) -> AbstractContextManager[None]:
    """Return a context in which CPU workers are forked from a server, unless one runs already."""
    if sys.platform != "linux" or _ADDRESS_VARIABLE in os.environ:  # macOS is not fork-safe
        return nullcontext()
    return run_fork_server(_WORKER_MODULES + (_TRAINING_MODULES if is_training else []), directory)


@contextmanager
def run_fork_server(modules: list[str], directory: Path) -> Iterator[None]:
    """Run a server that preloads `modules`, for this process and those started in the context.

    `directory` holds the server's socket and must be private.
    """
    address = str(directory / "forks")
    # A thread pool would not survive a fork. Each worker sets its own thread count.
    variables = os.environ | NO_GPU_VARIABLES | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        arguments = [str(listener.fileno()), " ".join(modules), *sys.path]
        server = subprocess.Popen(
            [sys.executable, "-u", "-c", _SERVER_SCRIPT, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=variables,
            pass_fds=[listener.fileno()],
        )
    try:
        with override_environment({_ADDRESS_VARIABLE: address}):
            yield
    finally:
        server.kill()
        server.wait()


class ForkedProcess:
    """A worker forked by the server, with the subset of `Popen` that `MonitoredProcess` uses."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.returncode: int | None = None
        if not connection.poll(_IMPORT_TIMEOUT_SECONDS):
            raise TimeoutError
        self.pid: int = connection.recv()

    def poll(self, timeout: float | None = 0) -> int | None:
        if self.returncode is None and self.connection.poll(timeout):
            with self.connection:
                try:
                    self.returncode = self.connection.recv()
                except EOFError, ConnectionError:
                    # The supervisor was killed, and the worker with it.
                    self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        status = self.poll(timeout)
        if status is None:
            raise subprocess.TimeoutExpired("worker", timeout or 0)
        return status

    def send_signal(self, signal_number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)


def fork_worker(variables: dict[str, str], descriptors: list[int]) -> ForkedProcess | None:
    """Request a worker with the environment `variables` and the file `descriptors`.

    Returns None if there is no server, or if the worker may see a GPU: CUDA does not survive a
    fork.
    """
    if _ADDRESS_VARIABLE not in variables or not NO_GPU_VARIABLES.items() <= variables.items():
        return None
    with suppress(OSError, EOFError), socket.socket(socket.AF_UNIX) as client:
        client.connect(variables[_ADDRESS_VARIABLE])
        socket.send_fds(client, [b"\0"], descriptors)
        connection = Connection(client.detach())
        connection.send(ForkRequest(variables, Path.cwd(), sys.path))
        return ForkedProcess(connection)
    return None
