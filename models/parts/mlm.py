"""Masked language modelling with visual context (DEAAN Eq. 5-9, after IRRA)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from open_clip.transformer import Attention, QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

from harness.model.module import Batch, Features, Texts
from harness.model.rng import draw_tokens
from harness.model.spec import Vocabulary

from .block import Block
from .packing import Packing
from .tower import gather_tokens


class Masking(NamedTuple):
    """Masked captions and their targets. K is the maximum mask count, so that shapes are fixed."""

    texts: Texts
    positions: Tensor  # [B, K]
    targets: Tensor  # [B, K]
    valid: Tensor  # [B, K], false for the entries beyond a caption's mask count


class MaskedLanguageModel(nn.Module):
    """The interaction encoder (cross-attention, then self-attention blocks) and the MLM head."""

    ordinary: Tensor

    def __init__(self, width: int, heads: int, layers: int, vocabulary: Vocabulary, rate: float):
        super().__init__()
        self.mask_token = vocabulary.mask
        self.rate = rate
        self.register_buffer("ordinary", torch.tensor(vocabulary.ordinary()), persistent=False)
        self.text_norm = nn.LayerNorm(width)
        self.image_norm = nn.LayerNorm(width)
        self.cross_attention = Attention(width, heads)
        self.blocks = nn.ModuleList(
            Block(ResidualAttentionBlock(width, heads, act_layer=QuickGELU)) for _ in range(layers)
        )
        self.final_norm = nn.LayerNorm(width)
        self.head = nn.Sequential(
            nn.Linear(width, width),
            QuickGELU(),
            nn.LayerNorm(width),
            nn.Linear(width, len(vocabulary)),
        )

    def initialize_like_clip(self) -> None:
        """Draw the weight matrices with the standard deviations of CLIP's text tower, as IRRA does."""
        (width,) = self.final_norm.normalized_shape
        input_std = width**-0.5
        hidden_std = (2 * width) ** -0.5
        output_std = (2 * len(self.blocks) * width) ** -0.5
        std_by_suffix = {
            "in_proj_weight": input_std,
            "out_proj.weight": output_std,
            "c_fc.weight": hidden_std,
            "c_proj.weight": output_std,
            "head.0.weight": hidden_std,
            "head.3.weight": output_std,
        }
        for name, parameter in self.named_parameters():
            for suffix, std in std_by_suffix.items():
                if name.endswith(suffix):
                    nn.init.normal_(parameter, std=std)

    def mask(self, batch: Batch) -> Masking:
        """Select a fraction `rate` of the tokens, with stochastic rounding, and corrupt them (Eq. 7).

        Of the selected tokens, 80% are masked, 10% are replaced and 10% are kept.
        """
        texts = batch.texts
        length = batch.texts.tokens.shape[1]
        max_count = math.ceil(self.rate * (length - 2))
        mask_counts = (self.rate * (texts.lengths - 2) + batch.uniform("mlm count", 1)[:, 0]).long()
        valid = (
            torch.arange(max_count, device=mask_counts.device) < mask_counts.clamp(min=1)[:, None]
        )
        priority = batch.uniform("mlm places", length).masked_fill(~texts.content, 2)
        positions = priority.argsort(dim=1, stable=True)[:, :max_count]

        draws = batch.uniform("mlm fate", max_count)
        original = texts.tokens.gather(1, positions)
        replacements = draw_tokens(batch.uniform("mlm tokens", max_count), self.ordinary)
        corrupted = torch.where(draws < 0.9, replacements, original)
        corrupted = corrupted.masked_fill(draws < 0.8, self.mask_token)
        tokens = texts.tokens.scatter(1, positions, torch.where(valid, corrupted, original))
        return Masking(
            texts._replace(tokens=tokens), positions, batch.originals.gather(1, positions), valid
        )

    def attend_to_image(self, words: Tensor, patches: Tensor) -> Tensor:
        """Apply the cross-attention from `words` [B, L, d] to `patches` [B, N, d]."""
        patches = self.image_norm(patches)
        return self.cross_attention(self.text_norm(words), patches, patches)

    def interact(self, words: Tensor, patches: Tensor, texts: Texts, bias: Tensor | None) -> Tensor:
        """Apply the interaction encoder (Eq. 8), with `bias` [B, L, L] as in `refine`."""
        return self.refine(self.attend_to_image(words, patches), texts, bias)

    def refine(self, x: Tensor, texts: Texts, bias: Tensor | None) -> Tensor:
        """Apply the self-attention blocks to `x` [B, L, d], skipping the padding (Eq. 5 and 6).

        The direct form of each head is `softmax(Q @ K.T / sqrt(e) + bias) @ V`, with padding
        masked.
        """
        packing = Packing.of(texts.valid, texts.capacity)
        x = packing.pack(x)
        logits = packing.get_padding_bias()
        if bias is not None:
            logits = logits + bias[:, None]
        for block in self.blocks:
            x = block(x, packing, logits)
        return packing.unpack(x)

    def predict(self, states: Tensor, positions: Tensor) -> Tensor:
        """Return the [B, K, V] vocabulary logits of `states` at `positions` [B, K].

        The direct form applies the head at all L positions and then selects K of them.
        """
        return self.head(self.final_norm(gather_tokens(states, positions)))

    def errors(self, masking: Masking, states: Tensor) -> Features:
        """Return each caption's summed cross-entropy (`mlm_error`) and mask count (`mlm_count`)."""
        logits = self.predict(states, masking.positions)
        token_losses = F.cross_entropy(
            logits.flatten(0, 1), masking.targets.flatten(), reduction="none"
        )
        caption_losses = (token_losses.view_as(masking.valid) * masking.valid).sum(1)
        return {"mlm_error": caption_losses, "mlm_count": masking.valid.sum(1)}


def mlm_loss(batch: Batch, texts: Features, weights: Tensor | float = 1.0) -> Tensor:
    """Return Eq. 9 as the mean cross-entropy of all masked tokens, with per-caption `weights`."""
    return batch.gather(weights * texts["mlm_error"]).sum() / batch.gather(texts["mlm_count"]).sum()
