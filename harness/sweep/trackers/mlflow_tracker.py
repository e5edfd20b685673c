"""The tracker for MLflow."""

import os
import re
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from harness.errors import InvalidInputError

from .base import Destination, Point, Run, RunStatus, Tracker, remove_credentials

_ID_TAG = "harness.run_id"
_STATUSES = {"done": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_MAX_KEY_LENGTH = 250


def format_mlflow_key(name: str) -> str:
    """Return `name` as a valid key of a metric or parameter: `t2i R@1` becomes `t2i R_at_1`."""
    key = re.sub(r"[^\w./: -]", "_", name.replace("@", "_at_"))[:_MAX_KEY_LENGTH]
    return "/".join(part.lstrip(".") or "_" for part in key.split("/"))[:_MAX_KEY_LENGTH]


def _to_milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


class MlflowTracker(Tracker):
    """Uses `MlflowClient`, since `mlflow.start_run` adds the user's name and the git state."""

    name = "mlflow"
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the caller retries
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }

    def __init__(self, suite_name: str) -> None:
        super().__init__(suite_name)
        self.experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or suite_name
        self.mlflow_run_ids: dict[str, str] = {}

    @cached_property
    def client(self) -> Any:
        import mlflow

        return mlflow.MlflowClient()

    @cached_property
    def experiment_id(self) -> str:
        if experiment := self.client.get_experiment_by_name(self.experiment_name):
            return experiment.experiment_id
        return self.client.create_experiment(self.experiment_name)

    def get_destination(self) -> Destination:
        import mlflow

        if not (mlflow.is_tracking_uri_set() or find_spec("sqlalchemy")):
            raise InvalidInputError(
                "MLFLOW_TRACKING_URI is not set, and a local database needs `pip install mlflow`"
            )
        return Destination(remove_credentials(mlflow.get_tracking_uri()), self.experiment_name)

    def open_run(self, run: Run) -> None:
        from mlflow.entities import Param

        query = f"tags.`{_ID_TAG}` = '{run.id}'"
        if matches := self.client.search_runs([self.experiment_id], query):
            mlflow_run = matches[0]
            self.client.update_run(mlflow_run.info.run_id, "RUNNING")
        else:
            tags = {_ID_TAG: run.id, "group": run.group}
            start_time = _to_milliseconds(run.start_time)
            mlflow_run = self.client.create_run(self.experiment_id, start_time, tags, run.name)
        self.mlflow_run_ids[run.id] = mlflow_run.info.run_id
        parameters = [
            Param(key, str(value))
            for name, value in run.settings.items()
            if (key := format_mlflow_key(name)) not in mlflow_run.data.params  # they are immutable
        ]
        self.client.log_batch(mlflow_run.info.run_id, params=parameters)

    def log_points(self, run: Run, points: list[Point]) -> bool:
        from mlflow.entities import Metric

        metrics = [
            Metric(format_mlflow_key(name), value, _to_milliseconds(point.time), point.index)
            for point in points
            for name, value in point.scalars.items()
        ]
        self.client.log_batch(self.mlflow_run_ids[run.id], metrics)
        return True

    def close_run(
        self, run: Run, status: RunStatus, metrics: dict[str, float], end_time: float
    ) -> None:
        self.log_points(run, [Point("step", 0, end_time, metrics)])
        run_id = self.mlflow_run_ids.pop(run.id)
        self.client.set_terminated(run_id, _STATUSES[status], _to_milliseconds(end_time))
