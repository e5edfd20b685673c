"""A trial's worker processes, reused for later trials while they stay healthy."""

import io
import traceback
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from harness.store.store import Store
from harness.train.job import Job

from . import training
from .attempt import AttemptEndedError, AttemptStatus, ProgressStream
from .calls import CallMonitor
from .failures import classify_error, redirect_logging
from .process import MonitoredProcess
from .training import Placement

_START_TIMEOUT_SECONDS = 600.0


class WorkerGroup:
    def __init__(
        self,
        processes: Sequence[MonitoredProcess],
        placements: Sequence[Placement],
        stall_seconds: float,
        use_terminal: bool = False,
    ) -> None:
        self.processes = processes
        self.placements = placements
        self.stall_seconds = stall_seconds
        self.use_terminal = use_terminal
        self.call_monitor: CallMonitor | None = None
        self.last_failure: str | None = None

    def train(
        self, job: Job, store: Store, log: io.StringIO, trial_errors: Collection[str] = ()
    ) -> ProgressStream:
        """Run `job` on the workers, starting them if necessary.

        `trial_errors` are failure causes that are known to come from trials and not from workers.
        """
        if not all(process.is_running() for process in self.processes):
            yield from self.start(log)
        previous_failure = self.last_failure
        self.last_failure = None
        self.call_monitor = CallMonitor(self.processes, log, self.stall_seconds)
        try:
            yield from self.call_monitor.run(
                [partial(training.train_job, job, store)] * len(self.placements)
            )
        except AttemptEndedError as error:
            outcome = error.outcome
            if outcome.is_unexplained and outcome.cause not in trial_errors:
                self.last_failure = outcome.cause
                if (
                    outcome.cause == previous_failure
                ):  # the previous trial may have corrupted the process
                    self.close()
                    raise AttemptEndedError(replace(outcome, is_repeated=True)) from None
            raise

    def start(
        self, log: io.StringIO, timeout_seconds: float = _START_TIMEOUT_SECONDS
    ) -> ProgressStream:
        """Start the workers and connect them.

        Raises `AttemptEndedError` with the status `UNHEALTHY` if a GPU cannot run a kernel or the
        workers cannot communicate.
        """
        self.last_failure = None
        setup_calls = []
        for process, placement in zip(self.processes, self.placements, strict=True):
            # NCCL's direct transfers need each worker to see the other workers' GPUs on its node.
            node_devices = [
                peer.device for peer in self.placements if peer.device.node == placement.device.node
            ]
            gpu_ids = [device.gpu_id for device in node_devices if device.gpu_id is not None]
            process.start({"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)}, self.use_terminal)
            gpu_index = (
                None if placement.device.gpu_id is None else gpu_ids.index(placement.device.gpu_id)
            )
            setup_calls.append(partial(training.apply_placement, placement, gpu_index))
        try:
            yield from CallMonitor(self.processes, log, timeout_seconds).run(setup_calls)
            if len(self.placements) > 1:
                yield from self._init_process_group(log, timeout_seconds)
        except BaseException as error:
            self.close()
            # A process that was killed during startup does not indicate a faulty device.
            if isinstance(error, AttemptEndedError) and not error.outcome.is_killed:
                raise AttemptEndedError(
                    replace(error.outcome, status=AttemptStatus.UNHEALTHY, step="")
                ) from None
            raise

    def _init_process_group(self, log: io.StringIO, timeout_seconds: float) -> ProgressStream:
        listen_monitor = CallMonitor(self.processes[:1], log, timeout_seconds)
        yield from listen_monitor.run([training.open_rendezvous_port])
        # Longer than the stall timeout, so that a hang is reported here, with its stacks.
        collective_timeout = self.stall_seconds + _START_TIMEOUT_SECONDS
        world_size = len(self.placements)
        join_call = partial(
            training.join_process_group, self.placements[0].host, listen_monitor.values[0]
        )
        calls = [
            partial(join_call, rank, world_size, collective_timeout) for rank in range(world_size)
        ]
        yield from CallMonitor(self.processes, log, timeout_seconds).run(calls)

    def close(self) -> None:
        for process in self.processes:
            process.stop()


def train_in_process(
    placement: Placement, job: Job, store: Store, log: io.StringIO
) -> ProgressStream:
    """Run `job` in this process, without protection against a crash or a hang."""
    try:
        with redirect_logging(log):
            training.apply_placement(placement, None if placement.device.gpu_id is None else 0)
            with closing(training.train_job(job, store)) as steps:
                yield from steps
    except (Exception, SystemExit) as error:
        log.write(traceback.format_exc())
        raise AttemptEndedError(classify_error(error)) from None
