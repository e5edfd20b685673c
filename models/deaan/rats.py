"""Relevance-adaptive token selection and its loss (Eq. 10-16)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parts.pooling import MaxPooling
from ..parts.selection import select
from ..parts.tower import TowerOutput, gather_tokens


class TokenSelection(nn.Module):
    """Selects the `size` most attended tokens, and max-pools their projections (Eq. 11-13)."""

    def __init__(self, input_width: int, width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.norm = nn.LayerNorm(input_width)
        self.mlp = nn.Sequential(
            nn.Linear(input_width, width // 2), nn.ReLU(), nn.Linear(width // 2, width)
        )
        self.fc = nn.Linear(input_width, width)
        self.pool = MaxPooling()

    def forward(self, encoded: TowerOutput, eligible: Tensor) -> Tensor:
        indices, selected = select(encoded.saliency, eligible, self.size)  # Eq. 11
        tokens = self.norm(gather_tokens(encoded.tokens, indices))  # Eq. 12
        return self.pool(self.mlp(tokens) + self.fc(tokens), selected)  # Eq. 13


def identity_weights(pairs: list[int]) -> Tensor:
    """Return F_id: each identity's inverse frequency, scaled to a mean of 1 over the pairs.

    `pairs` holds the number of training pairs of each identity.
    """
    pair_count = sum(pairs)
    identity_count = sum(count > 0 for count in pairs)
    return torch.tensor([pair_count / (identity_count * max(count, 1)) for count in pairs])


def relevance(identities: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """Return P_id of Eq. 14, [B], for the global batch's `identities` and F_id in `weights`."""
    in_batch = (identities[:, None] == identities).sum(1)
    return weights[identities] * (in_batch + smoothing) / len(identities)


def contrast(similarity: Tensor, temperature: float, pair_weights: Tensor | float) -> Tensor:
    """Return the mean of Eq. 15 and Eq. 16 for `similarity` [captions, images].

    With `pair_weights` of 1 / B it is InfoNCE.
    """
    logits = similarity / temperature
    log_likelihoods = F.log_softmax(logits, 1).diagonal() + F.log_softmax(logits, 0).diagonal()
    return -(pair_weights * log_likelihoods).sum() / 2
