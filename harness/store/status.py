"""The progress of a running trial, for display only. No result depends on it."""

from typing import Any

from pydantic import BaseModel, ValidationError

from harness.utils.console import format_duration

from .directory import Directory

STATUS_FILE = "status.json"


class Status(BaseModel):
    swept: dict[str, Any] = {}
    step: int = 0
    total_steps: int = 0
    losses: dict[str, float] = {}
    validation: dict[str, float] = {}
    """The latest value of the metric that selects the epoch, by metric name."""
    steps_per_second: float | None = None
    """Including the time for validation and checkpoints."""
    seconds_left: float | None = None

    @classmethod
    def read(cls, directory: Directory) -> Status | None:
        try:
            return cls.model_validate_json(directory.read(STATUS_FILE) or "")
        except ValidationError:
            return None

    def format_columns(self) -> dict[str, str]:
        """Return the formatted values by column heading. An unknown value is an empty string."""
        speed = self.steps_per_second
        return {
            "Step": f"{self.step:,}/{self.total_steps:,}" if self.total_steps else "",
            "Losses": ", ".join(f"{name} {value:.3g}" for name, value in self.losses.items()),
            "Validation": ", ".join(
                f"{name} {value:.2f}" for name, value in self.validation.items()
            ),
            "Speed": _format_speed(speed) if speed else "",
            "Left": "" if self.seconds_left is None else format_duration(self.seconds_left),
        }


def _format_speed(steps_per_second: float) -> str:
    if steps_per_second < 1:
        return f"{1 / steps_per_second:.1f} s/step"
    return f"{steps_per_second:.1f} steps/s"
