"""The parent side of a monitored process: starting, polling and terminating it."""

import codecs
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from harness.utils.heartbeat import Position
from harness.utils.processes import kill_process_trees

from .attempt import AttemptStatus, Outcome
from .child import STACK_BYTES
from .fork_client import ForkedProcess, fork_worker

_CHILD_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from harness.worker.child import serve; serve(*map(int, sys.argv[1:5]))"
)
_STACK_DUMP_SECONDS = 0.5
_EXIT_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class PollResult:
    response: Any
    """A `Progress`, a `CallResult` or an `Outcome`. None while the call is running."""
    has_died: bool
    output: str
    position: Position
    stack: str


def _start_child(
    variables: dict[str, str], streams: list[int], descriptors: list[int]
) -> ForkedProcess | subprocess.Popen[bytes]:
    return fork_worker(variables, streams + descriptors) or subprocess.Popen(
        [sys.executable, "-u", "-c", _CHILD_SCRIPT, *map(str, descriptors + sys.path)],
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        env=variables,
        pass_fds=descriptors,
    )


class MonitoredProcess:
    """A monitored subprocess. Arguments and results are picklable, so it can be a Ray actor."""

    def __init__(self) -> None:
        self.exit_stack = ExitStack()
        self.is_started = False

    def is_running(self) -> bool:
        return self.is_started and self.child.poll() is None

    def start(self, variables: dict[str, str], use_terminal: bool = False) -> None:
        """Start the subprocess with the additional environment `variables`.

        With `use_terminal` it inherits the standard streams, and only its log is captured.
        """
        self.kill()
        self.log_fd, self.position_fd, self.stack_fd = (
            self.exit_stack.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
            for _ in range(3)
        )
        self.connection, child_connection = Pipe()
        self.exit_stack.enter_context(self.connection)
        descriptors = [child_connection.fileno(), self.log_fd, self.position_fd, self.stack_fd]
        with child_connection, Path(os.devnull).open() as null_device:
            streams = (
                [0, 1, 2] if use_terminal else [null_device.fileno(), self.log_fd, self.log_fd]
            )
            self.child = _start_child(os.environ | variables, streams, descriptors)
        self.is_started = True
        self.read_bytes = 0
        self.resident_bytes = 0
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `poll` says why it died
            self.connection.send(message)

    def poll(self, timeout: float) -> PollResult:
        try:
            if self.connection.poll(timeout):
                return self._create_poll_result(self.connection.recv())
        except EOFError, ConnectionError:
            return self._handle_exit()
        if self.child.poll() is not None:  # a process that it forked holds the connection open
            return self._handle_exit()
        with suppress(psutil.Error):
            self.resident_bytes = psutil.Process(self.child.pid).memory_info().rss
        return self._create_poll_result(None)

    def dump_stacks(self) -> str:
        """Return the unread output, followed by the stack of every thread."""
        self.child.send_signal(signal.SIGUSR1)
        time.sleep(_STACK_DUMP_SECONDS)
        return self._read_output() or format_stack(
            self._read_stack()
        )  # a stopped process does not answer

    def stop(self) -> None:
        """Let an idle process flush its files and exit."""
        if self.is_started:
            self.connection.close()
            with suppress(subprocess.TimeoutExpired):
                self.child.wait(_EXIT_TIMEOUT_SECONDS)
        self.kill()

    def kill(self) -> None:
        if self.is_running():
            kill_process_trees([self.child.pid])
            with suppress(subprocess.TimeoutExpired):  # a hung GPU driver can block the exit
                self.child.wait(30)
        self.is_started = False
        self.exit_stack.close()

    def _read_output(self) -> str:
        new_bytes = os.pread(
            self.log_fd, os.fstat(self.log_fd).st_size - self.read_bytes, self.read_bytes
        )
        self.read_bytes += len(new_bytes)
        return self.decoder.decode(new_bytes)

    def _read_stack(self) -> str:
        return os.pread(self.stack_fd, STACK_BYTES, 0).decode(errors="replace").rstrip(" ")

    def _create_poll_result(self, response: Any) -> PollResult:
        return PollResult(
            response,
            False,
            self._read_output(),
            Position.read(self.position_fd),
            self._read_stack(),
        )

    def _handle_exit(self) -> PollResult:
        status = self.child.wait()
        is_killed = -status in (signal.SIGKILL, signal.SIGTERM)
        if status >= 0:
            cause = f"Its process exited with status {status}"
        elif status == -signal.SIGKILL:
            cause = "Its process was killed by SIGKILL, as when the machine runs out of memory"
        else:
            cause = (
                f"Its process died of {signal.Signals(-status).name}, {signal.strsignal(-status)}"
            )
        position = Position.read(self.position_fd)
        outcome = Outcome(
            AttemptStatus.LOST, cause, position.step, position.level, is_killed=is_killed
        )
        output = self._read_output() + f"{outcome.message}.\n"
        if self.resident_bytes:
            output += f"It last held {self.resident_bytes / 2**30:.2f} GiB of memory.\n"
        return PollResult(outcome, True, output + format_stack(self._read_stack()), position, "")


def format_stack(stack: str) -> str:
    return f"Python stack when last seen (most recent call first):\n{stack}" if stack else ""
