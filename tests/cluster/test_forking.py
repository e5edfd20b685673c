"""Tests that workers from the fork server behave like spawned workers."""

import os
import signal
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from harness.store.store import Store
from harness.suite.schema import Resources
from harness.sweep.debug import DebugRunner
from harness.sweep.ray.environment import create_scratch_directory
from harness.utils.machine import get_cpu_count
from harness.worker.attempt import AttemptEndedError
from harness.worker.calls import IsolatedCaller
from harness.worker.fork_client import NO_GPU_VARIABLES, ForkedProcess, run_fork_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("forking"),
    pytest.mark.skipif(sys.platform != "linux", reason="the server runs only on Linux"),
]


@pytest.fixture(scope="module")
def server():
    with create_scratch_directory() as directory, run_fork_server([], directory):
        yield


@pytest.fixture
def call(server):
    with closing(IsolatedCaller(60, NO_GPU_VARIABLES | {"COLOUR": "red"})) as isolated:
        yield isolated


def test_forked_worker_inherits_caller_environment_and_working_directory(call):
    assert call(partial(os.getenv, "COLOUR")) == "red"
    assert call(Path.cwd) == Path.cwd()
    assert isinstance(call.process.child, ForkedProcess)


def test_forked_worker_crash_is_reported_and_next_call_succeeds(call):
    with pytest.raises(AttemptEndedError) as raised:
        call(partial(signal.raise_signal, signal.SIGSEGV))
    assert "SIGSEGV" in raised.value.outcome.cause
    assert call(partial(sum, [1, 2])) == 3


def test_forked_worker_exits_when_caller_disconnects(call):
    worker = psutil.Process(call(os.getpid))
    call.process.child.connection.close()
    call.process.child.returncode = 0
    _, alive = psutil.wait_procs([worker], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_worker_with_visible_gpu_is_not_forked(server):
    with closing(IsolatedCaller(60, {"CUDA_VISIBLE_DEVICES": "0"})) as call:
        assert call(os.getppid) == os.getpid()


def test_workers_are_spawned_when_fork_server_fails():
    with (
        create_scratch_directory() as directory,
        run_fork_server(["no_such_module"], directory),
        closing(IsolatedCaller(60, NO_GPU_VARIABLES)) as call,
    ):
        assert call(os.getppid) == os.getpid()


@pytest.mark.parametrize(("variable", "expected"), [("", get_cpu_count()), ("3", 3)])
def test_forked_debug_worker_has_the_threads_of_a_new_process(monkeypatch, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert DebugRunner(Store("runs"), Resources(gpus=0)).placement.thread_count == expected
