"""Capture of a step as a CUDA graph, which avoids kernel launches that outlast the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.data.loader import RawBatch
from harness.model import distributed
from harness.model.module import Batch, Features
from harness.train.step import Step
from harness.utils.private_apis import (
    TorchDispatchMode,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)

CapturedStep = Callable[[RawBatch], dict[str, Tensor]]
_aten = torch.ops.aten
_INDEXING_OPERATIONS = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default)
_HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _is_host_transfer(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func in _INDEXING_OPERATIONS:
        indices = [index for index in args[1] if index is not None]
        return any(i.dtype == torch.bool or i.device != args[0].device for i in indices)
    if func is _aten._to_copy.default:
        return kwargs.get("device", args[0].device).type != args[0].device.type
    if func is _aten.copy_.default:
        return args[0].device != args[1].device
    if func is _aten.lift_fresh.default:  # a tensor created from Python numbers
        return args[0].ndim > 0 or args[0].device.type != "cpu"
    return not _HOST_READ_TAGS.isdisjoint(func.tags)


class _HostTransferRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" or _is_host_transfer(func, args, kwargs or {}):
            self.operations.append(str(func))
        return func(*args, **(kwargs or {}))


def find_host_transfers(function: Callable[[], object]) -> list[str]:
    """Return the operations in `function` that transfer values to or from the host or other ranks.

    A CUDA graph cannot capture them.
    """
    with _HostTransferRecorder() as recorder:
        function()
    return sorted(set(recorder.operations))


class _FixedShapeStep(nn.Module):
    """A step whose only arguments are tensors. Capturing replaces this module's `forward`."""

    def __init__(self, step: Step, token_capacity: int | None) -> None:
        super().__init__()
        self.step = step
        self.token_capacity = token_capacity

    def forward(self, raw: RawBatch) -> dict[str, Tensor]:
        return self.step(raw, self.token_capacity)


class _FixedShapeEncoders(_FixedShapeStep):
    """`Step.encode`, with its outputs flattened to a list of tensors."""

    def forward(self, raw: RawBatch) -> list[Tensor]:  # type: ignore[override]
        batch, images, texts = self.step.encode(raw, self.token_capacity)
        leaves, self.structure = tree_flatten((vars(batch), images, texts))
        self.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.requires_gradient = [tensor.requires_grad for tensor in tensors]
        return tensors

    def unflatten(self, tensors: list[Tensor]) -> tuple[Batch, Features, Features]:
        """Return the outputs of `Step.encode` for the `tensors` that a replay returned."""
        # Every floating-point output of a replay requires a gradient, even a teacher's features.
        leaves: list[Any] = [
            tensor if is_required else tensor.detach()
            for tensor, is_required in zip(tensors, self.requires_gradient, strict=True)
        ]
        for index, constant in self.constants.items():
            leaves.insert(index, constant)
        batch_fields, images, texts = tree_unflatten(leaves, self.structure)
        return Batch(**batch_fields), images, texts


def capture_step(step: Step, raw: RawBatch, token_capacity: int | None) -> CapturedStep:
    """Capture the forward and backward pass of `step` for batches with the shape of `raw`."""
    return _capture_module(_FixedShapeStep(step, token_capacity), raw)


def capture_encoders(step: Step, raw: RawBatch, token_capacity: int | None) -> CapturedStep:
    """Capture only `step.encode`. The losses and their collectives run outside the graph."""
    encoders = _FixedShapeEncoders(step, token_capacity)
    graph = _capture_module(encoders, raw)

    def run_step(batch: RawBatch) -> dict[str, Tensor]:
        tensors = graph(batch)
        if distributed.current_micro_batch.get():
            tensors = _copy_from_graph_memory(tensors)
        return step.compute_losses(*encoders.unflatten(tensors))

    return run_step


def _copy_from_graph_memory(outputs: list[Tensor]) -> list[Tensor]:
    """Copy the `outputs` of a replay and, in the backward pass, the parameters' gradients.

    The next micro-batch's replay overwrites both, and autograd would adopt the first gradient's
    memory as a parameter's `grad`.
    """
    for node in {output.grad_fn for output in outputs if output.grad_fn}:
        node.register_hook(lambda gradients, _: tree_map_only(Tensor, Tensor.clone, gradients))
    return [output.clone() for output in outputs]


def _capture_module(module: nn.Module, raw: RawBatch) -> Any:
    sample: Any = ({name: tensor.clone() for name, tensor in raw.items()},)
    torch.cuda.empty_cache()  # the warm-up stream cannot reuse the current stream's cached memory
    # When a capture fails, PyTorch leaves its own stream current. This restores the previous one.
    with torch.cuda.stream(torch.cuda.current_stream()):
        return torch.cuda.make_graphed_callables(module, sample, allow_unused_input=True)
