"""The interface of an experiment tracker."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

RunStatus = Literal["done", "failed", "interrupted"]


def remove_credentials(text: str) -> str:
    """Remove `user:password@` from each URL in `text`."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


@dataclass(frozen=True)
class Run:
    """A trial as a tracker shows it. Times are in seconds since the epoch."""

    id: str
    name: str
    group: str
    """The trial's row, which its seeds share."""
    settings: dict[str, Any]
    start_time: float


@dataclass(frozen=True)
class Point:
    """The values of several curves at one epoch or optimizer step."""

    axis: Literal["epoch", "step"]
    index: int
    time: float
    scalars: dict[str, float]


@dataclass(frozen=True)
class Destination:
    """Where runs are sent. A trial is sent once to each combination of `address` and `project`."""

    address: str
    project: str
    local_directory: str | None = None
    """Set if the runs are only written there, for the user to upload."""

    def __str__(self) -> str:
        return f"{self.project} at {self.local_directory or self.address}"


class Tracker(ABC):
    """A tracker's client. It runs in a subprocess, so any method may raise, hang or crash.

    A subclass imports its library only within its methods.
    """

    name: ClassVar[str]
    """The name in a suite's `trackers`, which is also that of the extra and of its module."""
    variables: ClassVar[dict[str, str]]
    """Environment variables for the subprocess, which turn off the library's telemetry."""

    def __init__(self, suite_name: str) -> None:
        self.suite_name = suite_name

    @abstractmethod
    def get_destination(self) -> Destination:
        """Return the server and project that receive the runs, without sending a request."""

    @abstractmethod
    def open_run(self, run: Run) -> None:
        """Create `run`, or resume the run with its id. Several runs can be open at once."""

    @abstractmethod
    def log_points(self, run: Run, points: list[Point]) -> bool:
        """Add `points` to `run`. Return whether they were delivered, rather than buffered."""

    @abstractmethod
    def close_run(
        self, run: Run, status: RunStatus, metrics: dict[str, float], end_time: float
    ) -> None:
        """End `run` with its final `metrics`, and return once all of it has been delivered."""
