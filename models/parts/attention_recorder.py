"""Saliency from the queries and keys that a tower passes to its attention kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.errors import TrialError


class AttentionRecorder(TorchFunctionMode):
    """Records the queries and keys of the last attention call with at least `min_key_count` keys.

    That call is the last block's or the attention pooling's, however the tower is implemented.
    """

    def __init__(self, min_key_count: int) -> None:
        super().__init__()
        self.min_key_count = min_key_count
        self.last_queries_and_keys: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and args[1].shape[-2] >= self.min_key_count:
            self.last_queries_and_keys = args[0].detach(), args[1].detach()
        return func(*args, **(kwargs or {}))

    def compute_saliency(self, query_mask: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """Return the [B, N] attention weights, averaged over the heads and over `query_mask` [B, N]."""
        if self.last_queries_and_keys is None:
            raise TrialError("This backbone's attention cannot be read, so it has no saliency.")
        queries, keys = self.last_queries_and_keys
        logits = (queries @ keys.mT).float() * queries.shape[-1] ** -0.5
        if key_mask is not None:
            logits = logits.masked_fill(~key_mask[:, None, None], -torch.inf)
        weights = logits.softmax(-1).mean(1)
        if weights.shape[1] != query_mask.shape[1]:  # attention pooling: its query is the first
            return weights[:, 0]
        return (weights * query_mask[:, :, None]).sum(1) / query_mask.sum(1, keepdim=True)
