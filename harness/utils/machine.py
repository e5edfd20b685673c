"""Hardware detection that does not import PyTorch."""

import csv
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.errors import InvalidInputError

_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's
_DRIVER_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Processor:
    name: str
    has_bf16: bool


@cache
def get_processor() -> Processor:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    cpu_info = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    flags = cpu_info.get("flags") or cpu_info.get("Features") or ""
    name = cpu_info.get("model name") or platform.machine()
    return Processor(name, not _BF16_FLAGS.isdisjoint(flags.split()))


def get_cpu_count() -> int:
    """Return the number of cores available to this job, within Slurm and container limits."""
    from joblib import cpu_count

    slurm_cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return min(cpu_count(), int(slurm_cpus)) if slurm_cpus else cpu_count()


@dataclass(frozen=True)
class Driver:
    version: str
    gpu_names: list[str]


def query_nvidia_driver() -> Driver | None:
    """Return the driver's version and GPUs, or None if no NVIDIA GPU is visible.

    The list includes GPUs that PyTorch cannot use.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise InvalidInputError(
            f"The NVIDIA driver did not respond to nvidia-smi within {_DRIVER_TIMEOUT_SECONDS} s. "
            "The machine may need a restart."
        ) from error
    rows = list(csv.reader(result.stdout.splitlines(), skipinitialspace=True))
    if result.returncode or not rows:  # as on a login node, which has nvidia-smi but no GPU
        return None
    return Driver(rows[0][0], [row[-1] for row in rows])
