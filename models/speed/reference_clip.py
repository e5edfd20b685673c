"""Reference implementations of the CLIP models that follow released code, on our weights.

Every caption is padded to the context length, and the MLM head sees every position.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.model.module import Batch, Texts, cosine
from harness.model.spec import NO_PATH_DISTANCE

from ..deaan.rats import contrast, relevance
from ..parts.clip import attention_row
from ..parts.losses import identity_loss, same_identity, sdm
from ..parts.mlm import Masking
from ..parts.selection import get_patch_mask
from ..parts.tower import TowerOutput, gather_tokens


def _apply_block(block: Any, x: Tensor, mask: Tensor | None) -> Tensor:
    """Apply `block` with open_clip's unfused layers, on every position."""
    normalized = block.ln_1(x)
    x = x + block.attn(normalized, normalized, normalized, attn_mask=mask)
    return x + block.mlp(block.ln_2(x))


def _apply_transformer(
    net: Any, x: Tensor, global_indices: Tensor, valid: Tensor | None
) -> tuple[Tensor, Tensor]:
    mask = None if valid is None else net.attn_mask
    for block in net.transformer.resblocks:
        block_input = x
        x = _apply_block(block, x, mask)
    return x, attention_row(block, block_input, global_indices, valid)


def _encode_images(tower: Any, images: Tensor) -> TowerOutput:
    class_indices = images.new_zeros(len(images), dtype=torch.long)
    x, saliency = _apply_transformer(tower.net, tower.embed(images), class_indices, None)
    tokens = tower.net.ln_post(x) @ tower.net.proj
    return TowerOutput(tokens[:, 0], tokens, saliency)


def _encode_texts(net: Any, texts: Texts) -> TowerOutput:
    x = net.token_embedding(texts.tokens) + net.positional_embedding
    end_indices = texts.lengths - 1
    x, saliency = _apply_transformer(net, x, end_indices, texts.valid)
    tokens = net.ln_final(x) @ net.text_projection
    return TowerOutput(gather_tokens(tokens, end_indices[:, None])[:, 0], tokens, saliency)


def _pad_texts(texts: Texts, length: int) -> Texts:
    padding = length - texts.tokens.shape[1]
    distances = texts.distances
    if distances is not None:
        distances = F.pad(distances, (0, padding, 0, padding), value=NO_PATH_DISTANCE)
    return Texts(F.pad(texts.tokens, (0, padding)), texts.lengths, distances)


def _pad_batch(batch: Batch, length: int) -> Batch:
    originals = F.pad(batch.originals, (0, length - batch.originals.shape[1]))
    return replace(batch, texts=_pad_texts(batch.texts, length), originals=originals)


def _compute_mlm_token_losses(
    model: Any, masking: Masking, masked: TowerOutput, image: TowerOutput
) -> Tensor:
    """Return the [B, L] cross-entropy, which is 0 except at the masked positions."""
    mlm = model.mlm
    texts = masking.texts
    bias = model.attention_bias(texts)
    if bias is None:
        bias = texts.tokens.new_zeros(*texts.tokens.shape, texts.tokens.shape[1]).float()
    bias = bias.masked_fill(~texts.valid[:, None], -torch.inf)
    states = mlm.attend_to_image(masked.tokens, image.tokens)
    for block in mlm.blocks:
        states = _apply_block(block, states, bias[:, None])
    labels = torch.full_like(texts.tokens, -100)
    labels.scatter_(1, masking.positions, masking.targets.masked_fill(~masking.valid, -100))
    logits = mlm.head(mlm.final_norm(states)).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)


def compute_deaan_losses(model: Any, batch: Batch) -> dict[str, Tensor]:
    settings = model.settings
    batch = _pad_batch(batch, settings.context_length)
    masking = model.mlm.mask(batch)
    image = _encode_images(model.image, batch.images)
    text = _encode_texts(model.text.net, batch.texts)
    masked = _encode_texts(model.text.net, masking.texts)
    token_losses = _compute_mlm_token_losses(model, masking, masked, image)
    weighted_losses = model.frequency_weights[batch.identities][:, None] * token_losses

    pair_weights = relevance(batch.identities, model.frequency_weights, settings.smoothing)
    selected = (
        model.text_selection(text, batch.texts.content),
        model.image_selection(image, get_patch_mask(image)),
    )
    return {
        "id": identity_loss(model.classifier, batch, image.pooled, text.pooled),
        "mlm": settings.gamma_mlm * weighted_losses.sum() / masking.valid.sum(),
        "bitc": settings.gamma_bitc
        * contrast(cosine(text.pooled, image.pooled), settings.temperature, pair_weights),
        "tsitc": settings.gamma_tsitc
        * contrast(cosine(*selected), settings.temperature, pair_weights),
    }


def compute_irra_losses(model: Any, batch: Batch) -> dict[str, Tensor]:
    """Compute IRRA's losses. Its release encodes the masked caption twice: for matching and for MLM."""
    settings = model.settings
    batch = _pad_batch(batch, settings.context_length)
    masking = model.mlm.mask(batch)
    image = _encode_images(model.image, batch.images)
    text = _encode_texts(model.text.net, masking.texts)
    masked = _encode_texts(model.text.net, masking.texts)
    similarity = cosine(text.pooled, image.pooled)
    return {
        "sdm": sdm(similarity, same_identity(batch), settings.temperature),
        "id": identity_loss(model.classifier, batch, image.pooled, text.pooled),
        "mlm": _compute_mlm_token_losses(model, masking, masked, image).sum() / masking.valid.sum(),
    }


def compute_global_scores(model: Any, texts: Iterable[Texts], images: Iterable[Tensor]) -> Tensor:
    padded = (_pad_texts(block, model.settings.context_length) for block in texts)
    return cosine(
        torch.cat([_encode_texts(model.text.net, block).pooled for block in padded]),
        torch.cat([_encode_images(model.image, block).pooled.clone() for block in images]),
    )


def compute_deaan_scores(model: Any, texts: Iterable[Texts], images: Iterable[Tensor]) -> Tensor:
    """Return the mean of the global and the token-selected cosine similarities."""
    captions = []
    gallery = []
    for block in (_pad_texts(block, model.settings.context_length) for block in texts):
        text = _encode_texts(model.text.net, block)
        captions.append((text.pooled, model.text_selection(text, block.content)))
    for image in (_encode_images(model.image, pixels) for pixels in images):
        gallery.append((image.pooled.clone(), model.image_selection(image, get_patch_mask(image))))
    branches = zip(zip(*captions, strict=True), zip(*gallery, strict=True), strict=True)
    global_similarity, selected_similarity = (
        cosine(torch.cat(rows), torch.cat(columns)) for rows, columns in branches
    )
    return (global_similarity + selected_similarity) / 2
