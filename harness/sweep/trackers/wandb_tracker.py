"""The tracker for Weights & Biases."""

import os
import re
from functools import cached_property
from typing import Any

from harness.errors import InvalidInputError
from harness.utils.hashing import compute_digest

from .base import Destination, Point, Run, RunStatus, Tracker

_MAX_NAME_LENGTH = 128
_EXIT_CODES = {"done": 0, "failed": 1, "interrupted": 255}  # W&B shows 255 as "killed"
_CALLER_VARIABLES = ("WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_LAUNCH")
"""These would attach every run to the W&B session, sweep or job of the calling program."""


def _limit_length(name: str) -> str:
    """Shorten `name` to W&B's limit. Different names stay different."""
    suffix = f" {compute_digest(name)}"
    is_too_long = len(name) > _MAX_NAME_LENGTH
    return name[: _MAX_NAME_LENGTH - len(suffix)] + suffix if is_too_long else name


class WandbTracker(Tracker):
    name = "wandb"
    variables = {
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_HOST": "",
        "WANDB_DOCKER": "",  # if unset, the Kubernetes API is asked for the pod's image
    }

    def __init__(self, suite_name: str) -> None:
        super().__init__(suite_name)
        self.open_runs: dict[str, Any] = {}
        for name in _CALLER_VARIABLES:
            os.environ.pop(name, None)

    @cached_property
    def settings(self) -> Any:
        """The user's W&B settings, with everything that W&B collects by itself turned off."""
        import wandb

        overrides = wandb.Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            label_disable=True,
            program="harness",
            sagemaker_disable=True,
            save_code=False,
            silent=True,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,  # which would also query a cloud provider's metadata address
            x_save_requirements=False,
        )
        return wandb.setup(overrides).settings

    @property
    def project(self) -> str:
        return self.settings.project or _limit_length(re.sub(r"[/\\#?%:]", "-", self.suite_name))

    def get_destination(self) -> Destination:
        settings = self.settings
        if settings.mode == "disabled":  # W&B would discard the runs, and they would count as sent
            raise InvalidInputError("its mode is `disabled`")
        is_offline = settings.mode in ("offline", "dryrun")
        project = "/".join(filter(None, [settings.entity, self.project]))
        return Destination(settings.base_url, project, settings.wandb_dir if is_offline else None)

    def open_run(self, run: Run) -> None:
        import wandb

        if run.id in self.open_runs:
            return
        wandb_run = wandb.init(
            project=self.project,
            id=run.id,
            name=_limit_length(run.name),
            group=_limit_length(run.group),
            config=run.settings,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
        )
        for axis in ("epoch", "step"):
            wandb_run.define_metric(axis, hidden=True)
        for section in ("loss", "train", "validation"):
            wandb_run.define_metric(f"{section}/*", step_metric="epoch")
        wandb_run.define_metric("loss by step/*", step_metric="step")
        self.open_runs[run.id] = wandb_run

    def log_points(self, run: Run, points: list[Point]) -> bool:
        for point in points:
            self.open_runs[run.id].log({point.axis: point.index, **point.scalars})
        return False

    def close_run(
        self, run: Run, status: RunStatus, metrics: dict[str, float], end_time: float
    ) -> None:
        wandb_run = self.open_runs.pop(run.id)
        wandb_run.summary.update(metrics)
        wandb_run.finish(_EXIT_CODES[status])
