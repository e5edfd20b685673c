"""Initialization of a worker's process group and of DeepSpeed."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from harness.utils.private_apis import skip_shared_memory_operator, use_default_process_group

from .sockets import get_loopback_variables


def _set_local_rank(device: torch.device) -> None:
    """DeepSpeed and NCCL select their GPU by this variable, which may have been inherited."""
    os.environ["LOCAL_RANK"] = str(device.index or 0)


def init_process_group(
    device: torch.device,
    store: dist.Store,
    rank: int = 0,
    world_size: int = 1,
    timeout: timedelta | None = None,
) -> None:
    """Create the default process group and bind it to `device`.

    Without `device_id`, NCCL derives the GPU from an inherited LOCAL_RANK or from `rank` modulo the
    device count. Both are wrong if the workers are split unevenly over nodes.
    """
    is_cuda = device.type == "cuda"
    _set_local_rank(device)
    dist.init_process_group(
        "nccl" if is_cuda else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timeout,
        device_id=device if is_cuda else None,
    )


def start_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed. Create a process group of size 1 unless the workers already have one."""
    os.environ["DS_ACCELERATOR"] = device.type
    _set_local_rank(device)
    if not dist.is_initialized():
        # An in-memory store needs no port, so concurrent trials cannot connect to each other.
        os.environ.update(get_loopback_variables())
        init_process_group(device, dist.HashStore())
    import deepspeed

    skip_shared_memory_operator(deepspeed)
    use_default_process_group(deepspeed)
    return deepspeed
