"""The child side of a monitored process: it runs the calls it receives and publishes its position.

If a call returns a generator, each item is sent to the parent, which replies whether to continue.
"""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TextIO

from harness.utils import heartbeat
from harness.utils.console import ignore_broken_pipes
from harness.utils.memory import prepare_to_exit

from .failures import classify_error, redirect_logging

STACK_BYTES = 8192
_SAMPLE_SECONDS = 0.05
_STDERR_FD = 2
_SET_PARENT_DEATH_SIGNAL = 1  # from prctl.h


@dataclass(frozen=True)
class CallResult:
    value: Any = None


def bind_to_parent() -> None:
    """Ignore SIGINT and SIGTERM, which the driver handles, and on Linux die with the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A program that this process executes would inherit SIG_IGN or Ray's mask, but not a handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def serve(socket_fd: int, log_fd: int, position_fd: int, stack_fd: int) -> None:
    """Run calls until the connection closes. All arguments are file descriptors."""
    connection = Connection(socket_fd)
    log = open(log_fd, "w", buffering=1, errors="replace")  # noqa: SIM115
    bind_to_parent()
    # `multiprocessing` stops its forked processes with SIGTERM.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    ignore_broken_pipes()
    heartbeat.set_output_file(position_fd)
    _install_fault_handlers(log)
    threading.Thread(target=_sample_stacks, args=(stack_fd,), daemon=True).start()
    with redirect_logging(log), suppress(EOFError, ConnectionError):
        while True:
            _handle_call(connection.recv_bytes(), connection, log)
    if os.path.sameopenfile(_STDERR_FD, log_fd):
        gc.freeze()  # the log is no longer read, so Triton's leak report is harmless
    else:
        prepare_to_exit()


def _handle_call(call: bytes, connection: Connection, log: TextIO) -> None:
    heartbeat.report_step("while starting")
    try:
        result = pickle.loads(call)()
        if isinstance(result, Generator):
            with closing(result):
                for item in result:
                    connection.send(item)
                    if not connection.recv():
                        break
            result = None
        connection.send(CallResult(result))
    except BaseException as error:
        traceback.print_exc(file=log)
        connection.send(classify_error(error))


def _install_fault_handlers(log: TextIO) -> None:
    """Write Python stacks to `log` on a segmentation fault, an abort, `os._exit` or SIGUSR1."""
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    original_exit = os._exit
    pid = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:  # not in a forked child, which always exits this way
            faulthandler.dump_traceback(log, all_threads=False)
        original_exit(status)

    os._exit = exit_with_stack


def _sample_stacks(stack_fd: int) -> None:
    """Periodically write the main thread's stack to `stack_fd`, since SIGKILL cannot be handled."""
    main_thread_id = threading.main_thread().ident or 0
    parent_pid = os.getppid()
    module_count = 0
    while os.getppid() == parent_pid:
        frames = list(traceback.walk_stack(sys._current_frames()[main_thread_id]))
        lines = [
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
            for frame, line in frames
        ]
        stack = "".join(lines).encode(errors="replace")[:STACK_BYTES]
        os.pwrite(stack_fd, stack.ljust(STACK_BYTES), 0)
        # Neither a slow import nor a pause at a breakpoint counts as a stall.
        is_debugging = any(frame.f_globals.get("__name__") == "bdb" for frame, _ in frames)
        if is_debugging or len(sys.modules) != module_count:
            module_count = len(sys.modules)
            heartbeat.send_heartbeat()
        del frames  # frames keep their local tensors alive
        time.sleep(_SAMPLE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
