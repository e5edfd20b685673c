"""Run the GPU code path on a CPU, with CUDA graphs emulated by recording and replaying operations.

Like a real graph, a recording repeats the same operations on the same memory and runs no Python.
Streams, cuDNN, NCCL, Triton and performance are not emulated.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.utils import devices
from harness.utils.private_apis import TorchDispatchMode

_real_compile = torch.compile


class Recorder(TorchDispatchMode):
    def __init__(self, graph, **options):
        super().__init__()
        self.graph = graph

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
            is_integer_indexing = func is torch.ops.aten.index.Tensor and not any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            if not is_integer_indexing:
                raise RuntimeError("operation not permitted when stream is capturing")
        inputs = _alias_tensors((args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.graph.operations.append((func, inputs, _alias_tensors(result)))
        return result


def _alias_tensors(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, values)


class Graph:
    replays = 0

    def __init__(self, **options):
        self.operations = []

    def replay(self):
        Graph.replays += 1
        # The LSTM's kernel keeps what its backward pass needs only while gradients are enabled.
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            for func, (args, kwargs), outputs in self.operations:
                results = tree_leaves(func(*args, **kwargs))
                for recorded, result in zip(tree_leaves(outputs), results, strict=True):
                    if isinstance(recorded, torch.Tensor):
                        recorded.copy_(result)


def _compile_without_kernels(function, dynamic, options):
    """Trace the forward and backward passes of `function` without compiling kernels."""
    return _real_compile(function, dynamic=dynamic, backend="aot_eager")


@contextmanager
def emulated_gpu(compiler=_compile_without_kernels):
    cuda = {
        "graph": Recorder,
        "CUDAGraph": Graph,
        "Stream": object,
        "current_stream": object,
        "stream": nullcontext,
        "synchronize": lambda: None,
    }
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **cuda))
        patches.enter_context(patch.object(torch.cuda.graphs, "graph_pool_handle", object))
        patches.enter_context(patch.object(torch, "compile", compiler))
        patches.enter_context(patch.object(devices, "is_gpu", lambda device: True))
        patches.enter_context(patch.object(torch.Tensor, "is_cpu", property(lambda _: False)))
        patches.enter_context(patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        Graph.replays = 0
        yield Graph
