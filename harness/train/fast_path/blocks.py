"""Checkpointing and compilation of a model's blocks, without changing their state-dict keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.errors import TrialError
from harness.model.module import Model
from harness.utils.private_apis import guard_module_hooks


def enable_activation_checkpointing(model: Model) -> None:
    """Recompute the activations of each of `model.blocks()` in the backward pass."""
    blocks = list(model.blocks())
    if not blocks:
        raise TrialError(
            "train.activation_checkpointing needs a model whose blocks() is not empty."
        )
    for block in blocks:
        block.forward = partial(_run_checkpointed, block, block.forward)


def _run_checkpointed(
    block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():  # compiled code repeats no write to a buffer
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def create_contexts() -> tuple[Any, Any]:
        return nullcontext(), _preserve_buffers(block)

    return checkpoint(forward, *args, use_reentrant=False, context_fn=create_contexts, **kwargs)


@contextmanager
def _preserve_buffers(block: nn.Module) -> Iterator[None]:
    """Restore the buffers of `block` on exit, so that batch norm does not count a batch twice."""
    saved = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            if 0 not in buffer.stride():  # an expanded view cannot be written, and never changes
                buffer.data.copy_(value)


class CompiledBlocks:
    """Compiles a model's blocks while `is_enabled`, in training only: evaluation has too many
    shapes.

    Settings such as lambda are passed to a block as tensors, so later trials reuse the compiled
    code.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.is_enabled = False
        self.compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        for block in model.blocks():
            block.forward = partial(self._forward, block.forward)

    def _forward(self, eager_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self.is_enabled and self.model.training):
            return eager_forward(*args, **kwargs)
        if eager_forward not in self.compiled:
            # Each block class is recompiled for every tower and dataset in this process.
            torch.compiler.config.recompile_limit = 64
            guard_module_hooks()
            # With PyTorch's own random kernels, dropout masks equal those of an eager step.
            options: Any = {"fallback_random": True}
            self.compiled[eager_forward] = torch.compile(
                eager_forward, dynamic=False, options=options
            )
        return self.compiled[eager_forward](*args, **kwargs)
