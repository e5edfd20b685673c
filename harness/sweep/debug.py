"""The `--debug` runner: trials run sequentially on one worker, without Ray or early stopping."""

import io
import operator
import os
import socket
import sys
from collections.abc import Collection
from contextlib import closing

from harness.errors import InvalidInputError, format_list
from harness.planning.space import Caller
from harness.store.store import Store
from harness.suite.schema import Resources
from harness.train.job import Job
from harness.utils.console import print_message
from harness.utils.machine import get_cpu_count
from harness.worker.attempt import AttemptEndedError, AttemptStatus, Outcome, ProgressStream
from harness.worker.group import WorkerGroup, train_in_process
from harness.worker.process import MonitoredProcess
from harness.worker.training import Device, Placement

from .allocation import uses_local_gpus
from .dispatch import DeviceHealth, Dispatcher
from .job_queue import JobQueue
from .trackers import AttemptTracker


def is_debugger_attached() -> bool:
    """Return whether a debugger is attached. If so, trials must run in this process."""
    return bool(sys.gettrace() or sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID))


class DebugRunner:
    """Runs trials in a child that inherits the terminal, so `breakpoint()` works and crashes are
    isolated.
    """

    def __init__(self, store: Store, resources: Resources) -> None:
        self.store = store
        self.uses_gpu = uses_local_gpus(resources)
        first_gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        device = Device(socket.gethostname(), first_gpu_id if self.uses_gpu else None)
        # A forked worker starts with one thread, so the count is always explicit.
        core_count = resources.cpus or os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        self.placement = Placement(device, thread_count=max(1, int(core_count or get_cpu_count())))
        self.group = WorkerGroup(
            [MonitoredProcess()], [self.placement], resources.stall_seconds, use_terminal=True
        )
        self.dispatcher = Dispatcher(store, DeviceHealth(self))

    def describe_device(self, device: Device) -> str:
        return "this machine" if device.gpu_id is None else f"GPU {device.gpu_id}"

    def has_capacity(self, excluded_devices: Collection[Device]) -> bool:
        return self.placement.device not in excluded_devices

    @property
    def caller(self) -> Caller | None:
        """The function that runs a model's code before the trials. None selects a subprocess."""
        return operator.call if is_debugger_attached() else None

    def _train_job(self, job: Job, store: Store, log: io.StringIO) -> ProgressStream:
        """Run `job`. On failure, print the end of `log`, which has the traceback."""
        try:
            if is_debugger_attached():
                yield from train_in_process(self.placement, job, store, log)
            else:
                yield from self.group.train(job, store, log, self.dispatcher.trial_errors)
        except AttemptEndedError as error:
            if error.outcome.status is not AttemptStatus.STOPPED:
                print_message(log.getvalue().rstrip())
            raise

    def run(self, queue: JobQueue) -> None:
        dispatcher = self.dispatcher
        dispatcher.start_queue(queue)
        while assignment := dispatcher.assign_next_job():
            tracker = AttemptTracker(
                assignment.job,
                queue.view.get_swept_settings(assignment.job),
                self.store,
                self._train_job,
            )
            with closing(tracker.start_attempt()) as steps:
                try:
                    while True:
                        if progress := next(steps):
                            queue.report_progress(assignment.key, progress, tracker.status)
                except StopIteration as stop:
                    outcome: Outcome = stop.value
            if outcome.status is AttemptStatus.STOPPED:  # by `quit` in pdb
                raise KeyboardInterrupt
            dispatcher.handle_outcome(assignment, outcome, [self.placement.device])
            if exclusions := dispatcher.health.describe_unhealthy_devices():
                raise InvalidInputError(f"No device is left to train on:{format_list(exclusions)}")

    def close(self) -> None:
        self.group.close()
