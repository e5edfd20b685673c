"""Data preparation on a cluster: its tasks, and the copying of its results to every node."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from harness.errors import InvalidInputError
from harness.utils.cache import EntryFetcher, get_cache_root, list_entry_files

from .environment import restore_user_home

_SHARED_KINDS = {
    "lookups",
    "corpora",
    "images",
    "image-faults",
    "pairs",
    "captions",
    "parses",
    "vocabularies",
}
"""Decoded pixels are not among them: decoding is faster than one node's network."""
_BLOCK_BYTES = 16 << 20


def _run_task(
    function: Callable[..., Any], *arguments: Any
) -> tuple[Any, InvalidInputError | None]:
    """Return the result, or the user's error, which Ray would wrap in a traceback."""
    restore_user_home()
    try:
        return function(*arguments), None
    except InvalidInputError as error:
        return None, error


def _forward_result(result: Future[Any], task: Future[Any]) -> None:
    value, error = (None, task.exception()) if task.exception() else task.result()
    if error:
        result.set_exception(error)
    else:
        result.set_result(value)


class RayExecutor:
    """Runs each call as a Ray task on one core."""

    def __init__(self) -> None:
        self._task: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_run_task)

    def count_cores(self) -> int:
        return max(1, int(ray.cluster_resources().get("CPU", 0)))

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        result: Future[Any] = Future()
        task = self._task.remote(function, *arguments).future()
        task.add_done_callback(partial(_forward_result, result))
        return result


def _read_block(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_BLOCK_BYTES)


def create_entry_fetcher() -> EntryFetcher:
    """Return a function with which another node copies a cache entry from this one."""
    return partial(_fetch_entry, ray.get_runtime_context().get_node_id(), get_cache_root())


def _fetch_entry(node_id: str, cache_root: Path, kind: str, key: str, destination: Path) -> bool:
    """Copy an entry of `cache_root` on the node `node_id`, and return whether that has it."""
    if kind not in _SHARED_KINDS:
        return False

    def call_on_node(function: Callable[..., Any], *arguments: Any) -> Any:
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return ray.get(
            ray.remote(num_cpus=0, scheduling_strategy=strategy)(function).remote(*arguments)
        )

    directory = cache_root / kind / key
    sizes = call_on_node(list_entry_files, directory)
    for name, size in sizes.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        with (destination / name).open("wb") as file:
            for offset in range(0, size, _BLOCK_BYTES):
                file.write(call_on_node(_read_block, directory / name, offset))
    return bool(sizes)
