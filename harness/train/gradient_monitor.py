"""Detects trainable parameters that receive no gradient."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from harness.errors import abbreviate_names
from harness.model import distributed
from harness.store.record import NO_GRADIENT_NOTE, Epoch


class GradientMonitor:
    """Finds the `parameters` whose gradient is absent or all zeros in every step of an epoch.

    Tensor hooks see each gradient before ZeRO partitions it, and accumulate a flag on the device.
    The host reads the flags after steps 1, 2, 4, 8, ... and removes the hooks of the parameters
    that had a gradient. So a model that uses all its parameters pays for one step of each epoch.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.step_count = 0
        self.has_gradient: dict[str, Tensor] = {}
        self.hooks = {
            name: parameter.register_hook(partial(self._record_gradient, name))
            for name, parameter in parameters.items()
            if parameter.requires_grad
        }

    def _record_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.has_gradient[name] = gradient.any() | self.has_gradient.get(name, False)

    def finish_step(self) -> None:
        self.step_count += 1
        if self.step_count.bit_count() == 1:
            self._remove_satisfied_hooks()

    def _remove_satisfied_hooks(self) -> None:
        if self.has_gradient:
            flags = torch.stack(list(self.has_gradient.values())).tolist()
            for name, has_gradient in zip(self.has_gradient, flags, strict=True):
                if has_gradient:
                    self.hooks.pop(name).remove()
            self.has_gradient.clear()

    def find_parameters_without_gradient(self) -> list[str]:
        """Return the parameters with no gradient on any rank. Every rank must call this."""
        self._remove_satisfied_hooks()
        names_by_rank = distributed.all_gather_object(set(self.hooks))
        return [name for name in self.hooks if all(name in names for names in names_by_rank)]

    def close(self) -> None:
        for hook in self.hooks.values():
            hook.remove()


def get_epochs_without_gradient(curve: Sequence[Epoch]) -> dict[str, list[int]]:
    """Map the name of each parameter to the epochs of `curve` in which it had no gradient."""
    epochs_by_name: dict[str, list[int]] = {}
    for point in curve:
        for name in point.parameters_without_gradient:
            epochs_by_name.setdefault(name, []).append(point.epoch)
    return epochs_by_name


def format_gradient_notes(curve: Sequence[Epoch]) -> list[str]:
    """Return one record note for each set of epochs in which some parameters had no gradient."""
    names_by_epochs: dict[str, list[str]] = {}
    for name, epochs in get_epochs_without_gradient(curve).items():
        label = (
            "every epoch" if len(epochs) == len(curve) else f"epoch {', '.join(map(str, epochs))}"
        )
        names_by_epochs.setdefault(label, []).append(name)
    return [
        f"{NO_GRADIENT_NOTE}: {abbreviate_names(names)} (in {label})"
        for label, names in names_by_epochs.items()
    ]
