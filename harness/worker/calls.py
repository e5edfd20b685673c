"""Monitoring of calls that several processes run in lockstep, until all return or one fails."""

import io
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from harness.train.job import Progress
from harness.utils.console import format_duration

from .attempt import AttemptEndedError, AttemptStatus, Outcome
from .child import CallResult
from .process import MonitoredProcess, PollResult, format_stack

_POLL_SECONDS = 0.2
_MAX_YIELD_INTERVAL_SECONDS = 2.0
_GRACE_SECONDS = 1.0
STOP_TIMEOUT_SECONDS = 60.0
"""How long an interrupted trial may take to finish its step and write a checkpoint."""


class CallMonitor:
    """Runs one call in each of `processes`. Afterwards `values` holds the return values."""

    def __init__(
        self, processes: Sequence[MonitoredProcess], log: io.StringIO, stall_seconds: float
    ):
        self.processes = processes
        self.log = log
        self.stall_seconds = stall_seconds
        self.polls: dict[int, PollResult] = {}
        self.values: list[Any] = []
        self.has_reported = False

    def run(self, calls: Sequence[Callable[[], object]]) -> Generator[Progress | None]:
        """Send `calls` and yield the progress of rank 0. Closing the generator stops them cleanly."""
        for process, call in zip(self.processes, calls, strict=True):
            process.send(call)
        while True:
            responses = yield from self._wait_for_responses()
            if isinstance(responses[0], CallResult):
                self.values = [response.value for response in responses]
                return
            self.has_reported = True
            try:
                yield responses[0]
            except GeneratorExit:
                self._stop_calls()
                raise
            for process in self.processes:
                process.send(True)

    def get_last_position(self) -> tuple[str, str]:
        """Return the step and stack of rank 0, for the log in case this process is lost too."""
        poll = self.polls.get(0)
        return (poll.position.step, format_stack(poll.stack)) if poll else ("", "")

    def _stop_calls(self) -> None:
        self.has_reported = False  # an interrupt now is the second one
        for process in self.processes:
            process.send(False)
        try:
            exhaust_generator(self._wait_for_responses())
        except AttemptEndedError:
            self._kill_processes()

    def _interrupt_calls(self) -> None:
        """Stop the calls at their next report, and wait for rank 0, which writes the checkpoint."""
        for process in self.processes:
            process.send(False)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        while (
            not isinstance(self.polls[0].response, CallResult | Outcome)
            and time.monotonic() < deadline
        ):
            self._poll_process(0, _POLL_SECONDS)

    def _wait_for_responses(self) -> Generator[None, None, list[Any]]:
        responses: dict[int, Any] = {}
        seconds_since_progress = 0.0
        seconds_since_yield = 0.0
        try:
            while pending_ranks := [
                rank for rank in range(len(self.processes)) if rank not in responses
            ]:
                start_time = time.monotonic()
                has_progressed = False
                for rank in pending_ranks:
                    previous_poll = self.polls.get(rank)
                    poll = self._poll_process(
                        rank, _POLL_SECONDS if rank == pending_ranks[0] else 0
                    )
                    if isinstance(poll.response, Outcome):
                        raise AttemptEndedError(self._handle_failure(rank))
                    if poll.response is not None:
                        responses[rank] = poll.response
                    has_progressed = (
                        has_progressed
                        or previous_poll is None
                        or previous_poll.position != poll.position
                    )
                # Time during which this process was suspended too does not count as a stall.
                elapsed = min(time.monotonic() - start_time, _MAX_YIELD_INTERVAL_SECONDS)
                seconds_since_progress = 0.0 if has_progressed else seconds_since_progress + elapsed
                seconds_since_yield += elapsed
                if (
                    len(responses) < len(self.processes)
                    and seconds_since_progress > self.stall_seconds
                ):
                    raise AttemptEndedError(self._handle_stall(pending_ranks[0]))
                if seconds_since_yield > _MAX_YIELD_INTERVAL_SECONDS:
                    seconds_since_yield = 0.0
                    yield None
        except AttemptEndedError:
            raise
        except BaseException as error:
            try:
                if self.has_reported and isinstance(error, KeyboardInterrupt | GeneratorExit):
                    self._interrupt_calls()
            finally:  # also after a second interrupt
                self._kill_processes()
            raise
        return [responses[rank] for rank in range(len(responses))]

    def _poll_process(self, rank: int, timeout: float) -> PollResult:
        self.polls[rank] = self.processes[rank].poll(timeout)
        self._write_output(rank, self.polls[rank].output)
        return self.polls[rank]

    def _write_output(self, rank: int, output: str) -> None:
        lines = output.splitlines(keepends=True)
        self.log.writelines(f"[rank {rank}] {line}" if rank else line for line in lines)

    def _handle_failure(self, failed_rank: int) -> Outcome:
        """Return the outcome of `failed_rank`, or of a rank that died and so made the others raise."""
        if len(self.processes) > 1:
            time.sleep(_GRACE_SECONDS)
            other_ranks = [rank for rank in range(len(self.processes)) if rank != failed_rank]
            dead_ranks = [rank for rank in other_ranks if self._poll_process(rank, 0).has_died]
            if dead_ranks and not self.polls[failed_rank].has_died:
                failed_rank = dead_ranks[0]
        outcome: Outcome = replace(self.polls[failed_rank].response, rank=failed_rank)
        if len(self.processes) > 1 or outcome.status is AttemptStatus.LOST:
            self._kill_processes()  # the others may be waiting in a collective
        return outcome

    def _handle_stall(self, stalled_rank: int) -> Outcome:
        position = self.polls[stalled_rank].position
        cause = f"It made no progress for {format_duration(self.stall_seconds)}"
        self.log.write(f"{cause} ({position.step}). Its stacks:\n")
        for rank, process in enumerate(self.processes):
            self._write_output(rank, process.dump_stacks())
        self._kill_processes()
        if position.level:  # the next level may not hang
            return Outcome(AttemptStatus.LOST, cause, position.step, position.level, stalled_rank)
        return Outcome(
            AttemptStatus.FAILED, cause, position.step, rank=stalled_rank, is_unexplained=True
        )

    def _kill_processes(self) -> None:
        for process in self.processes:
            process.kill()


def exhaust_generator[T](generator: Generator[Any, None, T]) -> T:
    """Consume `generator` and return its return value."""
    while True:
        try:
            next(generator)
        except StopIteration as stop:
            return stop.value


class IsolatedCaller:
    """Calls functions in a subprocess, which is restarted if a call kills it."""

    def __init__(self, stall_seconds: float, variables: dict[str, str] | None = None) -> None:
        self.stall_seconds = stall_seconds
        self.variables = variables or {}
        self.process = MonitoredProcess()
        self.log = io.StringIO()

    def __call__[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`. Raises `AttemptEndedError` if it raises, crashes or stalls."""
        if not self.process.is_running():
            self.process.start(self.variables)
        monitor = CallMonitor([self.process], self.log, self.stall_seconds)
        exhaust_generator(monitor.run([function]))
        return monitor.values[0]

    def close(self) -> None:
        self.process.kill()
