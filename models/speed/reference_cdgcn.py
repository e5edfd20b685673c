"""A reference implementation of CDGCN that follows its released code, on a `Cdgcn`'s weights."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.model.module import Batch, Texts, cosine

from ..parts.hinge import hinge


def compute_fine_scores(fine: Any, words: Tensor, lengths: list[int], regions: Tensor) -> Tensor:
    """Return the [captions, images] scores of Eq. 12-14 and 7 in their direct form.

    It loops over the captions, copies each for every image, and multiplies by A's column sums as a
    full diagonal matrix.
    """
    a = fine.compute_dependency_matrix()
    diagonal = torch.diag(a.sum(0))
    rows = []
    for caption, length in zip(words, lengths, strict=True):
        copies = caption[:length].repeat(len(regions), 1, 1)
        logits = F.leaky_relu(((copies @ diagonal) @ regions.mT).tanh(), 0.1)
        context = (fine.log_lambda.exp() * F.normalize(logits, dim=1)).softmax(2) @ regions
        rows.append(F.normalize((copies * context) @ a.T, dim=2).sum(2).mean(1))
    return torch.stack(rows)


def _encode_words(model: Any, texts: Texts) -> Tensor:
    if model.settings.text_encoder == "bert":
        return model.text.fc(model.text.bert(texts.tokens, texts.valid).last_hidden_state)
    return model.text(texts)


def compute_losses(model: Any, batch: Batch) -> dict[str, Tensor]:
    """Compute Eq. 16 with captions padded to the batch's longest, and autograd on all B x B pairs."""
    settings = model.settings
    is_match = batch.identities[:, None] == batch.identities
    lengths = batch.texts.lengths.tolist()
    texts = Texts(batch.texts.tokens[:, : max(lengths)], batch.texts.lengths)
    words = _encode_words(model, texts)
    images = model.encode_images(batch.images)
    fine_words = F.normalize(F.dropout(words, settings.dropout, model.training), dim=2)
    fine = compute_fine_scores(model.fine, fine_words, lengths, images["tokens"])
    coarse = cosine(model.text_pooling(words, texts.valid), images["global"])
    return {
        "fine": hinge(fine, is_match, settings.margin, model.uses_hardest_negatives),
        "coarse": settings.alpha
        * hinge(coarse, is_match, settings.margin, model.uses_hardest_negatives),
    }


def compute_scores(model: Any, texts: Iterable[Texts], images: Iterable[Tensor]) -> Tensor:
    regions = torch.cat([model.encode_images(block)["tokens"] for block in images])
    rows = []
    for block in texts:
        words = F.normalize(_encode_words(model, block), dim=2)
        rows.append(compute_fine_scores(model.fine, words, block.lengths.tolist(), regions))
    return torch.cat(rows)


def _create_fine_inputs(model: Any, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return random word and region features, and the [B, B] mask of matching pairs."""
    batch_size, length = batch.texts.tokens.shape
    width = model.settings.joint_width
    device = batch.images.device
    words, regions = (
        F.normalize(torch.randn(batch_size, size, width, device=device), dim=2).requires_grad_()
        for size in (length, 36)
    )
    return words, regions, torch.eye(batch_size, dtype=torch.bool, device=device)


def create_reference_fine_loss(model: Any, batch: Batch) -> Callable[[], Tensor]:
    """Return a function that computes the reference fine loss on random features."""
    words, regions, is_match = _create_fine_inputs(model, batch)
    lengths = batch.texts.lengths.tolist()
    margin = model.settings.margin
    return lambda: hinge(
        compute_fine_scores(model.fine, words, lengths, regions), is_match, margin, True
    )


def create_fast_fine_loss(model: Any, batch: Batch) -> Callable[[], Tensor]:
    """Return a function that computes `Cdgcn.fine_loss` on random features of the same shapes."""
    words, regions, is_match = _create_fine_inputs(model, batch)
    return lambda: model.fine_loss(words, batch.texts, regions, is_match)
