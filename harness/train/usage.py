"""Measurement of a trial's resource usage and environment."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata

import psutil
import torch

from harness.model import distributed
from harness.store.record import InferenceCost, Phase
from harness.utils import devices

_LIBRARIES = (
    "retrieval-harness",
    "torch",
    "deepspeed",
    "open_clip_torch",
    "transformers",
    "ray",
    "spacy",
)
_PEAK_BF16_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
}
"""NVIDIA's stated dense throughput, by a part of the GPU's name. The first match applies."""


@cache
def get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # a bare GPU host has no Ray or spaCy
            versions[name] = metadata.version(name)
    return versions


def estimate_flop_utilization(
    inference: InferenceCost, trained_fraction: float, pairs_per_gpu_second: float, gpu_name: str
) -> float | None:
    """Return the encoders' FLOPs as a fraction of the GPU's bf16 peak, or None for an unknown GPU.

    A backward pass costs one forward pass for the activations' gradients, and one for the weights'
    gradients, of which `trained_fraction` are computed.
    """
    peak = next((v for name, v in _PEAK_BF16_TERAFLOPS.items() if name in gpu_name), None)
    pair_flops = (2 + trained_fraction) * (inference.image_flops + inference.caption_flops)
    return None if peak is None else pair_flops * pairs_per_gpu_second / (peak * 1e12)


class UsageMeter:
    """Attributes each second of a trial to one `Phase`, and measures its peak memory."""

    def __init__(self, device: torch.device, gpu_fraction: float) -> None:
        self.device = device
        self.gpu_count = (
            gpu_fraction * distributed.get_world_size() if devices.is_gpu(device) else 0.0
        )
        self.start_time = time.perf_counter()
        self.phase = Phase.STARTUP
        self._phase_seconds = dict.fromkeys(map(str, Phase), 0.0)
        self._phase_start_seconds = 0.0
        self.first_step_seconds: float | None = None
        self.peak_bytes = 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    def start_phase(self, phase: Phase) -> None:
        """End the current phase, including the kernels that it has queued, and start `phase`."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = self.get_elapsed_seconds()
        self._phase_seconds[self.phase] += now - self._phase_start_seconds
        self.phase, self._phase_start_seconds = phase, now

    @contextmanager
    def measure_phase(self, phase: Phase) -> Iterator[None]:
        """Attribute the block to `phase`, and then continue the current phase."""
        previous_phase = self.phase
        self.start_phase(phase)
        yield
        self.start_phase(previous_phase)

    def add_phase_seconds(self, phase_seconds: dict[str, float]) -> None:
        """Add the time that an earlier attempt took until its checkpoint."""
        for phase, seconds in phase_seconds.items():
            self._phase_seconds[phase] += seconds

    def get_phase_seconds(self) -> dict[str, float]:
        """Return the total of each phase so far, by the name of its field in `Cost`."""
        self.start_phase(self.phase)
        return dict(self._phase_seconds)

    def sample_peak_memory(self) -> int:
        """Return the peak GPU memory in bytes or, on a CPU, the largest RSS sampled by these calls."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        self.peak_bytes = max(self.peak_bytes, psutil.Process().memory_info().rss)
        return self.peak_bytes

    def describe_environment(self) -> dict[str, str]:
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            hardware = f"CPU ({platform.machine()}), {torch.get_num_threads()} thread(s)"
        return get_library_versions() | {
            "hardware": hardware,
            "ranks": str(distributed.get_world_size()),
        }
