"""Patch dropout: training an image transformer on a random subset of each image's patches."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from harness.model.module import Batch


class PatchDropout(nn.Module):
    """Removes the fraction `rate` of the `patch_count` tokens after [CLS], within `apply_to`.

    Unlike open_clip's layer, it draws from the batch's keys, so an image keeps the same patches on
    any number of workers and in any micro-batch.
    """

    def __init__(self, rate: float, patch_count: int) -> None:
        super().__init__()
        self.patch_count = patch_count
        self.selected_count = max(1, int(patch_count * (1 - rate)))
        self.indices: Tensor | None = None

    @contextmanager
    def apply_to(self, batch: Batch) -> Iterator[None]:
        """Select the patches of the images of `batch`, for the forward passes within the block."""
        order = batch.uniform("patch dropout", self.patch_count).argsort(dim=1, stable=True)
        self.indices = order[:, : self.selected_count]
        try:
            yield
        finally:
            self.indices = None

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [B, 1 + patch_count, width] to [B, 1 + selected_count, width] in training."""
        if self.indices is None or not self.training:
            return tokens
        patches = tokens[:, 1:].take_along_dim(self.indices[:, :, None], 1)
        return torch.cat([tokens[:, :1], patches], 1)
