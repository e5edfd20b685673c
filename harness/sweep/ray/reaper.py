"""A process that cleans up after a driver that was killed by SIGKILL.

Most of Ray's processes die with the driver. Its agents do not: they keep trying to report the
driver's death to a server that has died too.
"""

import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def run_reaper(scratch_directory: Path) -> Iterator[None]:
    command = [sys.executable, "-P", __file__, str(scratch_directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _reap_descendants(scratch_directory: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the driver outlives this signal too
    reaper = psutil.Process()
    driver = psutil.Process(reaper.ppid())
    descendants: set[psutil.Process] = set()
    # Standard input is a pipe from the driver, which becomes readable when the driver is gone.
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        with suppress(psutil.Error):
            newer_children = (
                child
                for child in driver.children(recursive=True)
                if child.create_time() >= reaper.create_time()
            )
            descendants = {
                process for process in {*descendants, *newer_children} if process.is_running()
            }
    for process in descendants - {reaper}:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(scratch_directory, ignore_errors=True)


if __name__ == "__main__":
    _reap_descendants(sys.argv[1])
