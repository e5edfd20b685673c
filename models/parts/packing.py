"""Packed captions: their tokens without the padding, which is a third to two thirds of a batch."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Packing(NamedTuple):
    """Converts between padded [B, L, ...] and packed [N, ...]. Surplus packed rows hold padding."""

    valid: Tensor  # [B, L]
    indices: Tensor | None  # [N], indices into B * L. None if packing would remove nothing.

    @classmethod
    def of(cls, valid: Tensor, capacity: int | None = None) -> Packing:
        """Create the packing of the mask `valid` [B, L], with N = `capacity` rows.

        Without `capacity`, N is the token count on a CPU, and B * L on a GPU, where counting would
        synchronize with the host.
        """
        row_count = capacity or (np.count_nonzero(valid) if valid.is_cpu else valid.numel())
        if row_count >= valid.numel():
            return cls(valid, None)
        return cls(valid, (~valid).flatten().byte().argsort(stable=True)[:row_count])

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.indices is None else rows.index_select(0, self.indices)

    def unpack(self, rows: Tensor) -> Tensor:
        if self.indices is not None:
            padded = rows.new_zeros(self.valid.numel(), *rows.shape[1:])
            rows = padded.index_copy_(0, self.indices, rows)
        return rows.unflatten(0, self.valid.shape)

    def get_rows(self, positions: Tensor) -> Tensor:
        """Return the packed row [B] of each caption's token at `positions` [B]."""
        counts = self.valid if self.indices is not None else torch.ones_like(self.valid)
        lengths = counts.sum(1)
        return lengths.cumsum(0) - lengths + positions

    def get_membership_matrix(self) -> Tensor:
        """Return a [B, N] matrix that is 1 where a packed row is a token of the caption."""
        captions = torch.arange(len(self.valid), device=self.valid.device)[:, None]
        return (self.pack(captions.where(self.valid, -1)) == captions).float()

    def get_padding_bias(self) -> Tensor:
        """Return the [B, 1, 1, L] attention bias that masks the padding."""
        return torch.where(self.valid, 0.0, -torch.inf)[:, None, None, :]

    def attend(
        self, qkv: Tensor, bias: Tensor | None = None, causal: bool = False, dropout: float = 0.0
    ) -> Tensor:
        """Apply self-attention within each caption, from `qkv` [N, 3, heads, e] to [N, heads * e]."""
        q, k, v = (part.transpose(1, 2) for part in self.unpack(qkv).unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, bias, dropout, causal)
        return self.pack(attended.transpose(1, 2).flatten(2))
