"""An MLflow server on loopback, a reader of W&B's offline runs, and a tracker that writes a file."""

import json
import os
import struct
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from harness.sweep.trackers.base import Destination, Tracker

from .processes import Command, find_free_port

_SERVER_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<4xHB")  # a checksum, the size and the kind of chunk
_FINAL_CHUNK_KINDS = (1, 4)


@dataclass
class MlflowServer:
    uri: str
    command: Command

    def request(self, path, body=None):
        data = body and json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        with urlopen(
            Request(f"{self.uri}/api/2.0/mlflow/{path}", data, headers), timeout=60
        ) as reply:
            return json.load(reply)

    def list_runs(self, experiment_name):
        """Return each run's `info`, with its `tags`, `params` and `metrics` as dictionaries."""
        experiments = self.request("experiments/search", {"max_results": 100})["experiments"]
        ids = [e["experiment_id"] for e in experiments if e["name"] == experiment_name]
        runs = self.request("runs/search", {"experiment_ids": ids}).get("runs", []) if ids else []
        return [
            run["info"]
            | {
                section: {item["key"]: item["value"] for item in run["data"].get(section, [])}
                for section in ("tags", "params", "metrics")
            }
            for run in runs
        ]

    def get_curve(self, run, key):
        query = urlencode({"run_id": run["run_id"], "metric_key": key, "max_results": 1000})
        metrics = self.request(f"metrics/get-history?{query}").get("metrics", [])
        return sorted((metric["step"], metric["value"]) for metric in metrics)

    def is_ready(self):
        with suppress(OSError):
            return self.request("experiments/search", {"max_results": 1})


@contextmanager
def run_mlflow_server():
    """Run a server whose database is in the working directory."""
    port = find_free_port()
    arguments = ["server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    program = [sys.executable, "-m", "mlflow"]
    with Command(*arguments, env=_SERVER_VARIABLES, program=program) as command:
        server = MlflowServer(f"http://127.0.0.1:{port}", command)
        command.wait_until(server.is_ready)
        yield server


def _iter_wandb_records(content):
    """Yield the payloads of a `.wandb` file, which has LevelDB's log format after a 7-byte header."""
    offset, payload = 7, b""
    while offset < len(content):
        if (remainder := -offset % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            offset += remainder
        size, kind = _CHUNK_HEADER.unpack_from(content, offset)
        offset += _CHUNK_HEADER.size + size
        payload += content[offset - size : offset]
        if kind in _FINAL_CHUNK_KINDS:
            yield payload
            payload = b""


def read_offline_runs():
    """Return the records of each offline run in `./wandb` by their type, oldest run first."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    from wandb.proto.wandb_internal_pb2 import Record

    runs = []
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        runs.append(defaultdict(list))
        for record in map(Record.FromString, _iter_wandb_records(path.read_bytes())):
            record_type = record.WhichOneof("record_type")
            runs[-1][record_type].append(getattr(record, record_type))
    return runs


def parse_wandb_items(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


class FileTracker(Tracker):
    """Appends its calls to `calls.jsonl`. `faults.json` maps a run's name to a fault on opening it."""

    name = "mlflow"
    variables = {}

    def get_destination(self):
        return Destination(os.environ.get("FILE_TRACKER_ADDRESS", "file"), self.suite_name)

    def open_run(self, run):
        faults = Path("faults.json")
        match json.loads(faults.read_text()).get(run.name) if faults.exists() else None:
            case "raise":
                raise ValueError("rejected by http://user:secret@127.0.0.1/")
            case "crash":
                os._exit(3)
            case "hang":
                time.sleep(1000)
        self._record_call("open", run, run.group)

    def log_points(self, run, points):
        self._record_call("log", run, [[point.axis, point.index] for point in points])

    def close_run(self, run, status, metrics, end_time):
        self._record_call("close", run, status)

    def _record_call(self, method, run, value):
        with Path("calls.jsonl").open("a") as file:
            print(json.dumps([method, run.id, run.name, value]), file=file)


def read_calls(method):
    """Return the run's id, the run's name and the value of each `FileTracker` call of `method`."""
    path = Path("calls.jsonl")
    calls = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [tuple(call[1:]) for call in calls if call[0] == method]
