"""Tests of write failures and of overwrite protection."""

import errno
import os
import resource
import subprocess
from pathlib import Path

import pytest
from safetensors import SafetensorError

from harness.reporting.render.destination import read_manifest
from harness.sweep.preflight import prepare_machine
from support import suites
from support.models import run_trials
from support.processes import HARNESS
from support.results import fill_store, write_people_suite

NO_SPACE = os.strerror(errno.ENOSPC)


def test_report_on_full_disk_names_output_directory(cli):
    path = write_people_suite()
    fill_store(suites.plan_suite(path), lambda record: 40 + record.seed)
    cli("report", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        message = cli("report", path, status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "reports/suite could not be written" in message and "Free some space" in message


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, NO_SPACE),
        SafetensorError(f"I/O error: {NO_SPACE} (os error 28)"),
        OSError("1000000 requested and 8176 written"),
    ],
    ids=["Python", "safetensors", "NumPy"],
)
def test_any_command_reports_a_full_disk_without_a_traceback(cli, monkeypatch, error):
    def write_bytes(*_):
        raise error

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert "Free some space" in cli("init", status=2).err


def test_standard_output_on_a_full_disk_gives_one_message():
    with Path("/dev/full").open("w") as full:
        process = subprocess.run(
            [*HARNESS, "--version"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert NO_SPACE in line


def test_report_file_conflicts_are_rejected_before_training(cli, monkeypatch):
    reports = ["comparison", "ablation", "sensitivity", "robustness"]
    vary = {"data.noise": [0, 0.5], "model.width": [8, 9]}
    path = suites.write_tiny_suite(settings={"train.epochs": 1}, vary=vary, reports=reports)
    run_trials(path)
    cli("report", path)
    names = read_manifest(Path("reports/suite"))
    assert {"robustness.tex", "robustness-curve.png", "inference.csv"} <= names

    monkeypatch.setattr("harness.sweep.run.run_plan", None)
    for name in names:
        user_file = Path(f"with {name}", "suite", name)
        user_file.parent.mkdir(parents=True)
        user_file.write_text("mine")
        message = cli("run", path, "--debug", "--reports", f"with {name}", status=2).err
        assert "did not write" in message and name in message


def test_failed_size_estimate_is_not_cached():
    def crash(_):
        raise RuntimeError("the process died")

    jobs = [suites.plan_suite(suites.write_tiny_suite(settings={"model.width": 13})).trials[0].job]
    assert [*prepare_machine(jobs, crash).weights_bytes.values()] == [0]
    sizes = prepare_machine(jobs, lambda build: build()).weights_bytes
    assert min(sizes.values()) > 0 and prepare_machine(jobs, crash).weights_bytes == sizes


def test_tensorboard_error_is_logged_and_trial_finishes(cli):
    path = suites.write_tiny_suite()
    Path("runs").mkdir()
    suites.plan_suite(path).store.create()
    Path("runs/tensorboard").write_text("a file in place of the directory")
    cli("run", path, "--debug")
    (trial,) = cli("results", "--json").json
    assert trial["state"] == "done"
    assert Path(trial["log"]).read_text().count("TensorBoard events could not be written") == 1
