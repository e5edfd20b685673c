"""Parallel maps for data preparation: over threads, local processes or a cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

from .console import track_progress
from .machine import get_cpu_count

_IDLE_TIMEOUT_SECONDS = 30  # after which a local process exits, even if its parent was killed


class TaskExecutor(Protocol):
    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]: ...


ExecutorFactory = Callable[[], tuple[TaskExecutor, int]]
"""Returns an executor, and the number of tasks that it runs at once."""


@dataclass
class _State:
    open_cluster: ExecutorFactory | None = None
    is_task_process: bool = False


_state = _State()


@contextmanager
def use_cluster(open_cluster: ExecutorFactory) -> Iterator[None]:
    """Within the block, run tasks on the executor that `open_cluster` returns when first needed."""
    _state.open_cluster = open_cluster
    try:
        yield
    finally:
        _state.open_cluster = None


def _run_task[T, R](function: Callable[[T], R], item: T) -> R:
    _state.is_task_process = True
    return function(item)


def map_tasks[T, R](
    function: Callable[[T], R], items: Iterable[T], is_local: bool = False
) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, computed in other processes.

    They are the cluster's within `use_cluster`, unless `is_local`. At most two results per process
    are buffered.
    """
    with ExitStack() as exit_stack:
        if _state.open_cluster and not is_local:
            executor, process_count = _state.open_cluster()
        else:
            # Unlike `multiprocessing`, loky does not import the user's main script again.
            from joblib.externals.loky import ProcessPoolExecutor

            process_count = get_cpu_count()
            executor = local_pool = ProcessPoolExecutor(
                process_count, timeout=_IDLE_TIMEOUT_SECONDS
            )
            exit_stack.callback(local_pool.shutdown, kill_workers=True)
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(executor.submit(_run_task, function, item))
            if len(pending) >= 2 * process_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_chunks[R](
    function: Callable[[Any], R],
    items: Sequence[Any],
    chunk_size: int,
    title: str | None = None,
    is_local: bool = False,
) -> Iterator[R]:
    """Yield `function(chunk)` for consecutive slices of `items`. A single chunk is computed here.

    If `title` is given, the progress is shown under it.
    """
    starts = range(0, len(items), chunk_size)
    chunks = (items[start : start + chunk_size] for start in starts)
    results = map_tasks(function, chunks, is_local) if len(starts) > 1 else map(function, chunks)
    return track_progress(results, title, len(items), chunk_size) if title else results


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, for a `function` that releases the GIL.

    It uses a thread per core, or none in a task, whose neighbours already use the other cores.
    """
    if _state.is_task_process:
        yield from map(function, items)
        return

    # Items are submitted in chunks: dispatching one small file costs as much as decoding it.
    def map_chunk(chunk: Sequence[T]) -> list[R]:
        return [function(item) for item in chunk]

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        for start in range(0, len(items), 256):
            chunks = (items[offset : offset + 8] for offset in range(start, start + 256, 8))
            yield from chain.from_iterable(pool.map(map_chunk, chunks))
