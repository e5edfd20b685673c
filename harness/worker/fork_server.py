"""A server that imports PyTorch once, while Ray starts, and forks the CPU workers.

For each request it forks a supervisor, which forks the worker, reports its pid and later its exit
status, and exits when the connection closes. So a worker still dies with its client.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from . import child

_MAX_DESCRIPTORS = 16


@dataclass(frozen=True)
class ForkRequest:
    """The state that a new process would inherit. File descriptors are sent separately."""

    variables: dict[str, str]
    working_directory: Path
    search_path: list[str]


def serve(listener_fd: int, modules: list[str]) -> None:
    """Import `modules`, then serve fork requests on `listener_fd`.

    If an import fails, the server exits and workers are started as new processes.
    """
    child.bind_to_parent()
    gc.disable()  # imports make many objects and little garbage
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    client = _accept_and_fork(socket.socket(fileno=listener_fd))
    _, descriptors, _, _ = socket.recv_fds(client, 1, _MAX_DESCRIPTORS)
    with Connection(client.detach()) as connection:
        request = connection.recv()
        if worker_pid := os.fork():
            _supervise_worker(worker_pid, descriptors, connection)
    _run_worker(request, descriptors)


def _accept_and_fork(listener: socket.socket) -> socket.socket:
    """Fork a supervisor for each connection, and return the client socket in the fork only."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # prevents zombie processes
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()


def _supervise_worker(worker_pid: int, descriptors: list[int], connection: Connection) -> NoReturn:
    def exit_on_disconnect() -> None:
        connection.poll(None)
        os._exit(0)

    try:
        for descriptor in descriptors:
            os.close(descriptor)
        connection.send(worker_pid)
        threading.Thread(target=exit_on_disconnect, daemon=True).start()
        _, status = os.waitpid(worker_pid, 0)
        connection.send(os.waitstatus_to_exitcode(status))
    finally:
        os._exit(0)


def _run_worker(request: ForkRequest, descriptors: list[int]) -> None:
    """Apply `request` and serve calls. The first three `descriptors` are the standard streams."""
    for stream, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request.variables)
    os.chdir(request.working_directory)
    sys.path[:] = request.search_path
    child.serve(*descriptors[3:])
