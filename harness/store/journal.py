"""The journal of a search's trials, which is sufficient to resume an interrupted search."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from harness.utils.console import print_message

from .directory import Directory

_JOURNAL_FILE = "journal.json"


class SearchTrial(BaseModel):
    point: dict[str, Any]
    trial: str = ""
    state: Literal["running", "complete", "stopped", "failed"] = "running"
    scores: list[float] = []
    """The validation metric after each epoch."""
    ended: float = 0.0
    """The search's elapsed seconds when this search trial ended."""
    error: str | None = None

    @property
    def score(self) -> float:
        return max(self.scores)


class Journal(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    search_trials: list[SearchTrial] = Field([], alias="probes")
    seconds: float = 0.0

    @classmethod
    def read(cls, directory: Directory) -> Journal:
        try:
            return cls.model_validate_json(directory.read(_JOURNAL_FILE) or "{}")
        except ValidationError:
            print_message(
                f"{directory.get_path(_JOURNAL_FILE)} is damaged, so that search is treated as not started."
            )
            return cls()

    @property
    def failures(self) -> list[SearchTrial]:
        """The search trials that ran and failed. Invalid settings would only be rejected again."""
        return [trial for trial in self.search_trials if trial.state == "failed" and trial.trial]

    def reset_failures(self) -> None:
        """Mark `failures` as running again, and discard the time elapsed since the last other trial."""
        failures = self.failures
        for trial in failures:
            trial.state = "running"
            trial.error = None
            trial.scores = []
        if failures:
            self.seconds = max(
                (entry.ended for entry in self.search_trials if entry.state != "running"), default=0
            )

    def write(self, directory: Directory) -> None:
        directory.write(_JOURNAL_FILE, self.model_dump_json())

    def rank_trials(self) -> list[SearchTrial]:
        """Return one search trial per distinct point, best first. Completed precede early-stopped."""
        scored = [
            entry
            for entry in self.search_trials
            if entry.state in ("complete", "stopped") and entry.scores
        ]
        scored.sort(key=lambda trial: (trial.state != "complete", -trial.score))
        best_by_point: dict[str, SearchTrial] = {}
        for trial in scored:
            best_by_point.setdefault(repr(sorted(trial.point.items())), trial)
        return list(best_by_point.values())
