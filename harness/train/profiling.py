"""A PyTorch profiler trace of a few training steps."""

from collections.abc import Generator, Iterator
from itertools import islice

from torch.profiler import profile

from harness.store.directory import Directory
from harness.store.store import PROFILE_FILE

_WARMUP_STEP_COUNT = 3
_PROFILED_STEP_COUNT = 3


def profile_steps[T](batches: Iterator[T], batch_count: int, directory: Directory) -> Generator[T]:
    """Yield `batches`, and write a trace of the steps on a few of them to `directory`."""
    yield from islice(batches, min(_WARMUP_STEP_COUNT, max(0, batch_count - _PROFILED_STEP_COUNT)))
    with profile(record_shapes=True, acc_events=True) as profiler:
        yield from islice(batches, _PROFILED_STEP_COUNT)
    with directory.open_for_writing(PROFILE_FILE) as path:
        profiler.export_chrome_trace(str(path))
    yield from batches
