"""The moving average of a model's parameters, and the queue of its embeddings."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model.module import Features

_NO_IDENTITY = -1


class _MethodCaller(nn.Module):
    """Lets `functional_call`, which runs only `forward`, run any method of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(*arguments)


class MovingAverage(nn.Module):
    """An exponential moving average of a model's trainable parameters, in buffers.

    The buffers are created when training starts. They therefore begin at the loaded weights, cover
    the layers that a subclass has added, and take no memory for frozen ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_create_saved_buffers)

    def start(self, model: nn.Module) -> None:
        """Copy each trainable parameter of `model` that has no average yet."""
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not hasattr(self, _get_buffer_name(name)):
                self.register_buffer(_get_buffer_name(name), parameter.detach().clone())

    def update(self, model: nn.Module, momentum: float) -> None:
        """Set each average to `momentum * average + (1 - momentum) * parameter`."""
        averages = dict(self.named_buffers())
        parameters = {_get_buffer_name(name): value for name, value in model.named_parameters()}
        for name, average in averages.items():
            average.lerp_(parameters[name], 1 - momentum)

    @torch.no_grad()
    def call[T](self, model: nn.Module, method: Callable[..., T], *arguments: Any) -> T:
        """Return `method(*arguments)`, with the averages in place of the parameters of `model`."""
        values = {
            f"model.{name}": getattr(self, _get_buffer_name(name))
            for name, _ in model.named_parameters()
            if hasattr(self, _get_buffer_name(name))
        }
        return torch.func.functional_call(_MethodCaller(model), values, (method, *arguments))


def _get_buffer_name(parameter_name: str) -> str:
    return parameter_name.replace(".", "/")


def _create_saved_buffers(module: nn.Module, state: Features, prefix: str, *_: Any) -> None:
    """Give `module` a buffer for each tensor that `state` has under `prefix`."""
    for key, tensor in state.items():
        if key.startswith(prefix) and not hasattr(module, key.removeprefix(prefix)):
            module.register_buffer(key.removeprefix(prefix), torch.empty_like(tensor))


class Queue(nn.Module):
    """The `images`, `texts` and `identities` of the last `size` pairs, newest first.

    It starts with random embeddings that match nothing. Only `advance` changes it, so a loss can be
    computed any number of times within a step.
    """

    _NAMES = ("images", "texts", "identities")

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        embeddings = F.normalize(torch.randn(2, size, width), dim=2)
        contents = (*embeddings, torch.full((size,), _NO_IDENTITY))
        for name, rows in zip(self._NAMES, contents, strict=True):
            self.register_buffer(name, rows.clone())
            self.register_buffer(f"next_{name}", rows.clone(), persistent=False)

    def prepend(self, name: str, rows: Tensor) -> Tensor:
        """Return `rows` followed by the queue's `name`. `advance` will keep the first of these."""
        queued = self.get_buffer(name)
        candidates = torch.cat([rows, queued])
        self.get_buffer(f"next_{name}").copy_(candidates[: len(queued)])
        return candidates

    def advance(self) -> None:
        for name in self._NAMES:
            self.get_buffer(name).copy_(self.get_buffer(f"next_{name}"))
