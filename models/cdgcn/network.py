"""CDGCN: a fine branch that matches words to regions, and a coarse one on pooled features."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.model.module import Batch, Features, Map, Texts, cosine
from harness.model.spec import DataInfo

from ..parts.hinge import compute_word_region_hinge, hinge
from ..parts.losses import same_identity
from ..parts.packing import Packing
from ..parts.pooling import POOLINGS
from .encoders import RegionEncoder
from .fine import FineBranch
from .region_model import RegionModel
from .settings import CdgcnSettings


class Cdgcn(RegionModel):
    """Trains both branches, and scores with the fine one unless `model.fine` is false."""

    settings: CdgcnSettings

    def __init__(self, settings: CdgcnSettings, data: DataInfo) -> None:
        width = settings.joint_width
        super().__init__(settings, data, RegionEncoder(data.region_width, width))
        if settings.fine:
            self.fine = FineBranch(width, settings.cross_dimension)
        if settings.uses_coarse:
            self.image_pooling = POOLINGS[settings.pooling](width)
            self.text_pooling = POOLINGS[settings.pooling](width)

    def _compute_features(
        self, tokens: Tensor, valid: Tensor, pooling: str, fine_dropout: float = 0.0
    ) -> Features:
        features: Features = {}
        if self.settings.fine:
            fine_tokens = F.dropout(tokens.float(), fine_dropout, self.training)
            features |= {"tokens": F.normalize(fine_tokens, dim=2), "valid": valid}
        if self.settings.uses_coarse:
            features["global"] = self.get_submodule(pooling)(tokens, valid)
        return features

    def encode_images(self, images: Tensor) -> Features:
        valid = images.new_ones(images.shape[:2], dtype=torch.bool)
        return self._compute_features(self.image(images), valid, "image_pooling")

    def encode_texts(self, texts: Texts) -> Features:
        return self._compute_features(
            self.text(texts), texts.valid, "text_pooling", self.settings.dropout
        )

    def score(self, texts: Features, images: Features) -> Tensor:
        if not self.settings.fine:
            return cosine(texts["global"], images["global"])
        packing = Packing.of(texts["valid"], int(texts["valid"].sum()))
        return self.fine.all_pairs(
            texts["tokens"], packing, images["tokens"], self.fine.compute_dependency_matrix()
        )

    def score_pairs(self, texts: Features, images: Features) -> Tensor:
        if not self.settings.fine:
            return F.cosine_similarity(texts["global"], images["global"])
        return self.fine.paired(
            texts["tokens"], texts["valid"], images["tokens"], self.fine.compute_dependency_matrix()
        )

    def fine_loss(self, words: Tensor, texts: Texts, regions: Tensor, same: Tensor) -> Tensor:
        """Return the ranking loss of Eq. 15.

        Its direct form is `hinge` of `FineBranch.all_pairs`; see `compute_word_region_hinge`.
        """
        a = self.fine.compute_dependency_matrix()
        scorers = partial(self.fine.all_pairs, a=a), partial(self.fine.paired, a=a)
        margin = self.settings.margin
        return compute_word_region_hinge(
            *scorers, words, texts, regions, same, margin, self.uses_hardest_negatives
        )

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        """Return the weighted terms of Eq. 16."""
        settings = self.settings
        gather = batch.gather
        is_match = same_identity(batch)
        losses = {}
        if settings.fine:
            losses["fine"] = self.fine_loss(
                texts["tokens"], batch.texts, images["tokens"], is_match
            )
        if settings.uses_coarse:
            scores = cosine(gather(texts["global"]), gather(images["global"]))
            weight = settings.alpha if settings.fine else 1.0
            losses["coarse"] = weight * hinge(
                scores, is_match, settings.margin, self.uses_hardest_negatives
            )
        return losses

    def explain(self, images: Tensor, texts: Texts) -> dict[str, list[Map]]:
        if not self.settings.fine:
            return {}
        words = self.encode_texts(texts)["tokens"]
        regions = self.encode_images(images)["tokens"]
        _, beta = self.fine.compute_paired_attention(
            words, texts.valid, regions, self.fine.compute_dependency_matrix()
        )
        return {"regions": [Map("Attention over regions", "words x patches", beta[0].T)]}
