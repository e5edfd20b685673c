"""Fake CUDA tensors that need no GPU and follow CUDA's autocast and device rules."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from harness.utils import devices
from harness.utils.private_apis import TorchDispatchMode

CUDA = torch.device("cuda", 0)


def _run_fake_gru(x, state, weights, *options):
    """Stub the GRU kernel, which has no fake version. Keep its shapes and use all weights."""
    gates = F.linear(x, weights[0], weights[2]) + F.linear(state[0, :1], weights[1], weights[3])
    return gates.unflatten(2, (3, -1)).sum(2), state


@contextmanager
def fake_cuda():
    with FakeTensorMode():  # prevents indexing from initializing CUDA without a GPU
        pass
    with (
        patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda **_: True),
        torch.backends.cudnn.flags(enabled=False),  # cuDNN would query the GPU
        patch.object(torch._VF, "gru", _run_fake_gru, create=True),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def make_cuda_like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)


def move_to_cuda(model):
    """Call `devices.move_to_device` on `model`, emulating `Module.to` for fake tensors."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(make_cuda_like(parameter), parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, make_cuda_like(buffer))
    with patch.object(nn.Module, "to", lambda module, device: module):
        return devices.move_to_device(model, CUDA)


def backward(loss):
    """Return the leaf gradients of `loss` by calling its nodes, since autograd requires a GPU."""
    dependency_counts, visited, stack = Counter(), set(), [loss.grad_fn]
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None:
                dependency_counts[node] += 1
                if node not in visited:
                    visited.add(node)
                    stack.append(node)
    inputs, ready, leaves = {loss.grad_fn: {0: torch.ones_like(loss)}}, [loss.grad_fn], {}
    with torch.no_grad():
        while ready:
            node = ready.pop()
            incoming = inputs.pop(node, {})
            if hasattr(node, "variable"):
                leaves[node.variable] = incoming.get(0)
                continue
            input_metadata = node._input_metadata
            outgoing = node(
                *(
                    _conform_gradient(incoming.get(n), metadata)
                    for n, metadata in enumerate(input_metadata)
                )
            )
            outgoing = outgoing if isinstance(outgoing, tuple) else (outgoing,)
            for (next_node, input_index), gradient in zip(
                node.next_functions, outgoing, strict=True
            ):
                if next_node is None:
                    continue
                if gradient is not None:
                    assert gradient.device == CUDA, f"{node.name()} gave a CPU tensor"
                    inputs.setdefault(next_node, {})[input_index] = gradient
                dependency_counts[next_node] -= 1
                if not dependency_counts[next_node]:
                    ready.append(next_node)
    return leaves


def _conform_gradient(gradient, metadata):
    """Give `gradient` the shape and dtype in `metadata`, as the autograd engine would."""
    if gradient is None:
        return None
    return torch.empty(metadata.shape, dtype=metadata.dtype, device=gradient.device)


class ConstantScalarMode(TorchDispatchMode):
    """Return `number` for every scalar read, such as those made during scoring."""

    def __init__(self, number):
        super().__init__()
        self.number = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            return self.number
        return func(*args, **(kwargs or {}))
