"""Termination of processes."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def kill_process_trees(pids: Iterable[int]) -> None:
    """Send SIGKILL to the processes `pids` and to their descendants."""
    processes: list[psutil.Process] = []
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            processes += [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
