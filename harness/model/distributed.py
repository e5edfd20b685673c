"""Collective operations. A process without a process group has a world size of 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class MicroBatch(Protocol):
    """One of the equal parts of a rank's batch. A model treats it like an additional rank."""

    index: int
    count: int

    def gather(self, rows: Tensor, across_ranks: bool) -> Tensor:
        """Concatenate `rows` from all micro-batches: of every rank if `across_ranks`, else of this one."""


current_micro_batch: ContextVar[MicroBatch | None] = ContextVar("micro_batch", default=None)
_is_standalone = False  # not a ContextVar, since the loader reads in another thread


@contextmanager
def run_standalone() -> Iterator[None]:
    """Give this process a world size of 1 for the duration of the context."""
    global _is_standalone
    _is_standalone = True
    try:
        yield
    finally:
        _is_standalone = False


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_standalone else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def get_shard(rows: Tensor) -> Tensor:
    """Return this rank's and micro-batch's shard of the replicated `rows`. `all_gather` inverts it."""
    rank_shard = _get_rank_shard(rows)
    active_batch = current_micro_batch.get()
    return rank_shard.chunk(active_batch.count)[active_batch.index] if active_batch else rank_shard


def _get_rank_shard(rows: Tensor) -> Tensor:
    return rows.chunk(get_world_size())[get_rank()]


def all_gather(rows: Tensor) -> Tensor:
    """Concatenate `rows` from all ranks and micro-batches, with gradients."""
    if active_batch := current_micro_batch.get():
        return active_batch.gather(rows, across_ranks=True)
    return _AllGather.apply(rows) if get_world_size() > 1 else rows


class _AllGather(torch.autograd.Function):
    """A differentiable all-gather whose backward pass sums the gradients over the ranks.

    Every rank computes the same global loss and DeepSpeed averages the parameters' gradients. The
    sum makes that average equal to the single-rank gradient.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        shards = [
            torch.empty_like(rows, memory_format=torch.contiguous_format)
            for _ in range(get_world_size())
        ]
        dist.all_gather(shards, rows.contiguous())
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        summed_gradient = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed_gradient)
        return _get_rank_shard(summed_gradient)
