"""Tests of `harness doctor` and the checks that `harness run` shares with it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from harness.doctor import device_calls, gpus, host
from harness.doctor.checklists import Requirements
from harness.doctor.speed import compare, markdown, parity
from harness.doctor.speed.timing import Timing
from harness.errors import InvalidInputError
from harness.store.store import Store
from harness.sweep import preflight
from harness.sweep.ray.cluster import is_loopback
from harness.sweep.ray.environment import create_scratch_directory
from harness.utils import machine
from harness.worker.attempt import AttemptEndedError, AttemptStatus, Outcome
from harness.worker.fork_client import run_fork_server
from harness.worker.training import Device
from support import suites
from support.benchmarks import SMALL, WRONG
from support.processes import run_command

pytestmark = pytest.mark.usefixtures("empty_figures")
skip_if_gpu_available = pytest.mark.skipif(
    torch.cuda.is_available(), reason="needs a machine without one"
)
H100 = device_calls.GpuInfo("H100", (9, 0), 80 << 30, ["sm_75", "sm_90"])
WHEEL = device_calls.TorchBuild("2.14.1", "13.0", 0, "the driver is too old")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(driver):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{driver}, NVIDIA A100'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.mark.slow
def test_doctor_outputs_json_without_heavy_imports_downloads_or_leftover_files(
    tmp_path, monkeypatch
):
    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for name in ("ray", "polars", "spacy"):
        (blocked / f"{name}.py").write_text("raise ModuleNotFoundError")
    package = blocked / "mine-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[harness.benchmarks]\nmine = support.benchmarks:CUSTOM_BENCHMARK"
    )
    monkeypatch.setenv("PYTHONPATH", f"{blocked}:{suites.REPOSITORY / 'tests'}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", [str(blocked), *sys.path])  # the fork server inherits it
    command = [sys.executable, "-m", "harness", "doctor", "--json"]
    command += ["--speed", "--model", "mine"]
    # The shared fork server has already imported polars.
    preloaded_modules = ["harness.doctor.speed.compare", "deepspeed", "open_clip"]
    with create_scratch_directory() as directory, run_fork_server(preloaded_modules, directory):
        report = json.loads(subprocess.check_output(command))
    assert report["ok"] and {tuple(check) for check in report["checks"]} == {
        ("name", "ok", "detail")
    }
    names = {check["name"] for check in report["checks"]}
    assert names > {"driver", "compiler", "nccl", "shared memory", "space", "locking", "caches"}
    step, evaluation = (check["detail"] for check in report["checks"][-2:])
    assert "the same losses and gradients" in step and "the same ranks" in evaluation
    assert [entry.name for entry in tmp_path.iterdir()] == ["blocked"]


@pytest.mark.slow
@skip_if_gpu_available
def test_unusable_gpu_fails_doctor_and_stops_run(cli, nvidia_smi):
    nvidia_smi("535.104.05")
    report = cli("doctor", "--json", status=1).json
    (failed,) = (check for check in report["checks"] if not check["ok"])
    assert (
        not report["ok"] and failed["name"] == "driver" and "resources.gpus=0" in failed["detail"]
    )
    assert failed["detail"] in cli("run", suites.write_tiny_suite(), "--debug", status=2).err
    assert cli("results", "--json").json == []
    assert (
        "the CPU"
        in cli("run", suites.write_tiny_suite(), "--debug", "--set", "resources.gpus=0").err
    )


def run_gpu_checks(wheel, gpu=H100, kernel_error=None, free=80 << 30):
    def call(function):
        if function is device_calls.get_torch_build:
            return wheel
        if function.func is device_calls.get_gpu_info:
            return gpu
        if kernel_error and function.args == (0,):
            raise AttemptEndedError(Outcome(AttemptStatus.LOST, kernel_error))
        return free

    return gpus.check_gpus(call, is_required=False)


@pytest.mark.parametrize(
    ("driver", "wheel", "detail"),
    [
        ("535.104.05", WHEEL, "Upgrade the driver to 580 or newer"),
        (
            "580.65.06",
            replace(WHEEL, cuda_version=None),
            "built without CUDA, so it cannot use the NVIDIA",
        ),
        ("580.65.06", replace(WHEEL, init_error="Error 802"), "Error 802"),
    ],
)
def test_wheel_incompatible_with_driver_is_explained(nvidia_smi, driver, wheel, detail):
    nvidia_smi(driver)
    (check,) = run_gpu_checks(wheel).checks
    assert not check.ok and detail in check.detail


@pytest.mark.parametrize(
    ("options", "ok", "detail"),
    [
        ({}, True, "H100 runs kernels, with 80.0 of 80.0 GiB free"),
        ({"free": 1 << 30}, True, "Another process is using it"),
        ({"free": None}, True, "is full"),
        ({"gpu": replace(H100, capability=(7, 5))}, True, "no bf16 units"),
        ({"kernel_error": "ECC error"}, False, "Hide it with CUDA_VISIBLE_DEVICES"),
        (
            {"kernel_error": "no kernel image", "gpu": replace(H100, capability=(7, 0))},
            False,
            "It is an sm_70, and this PyTorch was built for sm_75, sm_90",
        ),
    ],
)
def test_each_gpu_is_checked_separately(options, ok, detail):
    examination = run_gpu_checks(replace(WHEEL, gpu_count=2), **options)
    _, first, second = examination.checks
    assert (first.name, first.ok, second.ok) == ("gpu 0", ok, True) and detail in first.detail
    assert list(examination.usable) == ([0, 1] if ok else [1])


def test_out_of_memory_is_distinguished_from_gpu_fault(monkeypatch):
    def measure_with_error(error, code=None):
        error.error_code = code
        monkeypatch.setattr("harness.utils.devices.run_test_kernels", Mock(side_effect=error))
        return device_calls.measure_free_bytes(0)

    assert measure_with_error(torch.OutOfMemoryError()) is None
    assert measure_with_error(torch.AcceleratorError(), code=2) is None
    with pytest.raises(torch.AcceleratorError):
        measure_with_error(torch.AcceleratorError(), code=214)


@pytest.mark.slow
@pytest.mark.usefixtures("fork_server")
def test_collectives_check_passes_and_reports_invalid_interface(monkeypatch):
    assert gpus.check_collectives([Device("here")] * 2).ok
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    check = gpus.check_collectives([Device("here")] * 2)
    assert not check.ok and "absent0" in check.detail


def test_missing_compiler_and_low_shared_memory_are_warnings(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    for check, remedy in (
        (host.check_compiler(), "Install gcc"),
        (host.check_shared_memory(), "--shm-size"),
    ):
        assert check.ok and check.is_warning and remedy in check.detail


def test_full_disk_or_unwritable_cache_stops_run(cli, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(host, "_MIN_FREE_BYTES", 1e18)
        assert (
            "move it with --store" in cli("run", suites.write_tiny_suite(), "--debug", status=2).err
        )
    Path("a file").touch()
    monkeypatch.setenv("HARNESS_CACHE", "a file/cache")
    assert not host.check_caches().ok and "Set HARNESS_CACHE" in host.check_caches().detail


def test_node_that_cannot_see_driver_lock_is_rejected():
    store = Store("runs")
    inspection = preflight.NodeInspection([], store, Requirements(False, 1, False, frozenset()), 60)
    with preflight.create_store_marker(store) as marker:
        assert "the CPU" in inspection.inspect_remote_node(marker).devices
        lock = Path("runs/checks", marker, "claim")
        lock.unlink()  # the same name, but no longer the file that is locked
        lock.touch()
        with pytest.raises(InvalidInputError, match="localflock"):
            inspection.inspect_remote_node(marker)
    assert (store.root / "checks").list_names() == []


@pytest.mark.parametrize(
    ("has_bf16", "precision", "advice"),
    [
        (True, "fp32", "--set train.precision=bf16"),
        (False, "bf16", "emulated here"),
        (True, "bf16", None),
        (False, "fp32", None),
    ],
)
def test_run_recommends_precision_for_cpu_without_changing_it(
    cli, monkeypatch, has_bf16, precision, advice
):
    monkeypatch.setattr(host, "get_processor", lambda: machine.Processor("A processor", has_bf16))
    path = suites.write_tiny_suite(settings={"train.precision": precision}, resources={"gpus": 0})
    output = cli("run", path, "--debug").err
    assert "the CPU (A processor" in output
    assert advice in output if advice else "bf16" not in output
    assert cli("results", "--json").json[0]["config"]["train.precision"] == precision


def test_cpu_count_respects_affinity_and_slurm_allocation(monkeypatch):
    affinity_prefix = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    script = (
        affinity_prefix + "from harness.utils.machine import get_cpu_count; print(get_cpu_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n"
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert machine.get_cpu_count() == 1


def test_is_loopback_accepts_only_literal_loopback_addresses():
    assert all(map(is_loopback, ("127.0.0.1:6379", "localhost:6379", "[::1]:6379")))
    assert not any(map(is_loopback, (f"{os.uname().nodename}-head:6379", "head:6379", "auto")))


@pytest.mark.slow
def test_import_disables_torch_native_jit():
    script = (
        "import harness, torch; from torch._native.common_utils import check_native_jit_disabled; "
        "assert check_native_jit_disabled()"
    )
    variables = {k: v for k, v in os.environ.items() if k != "TORCH_DISABLE_NATIVE_JIT"}
    assert subprocess.run([sys.executable, "-c", script], env=variables).returncode == 0


@pytest.mark.slow
@skip_if_gpu_available
@pytest.mark.usefixtures("fork_server")
def test_cpu_trial_sees_no_gpu_and_unavailable_gpu_request_is_rejected():
    output = run_command("run", suites.write_tiny_suite(resources={"gpus": 1}), "--debug", status=2)
    assert "PyTorch finds none" in output
    gpu_variables = {"CUDA_VISIBLE_DEVICES": "3", "FAULTY_GPU": "3"}
    assert ": done." in run_command(
        "run", suites.write_tiny_suite(resources={"gpus": 0}), "--debug", env=gpu_variables
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_every_benchmark_comparison_is_measured_and_matches_reference(name, monkeypatch):
    monkeypatch.setattr(compare, "_call_in_new_process", lambda function: function())
    monkeypatch.setattr("harness.doctor.speed.timing._MAX_ROUNDS", 1)
    comparisons = list(compare.iter_comparisons(SMALL[name], has_gpu=False))
    assert [comparison.problem for comparison in comparisons] == [None] * len(comparisons)
    assert [comparisons[0].compared, comparisons[-1].compared] == ["losses and gradients", "ranks"]
    assert all(
        comparison.fast.seconds and comparison.plain.peak_bytes for comparison in comparisons
    )
    assert comparisons[0].suite_hours.keys() == SMALL[name].suite_steps.keys()
    assert parity.find_step_mismatch(SMALL[name], "bf16") is None


@pytest.mark.slow
def test_reference_step_mismatch_is_reported():
    assert "gradient classifier.weight: off by" in parity.find_step_mismatch(WRONG, "fp32")


def test_ranks_may_differ_only_between_nearly_equal_scores():
    reference = np.random.default_rng(0).normal(size=(50, 10)).astype(np.float32)
    reference[0, 1] = reference[0, 0] + 1e-6
    rounded, incorrect = reference.copy(), reference.copy()
    rounded[0, 1] -= 2e-6
    incorrect[7, 1] = -reference[7, 1] + 9 * np.sign(np.median(reference[7]) - reference[7, 1])
    assert parity.find_rank_mismatch(rounded, reference) is None
    assert "rank differently" in parity.find_rank_mismatch(incorrect, reference)


def test_speed_page_shows_times_memory_verdicts_and_total_suite_hours():
    fast, reference = (
        Timing(0.036, 40, 8 << 30, 64, "compiled graph", 0.1),
        Timing(0.144, 1, 12 << 30),
    )
    comparisons = [
        compare.Comparison("A", "bf16", "losses", fast, reference, None, {"table": 2.0}),
        compare.Comparison("B", "bf16", "losses", fast, None, "out of memory", {"table": 1.5}),
        compare.Comparison("A", "fp32", "losses", fast, reference, None, {"table": 9.0}),
    ]
    text = markdown.render_page(
        comparisons, markdown.sum_suite_hours(comparisons, "bf16"), "bf16", "a GPU"
    )
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert "A,bf16,compiled graph,36 ms,144 ms,4.0,40 s,100 ms,8.0,12.0,yes".split(",") in rows
    assert "B,bf16,compiled graph,36 ms,failed,,40 s,100 ms,8.0,,NO".split(",") in rows
    assert ["`table`", "3.5"] in rows
    assert [markdown.convert_to_check(comparison).ok for comparison in comparisons] == [
        True,
        False,
        True,
    ]


def test_doctor_rejects_invalid_model_options(cli):
    assert "give both" in cli("doctor", "--model", "deaan", status=2).err
    assert "Did you mean deaan?" in cli("doctor", "--speed", "--model", "dean", status=2).err
