"""Timing helpers, and the formatting of a measurement."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from subprocess import DEVNULL, PIPE
from typing import Any

import numpy as np
import psutil


@dataclass(frozen=True)
class Timing:
    title: str
    seconds: float
    reference_seconds: float | None = None
    remark: str = ""

    def __str__(self) -> str:
        reference = (
            f"reference {_format_duration(self.reference_seconds):>9}  {self.reference_seconds / self.seconds:5.1f}x"
            if self.reference_seconds
            else ""
        )
        return f"{self.title:62} {_format_duration(self.seconds):>9}  {reference:28} {self.remark}".rstrip()


def _format_duration(seconds: float) -> str:
    if seconds > 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds * 1000:.1f} ms" if seconds < 0.2 else f"{seconds:.2f} s"


def time_function(function: Callable[[], object], repeats: int = 1) -> float:
    """Call `function` `repeats` times, and return the median duration in seconds."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def wait_until_cacheable() -> None:
    """Wait until annotations that were just written are old enough for the harness to cache them."""
    time.sleep(2)


def run_harness(*arguments: object, rss_samples: list[int] | None = None) -> str:
    """Run the `harness` command and return its stdout.

    If `rss_samples` is given, the process's resident size is appended to it every 50 ms.
    """
    command_line = [sys.executable, "-m", "harness", *map(str, arguments)]
    process = psutil.Popen(command_line, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(process.communicate)
        while rss_samples is not None and not wait([future], 0.05).done:
            with suppress(psutil.NoSuchProcess):
                rss_samples.append(process.memory_info().rss)
    stdout, stderr = future.result()
    if process.returncode:
        raise RuntimeError(stdout[-2000:] + stderr[-2000:])
    return stdout


def time_command(title: str, *arguments: object, repeats: int = 1) -> Timing:
    """Time a `harness` command, and report its peak resident size."""
    rss_samples = [0]
    seconds = time_function(partial(run_harness, *arguments, rss_samples=rss_samples), repeats)
    return Timing(f"harness {title}", seconds, remark=f"{max(rss_samples) / 2**30:.2f} GiB")


def get_finished_trials(store: str) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Return the trials of `store` in finishing order, and the seconds between consecutive ones."""
    trials = json.loads(run_harness("results", "--json", "--store", store))
    trials.sort(key=lambda trial: trial["finished"])
    return trials, np.diff([datetime.fromisoformat(t["finished"]).timestamp() for t in trials])
