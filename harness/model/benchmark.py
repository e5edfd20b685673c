"""Model benchmarks for `harness doctor --speed`, registered under `harness.benchmarks`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from .module import Batch, Texts
from .spec import ModelSettings

LossFunction = Callable[[Any, Batch], dict[str, Tensor]]
"""Computes the loss terms from a model and a batch."""


@dataclass(frozen=True)
class Part:
    """A part of a training step that is timed separately.

    `fast` (optimized) and `plain` (reference) each take the model and a batch, and return a
    function that computes the loss.
    """

    title: str
    fast: Callable[[Any, Batch], Callable[[], Tensor]]
    plain: Callable[[Any, Batch], Callable[[], Tensor]]


@dataclass(frozen=True)
class Benchmark:
    """A model at its paper's size, with reference implementations that use the same weights."""

    title: str
    model: type[ModelSettings]
    words: int
    """The vocabulary size."""
    plain_scores: Callable[[Any, Iterable[Texts], Iterable[Tensor]], Tensor]
    """Computes the [captions, images] score matrix from the model and batches of captions and images."""
    plain_losses: LossFunction | None = None
    """The reference loss terms, or None for a model that is not trained."""
    plain_has_autocast: bool = True
    """False where the method's release trains in fp32 only."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that differ from the model's defaults."""
    files: Callable[[Path], dict[str, Any]] | None = None
    """Writes substitutes for downloads into a directory, and returns the settings that name them."""
    cpu_batch_size: int | None = None
    part: Part | None = None
    suite_steps: dict[str, int] = field(default_factory=dict)
    """The number of training steps of this model in each paper suite."""
