"""CHAN: a cross-modal hard aligning network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model.module import Batch, Features, Map, Texts
from harness.model.spec import DataInfo

from ..cdgcn.region_model import RegionModel
from ..parts.fusion import is_unmodified
from ..parts.hinge import compute_word_region_hinge
from ..parts.losses import same_identity
from ..parts.packing import Packing
from .chan_settings import ChanSettings

_TEMPERATURE = 0.1
_MAX_PRODUCTS_PER_BLOCK = {"cpu": 1 << 22, "gpu": 1 << 28}  # fits a CPU cache, or 1 GiB


class RegionAttention(nn.MultiheadAttention):
    """Self-attention that calls a hooked or wrapped `out_proj`. PyTorch's only reads its weights."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if is_unmodified(self.out_proj, nn.Linear):
            return super().forward(x, x, x, need_weights=False)[0]
        qkv = F.linear(x, self.in_proj_weight, self.in_proj_bias)
        q, k, v = qkv.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class ChanRegionEncoder(nn.Module):
    """A linear projection of region features, with residual self-attention if `heads` > 0."""

    def __init__(self, input_width: int, width: int, heads: int) -> None:
        super().__init__()
        self.fc = nn.Linear(input_width, width)
        nn.init.xavier_uniform_(self.fc.weight)
        nn.init.zeros_(self.fc.bias)
        self.attention = RegionAttention(width, heads, batch_first=True) if heads else None
        self.norm = nn.LayerNorm(width) if heads else None

    def forward(self, regions: Tensor) -> Tensor:
        x = self.fc(regions)
        if self.attention is None or self.norm is None:
            return x
        return x + self.attention(self.norm(x))


class Chan(RegionModel):
    """Scores a pair by pooling, over the words, each word's maximum cosine with a region."""

    settings: ChanSettings

    def __init__(self, settings: ChanSettings, data: DataInfo) -> None:
        image = ChanRegionEncoder(data.region_width, settings.joint_width, settings.region_heads)
        super().__init__(settings, data, image)

    def encode_images(self, images: Tensor) -> Features:
        return {"tokens": F.normalize(self.image(images).float(), dim=2)}

    def encode_texts(self, texts: Texts) -> Features:
        return {"tokens": F.normalize(self.text(texts).float(), dim=2), "valid": texts.valid}

    def _pool_word_scores(self, word_scores: Tensor, valid: Tensor) -> Tensor:
        """Pool `word_scores` [captions, L, ...] over the `valid` words of each caption."""
        if self.settings.word_pooling == "mean":
            return (word_scores * valid).sum(1) / valid.sum(1)
        return (word_scores / _TEMPERATURE).masked_fill(~valid, -torch.inf).logsumexp(1)

    def all_pairs(self, words: Tensor, packing: Packing, regions: Tensor) -> Tensor:
        """Return the [T, G] scores of T captions' `words` [T, L, d] and G images' `regions` [G, P, d].

        The direct form is `einsum("tld,gpd->tlgp", words, regions).amax(3)`, pooled over the words.
        This form skips the padding and processes the images in blocks.
        """
        words = packing.pack(words)
        max_products = _MAX_PRODUCTS_PER_BLOCK["cpu" if words.is_cpu else "gpu"]
        blocks = regions.split(max(1, max_products // (len(words) * regions.shape[1])))
        # Unlike `amax`, `max` saves only the indices for the backward pass, and not the products.
        reduce_max = (
            (lambda x: x.max(1).values) if torch.is_grad_enabled() else (lambda x: x.amax(1))
        )
        word_scores = torch.cat([reduce_max(block @ words.T) for block in blocks]).float()
        return self._pool_word_scores(packing.unpack(word_scores.T), packing.valid[:, :, None])

    def paired(self, words: Tensor, valid: Tensor, regions: Tensor) -> Tensor:
        """Return the [B] scores of caption i and image i: the diagonal of `all_pairs`."""
        return self._pool_word_scores((regions @ words.mT).max(1).values.float(), valid)

    def score(self, texts: Features, images: Features) -> Tensor:
        packing = Packing.of(texts["valid"], int(texts["valid"].sum()))
        return self.all_pairs(texts["tokens"], packing, images["tokens"])

    def score_pairs(self, texts: Features, images: Features) -> Tensor:
        return self.paired(texts["tokens"], texts["valid"], images["tokens"])

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        loss = compute_word_region_hinge(
            self.all_pairs,
            self.paired,
            texts["tokens"],
            batch.texts,
            images["tokens"],
            same_identity(batch),
            self.settings.margin,
            self.uses_hardest_negatives,
        )
        return {"ranking": loss}

    def explain(self, images: Tensor, texts: Texts) -> dict[str, list[Map]]:
        cosines = self.encode_texts(texts)["tokens"][0] @ self.encode_images(images)["tokens"][0].T
        assignment = F.one_hot(cosines.argmax(1), cosines.shape[1])
        return {"regions": [Map("Each word's region", "words x patches", assignment)]}
