"""Check whether two implementations of a step differ by more than rounding error.

The effect of rounding on a gradient depends on the model, which may select different hardest
negatives or tokens, so it is measured. To compare identical kernels, the reference is run again. To
compare different kernels, it is run on weights perturbed by the size of a rounding error.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from harness.errors import format_list
from harness.train.snapshot import Snapshot
from harness.train.step import sum_losses
from harness.utils import heartbeat

ForwardPass = Callable[[], dict[str, Tensor]]
"""A forward pass that returns named losses."""

StepValues = dict[tuple[str, str], Tensor]
"""Tensors keyed by kind (`loss`, `gradient` or `buffer`) and name."""


class _RoundingProfile(NamedTuple):
    perturbation: float
    pass_count: int
    relative_tolerances: dict[str, float]
    """The relative tolerance for each kind of value, in addition to the measured noise."""


_ROUNDING_PROFILES = {
    "fp32": _RoundingProfile(2**-20, 1, {"loss": 1e-4, "gradient": 5e-3, "buffer": 1e-4}),
    "bf16": _RoundingProfile(2**-9, 3, {"loss": 1e-2, "gradient": 5e-2, "buffer": 1e-2}),
}
_NOISE_FACTOR = 2
# A fraction of the norm of all values of a kind: relative error is undefined for a sum that cancels.
_NEGLIGIBLE_FRACTION = 1e-3


def compute_step_values(model: nn.Module, forward: ForwardPass) -> StepValues:
    """Return the losses, gradients and buffers of one pass, without modifying any `grad`."""
    heartbeat.send_heartbeat()
    losses = forward()
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(
        sum_losses(losses), [*trainable.values()], materialize_grads=True
    )
    values = {("loss", name): loss.detach().clone() for name, loss in losses.items()}
    values |= {("gradient", name): g for name, g in zip(trainable, gradients, strict=True)}
    return values | {("buffer", name): b.detach().clone() for name, b in model.named_buffers()}


def _compute_norm(tensor: Tensor) -> float:
    """Return the L2 norm, ignoring infinite entries (as in an attention mask). NaN gives infinity."""
    return float(torch.linalg.vector_norm(tensor.float().nan_to_num(torch.inf, 0, 0)))


def _compute_distance(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return torch.inf
    actual = actual.float()
    expected = expected.to(actual.device).float()
    is_equal = actual.isclose(expected, 0, 0, equal_nan=True)
    return float(torch.linalg.vector_norm((actual - expected).masked_fill(is_equal, 0)))


class ReferenceStep:
    """The values of a forward and backward pass from the state in `snapshot`, with tolerances.

    Every method restores the model to that state.
    """

    def __init__(
        self, forward: ForwardPass, snapshot: Snapshot, precision: str, has_same_kernels: bool
    ):
        self.model = snapshot.model
        self.snapshot = snapshot
        self.values = {key: value.cpu() for key, value in self.run_pass(forward).items()}
        self.norms = {key: _compute_norm(value) for key, value in self.values.items()}
        rounding = _ROUNDING_PROFILES[precision]
        perturbation = 0.0 if has_same_kernels else rounding.perturbation
        pass_distances = [
            self._measure_perturbed_distances(forward, perturbation, seed)
            for seed in range(rounding.pass_count)
        ]
        self.noise = {
            key: max(distances[key] for distances in pass_distances) for key in self.values
        }
        total_norms = {
            kind: sum(norm**2 for key, norm in self.norms.items() if key[0] == kind) ** 0.5
            for kind in rounding.relative_tolerances
        }
        self.tolerances = {
            key: _NOISE_FACTOR * self.noise[key]
            + rounding.relative_tolerances[key[0]]
            * (value_norm + _NEGLIGIBLE_FRACTION * total_norms[key[0]])
            for key, value_norm in self.norms.items()
        }

    def run_pass(self, forward: ForwardPass) -> StepValues:
        values = compute_step_values(self.model, forward)
        self.snapshot.restore()
        return values

    def _compute_distances(self, actual: StepValues) -> dict[tuple[str, str], float]:
        return {
            key: _compute_distance(actual[key], value) if key in actual else torch.inf
            for key, value in self.values.items()
        }

    def _measure_perturbed_distances(
        self, forward: ForwardPass, perturbation: float, seed: int
    ) -> dict[tuple[str, str], float]:
        generator = torch.Generator(self.snapshot.device).manual_seed(seed)
        for parameter in self.model.parameters() if perturbation else ():
            if parameter.is_floating_point():
                factor = torch.empty_like(parameter.data).normal_(
                    1, perturbation, generator=generator
                )
                parameter.data.mul_(factor)
        return self._compute_distances(self.run_pass(forward))

    @property
    def has_deterministic_losses(self) -> bool:
        """Whether the losses were equal in every pass, to a relative error of 1e-6."""
        loss_keys = (key for key in self.values if key[0] == "loss")
        return all(self.noise[key] <= 1e-6 * self.norms[key] for key in loss_keys)

    def find_mismatch(self, forward: ForwardPass) -> str | None:
        """Run `forward` and describe the values that exceed their tolerance, or return None."""
        actual = self.run_pass(forward)
        lines = [
            f"{key[0]} {key[1]}: off by {distance:.3g} in {self.norms[key]:.3g}, "
            f"where rounding explains {self.tolerances[key]:.3g}"
            for key, distance in self._compute_distances(actual).items()
            if not (distance == 0 or distance <= self.tolerances[key])
        ]
        lines += [f"{kind} {name}: not expected" for kind, name in actual.keys() - self.values]
        return format_list(lines) or None
