"""Batch normalization over a batch that is split across ranks or micro-batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Gather = Callable[[Tensor], Tensor]


def apply_batch_norm(layer: Any, x: Tensor, gather: Gather, valid: Tensor | None = None) -> Tensor:
    """Apply the `nn.BatchNorm` `layer` in training mode to `x` [B, C, ...].

    The statistics cover all rows that `gather` joins. `valid` [B, 1, ...] is false on padding.
    """
    values = x.float().reshape(*x.shape[:2], -1)
    weights = torch.ones_like(values[:, :1]) if valid is None else valid.flatten(2).float()

    def sum_globally(entries: Tensor) -> Tensor:
        return gather((entries * weights).sum((0, 2))[None]).sum(0)

    count = sum_globally(torch.ones_like(weights))
    mean = sum_globally(values) / count
    centered = values - mean[:, None]
    variance = sum_globally(centered.square()) / count
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean, momentum)
            layer.running_var.lerp_(variance * count / (count - 1), momentum)
    normalized = centered * (variance + layer.eps).rsqrt()[:, None]
    if layer.affine:
        normalized = normalized * layer.weight[:, None] + layer.bias[:, None]
    return normalized.reshape(x.shape).to(x.dtype)
