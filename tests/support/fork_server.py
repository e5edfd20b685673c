"""A fork server that the tests share, so that each process does not import PyTorch again.

It is the harness's own server with one more preloaded module, `support.forked_process`.
"""

import os
import sys
import uuid
from contextlib import contextmanager

import pytest

from harness.sweep.ray.environment import create_scratch_directory
from harness.worker.fork_client import _ADDRESS_VARIABLE, run_fork_server

from .processes import TAG_VARIABLE

# Ray is absent, because it reads the variables that restrict it to loopback when it is imported.
_PRELOADED_MODULES = [
    "support.forked_process",
    "harness.cli",
    "harness.sweep.run",
    "harness.reporting.suite_report",
    "harness.worker.training",
    "harness.train.execute",
    "deepspeed",
    "open_clip",
    "torch._dynamo",
    "pandas",
    "matplotlib.figure",
    "matplotlib.backends.backend_pdf",
]


@contextmanager
def run_shared_fork_server():
    """Start the server, and yield the environment variables that make a process use it."""
    if sys.platform != "linux":
        yield {}
        return
    with (
        create_scratch_directory() as directory,
        pytest.MonkeyPatch.context() as server_patch,
    ):
        server_patch.setenv(TAG_VARIABLE, uuid.uuid4().hex)  # each fork overwrites it
        with run_fork_server(_PRELOADED_MODULES, directory), pytest.MonkeyPatch.context() as patch:
            variables = {_ADDRESS_VARIABLE: os.environ[_ADDRESS_VARIABLE]}
            patch.delenv(_ADDRESS_VARIABLE)
            server_patch.undo()
            yield variables
