"""Checks of the driver, of each GPU, and of communication between workers."""

import io
import os
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from harness.errors import InvalidInputError
from harness.utils.machine import Driver, query_nvidia_driver
from harness.worker.attempt import AttemptEndedError
from harness.worker.calls import IsolatedCaller, exhaust_generator
from harness.worker.group import WorkerGroup
from harness.worker.process import MonitoredProcess
from harness.worker.training import Device, Placement

from . import device_calls
from .check import Check, create_warning

CHECK_TIMEOUT_SECONDS = 30.0
_MIN_DRIVER_VERSIONS = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA
_MIN_BF16_CAPABILITY = (8, 0)
_CPU_REMEDY = "To train on the CPU, pass `--set resources.gpus=0`."


@dataclass
class GpuReport:
    checks: list[Check] = field(default_factory=list)
    usable: dict[int, device_calls.GpuInfo] = field(default_factory=dict)


def check_gpus(call: IsolatedCaller, is_required: bool) -> GpuReport:
    """Check the driver and each GPU. A machine without a GPU passes unless `is_required`."""
    try:
        driver = query_nvidia_driver()
        torch_build = call(device_calls.get_torch_build)
    except InvalidInputError as error:
        return GpuReport([Check("driver", False, str(error))])
    except AttemptEndedError as attempt_error:
        detail = f"PyTorch does not start: {attempt_error.outcome.cause}. Install it again."
        return GpuReport([Check("driver", False, detail)])
    report = GpuReport([_check_driver(driver, torch_build, is_required)])
    for index in range(torch_build.gpu_count):
        check, gpu = _check_gpu(call, index)
        report.checks.append(check)
        if check.ok and gpu:
            report.usable[index] = gpu
    return report


def _check_driver(
    driver: Driver | None, torch_build: device_calls.TorchBuild, is_required: bool
) -> Check:
    build_description = f"PyTorch {torch_build.version}, built for CUDA {torch_build.cuda_version}"
    if torch_build.gpu_count:
        version = f"Driver {driver.version}" if driver else "The driver"
        return Check("driver", True, f"{version} runs {build_description}.")
    if driver is None and not is_required:
        return Check("driver", True, "No NVIDIA GPU is visible, so trials train on the CPU.")
    min_driver_version = _MIN_DRIVER_VERSIONS.get(
        (torch_build.cuda_version or "").partition(".")[0], 0
    )
    if driver is None:
        problem = (
            f"Trials request a GPU, but PyTorch finds none ({torch_build.init_error}). Check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    elif torch_build.cuda_version is None:
        problem = (
            f"PyTorch {torch_build.version} was built without CUDA, so it cannot use the "
            f"{driver.gpu_names[0]}. Install a CUDA build."
        )
    elif int(driver.version.partition(".")[0]) < min_driver_version:
        problem = (
            f"Driver {driver.version} is too old for {build_description}. Upgrade the driver to "
            f"{min_driver_version} or newer, or install a PyTorch that was built for an older CUDA."
        )
    else:
        problem = (
            f"{build_description}, cannot use driver {driver.version}: {torch_build.init_error}."
        )
    return Check("driver", False, f"{problem} {_CPU_REMEDY}")


def _check_gpu(call: IsolatedCaller, index: int) -> tuple[Check, device_calls.GpuInfo | None]:
    name = f"gpu {index}"
    gpu = None
    try:
        gpu = call(partial(device_calls.get_gpu_info, index))
        free_bytes = call(partial(device_calls.measure_free_bytes, index))
    except AttemptEndedError as error:
        return _create_gpu_failure(index, gpu, error.outcome.cause), gpu
    if free_bytes is None:  # its memory may be free by the time that a trial starts
        return create_warning(name, f"{gpu.name} is full. nvidia-smi shows what is using it."), gpu
    detail = f"{gpu.name} runs kernels, with {free_bytes / 2**30:.1f} of {gpu.total_bytes / 2**30:.1f} GiB free."
    if gpu.capability < _MIN_BF16_CAPABILITY:
        return create_warning(
            name, f"{detail} It has no bf16 units: use `train.precision: fp32`."
        ), gpu
    if free_bytes < gpu.total_bytes / 2:
        return create_warning(name, f"{detail} Another process is using it."), gpu
    return Check(name, True, detail), gpu


def _create_gpu_failure(index: int, gpu: device_calls.GpuInfo | None, cause: str) -> Check:
    name = f"gpu {index}"
    remedy = "Hide it with CUDA_VISIBLE_DEVICES, or restart the machine."
    architecture = "sm_{}{}".format(*gpu.capability) if gpu else None
    if gpu and architecture not in gpu.build_architectures:
        remedy = (
            f"It is an {architecture}, and this PyTorch was built for {', '.join(gpu.build_architectures)}. "
            f"Install a build that has it. {_CPU_REMEDY}"
        )
    return Check(name, False, f"GPU {index} cannot run a kernel ({cause}). {remedy}")


def check_collectives(devices: list[Device]) -> Check:
    """Start one worker on each of `devices`, as for a trial, and verify an all-reduce."""
    placements = [Placement(device) for device in devices]
    log = io.StringIO()
    with closing(
        WorkerGroup([MonitoredProcess() for _ in placements], placements, CHECK_TIMEOUT_SECONDS)
    ) as group:
        try:
            exhaust_generator(group.start(log, CHECK_TIMEOUT_SECONDS))
        except AttemptEndedError as error:
            return Check(
                "nccl",
                False,
                f"{len(placements)} workers cannot communicate: {error.outcome.cause}. Trials of one worker "
                "still run. Check the size of /dev/shm, or try NCCL_P2P_DISABLE=1.",
            )
    return Check("nccl", True, f"An all-reduce over {len(placements)} workers is correct.")


def get_usable_devices(report: GpuReport) -> list[Device]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = (visible.split(",")[index] if visible else str(index) for index in report.usable)
    return [Device("this machine", gpu_id) for gpu_id in gpu_ids]
