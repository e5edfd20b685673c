"""Batched on-device augmentation, with static shapes and random numbers keyed by sample."""

import torch
from torch import Tensor, nn

from harness.model.module import Batch, Texts
from harness.model.rng import draw_tokens, draw_uniform
from harness.model.spec import Vocabulary
from harness.settings import AugmentSettings

from .loader import COLUMN_PREFIX, RawBatch, to_model_input
from .operation_pool import ERASING_DRAW_COUNT, apply_random_operations, sample_erasing_mask

# IRRA and RDE write CLIP's mean into the normalised image, which is mean + std * mean in RGB.
_ERASING_COLOR = (156, 147, 133)


class Augmenter(nn.Module):
    """Converts a `RawBatch` into an augmented `Batch`, as `settings` specifies."""

    ordinary_ids: Tensor
    erasing_color: Tensor

    def __init__(self, settings: AugmentSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.settings = settings
        self.mask_id = vocabulary.mask
        self.register_buffer("ordinary_ids", torch.tensor(vocabulary.ordinary()), persistent=False)
        color = torch.tensor(_ERASING_COLOR, dtype=torch.uint8)
        self.register_buffer("erasing_color", color, persistent=False)

    def forward(self, raw: RawBatch, token_capacity: int | None) -> Batch:
        images = raw["images"]
        keys = raw["keys"]
        if images.ndim == 4:
            images = apply_random_operations(
                to_model_input(self.augment_pixels(images, keys)), keys, self.settings.pool
            )
        else:
            images = to_model_input(self.drop_regions(images, keys))
        texts = Texts(raw["tokens"], raw["lengths"], raw.get("distances"), token_capacity)
        original_tokens = texts.tokens
        if self.settings.words:
            texts, original_tokens = self.augment_words(texts, raw["words"].long(), keys)
        columns = {
            name.removeprefix(COLUMN_PREFIX): values
            for name, values in raw.items()
            if name.startswith(COLUMN_PREFIX)
        }
        return Batch(
            images, texts, original_tokens, raw["identities"], raw["samples"], keys, columns
        )

    def augment_pixels(self, images: Tensor, keys: Tensor) -> Tensor:
        """Flip, pad and crop with one gather, then erase. Input and output are uint8 [B, H, W, 3]."""
        settings = self.settings
        if not (settings.flip or settings.pad or settings.erase):
            return images
        batch_size, height, width, _ = images.shape
        draws = draw_uniform(keys, "pixels", 4 + ERASING_DRAW_COUNT)
        flip, y_shift, x_shift, erase = draws[:, :4, None].unbind(1)
        ys = torch.arange(height, device=images.device)
        xs = torch.arange(width, device=images.device)

        shift_count = 2 * settings.pad + 1
        rows = ys + (y_shift * shift_count).long() - settings.pad
        columns = xs + (x_shift * shift_count).long() - settings.pad
        columns = torch.where(flip < settings.flip, width - 1 - columns, columns)
        row_inside = (rows >= 0) & (rows < height)
        column_inside = (columns >= 0) & (columns < width)
        inside = row_inside[:, :, None, None] & column_inside[:, None, :, None]
        row_offsets = torch.arange(batch_size, device=images.device)[:, None] * height
        pixel_indices = ((row_offsets + rows.clamp(0, height - 1)) * width)[:, :, None]
        pixel_indices = pixel_indices + columns.clamp(0, width - 1)[:, None]
        images = images.reshape(-1, 3)[pixel_indices] * inside

        mask = sample_erasing_mask(height, width, (0.02, 0.4), draws[:, 4:])
        mask = mask & (erase < settings.erase)[:, :, None]
        return torch.where(mask[..., None], self.erasing_color, images)

    def drop_regions(self, regions: Tensor, keys: Tensor) -> Tensor:
        """Drop the same number of random regions from every image, so that no padding is needed."""
        if not self.settings.drop_regions:
            return regions
        region_count = regions.shape[1]
        keep_count = max(1, round(region_count * (1 - self.settings.drop_regions)))
        kept_indices = draw_uniform(keys, "regions", region_count).argsort(dim=1, stable=True)[
            :, :keep_count
        ]
        return regions.take_along_dim(kept_indices[:, :, None], 1)

    def augment_words(
        self, texts: Texts, word_starts: Tensor, keys: Tensor
    ) -> tuple[Texts, Tensor]:
        """Mask, replace or remove words or tokens. Return the new texts and the unaltered tokens.

        `word_starts` [B, L] holds the index of the first token of each token's word.
        """
        settings = self.settings
        content = texts.content
        width = texts.tokens.shape[1]
        draws = draw_uniform(keys, "words", width) / settings.words
        if settings.unit == "word":
            draws = draws.gather(1, word_starts)
        altered = content & (draws < 1)
        masked = altered & (draws < settings.masked)
        removed = altered & (draws >= settings.masked + settings.replaced)
        replacements = draw_tokens(draw_uniform(keys, "replacements", width), self.ordinary_ids)
        tokens = torch.where(altered & ~removed, replacements, texts.tokens)
        tokens = tokens.masked_fill(masked, self.mask_id)
        removed = removed & (content & ~removed).any(1, keepdim=True)  # never the whole caption

        order = removed.byte().argsort(dim=1, stable=True)
        distances = texts.distances
        if distances is not None:
            distances = distances.take_along_dim(order[:, :, None], 1)
            distances = distances.take_along_dim(order[:, None, :], 2)
        augmented = Texts(
            tokens.gather(1, order), texts.lengths - removed.sum(1), distances, texts.capacity
        )
        return augmented, texts.tokens.gather(1, order)
