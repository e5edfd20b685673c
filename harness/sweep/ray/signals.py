"""Keeping Ray alive through a SIGTERM to every process, until the trials have saved checkpoints.

Ray's processes start with SIGTERM blocked, as Ray itself blocks SIGINT in them. Their children
inherit the signal mask. The process that started them handles the signal, and ends them with SIGKILL.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from harness.utils.processes import kill_process_trees


@contextmanager
def block_sigterm() -> Iterator[None]:
    """Block SIGTERM in this thread, and permanently in the processes that it starts in the context."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def shut_down_ray() -> None:
    """Disconnect from Ray, and kill the processes that `ray.init` started, if any.

    `ray.shutdown` alone would send SIGTERM to each and wait a second, and leave their children
    running. Ray has no public API for these processes.
    """
    import ray
    from ray._private import worker

    node, worker._global_node = worker._global_node, None
    processes = [process for _, process in node.live_processes()] if node else []
    try:
        ray.shutdown()
    finally:
        kill_process_trees(process.pid for process in processes)
        for process in processes:
            process.wait()
