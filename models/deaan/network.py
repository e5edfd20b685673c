"""DEAAN, in the order of the paper's Section 3."""

from torch import Tensor, nn

from harness.model.module import Batch, Features, Map, Texts, cosine
from harness.model.spec import DataInfo

from ..parts.attention_maps import ExplicitAttention
from ..parts.clip import get_joint_width, get_text_sizes
from ..parts.clip_model import build_text_tower
from ..parts.losses import identity_loss
from ..parts.mlm import mlm_loss
from ..parts.person_search import PersonSearchModel
from ..parts.selection import compute_selection_size, create_selection_maps, get_patch_mask
from ..parts.tower import TowerOutput
from .dair import dependency_mask
from .rats import TokenSelection, contrast, identity_weights, relevance
from .settings import DeaanSettings
from .text_encoders import BiLstm, Ran


def _build_text_encoder(settings: DeaanSettings, data: DataInfo) -> nn.Module:
    sizes = get_text_sizes(settings)
    vocabulary_size = len(data.vocabulary)
    output_width = get_joint_width(settings)
    if settings.text_encoder == "bilstm":
        return BiLstm(vocabulary_size, sizes.width, output_width)
    if settings.text_encoder == "ran":
        return Ran(
            vocabulary_size,
            sizes._replace(layers=settings.encoder_layers or 2),
            settings.ran_window,
            output_width,
        )
    return build_text_tower(settings, data.vocabulary)


class Deaan(PersonSearchModel):
    """CLIP with dependency-guided MLM (DAIR) and relevance-adaptive token selection (RATS)."""

    settings: DeaanSettings
    frequency_weights: Tensor

    def __init__(self, settings: DeaanSettings, data: DataInfo) -> None:
        super().__init__(settings, data, _build_text_encoder(settings, data))
        weights = identity_weights(data.identity_pairs)
        self.register_buffer("frequency_weights", weights, persistent=False)
        # Built last, so that all rows of an ablation start the shared parts from equal weights.
        if settings.tsitc:
            assert self.image.grid
            rows, columns = self.image.grid
            self.image_selection, self.text_selection = (
                TokenSelection(
                    get_joint_width(settings),
                    settings.selection_width,
                    compute_selection_size(settings.kappa, token_count),
                )
                for token_count in (rows * columns, settings.context_length)
            )

    def _compute_image_features(self, image: TowerOutput) -> Features:
        features = {"global": image.pooled}
        if self.settings.tsitc:
            features["selected"] = self.image_selection(image, get_patch_mask(image))
        return features

    def _compute_text_features(self, text: TowerOutput, texts: Texts) -> Features:
        features = {"global": text.pooled}
        if self.settings.tsitc:
            features["selected"] = self.text_selection(text, texts.content)
        return features

    def encode_images(self, images: Tensor) -> Features:
        return self._compute_image_features(self.image(images))

    def encode_texts(self, texts: Texts) -> Features:
        return self._compute_text_features(self.text(texts), texts)

    def score(self, texts: Features, images: Features) -> Tensor:
        scores = cosine(texts["global"], images["global"])  # Eq. 10
        if self.settings.tsitc and self.settings.test_score == "both":
            return (scores + cosine(texts["selected"], images["selected"])) / 2
        return scores

    def attention_bias(self, texts: Texts) -> Tensor | None:
        """Return lambda * G of Eq. 6, [B, L, L], or None if DAIR is disabled."""
        if not self.settings.uses_parses:
            return None
        assert texts.distances is not None
        return self.settings.lambda_ * dependency_mask(texts.distances, self.settings.sigma)

    def encode_batch(self, batch: Batch) -> tuple[Features, Features]:
        texts = batch.texts
        masking = self.mlm.mask(batch)
        image = self.image(batch.images)
        text, masked = self.encode_with_masked(texts, masking.texts)
        states = self.mlm.interact(masked.tokens, image.tokens, texts, self.attention_bias(texts))
        return (
            image.to_features() | self._compute_image_features(image),
            text.to_features()
            | self._compute_text_features(text, texts)
            | self.mlm.errors(masking, states),
        )

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        """Return the weighted terms of Eq. 17."""
        settings = self.settings
        mlm = mlm_loss(batch, texts, self.frequency_weights[batch.identities])
        losses = {
            "id": identity_loss(self.classifier, batch, images["global"], texts["global"]),
            "mlm": settings.gamma_mlm * mlm,
        }
        pair_weights = relevance(
            batch.gather(batch.identities), self.frequency_weights, settings.smoothing
        )

        def compute_branch_loss(name: str, weights: Tensor | float) -> Tensor:
            similarity = cosine(batch.gather(texts[name]), batch.gather(images[name]))
            return contrast(similarity, settings.temperature, weights)

        losses["bitc"] = settings.gamma_bitc * compute_branch_loss(
            "global", pair_weights if settings.bitc else 1 / len(pair_weights)
        )
        if settings.tsitc:
            losses["tsitc"] = settings.gamma_tsitc * compute_branch_loss("selected", pair_weights)
        return losses

    def explain(self, images: Tensor, texts: Texts) -> dict[str, list[Map]]:
        figures = super().explain(images, texts)
        image = self.image(images)
        text = self.text(texts)
        if texts.distances is not None:
            states = self.mlm.attend_to_image(text.tokens, image.tokens)
            maps = {"Dependency mask G": dependency_mask(texts.distances, self.settings.sigma)}
            for label, bias in (("without", None), ("with", self.attention_bias(texts))):
                with ExplicitAttention() as explicit:
                    self.mlm.refine(states, texts, bias)
                maps[f"Attention {label} DISA"] = explicit.weights[0].mean(1)
            figures["attention"] = [
                Map(title, "words x words", values[0]) for title, values in maps.items()
            ]
        if self.settings.tsitc:
            sizes = self.image_selection.size, self.text_selection.size
            figures["tokens"] = create_selection_maps(image, text, texts, *sizes)
        return figures
