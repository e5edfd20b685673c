"""A trial's run in a tracker, and how much of it the tracker has received."""

import secrets
import time
from contextlib import ExitStack
from datetime import datetime
from itertools import accumulate, batched
from typing import Self

from pydantic import BaseModel, ValidationError

from harness.planning.trials import Trial
from harness.store.directory import Directory
from harness.store.formatting import format_short_settings
from harness.store.locks import LockHeldError, acquire_lock
from harness.store.record import Record, flatten_metrics
from harness.store.store import Store

from .base import Point, Run, RunStatus
from .events import get_epoch_scalars, get_run_settings, read_step_points
from .process import TrackerProcess

RUN_FILE = "run.json"
_MAX_POINTS_PER_CALL = 200


class RunState(BaseModel):
    """A trial's run at one destination, with the last epoch and step that were delivered."""

    id: str
    start_time: float
    epoch: int = 0
    step: int = 0
    status: RunStatus | None = None
    """None unless the run was closed."""

    @classmethod
    def parse(cls, content: bytes | None) -> Self | None:
        try:
            return cls.model_validate_json(content or "")
        except ValidationError:
            return None


def format_row_label(trial: Trial) -> str:
    """Return a label that `trial` shares only with the other seeds of its row."""
    record = trial.record
    parts = [
        trial.row.name,
        format_short_settings(trial.swept_values),
        record.dataset,
        record.target.protocol if record.target.protocol != "full" else "",
        record.trained_on and f"trained on {record.trained_on}",
        record.kind if record.kind in ("evaluated", "ensemble") else "",
    ]
    return ", ".join(filter(None, parts))


def get_final_metrics(record: Record) -> dict[str, float]:
    """Return the metrics, the cost and the selected epoch of the finished `record`, by name."""
    values: dict[str, float | None] = {
        f"{section}/{name}": value
        for section, metrics in record.metrics.items()
        for name, value in flatten_metrics(metrics).items()
    }
    values |= {f"cost/{name}": value for name, value in record.cost or ()}
    values["selected epoch"] = record.epoch
    return {name: value for name, value in values.items() if value is not None}


def _get_end_time(record: Record) -> float:
    return datetime.fromisoformat(record.finished).timestamp() if record.finished else time.time()


class RunExporter:
    """Sends one trial to one tracker, under the lock of `directory`, which has its `RunState`."""

    def __init__(
        self, trial: Trial, store: Store, directory: Directory, tracker: TrackerProcess
    ) -> None:
        self.trial = trial
        self.store = store
        self.directory = directory
        self.tracker = tracker
        self.lock = ExitStack()
        self.run: Run | None = None
        """The run, while it is open."""
        self.has_opened_run = False

    def send_update(self, record: Record, status: RunStatus | None) -> None:
        """Send what is new in the stored `record`, and close the run unless `status` is None.

        Raises `LockHeldError` if another sweep is sending this trial.
        """
        if self.run is None:
            saved_state = RunState.parse(self.directory.read(RUN_FILE))
            if saved_state and self._is_up_to_date(saved_state, record, status):
                return
            self.run = self._open_run(record, saved_state)
            self.has_opened_run = True
        new_points = self._read_points(self.state, record)
        for points in batched(new_points, _MAX_POINTS_PER_CALL, strict=False):
            is_delivered = self.tracker.call("log_points", self.run, list(points))
            for point in points:
                setattr(self.state, point.axis, point.index)
            if is_delivered:
                self._save_state()
        if status:
            metrics = get_final_metrics(record) if status == "done" else {}
            self.tracker.call("close_run", self.run, status, metrics, _get_end_time(record))
            self.state.status = status
            self._save_state()
            self.release()

    def release(self) -> None:
        """Release the lock. The next update opens the run again, from the saved state."""
        self.run = None
        self.lock.close()

    def _save_state(self) -> None:
        self.directory.write(RUN_FILE, self.state.model_dump_json())

    def _is_up_to_date(self, state: RunState, record: Record, status: RunStatus | None) -> bool:
        has_same_status = state.status == (status or "interrupted")
        return state.status == "done" or (has_same_status and not self._read_points(state, record))

    def _open_run(self, record: Record, saved_state: RunState | None) -> Run:
        self.lock.enter_context(acquire_lock(self.directory))
        if RunState.parse(self.directory.read(RUN_FILE)) != saved_state:
            raise LockHeldError  # another sweep sent it before the lock was acquired
        curve_seconds = sum(epoch.seconds for epoch in self.store.load_curve(record))
        start_time = _get_end_time(record) - (record.cost.seconds if record.cost else curve_seconds)
        self.state = saved_state or RunState(id=secrets.token_hex(8), start_time=start_time)
        self.state.status = None
        self._save_state()
        labels = self.trial.record
        group = format_row_label(self.trial)
        settings = {"trial": labels.trial, "model": labels.model} | get_run_settings(labels)
        name = f"{group}, seed {labels.seed}"
        run = Run(self.state.id, name, group, settings, self.state.start_time)
        self.tracker.call("open_run", run)
        return run

    def _read_points(self, state: RunState, record: Record) -> list[Point]:
        """Return the points of `record` that follow those in `state`."""
        curve = self.store.load_curve(record)
        elapsed_seconds = accumulate(epoch.seconds for epoch in curve)
        return [*read_step_points(self.store, record, state.step)] + [
            Point("epoch", epoch.epoch, state.start_time + seconds, get_epoch_scalars(epoch))
            for epoch, seconds in zip(curve, elapsed_seconds, strict=True)
            if epoch.epoch > state.epoch
        ]
