"""python -m benchmarks.soak [kills|long]

`kills` kills a worker or the driver at 20 random moments of one sweep. `long` runs 500 trials
through one worker and checks that time and memory do not grow. Each exits non-zero on failure.
"""

import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import psutil

from .scratch import use_scratch_directory
from .timing import get_finished_trials, run_harness

KILL_COUNT = 20
TRIAL_COUNT = 500


def _read_finished_records() -> dict[Path, bytes]:
    records = {path: path.read_bytes() for path in Path("runs").glob("trials/*/record.json")}
    return {path: content for path, content in records.items() if b'"state": "done"' in content}


def _get_total_log_size() -> int:
    return sum(path.stat().st_size for path in Path("runs").glob("trials/*/log.txt"))


def run_kill_test() -> None:
    from support import suites
    from support.processes import Command, wait_until

    settings = {"train.epochs": 8, "model.dropout": 0.1, "model.pause": 0.1}
    settings["train.checkpoint_minutes"] = 0
    path = suites.write_tiny_suite(seeds=list(range(60)), settings=settings)
    rng = Random(0)
    finished: dict[Path, bytes] = {}
    killed = []
    sweep = Command("run", path)
    try:
        for _ in range(KILL_COUNT):
            log_size = _get_total_log_size()
            sweep.wait_until(lambda log_size=log_size: _get_total_log_size() > log_size)
            time.sleep(rng.uniform(0, 1.5))
            workers = [p for p in sweep.list_processes() if p.name().startswith("ray::JobActor")]
            killed.append("worker" if workers and rng.random() < 0.5 else "driver")
            if killed[-1] == "worker":
                with suppress(psutil.NoSuchProcess):
                    rng.choice(workers).kill()
            else:
                sweep.process.kill()
                wait_until(lambda sweep=sweep: not sweep.list_processes(), 30)
                sweep = Command("run", path)
            current = _read_finished_records()
            assert finished.items() <= current.items(), "a finished trial was lost or trained again"
            finished = current
        sweep.finish()
    finally:
        sweep.kill()
    assert finished.items() <= _read_finished_records().items(), (
        "a finished trial was lost or trained again"
    )
    run_harness("run", path, "--store", "uninterrupted", "--set", "model.pause=0")
    interrupted, uninterrupted = (
        {t["seed"]: (t["metrics"], t["epoch"]) for t in get_finished_trials(s)[0]}
        for s in ("runs", "uninterrupted")
    )
    assert len(uninterrupted) == 60 and interrupted == uninterrupted, (
        "the results differ from an uninterrupted run's"
    )
    resumed_count = sum(
        "Resuming" in log.read_text() for log in Path("runs").glob("trials/*/log.txt")
    )
    print(
        f"Killed the driver {killed.count('driver')} times and a worker {killed.count('worker')} times. "
        f"{resumed_count} of 60 trials resumed from a checkpoint. None was lost or trained again once "
        "finished, and all metrics equal an uninterrupted run's."
    )


def run_long_test() -> None:
    from support import suites

    path = suites.write_tiny_suite(
        seeds=list(range(TRIAL_COUNT)), resources={"cpus": psutil.cpu_count()}
    )
    run_harness("run", path, "--store", "long")
    trials, seconds = get_finished_trials("long")
    workers = {
        pid for t in trials for pid in re.findall(r"process (\d+)", Path(t["log"]).read_text())
    }
    memory = np.array([trial["cost"]["peak_memory_bytes"] / 2**20 for trial in trials])
    early, late = (
        (np.median(seconds[part]), np.median(memory[part]))
        for part in (slice(10, 110), slice(-100, None))
    )
    print(
        f"{len(trials)} trials in {len(workers)} worker(s). Trials 11 to 110: {early[0]:.3f} s and {early[1]:.0f} MiB. "
        f"The last 100: {late[0]:.3f} s and {late[1]:.0f} MiB."
    )
    assert late[0] < 1.25 * early[0] and late[1] < 1.02 * early[1], "time or memory grew"


if __name__ == "__main__":
    with use_scratch_directory():
        for name in sys.argv[1:] or ("kills", "long"):
            {"kills": run_kill_test, "long": run_long_test}[name]()
