"""The forward pass of a training step, from stored arrays to named losses."""

import torch
from torch import Tensor, nn

from harness.data.augment import Augmenter
from harness.data.loader import RawBatch
from harness.errors import TrialError
from harness.model.module import Batch, Features, Model
from harness.utils.devices import autocast


class Step(nn.Module):
    def __init__(self, model: Model, augmenter: Augmenter, precision: str) -> None:
        super().__init__()
        self.model = model
        self.augmenter = augmenter
        self.precision = precision

    def forward(self, raw: RawBatch, token_capacity: int | None) -> dict[str, Tensor]:
        batch = self.augmenter(raw, token_capacity)
        with autocast(batch.images.device, self.precision):
            return _validate_losses(self.model.losses(batch))

    @property
    def is_separable(self) -> bool:
        """Whether `forward` equals `encode` followed by `compute_losses`."""
        return getattr(self.model.losses, "__func__", None) is Model.losses

    def encode(self, raw: RawBatch, token_capacity: int | None) -> tuple[Batch, Features, Features]:
        """Return the augmented batch, and the features of its images and captions."""
        batch = self.augmenter(raw, token_capacity)
        with autocast(batch.images.device, self.precision):
            return batch, *self.model.encode_batch(batch)

    def compute_losses(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        with autocast(batch.images.device, self.precision):
            return _validate_losses(self.model.loss_terms(batch, images, texts))


def _validate_losses(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    if not isinstance(losses, dict) or not losses or any(v.ndim for v in losses.values()):
        raise TrialError("The model's losses() must return a dict of scalar tensors.")
    return {name: loss.float() for name, loss in losses.items()}


def sum_losses(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()
