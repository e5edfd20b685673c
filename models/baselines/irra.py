"""IRRA: implicit relation reasoning and aligning."""

from torch import Tensor

from harness.model.module import Batch, Features, cosine
from harness.model.spec import DataInfo

from ..parts.clip_model import build_text_tower
from ..parts.losses import identity_loss, same_identity, sdm
from ..parts.mlm import mlm_loss
from ..parts.person_search import PersonSearchModel
from .irra_settings import IrraSettings

_INTERACTION_NORMS = ("mlm.text_norm.", "mlm.image_norm.", "mlm.final_norm.")
_INTERACTION_ENCODER = ("mlm.cross_attention.", "mlm.blocks.", *_INTERACTION_NORMS)


class Irra(PersonSearchModel):
    """CLIP trained with similarity distribution matching, the identity loss and MLM."""

    settings: IrraSettings

    def __init__(self, settings: IrraSettings, data: DataInfo) -> None:
        super().__init__(settings, data, build_text_tower(settings, data.vocabulary))

    def rate_scale(self, parameter: str) -> float:
        """Follow the release's parameter groups: classifier and MLM head biases get no special rate."""
        is_encoder = self.is_pretrained(parameter) or parameter.startswith(_INTERACTION_ENCODER)
        if is_encoder and parameter.endswith("bias"):
            return self.settings.bias_lr_scale
        return 1.0 if parameter.startswith(_INTERACTION_NORMS) else super().rate_scale(parameter)

    def decay_scale(self, parameter: str) -> float:
        return 0.0 if parameter.endswith("bias") else 1.0

    def encode_batch(self, batch: Batch) -> tuple[Features, Features]:
        masking = self.mlm.mask(batch)
        image = self.image(batch.images)
        if self.settings.masked_contrast:
            text = masked = self.text(masking.texts)
        else:
            text, masked = self.encode_with_masked(batch.texts, masking.texts)
        states = self.mlm.interact(masked.tokens, image.tokens, batch.texts, None)
        return image.to_features(), text.to_features() | self.mlm.errors(masking, states)

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        similarity = cosine(batch.gather(texts["global"]), batch.gather(images["global"]))
        return {
            "sdm": sdm(similarity, same_identity(batch), self.settings.temperature),
            "id": identity_loss(self.classifier, batch, images["global"], texts["global"]),
            "mlm": mlm_loss(batch, texts),
        }
