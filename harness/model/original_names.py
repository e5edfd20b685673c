"""The names that a model's tensors had before a subclass wrapped or parametrized their layers.

Each layer records its own path, so a wrapper may hold it under any attribute name.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

StateDict = dict[str, Tensor]
_PATH = "_original_path"
_TENSOR_NAMES = "_original_tensor_names"


class TensorLocation(NamedTuple):
    """The module and the attribute that hold a tensor."""

    module: Any
    path: str
    """The module's current path in the model, with a trailing dot unless it is the model."""
    attribute: str

    @property
    def state_name(self) -> str:
        """The tensor's key in the state dict, or the first key of a parametrized tensor."""
        if not is_parametrized(self.module, self.attribute):
            return self.path + self.attribute
        suffix = "" if self.module.parametrizations[self.attribute].is_tensor else "0"
        return f"{self.path}parametrizations.{self.attribute}.original{suffix}"

    def convert_to_state(self, value: Tensor) -> StateDict:
        """Return the entries that loading `value` and then wrapping the layer would have given."""
        if not is_parametrized(self.module, self.attribute):
            return {self.state_name: value}
        original: Any = value.float()
        for parametrization in reversed(self.module.parametrizations[self.attribute]):
            if hasattr(parametrization, "right_inverse"):
                with suppress(NotImplementedError):
                    original = parametrization.right_inverse(original)
        if isinstance(original, Tensor):
            return {self.state_name: original}
        stem = self.state_name.removesuffix("0")
        return {f"{stem}{index}": part for index, part in enumerate(original)}


def record_original_names(module: nn.Module, path: str) -> None:
    """Record that `module` is at `path` in its model, unless it wraps the module that was there."""
    if any(vars(layer).get(_PATH) == path for layer in module.modules()):
        return
    for layer_path, layer in module.named_modules(prefix=path):
        vars(layer).setdefault(_PATH, layer_path)
    names = frozenset(_list_tensor_names(module, prefix=path))
    vars(module).setdefault(_TENSOR_NAMES, names)


def get_recorded_names(model: nn.Module) -> set[str]:
    """Return the names of the tensors that the modules had when they were recorded."""
    return {name for layer in model.modules() for name in vars(layer).get(_TENSOR_NAMES, ())}


def locate_tensors(model: nn.Module) -> dict[str, list[TensorLocation]]:
    """Map each tensor's original name to its current locations. A wrapper may hold copies."""
    recorded: dict[str, list[TensorLocation]] = defaultdict(list)
    added: dict[str, list[TensorLocation]] = defaultdict(list)
    for module, path, original_path, is_recorded in _walk_modules(model, "", ""):
        attributes = _list_tensor_names(module, recurse=False)
        if is_parametrized(module):
            attributes += module.parametrizations.keys()
        for attribute in attributes:
            locations = recorded if is_recorded else added
            locations[original_path + attribute].append(TensorLocation(module, path, attribute))
    return {**added, **recorded}


def get_unwrapped_state(model: nn.Module) -> StateDict:
    """Return `model.state_dict()`, with each wrapped tensor under its original name too."""
    state = model.state_dict()
    for name, (location, *_) in locate_tensors(model).items():
        if location.path + location.attribute in state:
            state[name] = state[location.path + location.attribute]
        elif is_parametrized(location.module, location.attribute):
            state[name] = getattr(location.module, location.attribute).detach()
    return state


def _list_tensor_names(module: nn.Module, **options: Any) -> list[str]:
    parameters = module.named_parameters(remove_duplicate=False, **options)
    buffers = module.named_buffers(remove_duplicate=False, **options)
    return [name for name, _ in (*parameters, *buffers)]


def _walk_modules(
    module: nn.Module, path: str, inherited_path: str
) -> Iterator[tuple[Any, str, str, bool]]:
    """Yield each module, its current and original paths, and whether the latter was recorded."""
    recorded_path = vars(module).get(_PATH)
    is_recorded = recorded_path is not None and _is_wrapped_path(path, recorded_path)
    original_path = f"{recorded_path}." if is_recorded else inherited_path
    yield module, path, original_path, is_recorded
    for name, child in module.named_children():
        yield from _walk_modules(child, f"{path}{name}.", f"{original_path}{name}.")


def _is_wrapped_path(path: str, original_path: str) -> bool:
    """Return whether `path` is `original_path` with components inserted after the first.

    That is false for a copy in another part of the model, such as a teacher.
    """
    root, *components = path.split(".")
    original_root, *original_components = original_path.split(".")
    remaining = iter(components)
    return root == original_root and all(name in remaining for name in original_components)
