"""Losses over a batch of image-caption pairs.

`similarity` is [captions, images], like `Model.score`, with the pairs on its diagonal. Every loss
covers both directions, so transposing its matrices gives the same value. `same` [B, B] is true
where a caption and an image have the same identity.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model.module import Batch, cosine

Temperature = Tensor | float


def same_identity(batch: Batch) -> Tensor:
    """Return the [B, B] mask of the global batch's pairs that have the same identity."""
    identities = batch.gather(batch.identities)
    return identities[:, None] == identities


def _compute_log_probabilities(similarity: Tensor, temperature: Temperature) -> Tensor:
    """Return [2, B, B] log-softmaxes: over images for each caption, and over captions for each image."""
    return (torch.stack([similarity, similarity.T]) / temperature).log_softmax(2)


def _get_match_distribution(same: Tensor) -> Tensor:
    return same / same.sum(1, keepdim=True)


def infonce(similarity: Tensor, temperature: Temperature) -> Tensor:
    """Return CLIP's InfoNCE loss. Other pairs of the same identity count as negatives."""
    return -_compute_log_probabilities(similarity, temperature).diagonal(dim1=1, dim2=2).mean()


def _compute_kl_divergence(
    similarity: Tensor, same: Tensor, temperature: Temperature, epsilon: float
) -> Tensor:
    """Return KL(softmax of `similarity` || uniform on matches + `epsilon`) in each direction, [2]."""
    log_probabilities = _compute_log_probabilities(similarity, temperature)
    return (
        (
            log_probabilities.exp()
            * (log_probabilities - (_get_match_distribution(same) + epsilon).log())
        )
        .sum(2)
        .mean(1)
    )


def sdm(similarity: Tensor, same: Tensor, temperature: Temperature) -> Tensor:
    """Return IRRA's similarity distribution matching loss."""
    return _compute_kl_divergence(similarity, same, temperature, 1e-8).sum()


def r_itc(similarity: Tensor, same: Tensor, temperature: Temperature) -> Tensor:
    """Return TBPS-CLIP's reversed image-text contrastive loss."""
    return _compute_kl_divergence(similarity, same, temperature, 0.01).mean()


def n_itc(
    similarity: Tensor, same: Tensor, temperature: Temperature, guessed: Tensor, share: Temperature
) -> Tensor:
    """Return TBPS-CLIP's normalized image-text contrastive loss.

    The target mixes the softmax of the teacher similarities `guessed`, with weight `share`, and the
    uniform distribution on matches. `guessed` has the orientation of `similarity`.
    """
    soft_labels = _compute_log_probabilities(guessed, temperature).exp().detach()
    target = share * soft_labels + (1 - share) * _get_match_distribution(same)
    return -(target * _compute_log_probabilities(similarity, temperature)).sum(2).mean()


def c_itc(images: Tensor, texts: Tensor) -> Tensor:
    """Return CyCLIP's in-modal and cross-modal consistency loss, from [B, d] features."""
    in_modal = cosine(images, images) - cosine(texts, texts)
    cross_modal = cosine(texts, images)
    return (in_modal.square().mean() + (cross_modal - cross_modal.T).square().mean()) / 4


def tal(similarity: Tensor, same: Tensor, temperature: Temperature, margin: float) -> Tensor:
    """Return RDE's triplet alignment loss of each pair, [B], summed over both directions."""
    scores = torch.stack([similarity, similarity.T])
    logits = scores / temperature
    weights = logits.detach().masked_fill(~same, -torch.inf).softmax(2)
    # With a finite fill value, a row without negatives has a loss and a gradient of 0, not NaN.
    negatives = temperature * logits.masked_fill(same, -1e9).logsumexp(2)
    return (margin - (weights * scores).sum(2) + negatives).clamp(min=0).sum(0)


def sigmoid(similarity: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Return SigLIP's loss, which treats each caption and image as a binary classification."""
    signs = 2 * torch.eye(len(similarity), device=similarity.device) - 1
    return -F.logsigmoid(signs * (scale * similarity + bias)).sum(1).mean()


def build_identity_classifier(width: int, identity_count: int) -> nn.Linear:
    classifier = nn.Linear(width, identity_count)
    nn.init.normal_(classifier.weight, std=0.001)
    nn.init.zeros_(classifier.bias)
    return classifier


def identity_loss(classifier: nn.Module, batch: Batch, images: Tensor, texts: Tensor) -> Tensor:
    """Return the mean identity cross-entropy of this rank's global features `images` and `texts`.

    Both use the same `classifier`, and the mean is over the global batch.
    """
    losses = [
        F.cross_entropy(classifier(features), batch.identities, reduction="none")
        for features in (images, texts)
    ]
    return batch.gather(losses[0] + losses[1]).mean() / 2
