"""What the trackers named on the command line add to a sweep: `python -m benchmarks.trackers mlflow`.

They are configured by their usual environment variables, and receive an experiment of eight trials.
"""

import sys
import time
from contextlib import suppress
from statistics import median
from unittest.mock import patch

import psutil

from harness.sweep.run import run_plan
from harness.sweep.trackers import sync
from harness.worker.process import MonitoredProcess

from .scratch import use_scratch_directory


def _get_cpu_seconds(process: MonitoredProcess) -> float:
    """Return the CPU time of `process` and its descendants so far."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.child.pid)
        return sum(sum(p.cpu_times()[:4]) for p in [root, *root.children(recursive=True)])
    return 0.0


def main() -> None:
    seconds = {"tracker CPU": 0.0, "of it, startup": 0.0, "driver CPU": 0.0, "final wait": 0.0}

    class MeasuredSync(sync.TrackerSync):
        def run(self) -> None:
            process = self.tracker.process
            kill = process.kill

            def measure_and_kill() -> None:
                if process.is_started:
                    seconds["tracker CPU"] += _get_cpu_seconds(process)
                kill()

            with patch.multiple(process, kill=measure_and_kill, stop=measure_and_kill):
                self.tracker.call("get_destination")
                seconds["of it, startup"] += _get_cpu_seconds(process)
                super().run()
            seconds["driver CPU"] += time.thread_time()

    finish_syncs = sync._finish_syncs

    def measure_finish(syncs: list[sync.TrackerSync], deadline: float) -> None:
        start_time = time.monotonic()
        finish_syncs(syncs, deadline)
        seconds["final wait"] += time.monotonic() - start_time

    with (
        use_scratch_directory(),
        patch.multiple(sync, TrackerSync=MeasuredSync, _finish_syncs=measure_finish),
    ):
        from support import suites

        settings = {"train.epochs": 3, "model.pause": 0.5}
        keys = {"seeds": [*range(8)], "resources": {"cpus": 1}, "trackers": sys.argv[1:]}
        plan = suites.plan_suite(suites.write_tiny_suite(settings=settings, **keys))
        plan, _ = run_plan(plan, None, True, [], False)
    seconds["median trial"] = median(t.record.cost.seconds for t in plan.trials if t.record.cost)
    print("; ".join(f"{name}: {value:.2f} s" for name, value in seconds.items()))


if __name__ == "__main__":
    main()
