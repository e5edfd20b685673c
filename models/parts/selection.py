"""Selection of the tokens that a tower's global token attends to most."""

import math

import torch
from torch import Tensor

from harness.model.module import Map, Texts

from .tower import TowerOutput


def compute_selection_size(ratio: float, token_count: int) -> int:
    """Return floor(`ratio` * `token_count`), and at least 1."""
    return max(1, math.floor(ratio * token_count + 1e-9))  # 0.29 * 100 is 28.999...


def select(saliency: Tensor, eligible: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the indices [B, K] of the `size` most salient `eligible` tokens, and a validity mask.

    The mask [B, K] is false where a row has fewer than K eligible tokens.
    """
    order = saliency.masked_fill(~eligible, -1).argsort(dim=1, descending=True, stable=True)
    return order[:, :size], eligible.gather(1, order[:, :size])


def get_patch_mask(image: TowerOutput) -> Tensor:
    """Return a [B, N + 1] mask that is true for the patches and false for the global token."""
    positions = torch.arange(image.saliency.shape[1], device=image.saliency.device)
    return (positions > 0).expand_as(image.saliency)


def create_selection_maps(
    image: TowerOutput, text: TowerOutput, texts: Texts, patch_count: int, token_count: int
) -> list[Map]:
    """Return maps of the selected patches and tokens of one pair."""

    def get_selection_mask(encoded: TowerOutput, eligible: Tensor, size: int) -> Tensor:
        return torch.zeros_like(eligible).scatter(1, *select(encoded.saliency, eligible, size))[0]

    return [
        Map(
            "Patches kept",
            "patches",
            get_selection_mask(image, get_patch_mask(image), patch_count)[1:],
        ),
        Map("Tokens kept", "words", get_selection_mask(text, texts.content, token_count)),
    ]
