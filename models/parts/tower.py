"""The base classes and the output type of a backbone's image and text towers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .checkpoints.config import CLIP_STATISTICS
from .settings import ClipSettings


class TowerOutput(NamedTuple):
    pooled: Tensor  # [B, d], the global feature
    tokens: Tensor  # [B, N, d]. An image's first is its global feature.
    saliency: Tensor  # [B, N], the global token's attention

    @classmethod
    def from_pooled(cls, pooled: Tensor) -> TowerOutput:
        """Return the output of a tower that gives only its global feature `pooled` [B, d]."""
        return cls(pooled, pooled[:, None], torch.ones_like(pooled[:, :1]))

    def to_features(self) -> dict[str, Tensor]:
        """Return the fields as `Features`, with `pooled` under the key `"global"`."""
        return {"global": self.pooled, "tokens": self.tokens, "saliency": self.saliency}

    def split_batch(self) -> tuple[TowerOutput, TowerOutput]:
        """Split the batch into its first and second half."""
        first_half, second_half = zip(*(tensor.chunk(2) for tensor in self), strict=True)
        return TowerOutput(*first_half), TowerOutput(*second_half)


def gather_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` [B, K] from `tokens` [B, N, d], and return [B, K, d]."""
    return tokens.gather(1, indices[:, :, None].expand(-1, -1, tokens.shape[2]))


class Tower(nn.Module):
    """An encoder whose `net` keeps open_clip's parameter names."""

    net: Any

    def blocks(self) -> Iterable[nn.Module]:
        stacks = (module for name, module in self.named_modules() if name.endswith(".resblocks"))
        return [block for stack in stacks for block in stack.children()]


class PixelTower(Tower):
    """An image tower that normalizes pixels by its `mean` and `std` buffers."""

    mean: Tensor
    std: Tensor
    grid: tuple[int, int] | None
    """The rows and columns of the patch grid."""

    def __init__(self, settings: ClipSettings) -> None:
        """Register the pixel `mean` and `std`, which pretrained weights may overwrite."""
        super().__init__()
        statistics = CLIP_STATISTICS | settings.get_stated_statistics()
        for name, values in statistics.items():
            self.register_buffer(name, torch.tensor(values))

    def normalize_pixels(self, images: Tensor) -> Tensor:
        return (images - self.mean[:, None, None]) / self.std[:, None, None]
