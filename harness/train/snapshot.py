"""Snapshots of all state that a pass can modify, so that a check has no side effects."""

import copy
import operator
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PRIMITIVE_TYPES = (bool, int, float, str, type(None))


class AttributeSnapshot:
    """The objects that a model's attributes refer to, recursively through modules and containers."""

    def __init__(self, model: nn.Module) -> None:
        self.containers: list[tuple[str, Any, Any]] = []
        self.tensors: list[tuple[str, Tensor, Tensor]] = []
        self._visited_ids: set[int] = set()
        self._visit("", model)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _PRIMITIVE_TYPES) or id(value) in self._visited_ids:
            return
        self._visited_ids.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append((name, value, value.data))
        elif isinstance(value, nn.Module):
            self._visit(name, vars(value))
        elif isinstance(value, dict | list | deque | tuple):
            if not isinstance(value, tuple):
                self.containers.append((name, value, copy.copy(value)))
            for key, item in _get_items(value).items():
                self._visit(_join_name(name, key), item)

    def find_changed_names(self) -> list[str]:
        """Return the attributes that were reassigned. In-place writes to tensors are not included."""
        names = [name for name, current, saved in self.tensors if not current.data.is_set_to(saved)]
        for name, container, saved_container in self.containers:
            if not (container or saved_container) or _has_identical_items(
                container, saved_container
            ):
                continue
            current = _get_items(container)
            saved = _get_items(saved_container)
            for key in {**current, **saved}:
                if (
                    key not in current
                    or key not in saved
                    or not _is_same_value(current[key], saved[key])
                ):
                    names.append(_join_name(name, key))
        return names

    def restore(self) -> None:
        for _, tensor, data in self.tensors:
            tensor.data = data
        for _, container, saved_container in self.containers:
            container.clear()
            if isinstance(container, dict):
                container.update(saved_container)
            else:
                container.extend(saved_container)


def _get_items(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def _has_identical_items(left: Any, right: Any) -> bool:
    """Compare the items by identity. This is a fast path: a model has thousands of containers."""
    if len(left) != len(right) or not all(map(operator.is_, left, right, strict=False)):
        return False
    return not isinstance(left, dict) or all(
        map(operator.is_, left.values(), right.values(), strict=False)
    )


def _join_name(name: str, key: object) -> str:
    return name if key in ("_modules", "_parameters", "_buffers") else f"{name}.{key}".lstrip(".")


def _is_same_value(left: Any, right: Any) -> bool:
    are_primitives = isinstance(left, _PRIMITIVE_TYPES) and isinstance(right, _PRIMITIVE_TYPES)
    return left is right or (are_primitives and left == right)


class RandomState:
    """The states of the Python, NumPy and PyTorch random generators."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.python = random.getstate()
        self.numpy: Any = np.random.get_state()
        self.host = torch.get_rng_state()
        self.gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def has_host_state_changed(self) -> bool:
        """Return whether a generator other than the device's has advanced since this snapshot."""
        numpy_state: Any = np.random.get_state()
        is_numpy_unchanged = all(map(np.array_equal, numpy_state, self.numpy, strict=False))
        is_torch_unchanged = self.gpu is None or torch.get_rng_state().equal(self.host)
        return not (is_numpy_unchanged and is_torch_unchanged and random.getstate() == self.python)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.gpu is not None:
            torch.cuda.set_rng_state(self.gpu, self.device)


class Snapshot:
    """A model's attributes, the values of its tensors, and the random state.

    By default all tensors are copied to the host. With `tensor_filter`, only the tensors that it
    selects are copied, and the copies stay on their device.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        tensor_filter: Callable[[str, Tensor], bool] | None = None,
    ) -> None:
        self.model = model
        self.device = device
        self.attributes = AttributeSnapshot(model)
        self.values = [
            (name, data, data.clone() if tensor_filter else data.to("cpu", copy=True))
            for name, tensor, data in self.attributes.tensors
            if tensor_filter is None or tensor_filter(name, tensor)
        ]
        self.random_state = RandomState(device)

    def find_changed_names(self) -> list[str]:
        """Return the attributes that were reassigned or modified in place."""
        modified_names = [name for name, data, saved in self.values if _is_modified(data, saved)]
        return self.attributes.find_changed_names() + modified_names

    def restore(self) -> None:
        self.attributes.restore()
        for _, data, saved in self.values:
            if _is_modified(data, saved):  # an expanded view cannot be written, and never changes
                data.copy_(saved)
        self.random_state.restore()


def _is_modified(data: Tensor, saved: Tensor) -> bool:
    return not data.equal(saved.to(data.device))
