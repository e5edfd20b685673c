"""Tests that a sweep continues after trials exit, crash, hang or corrupt their process."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir
from pathlib import Path

import psutil
import pytest

from harness.utils import heartbeat
from support import suites
from support.processes import HARNESS, Command, run_command, wait_until

pytestmark = pytest.mark.slow
SERIAL_RESOURCES = {"cpus": psutil.cpu_count(), "stall_minutes": 0.1}
CRASHES = {
    "exit": ("SystemExit: told to exit", 1),
    "segfault": ("SIGSEGV, Segmentation fault (twice in epoch 1, step 3)", 2),
    "killed": ("SIGKILL, as when the machine runs out of memory (twice in epoch 1, step 3)", 2),
    "hang": ("no progress for 6 s (in epoch 1, step 3)", 1),
}
"""Maps `model.fault` to the reported cause and the number of attempts."""


def load_results(cli, path):
    trials = cli("results", path, "--json").json
    return {t["variant"]: t | {"log": Path(t["log"]).read_text()} for t in trials}


def count_starts(trial):
    return trial["log"].count("From the beginning.")


@pytest.fixture(scope="module", params=[[], ["--debug"]], ids=["on Ray", "under --debug"])
def crashed_sweep(request, tmp_path_factory, fork_server_variables):
    """Run a trial for each of `CRASHES` and then a healthy one. Return the suite and the output."""
    variants = {fault: {"model.fault": fault} for fault in [*CRASHES, "none"]}
    with chdir(tmp_path_factory.mktemp("crashes")):
        path = suites.write_tiny_suite(variants=variants, resources=SERIAL_RESOURCES)
        return path, run_command("run", path, *request.param, status=1, env=fork_server_variables)


@pytest.mark.xdist_group("crashes")
def test_sweep_continues_after_crashes(cli, crashed_sweep, monkeypatch):
    path, _ = crashed_sweep
    monkeypatch.chdir(path.parent)
    states = [trial["state"] for trial in load_results(cli, path).values()]
    assert states == ["failed"] * len(CRASHES) + ["done"]


@pytest.mark.xdist_group("crashes")
@pytest.mark.parametrize("fault", CRASHES)
def test_crash_is_reported_with_cause_and_stack(cli, crashed_sweep, monkeypatch, fault):
    path, output = crashed_sweep
    monkeypatch.chdir(path.parent)
    trial = load_results(cli, path)[fault]
    cause, attempt_count = CRASHES[fault]
    assert cause in trial["error"] and cause in output and count_starts(trial) == attempt_count
    assert re.search(r'tiny\.py", line \d+,? in inject_faults', trial["log"]), trial["log"]


@pytest.mark.usefixtures("fork_server")
def test_run_names_cause_if_ray_does_not_start():
    path = suites.write_tiny_suite()
    with Command("run", path, env={"RAY_OVERRIDE_RESOURCES": "{"}) as command:
        assert "Ray did not start on this machine (JSONDecodeError" in command.finish(status=2)
        wait_until(lambda: not command.list_processes(), 30)


@pytest.mark.usefixtures("fork_server")
def test_debug_prints_exception_traceback():
    path = suites.write_tiny_suite(settings={"model.fault": "raise"})
    output = run_command("run", path, "--debug", status=1)
    assert re.search(r'(?s)Traceback .*tiny\.py", line \d+, in start_epoch', output)


@pytest.mark.usefixtures("fork_server")
def test_crash_in_build_does_not_terminate_driver(cli):
    path = suites.write_tiny_suite(variants={"bad": {"model.fault": "build"}, "good": {}})
    run_command("run", path, "--debug", status=1)
    bad, good = load_results(cli, path).values()
    assert "status 7 (twice while building the model)" in bad["error"] and good["state"] == "done"
    assert re.search(r'tiny\.py", line \d+ in build', bad["log"])


@pytest.mark.usefixtures("fork_server")
def test_corrupted_worker_is_replaced_before_queued_trials_fail(cli):
    """The `poison` fault makes every later trial in its process raise an ordinary exception."""
    variants = {"poison": {"model.fault": "poison"}}
    variants |= {f"healthy {n}": {"model.width": 8 + n} for n in range(4)}
    path = suites.write_tiny_suite(variants=variants)
    with Command("run", path, "--debug") as sweep:
        sweep.finish()
    trials = load_results(cli, path).values()
    assert [count_starts(trial) for trial in trials] == [1, 2, 2, 1, 1]


@pytest.mark.usefixtures("fork_server")
def test_failed_rank_is_reported_and_later_trials_reuse_processes(cli):
    variants = {name: {"model.fault": name, "model.on_rank": 1} for name in ("segfault", "gloo")}
    variants |= {f"healthy {n}": {"model.width": 8 + n} for n in range(3)}
    path = suites.write_tiny_suite(variants=variants, resources={"workers": 2})
    run_command("run", path, status=1)
    segfault, gloo, *healthy = load_results(cli, path).values()
    assert "SIGSEGV" in segfault["error"] and re.search(
        r"\[rank 1].* inject_faults", segfault["log"]
    )
    assert "gloo has no memory" in gloo["error"] and "[rank 1] Traceback" in gloo["log"]
    assert count_starts(gloo) == 1 and {trial["state"] for trial in healthy} == {"done"}
    rank_pids = [set(re.findall(r"process (\d+)", trial["log"])) for trial in healthy]
    assert len(rank_pids[-1]) == 2 and rank_pids[-1] == rank_pids[-2]


@pytest.mark.usefixtures("fork_server")
def test_breakpoint_under_debug_does_not_trigger_stall_timeout(cli):
    path = suites.write_tiny_suite(
        settings={"model.fault": "breakpoint"}, resources={"stall_minutes": 0.05}
    )
    input_script = (
        "import time; print('p 6 * 7', flush=True); time.sleep(float(input())); print('c')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", input_script], **pipes) as input_process,
        subprocess.Popen(
            [*HARNESS, "run", path, "--debug"], **pipes | {"stdin": input_process.stdout}
        ) as sweep,
    ):
        assert any("42" in line for line in sweep.stdout)
        print(5, file=input_process.stdin, flush=True)
        sweep.stdout.read()
    assert sweep.returncode == 0 and count_starts(load_results(cli, path)["tiny"]) == 1


def test_parent_debugger_breakpoints_are_hit():
    line = next(n for n, text in enumerate(suites.TINY.open(), 1) if "starts epoch" in text)
    commands = f"tbreak {suites.TINY}:{line}\nc\np 'stopped in epoch', epoch\nc\nq\n"
    command = [
        sys.executable,
        "-m",
        "pdb",
        "-m",
        "harness",
        "run",
        suites.write_tiny_suite(),
        "--debug",
    ]
    result = subprocess.run(command, input=commands, capture_output=True, text=True, check=True)
    assert "('stopped in epoch', 0)" in result.stdout and ": done." in result.stderr


def test_heartbeat_from_another_thread_does_not_revert_step(monkeypatch):
    monkeypatch.setattr(heartbeat, "_WRITER", heartbeat._HeartbeatWriter())
    write, write_started = os.pwrite, threading.Event()

    def write_with_delay(*arguments):
        if threading.current_thread() is heartbeat_thread:
            write_started.set()
            time.sleep(0.2)
        return write(*arguments)

    heartbeat_thread = threading.Thread(target=heartbeat.send_heartbeat)
    monkeypatch.setattr(os, "pwrite", write_with_delay)
    with tempfile.TemporaryFile() as file:
        heartbeat.set_output_file(file.fileno())
        heartbeat.report_step("step 2")
        heartbeat_thread.start()
        write_started.wait()
        heartbeat.report_step("step 3")
        heartbeat_thread.join()
        assert heartbeat.Position.read(file.fileno()) == heartbeat.Position(
            "step 3", heartbeat_count=3
        )
