"""Poolings from tokens [B, N, d] and a mask [B, N] to one vector [B, d]. Any model can use them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .packing import Packing
from .recurrent import BidirectionalRnn


def softmax_over_tokens(logits: Tensor, valid: Tensor) -> Tensor:
    return logits.masked_fill(~valid[:, :, None], -torch.inf).softmax(1)


class MeanPooling(nn.Module):
    def forward(self, tokens: Tensor, valid: Tensor) -> Tensor:
        return (tokens * valid[:, :, None]).sum(1) / valid.sum(1, keepdim=True)


class MaxPooling(nn.Module):
    def forward(self, tokens: Tensor, valid: Tensor) -> Tensor:
        return tokens.masked_fill(~valid[:, :, None], -torch.inf).max(1).values


class Gpo(nn.Module):
    """The generalized pooling operator (Chen et al., 2021).

    Each dimension's values are sorted, and a small BiGRU over positions gives each rank a weight.
    Valid tokens must come first.
    """

    WIDTH = 32
    TEMPERATURE = 0.1

    def __init__(self) -> None:
        super().__init__()
        self.generator = BidirectionalRnn(nn.GRU, self.WIDTH, self.WIDTH)
        self.logit = nn.Linear(self.WIDTH, 1, bias=False)

    def forward(self, tokens: Tensor, valid: Tensor) -> Tensor:
        arange = partial(torch.arange, device=tokens.device)
        angles = arange(tokens.shape[1])[:, None] * 1e4 ** (-arange(0, self.WIDTH, 2) / self.WIDTH)
        positions = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        forward_states, backward_states = self.generator(
            positions.expand(len(tokens), -1, -1), valid.sum(1)
        )
        logits = self.logit((forward_states + backward_states) / 2) / self.TEMPERATURE
        padding = ~valid[:, :, None]
        sorted_tokens = tokens.masked_fill(padding, -torch.inf).sort(1, descending=True).values
        return (softmax_over_tokens(logits, valid) * sorted_tokens.masked_fill(padding, 0)).sum(1)


class Cgdsa(nn.Module):
    """CDGCN's coarse-grained cross-dimensional semantic aggregation, Eq. 8-11, and its ablations."""

    def __init__(
        self,
        width: int,
        sdaa: bool = True,
        dda: bool = True,
        scalar: bool = False,
        row_wise: bool = False,
        concatenate: bool = False,
    ) -> None:
        super().__init__()
        self.dda = dda
        self.scalar = scalar
        self.row_wise = row_wise
        # Eq. 8's last bias is the same for all tokens, so a softmax over tokens cancels it.
        self.enhance = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width, bias=row_wise)
        )
        self.external = nn.Linear(width, width, bias=False) if sdaa else None
        self.fuse = nn.Linear(2 * width, width) if concatenate else None

    def _compute_weights(self, logits: Tensor, valid: Tensor) -> Tensor:
        if self.row_wise:
            return logits.softmax(2) * valid[:, :, None]
        return softmax_over_tokens(logits.mean(2, keepdim=True) if self.scalar else logits, valid)

    def forward(self, tokens: Tensor, valid: Tensor) -> Tensor:
        packing = Packing.of(valid)
        enhanced = self.enhance(packing.pack(tokens))  # F, Eq. 8
        logits = [self.external(enhanced)] if self.external else []  # Eq. 9
        logits += [enhanced] if self.dda else []  # Eq. 10
        sums = [
            (self._compute_weights(packing.unpack(branch_logits), valid) * tokens).sum(1)
            for branch_logits in logits
        ]
        return self.fuse(torch.cat(sums, 1)) if self.fuse else torch.stack(sums).sum(0)  # Eq. 11


POOLINGS: dict[str, Callable[[int], nn.Module]] = {
    "mean": lambda width: MeanPooling(),
    "max": lambda width: MaxPooling(),
    "gpo": lambda width: Gpo(),
    "cgdsa": Cgdsa,
    "sdaa": partial(Cgdsa, dda=False),
    "dda": partial(Cgdsa, sdaa=False),
    "cgdsa-scalar": partial(Cgdsa, scalar=True),
    "cgdsa-row-wise": partial(Cgdsa, row_wise=True),
    "cgdsa-concatenated": partial(Cgdsa, concatenate=True),
}
