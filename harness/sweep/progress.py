"""The progress view of a sweep."""

import sys
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table as Grid
from rich.text import Text

from harness.errors import abbreviate_names
from harness.store.formatting import format_short_settings
from harness.store.status import Status
from harness.train.job import Job, Progress
from harness.utils.console import format_duration, print_message
from harness.worker.attempt import AttemptStatus, Outcome

_LINES_PER_TRIAL = 3


@dataclass(frozen=True)
class _RunningTrial:
    job: Job
    epochs: float
    status: Status


class _NotebookDisplay:
    """An output of a notebook's cell that shows `render()` every second. `Live` would need ipywidgets."""

    def __init__(self, render: Callable[[], RenderableType]) -> None:
        self.render = render
        self.is_stopped = threading.Event()
        # The context identifies the cell.
        self.thread = threading.Thread(
            target=self._refresh_until_stopped, daemon=True, context=copy_context()
        )

    def _refresh_until_stopped(self) -> None:
        from IPython.display import DisplayHandle

        console = Console(force_jupyter=False, force_terminal=True, color_system="256", width=120)
        handle = DisplayHandle()
        publish = handle.display
        while True:
            with console.capture() as capture:
                console.print(self.render())
            publish({"text/plain": capture.get()}, raw=True)
            publish = handle.update
            if self.is_stopped.wait(1):
                break
        handle.update({"text/plain": ""}, raw=True)

    def start(self) -> None:
        self.thread.start()

    def stop(self) -> None:
        self.is_stopped.set()
        self.thread.join()


class ProgressView:
    """Shows progress bars on a terminal or in a notebook. Otherwise it prints a line when a trial ends."""

    def __init__(self, title: str, total: int | None, budget_seconds: float | None = None) -> None:
        self.title = title
        self.total = total
        self.budget_seconds = budget_seconds
        self.swept: dict[str, dict[str, Any]] = {}
        """The swept settings, by trial id."""
        self.running: dict[str, _RunningTrial] = {}
        self.fallback_keys: set[str] = set()
        self.data_wait_keys: set[str] = set()
        self.reported_parameters: dict[str, set[str]] = {}
        self.ended_count = 0
        self.failed_count = 0
        self.first_progress: tuple[float, float] | None = None
        self.start_time = time.monotonic()
        self.console = Console(stderr=True)
        self.is_live = self.console.is_jupyter or sys.stderr.isatty()
        self.live = (
            _NotebookDisplay(self.render)
            if self.console.is_jupyter
            else Live(
                console=self.console,
                get_renderable=self.render,
                transient=True,
                refresh_per_second=1,
            )
        )

    def __enter__(self) -> ProgressView:
        if self.is_live:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def get_swept_settings(self, job: Job) -> dict[str, Any]:
        return self.swept.get(job.record.trial, {})

    def describe_job(self, job: Job) -> str:
        record = job.record
        row = " ".join(
            f"{record.variant} {format_short_settings(self.get_swept_settings(job))}".split()
        )
        kind = "" if record.kind == "trained" else f" ({record.kind})"
        if job.reused_record:
            kind = " (tested again)"
        dataset = record.trained_on if record.trained_on and job.is_training else record.dataset
        return f"{row} on {dataset}, seed {record.seed}{kind}"

    def update_job(self, key: str, job: Job, progress: Progress, status: Status) -> None:
        self.running[key] = _RunningTrial(job, progress.epochs, status)
        if progress.fallback_level and key not in self.fallback_keys:
            self.fallback_keys.add(key)
            print_message(
                f"{self.describe_job(job)}: stepped down to the {progress.fallback_level} level. See its log."
            )
        if progress.data_wait_fraction and key not in self.data_wait_keys:
            self.data_wait_keys.add(key)
            print_message(
                f"{self.describe_job(job)}: it waits for data "
                f"{progress.data_wait_fraction:.0%} of the time. "
                "Give it more cores with resources.cpus, or a faster disk."
            )
        reported = self.reported_parameters.setdefault(job.record.trial, set())
        if names := [n for n in progress.parameters_without_gradient if n not in reported]:
            reported.update(names)
            print_message(
                f"{self.describe_job(job)}: these trainable parameters received no gradient in an epoch: "
                f"{abbreviate_names(names)}. Use them in the loss, or list them in train.freeze."
            )
        # The speed is measured from the first step, to exclude startup.
        self.first_progress = self.first_progress or (
            time.monotonic(),
            self._compute_completed_trials(),
        )

    def remove_job(self, key: str) -> None:
        self.running.pop(key, None)

    def end_job(self, key: str, job: Job, outcome: Outcome) -> None:
        self.remove_job(key)
        self.ended_count += 1
        if outcome.status is AttemptStatus.FAILED:
            self.failed_count += 1
        if not self.is_live:
            print_message(
                f"[{self._format_count()}] {self.describe_job(job)}: {outcome}. {self._format_time_left()}".rstrip()
            )

    def reopen_job(self) -> None:
        self.ended_count -= 1
        self.failed_count -= 1

    def _compute_completed_trials(self) -> float:
        return self.ended_count + sum(
            running.epochs / max(1, running.job.train.epochs)
            for running in list(self.running.values())
        )

    def _format_count(self) -> str:
        return f"{self.ended_count}/{self.total}" if self.total else str(self.ended_count)

    def _format_time_left(self) -> str:
        estimates = (
            [self.budget_seconds - (time.monotonic() - self.start_time)]
            if self.budget_seconds
            else []
        )
        if (
            self.total
            and self.first_progress
            and (completed_since_start := self._compute_completed_trials() - self.first_progress[1])
            > 0
        ):
            estimates.append(
                (time.monotonic() - self.first_progress[0])
                / completed_since_start
                * (self.total - self._compute_completed_trials())
            )
        return (
            f"About {format_duration(min(estimates))} left."
            if estimates and min(estimates) > 0
            else ""
        )

    def render(self) -> RenderableType:
        failed = f", {self.failed_count} failed" if self.failed_count else ""
        status = self._format_time_left() or (
            "" if self.first_progress else "Starting the workers."
        )
        header = Grid.grid(padding=(0, 2))
        header.add_row(
            Text(self.title, "bold"),
            ProgressBar(self.total, self._compute_completed_trials(), width=24),
            Text(f"{self._format_count()} trials{failed}. {status}"),
        )
        rows = list(self.running.values())
        max_rows = max(1, (self.console.height - 4) // _LINES_PER_TRIAL)
        lines = [line for running in rows[:max_rows] for line in self._render_trial(running)]
        if len(rows) > max_rows:
            lines.append(Text(f"  and {len(rows) - max_rows} more: see `harness results`", "dim"))
        return Group(header, *lines)

    def _render_trial(self, running: _RunningTrial) -> list[Text]:
        epoch_count = max(1, running.job.train.epochs)
        texts = running.status.format_columns()
        position_fields = [
            f"epoch {min(int(running.epochs) + 1, epoch_count)}/{epoch_count}",
            texts["Step"] and f"step {texts['Step']}",
            texts["Speed"],
            texts["Left"] and f"{texts['Left']} left",
        ]
        score_fields = [
            texts["Validation"] and f"validation {texts['Validation']}",
            texts["Losses"] and f"losses {texts['Losses']}",
        ]
        return [
            Text(f"  {self.describe_job(running.job)}"),
            Text(f"    {', '.join(filter(None, position_fields))}", "dim"),
            Text(f"    {'; '.join(filter(None, score_fields))}", "dim"),
        ]
