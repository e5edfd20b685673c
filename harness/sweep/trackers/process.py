"""A tracker in a subprocess, which is killed if a call exceeds its timeout."""

import math
import os
import time
from functools import cache, partial
from typing import Any

from harness.utils.console import format_duration
from harness.worker.child import CallResult
from harness.worker.process import MonitoredProcess

from .base import Tracker

CALL_TIMEOUT_SECONDS = 20.0
"""The limit for one call. The time that it spends importing modules does not count."""
_STARTUP_TIMEOUT_SECONDS = 120.0
_POLL_SECONDS = 0.2


class TrackerError(Exception):
    """A call to a tracker failed. The message is the cause."""


class TrackerTimeoutError(TrackerError):
    """A call to a tracker did not return, and its process has ended with all its open runs."""


@cache
def _get_tracker(tracker_class: type[Tracker], suite_name: str) -> Tracker:
    return tracker_class(suite_name)


def _call_tracker(
    tracker_class: type[Tracker], suite_name: str, method_name: str, *arguments: Any
) -> Any:
    return getattr(_get_tracker(tracker_class, suite_name), method_name)(*arguments)


class TrackerProcess:
    def __init__(self, tracker_class: type[Tracker], suite_name: str) -> None:
        self.call_in_child = partial(_call_tracker, tracker_class, suite_name)
        # The environment is copied now: HOME, which has the credentials, changes while Ray starts.
        # `-1` hides the GPUs like an empty value, but does not select the workers' fork server.
        self.variables = os.environ | tracker_class.variables | {"CUDA_VISIBLE_DEVICES": "-1"}
        self.process = MonitoredProcess()
        self.deadline = math.inf
        """The `time.monotonic()` at which any call times out. Another thread may set it."""

    def call(self, method_name: str, *arguments: Any) -> Any:
        """Return the result of the `Tracker` method `method_name`, or raise `TrackerError`."""
        if time.monotonic() > self.deadline:
            self.process.kill()
            raise TrackerTimeoutError("the sweep was interrupted before everything was sent")
        if not self.process.is_started:
            self.process.start(self.variables)
            # This loads the library, which can be slow on a busy machine but needs no server.
            self._call_with_timeout(_STARTUP_TIMEOUT_SECONDS, "get_destination")
        return self._call_with_timeout(CALL_TIMEOUT_SECONDS, method_name, *arguments)

    def _call_with_timeout(self, timeout: float, method_name: str, *arguments: Any) -> Any:
        self.process.send(partial(self.call_in_child, method_name, *arguments))
        position = None
        progress_time = time.monotonic()
        while (poll := self.process.poll(_POLL_SECONDS)).response is None:
            now = time.monotonic()
            if poll.position != position:
                position, progress_time = poll.position, now
            if now > min(progress_time + timeout, self.deadline):
                self.process.kill()
                raise TrackerTimeoutError(f"no response for {format_duration(now - progress_time)}")
        if isinstance(poll.response, CallResult):
            return poll.response.value
        if poll.has_died:
            self.process.kill()
            raise TrackerTimeoutError(poll.response.cause)
        raise TrackerError(poll.response.cause)
