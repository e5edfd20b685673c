"""Run the CLI in subprocesses, for tests that start Ray or kill processes."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from harness.worker.fork_client import fork_worker

HARNESS = [sys.executable, "-m", "harness"]
TAG_VARIABLE = "HARNESS_TEST_TAG"
ARGUMENTS_VARIABLE = "HARNESS_TEST_ARGUMENTS"


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _fork_cli(arguments, variables, log):
    """Fork the CLI from the `fork_server` fixture. Return None if the test does not use it."""
    with Path(os.devnull).open() as null_device:
        streams = [null_device.fileno(), log.fileno(), log.fileno()]
        return fork_worker(variables | {ARGUMENTS_VARIABLE: json.dumps(arguments)}, streams)


class Command:
    """A running command. An environment tag identifies all of its descendant processes.

    `harness run` is forked if the test uses the `fork_server` fixture.
    """

    def __init__(self, *arguments, env=None, program=HARNESS):
        self.arguments = [*map(str, arguments)]
        self.tag = uuid.uuid4().hex
        self.log = Path(f"{self.tag}.log").absolute()
        variables = os.environ | {TAG_VARIABLE: self.tag, "SPT_NOENV": "1", "PYTHONUNBUFFERED": "1"}
        variables |= env or {}
        with self.log.open("w") as log:
            is_sweep = program == HARNESS and self.arguments[:1] == ["run"]
            forked_process = _fork_cli(self.arguments, variables, log) if is_sweep else None
            self.process = forked_process or subprocess.Popen(
                [*program, *self.arguments], stdout=log, stderr=log, env=variables
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return self.log.read_text()

    def list_processes(self):
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(TAG_VARIABLE) == self.tag and process.status() != "zombie":
                    processes.append(process)
        return processes

    def list_workers(self):
        """Return the command's worker processes, whether they were spawned or forked."""
        workers = []
        for process in self.list_processes():
            with suppress(psutil.Error):
                if re.search(r"worker\.(child|fork_server)", " ".join(process.cmdline())):
                    workers.append(process)
        return workers

    def kill(self):
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def wait_until(self, condition):
        """Wait for `condition`, and fail if the command exits first."""

        def check():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(check)

    def finish(self, status=0):
        assert self.process.wait(400) == status, self.output
        assert "--debug" in self.arguments or "Traceback" not in self.output, self.output
        return self.output


def terminate_all_processes(*commands):
    """Send SIGTERM twice to every process of `commands`, children first, as Slurm may."""
    processes = [process for command in commands for process in command.list_processes()]
    for _ in range(2):
        for process in reversed(processes):
            with suppress(psutil.Error):
                process.terminate()
        time.sleep(0.05)  # pending signals would be merged


def run_command(*arguments, status=0, env=None):
    with Command(*arguments, env=env) as command:
        return command.finish(status)
