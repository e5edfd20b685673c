"""Tests of the script that `harness submit` generates, which need no Slurm."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from harness.cli import app
from support import suites


def list_directives(cli, *options):
    script = cli("submit", suites.write_tiny_suite(), "--dry-run", *options).out
    return re.findall(r"^#SBATCH (.*)", script, re.MULTILINE)


def test_script_survives_node_failure_and_may_be_requeued(cli):
    assert {"--no-kill", "--requeue", "--open-mode=append"} <= set(list_directives(cli))


def test_submit_has_every_option_of_run_that_applies_to_a_job():
    commands = typer.main.get_command(app).commands
    run, submit = (
        {name for parameter in commands[command].params for name in parameter.opts}
        for command in ("run", "submit")
    )
    assert run - submit == {"--address", "--wait-for-nodes", "--debug"}


def test_script_passes_user_text_to_run_unchanged(cli, tmp_path, monkeypatch):
    text = """it's "a" $(touch x) `y` #1 \\n;*"""
    (tmp_path / text).mkdir()
    monkeypatch.chdir(tmp_path / text)
    suite = suites.write_tiny_suite(variants={text: {}})
    interpreter = tmp_path / "my python"
    interpreter.write_text('#!/bin/sh\nprintf "%s\\0" "$PWD" "$@"')
    interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    options = ["--set", "seeds=[0, 1]", "--only", text, "--store", f"{text}\n", "--reports", text]
    options += ["--data-root", text, "--restore-weights", "--accept-old-code"]
    script = cli("submit", suite, *options, "--dry-run").out
    output = subprocess.check_output(["sh"], input=script, text=True, cwd=tmp_path)
    directory, _, _, _, *arguments = output.split("\0")[:-1]
    run = typer.main.get_command(app).commands["run"]
    assert Path(directory) == Path.cwd()
    assert (
        run.make_context("run", arguments).params
        == run.make_context("run", [str(suite), *options]).params
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], []),
        (["--gpus-per-node=a100:2"], ["--cpus-per-task=16", "--mem=48G"]),
        (["--gpus-per-node=2", "--mem-per-gpu", "9G"], ["--cpus-per-task=16", "--mem-per-gpu 9G"]),
        (["--gpus-per-node=2", "--cpus-per-gpu=3"], ["--mem=48G", "--cpus-per-gpu=3"]),
        (["--gpus-per-node=2", "--exclusive", "--mem=0"], ["--mem=0"]),
    ],
)
def test_default_cores_and_memory_yield_to_conflicting_options(cli, options, expected):
    directives = list_directives(cli, *options)
    assert [line for line in directives if line.startswith(("--cpus", "--mem"))] == expected


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ([], 120),
        (["--time", "2"], 30),
        (["-t", "2"], 30),
        (["-t4:00"], 60),
        (["--time", "0:04:00"], 60),
        (["--time", "4:00:00"], 120),
        (["--time", "0-1"], 120),
        (["--time", "0-0:2"], 30),
        (["--time", "0"], 120),
        (["--time", "unlimited"], 120),
    ],
)
def test_warning_signal_leaves_most_of_a_short_time_limit(cli, options, seconds):
    assert f"--signal=B:USR1@{seconds}" in list_directives(cli, *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "train.epocs=1"], "train.epochs"),
        (["--only", "absent"], "no variant absent"),
        (["--set", "resources.gpus=4", "--gpus-per-node", "2"], "resources.gpus (4) exceeds"),
        (["--gpus-per-node", "a100"], "expected COUNT or TYPE:COUNT"),
        (["--time", "4h"], "--time 4h: expected"),
        (["--comment", "a\ntouch x"], "line break"),
        (["--qos=high", "other.yaml"], "Unexpected argument 'other.yaml'"),
        (["--address=head:6379"], "--address does not apply"),
        ([], "sbatch was not found"),
    ],
)
def test_submit_rejects_invalid_input(cli, monkeypatch, options, message):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert message in cli("submit", suites.write_tiny_suite(), *options, status=2).err
