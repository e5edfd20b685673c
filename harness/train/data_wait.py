"""Measurement of the time that training waits for batches to be read and decoded."""

import time
from collections.abc import Generator, Iterator

import torch


class DataWaitMeter:
    """Sums the waits for batches, starting from `seconds`.

    On a GPU the host runs ahead, so a wait counts only if the device has run out of work.
    """

    def __init__(self, device: torch.device, seconds: float = 0.0) -> None:
        self.device = device
        self.seconds = seconds
        self._step_end: torch.cuda.Event | None = None

    def measure[T](self, batches: Iterator[T]) -> Generator[T]:
        start_time = time.perf_counter()
        for batch in batches:
            if self._step_end is None or self._step_end.query():
                self.seconds += time.perf_counter() - start_time
            yield batch
            if self.device.type == "cuda":
                self._step_end = torch.cuda.current_stream().record_event()
            start_time = time.perf_counter()
