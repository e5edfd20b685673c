"""The state of an unfinished epoch, from which training resumes at the next step."""

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.model import distributed
from harness.model.module import Model
from harness.model.rng import seed_torch

from .snapshot import RandomState
from .weights import StateDict, copy_to_host

_SCALAR_TYPES = (bool, int, float)


@dataclass(frozen=True)
class EpochProgress:
    """The running totals of an epoch."""

    step_count: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0
    loss_sums: dict[str, float] = field(default_factory=dict)
    parameters_without_gradient: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class EpochState:
    """What an epoch's next step depends on, apart from the weights and the optimizer.

    An epoch's hooks may have computed buffers and attributes from weights that no longer exist,
    and dropout continues each rank's random stream.
    """

    progress: EpochProgress
    buffers: StateDict
    """The buffers that are not in the state dict."""
    scalars: dict[str, dict[str, Any]]
    """The numeric attributes of each module."""
    random_states: list[dict[str, Any]]
    """The generators of each rank, as JSON."""

    @classmethod
    def capture(cls, progress: EpochProgress, model: Model, device: torch.device) -> EpochState:
        """Return the current state. Every rank must call this."""
        scalars = _get_scalars(model)
        random_states = distributed.all_gather_object(_dump_random_state(RandomState(device)))
        return cls(progress, copy_to_host(_get_transient_buffers(model)), scalars, random_states)

    def restore_model(self, model: Model, weights: StateDict) -> None:
        """Restore the state of `model`, with its checkpointed `weights`."""
        model.load_state_dict(weights)
        for name, buffer in _get_transient_buffers(model).items():
            saved = self.buffers.get(name)
            if saved is not None and not saved.equal(buffer.cpu()):  # a view may be read-only
                buffer.copy_(saved)
        for name, module in model.named_modules():
            vars(module).update(self.scalars.get(name, {}))

    def restore_random_state(self, device: torch.device, *seed_parts: object) -> None:
        """Continue this rank's random streams or, on other ranks or devices, start new ones."""
        rank = distributed.get_rank()
        has_same_ranks = len(self.random_states) == distributed.get_world_size()
        state = self.random_states[rank] if has_same_ranks else None
        if state is None or bool(state["gpu"]) != (device.type == "cuda"):
            seed_torch(*seed_parts, rank, self.progress.step_count)
            return
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words), gaussian))
        np.random.set_state(tuple(state["numpy"]))
        torch.set_rng_state(_parse_bytes(state["host"]))
        if state["gpu"]:
            torch.cuda.set_rng_state(_parse_bytes(state["gpu"]), device)


def has_unsaved_names(model: Model, attribute_names: list[str]) -> bool:
    """Return whether one of `attribute_names` of `model` has a value that no checkpoint holds."""
    saved_names = {
        *dict(model.named_parameters()),
        *dict(model.named_buffers()),
        *(
            f"{path}.{name}".lstrip(".")
            for path, names in _get_scalars(model).items()
            for name in names
        ),
    }
    return any(
        name not in saved_names and name.rpartition(".")[2] != "training"
        for name in attribute_names
    )


def _get_scalars(model: Model) -> dict[str, dict[str, Any]]:
    return {
        name: {
            k: v for k, v in vars(module).items() if type(v) in _SCALAR_TYPES and k != "training"
        }
        for name, module in model.named_modules()
    }


def _get_transient_buffers(model: Model) -> StateDict:
    persistent_names = model.state_dict().keys()
    return {name: value for name, value in model.named_buffers() if name not in persistent_names}


def _dump_random_state(state: RandomState) -> dict[str, Any]:
    return {
        "python": state.python,
        "numpy": [part.tolist() if isinstance(part, np.ndarray) else part for part in state.numpy],
        "host": state.host.numpy().tobytes().hex(),
        "gpu": None if state.gpu is None else state.gpu.numpy().tobytes().hex(),
    }


def _parse_bytes(text: str) -> Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
