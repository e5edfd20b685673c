"""Tests of `trackers` with a real MLflow server and with W&B's offline mode."""

import json
import os
import signal
import socket
from contextlib import chdir
from pathlib import Path

import pytest

from support import suites
from support.processes import Command, find_free_port, run_command
from support.trackers import parse_wandb_items, read_offline_runs, run_mlflow_server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_figures")]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("mlflow")), run_mlflow_server() as server:
        yield server


@pytest.fixture
def server(shared_server, monkeypatch, tmp_path):
    """Return the MLflow server, and configure both trackers as a user would."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_server.uri)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{find_free_port()}")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    return shared_server


def load_curve(trial):
    curve = json.loads(Path("runs/trials", trial["trial"], "curve.json").read_text())
    return [(point["epoch"], point["losses"]["contrast"]) for point in curve]


def list_wandb_history(run, axis, key):
    rows = (parse_wandb_items(history.item) for history in run["history"])
    return [(row[axis], row[key]) for row in rows if key in row]


def test_trackers_receive_each_trial_once_and_only_on_request(cli, server):
    path = suites.write_tiny_suite("once.yaml", seeds=[0], vary={"model.width": [8, 24]})
    cli("run", path, "--debug")
    assert server.list_runs("once") == [] and not Path("wandb").exists()

    options = ["--set", "trackers=[wandb, mlflow]", "--set", "seeds=[0, 1]"]
    assert "[2/2]" in cli("run", path, "--debug", *options).err  # seed 0 is not trained again
    assert cli("run", path, "--debug", *options).err == ""
    trials = cli("results", path, "--json", *options).json
    mlflow_runs, wandb_runs = server.list_runs("once"), read_offline_runs()
    assert len(trials) == len(mlflow_runs) == len(wandb_runs) == 4
    for trial in trials:
        width, recall = trial["config"]["model.width"], trial["metrics"]["test"]["t2i"]["R@1"]
        group = f"tiny, width={width}, toy-regions"
        name = f"{group}, seed {trial['seed']}"

        (run,) = (run for run in mlflow_runs if run["run_name"] == name)
        assert (run["status"], run["tags"]["group"]) == ("FINISHED", group)
        assert (run["params"]["trial"], run["params"]["model.width"]) == (
            trial["trial"],
            str(width),
        )
        assert run["metrics"]["test/t2i R_at_1"] == recall
        assert server.get_curve(run, "loss/contrast") == load_curve(trial)
        assert [step for step, _ in server.get_curve(run, "loss by step/contrast")] == [
            *range(1, 21)
        ]
        assert run["tags"].keys() == {"group", "harness.run_id", "mlflow.runName"}

        (run,) = (run for run in wandb_runs if run["run"][0].display_name == name)
        header = run["run"][0]
        assert (header.project, header.run_group, run["exit"][0].exit_code) == ("once", group, 0)
        assert parse_wandb_items(header.config.update)["model.width"] == width
        summary = parse_wandb_items(item for record in run["summary"] for item in record.update)
        assert summary["test/t2i R@1"] == recall
        assert list_wandb_history(run, "epoch", "loss/contrast") == load_curve(trial)
        assert len(list_wandb_history(run, "step", "loss by step/contrast")) == 20
        assert not header.host and not header.HasField("git")
        assert run.keys() == {"header", "run", "telemetry", "metric", "history", "summary", "exit"}
    assert not [*Path("wandb").glob("offline-run-*/files/*")]


def test_resumed_trial_continues_its_run(cli, workspace, server, fork_server):
    workspace.insert("imports", "import os, time")
    workspace.edit(
        "    def losses(self, batch):\n",
        "    def start_epoch(self, epoch):\n"
        "        self.is_slow = epoch >= int(os.environ.get('FAST_EPOCH_COUNT', 99))\n\n"
        "    def losses(self, batch):\n"
        "        time.sleep(self.is_slow)\n",
    )
    settings = {"train.epochs": 8, "train.batch_size": 16}
    path = workspace.write_suite("resume.yaml", settings, trackers=["wandb", "mlflow"])

    def wait_for_epochs(command, epoch_count):
        command.wait_until(lambda: command.output.count("Sending trials to") == 2)
        (state,) = Path("runs/trials").glob("*/trackers/mlflow-*/run.json")
        command.wait_until(lambda: json.loads(state.read_text())["epoch"] >= epoch_count)
        (run,) = server.list_runs("resume")
        assert run["status"] == "RUNNING"
        assert len(server.get_curve(run, "loss/contrast")) >= epoch_count

    with Command("run", path, "--debug", env={"FAST_EPOCH_COUNT": "1"}) as command:
        wait_for_epochs(command, 1)  # and then SIGKILL
    with Command("run", path, "--debug", env={"FAST_EPOCH_COUNT": "4"}) as command:
        wait_for_epochs(command, 4)
        command.process.send_signal(signal.SIGINT)
        command.finish(130)
    assert server.list_runs("resume")[0]["status"] == "KILLED"
    assert "failed" not in run_command("run", path)

    (trial,) = cli("results", "--json").json
    (run,) = server.list_runs("resume")
    assert run["status"] == "FINISHED"
    assert server.get_curve(run, "loss/contrast") == load_curve(trial)
    steps = [step for step, _ in server.get_curve(run, "loss by step/contrast")]
    assert len(steps) == len(set(steps)) and steps[-1] == 80
    first_directory = min(Path("wandb").glob("offline-run-*"))
    next(first_directory.glob("*.wandb")).unlink()  # SIGKILL may have truncated it
    interrupted, resumed = read_offline_runs()
    assert interrupted["run"][0].run_id == resumed["run"][0].run_id
    assert first_directory.name.endswith(resumed["run"][0].run_id) and resumed["run"][0].resume
    assert (interrupted["exit"][0].exit_code, resumed["exit"][0].exit_code) == (255, 0)
    histories = [
        list_wandb_history(run, "epoch", "loss/contrast") for run in (interrupted, resumed)
    ]
    assert histories[0] + histories[1] == load_curve(trial)


def test_hanging_server_is_reported_once_and_next_run_catches_up(cli, server, monkeypatch):
    path = suites.write_tiny_suite("hang.yaml", seeds=[0, 1], trackers="mlflow")
    processes = server.command.list_processes()
    try:
        for process in processes:
            process.suspend()
        with monkeypatch.context() as patch:
            patch.setattr("harness.sweep.trackers.process.CALL_TIMEOUT_SECONDS", 4)
            output = cli("run", path, "--debug").err
    finally:
        for process in processes:
            process.resume()
    assert output.count("mlflow") == 1 and "no response for" in output
    assert [trial["state"] for trial in cli("results", "--json").json] == ["done", "done"]
    assert "[1/" not in cli("run", path, "--debug").err
    assert [run["status"] for run in server.list_runs("hang")] == ["FINISHED", "FINISHED"]


def test_closed_ports_are_reported_once_without_credentials(cli, server, monkeypatch):
    monkeypatch.setattr("harness.sweep.trackers.process.CALL_TIMEOUT_SECONDS", 4)
    path = suites.write_tiny_suite(seeds=[0, 1], trackers=["wandb", "mlflow"])
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@{address}")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        output = cli("run", path, "--debug").err
    for name in ("wandb", "mlflow"):
        (line,) = (line for line in output.splitlines() if f" {name}" in line)
        assert line.startswith(f"The tracker {name} (suite at http://{address}) failed: ")
    assert "secret" not in output
    assert [trial["state"] for trial in cli("results", "--json").json] == ["done", "done"]
