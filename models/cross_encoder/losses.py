"""The parts that the cross-encoders' losses share. All are computed in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.model.module import Batch

_MIN_UNIFORM = 2.0**-25  # half the spacing of `Batch.uniform`, whose 0 has no Gumbel noise


def compute_logits(queries: Tensor, candidates: Tensor, temperature: Tensor) -> Tensor:
    """Return the [M, N] cosines of unit-length `queries` and `candidates`, over `temperature`."""
    with torch.autocast(queries.device.type, enabled=False):
        return (queries / temperature) @ candidates.T


def compute_class_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` [..., classes] with the integer `labels` [...]."""
    return -logits.float().log_softmax(-1).gather(-1, labels.long()[..., None])[..., 0]


def compute_distilled_losses(
    logits: Tensor, hard_targets: Tensor, average_logits: Tensor, alpha: Tensor
) -> Tensor:
    """Return each row's cross-entropy with `(1 - alpha) hard + alpha softmax(average_logits)`."""
    targets = torch.lerp(hard_targets, average_logits.detach().float().softmax(1), alpha)
    return F.cross_entropy(logits.float(), targets, reduction="none")


def compute_global_mean(batch: Batch, losses: Tensor, is_counted: Tensor) -> Tensor:
    """Return the mean over the global batch of the `losses` [B, K] that are `is_counted`, or 0."""
    total = batch.gather((losses * is_counted).sum(1)).sum()
    return total / batch.gather(is_counted.sum(1)).sum().clamp(min=1)


def sample_negatives(logits: Tensor, is_match: Tensor, uniform: Tensor) -> Tensor:
    """Return a column for each row, drawn from the softmax of `logits` over its non-matches.

    This is the Gumbel-max trick on the [M, N] numbers in `uniform`. The column is arbitrary for a
    row that has only matches.
    """
    noise = -(-uniform.clamp(min=_MIN_UNIFORM).log()).log()
    return (logits + noise).masked_fill(is_match, -torch.inf).argmax(1)


def sample_tokens(logits: Tensor, uniform: Tensor) -> Tensor:
    """Return a token for each row of `logits` [T, V], by inverting its distribution at `uniform` [T]."""
    cumulative = logits.float().softmax(1).cumsum(1)
    tokens = torch.searchsorted(cumulative, uniform[:, None], right=True)[:, 0]
    return tokens.clamp(max=logits.shape[1] - 1)
