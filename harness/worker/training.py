"""The functions that run in a worker. PyTorch is imported only inside them."""

import gc
import logging
import os
import socket
import sys
from collections.abc import Generator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from harness.store.store import Store
from harness.train.job import Job, Progress
from harness.train.sockets import get_interface_variables


@dataclass(frozen=True)
class Device:
    """A GPU, or the CPUs of a node."""

    node: str
    gpu_id: str | None = None
    """The GPU's identifier in CUDA_VISIBLE_DEVICES, or None for the CPUs."""


@dataclass(frozen=True)
class Placement:
    """The device, address and resources of one worker."""

    device: Device
    host: str = "127.0.0.1"
    thread_count: int | None = None
    gpu_fraction: float = 1.0


_state: dict[str, Any] = {}


def apply_placement(placement: Placement, gpu_index: int | None) -> None:
    """Configure this worker for `placement`. `gpu_index` is an index into its visible GPUs."""
    import torch

    from harness.utils import devices

    if placement.thread_count:
        torch.set_num_threads(placement.thread_count)
    _state["placement"] = placement
    _state["device"] = devices.CPU if gpu_index is None else devices.select_gpu(gpu_index)


def open_rendezvous_port() -> int:
    """Listen on this worker's address and return the port. PyTorch would bind every interface."""
    host = _state["placement"].host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    _state["listener"] = socket.create_server((host, 0), family=family)
    return _state["listener"].getsockname()[1]


def join_process_group(
    host: str, port: int, rank: int, world_size: int, timeout_seconds: float
) -> None:
    """Create the process group that all later trials use, and verify it with an all-reduce."""
    import torch
    import torch.distributed as dist

    from harness.train.process import init_process_group

    for name, value in get_interface_variables(_state["placement"].host).items():
        os.environ.setdefault(name, value)
    if rank:  # only rank 0 logs the epochs
        logging.getLogger("harness").setLevel(logging.WARNING)
    device = _state["device"]
    timeout = timedelta(seconds=timeout_seconds)
    listener = _state["listener"].detach() if rank == 0 else None
    store = dist.TCPStore(host, port, world_size, rank == 0, timeout, master_listen_fd=listener)
    init_process_group(device, store, rank, world_size, timeout)
    total = torch.ones(1 << 20, device=device)
    dist.all_reduce(total)
    if not total.eq(world_size).all():
        raise RuntimeError(f"An all-reduce over {world_size} workers returned a wrong sum.")


def train_job(job: Job, store: Store) -> Generator[Progress]:
    from harness.train.execute import execute_job

    # An earlier trial that failed was still held by its traceback when it ended.
    _free_memory()
    yield from execute_job(job, store, _state["device"], _state["placement"].gpu_fraction)
    if _state["device"].type == "cuda":  # other trials may share the GPU
        _free_memory()


def _free_memory() -> None:
    """Collect garbage and empty the CUDA cache. The engine and the model form a reference cycle."""
    import torch

    gc.collect()
    _freeze_libraries(len(sys.modules))
    torch.cuda.empty_cache()


@cache
def _freeze_libraries(module_count: int) -> None:
    """Exclude existing objects from garbage collection, once for each `module_count`.

    Scanning the libraries' objects takes half a second per collection.
    """
    gc.freeze()
