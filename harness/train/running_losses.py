"""The running losses of an epoch, read without synchronizing the device."""

import math

import torch
from torch import Tensor

from harness.errors import TrialError


class RunningLosses:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.step_count = 0
        self.sums: dict[str, Tensor] = {}
        self._pending_copy: _HostCopy | None = None
        self._read_step_count = 0
        self._read_sums: dict[str, float] = {}

    def resume(self, sums: dict[str, float], step_count: int, device: torch.device) -> None:
        """Continue from the `sums` of `step_count` steps."""
        self.sums = {name: torch.tensor(value, device=device) for name, value in sums.items()}
        self.step_count = self._read_step_count = step_count
        self._read_sums = sums

    def add(self, losses: dict[str, Tensor]) -> None:
        self.step_count += 1
        for name, loss in losses.items():
            self.sums[name] = self.sums.get(name, 0) + loss

    def get_recent_means(self) -> dict[str, float] | None:
        """Return the mean losses since the previous call. On a GPU the result lags by one call."""
        latest_copy = _HostCopy(self.sums, self.step_count)
        completed_copy = self._pending_copy if latest_copy.copy_event else latest_copy
        self._pending_copy = latest_copy
        if completed_copy is None:
            return None
        sums = self._require_finite(completed_copy.read_values())
        step_count = completed_copy.step_count - self._read_step_count
        means = {name: (sums[name] - self._read_sums.get(name, 0)) / step_count for name in sums}
        self._read_step_count = completed_copy.step_count
        self._read_sums = sums
        return means

    def get_sums(self) -> dict[str, float]:
        """Return the summed losses of the epoch so far. This synchronizes the device."""
        return self._require_finite(_HostCopy(self.sums, self.step_count).read_values())

    def _require_finite(self, values: dict[str, float]) -> dict[str, float]:
        for name, value in values.items():
            if not math.isfinite(value):
                kind = "NaN" if math.isnan(value) else "infinite"
                raise TrialError(f"The loss '{name}' became {kind} in epoch {self.epoch + 1}.")
        return values


class _HostCopy:
    """An asynchronous copy of `sums` to the host."""

    def __init__(self, sums: dict[str, Tensor], step_count: int) -> None:
        self.names = list(sums)
        self.step_count = step_count
        stacked = torch.stack(list(sums.values()))
        self.host_tensor = stacked.to("cpu", non_blocking=True)
        self.copy_event = torch.cuda.current_stream().record_event() if stacked.is_cuda else None

    def read_values(self) -> dict[str, float]:
        if self.copy_event:
            self.copy_event.synchronize()
        return dict(zip(self.names, self.host_tensor.tolist(), strict=True))
