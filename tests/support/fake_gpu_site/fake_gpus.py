"""Fake GPUs for a worker process, which then trains on the CPU.

FAKE_GPU_COUNT is the number of GPUs, and UNAVAILABLE_GPU is the index of one that fails when it is selected.
If SELECTED_GPUS_DIRECTORY is set, each selection waits until every GPU has been selected.
"""

import os
import time
from pathlib import Path

from harness.doctor import device_calls
from harness.errors import TrialError
from harness.utils import devices


def _wait_for_other_gpus(gpu_id, directory):
    (directory / gpu_id).touch()
    while len(list(directory.iterdir())) < int(os.environ["FAKE_GPU_COUNT"]):
        time.sleep(0.1)


def _select_fake_gpu(index):
    gpu_id = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index]
    if directory := os.environ.get("SELECTED_GPUS_DIRECTORY"):
        _wait_for_other_gpus(gpu_id, Path(directory))
    if gpu_id == os.environ.get("UNAVAILABLE_GPU"):
        raise TrialError("CUDA error: uncorrectable ECC error encountered")
    return devices.CPU


def install_fake_gpus():
    devices.select_gpu = _select_fake_gpu
    device_calls.get_torch_build = lambda: device_calls.TorchBuild(
        "2", "13.0", int(os.environ["FAKE_GPU_COUNT"]), ""
    )
    device_calls.get_gpu_info = lambda index: device_calls.GpuInfo(
        "Fake GPU", (9, 0), 1 << 30, ["sm_90"]
    )
    device_calls.measure_free_bytes = lambda index: 1 << 30
