"""A backbone's two towers, fine-tuned with a weighted sum of standard losses."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from harness.model.module import Batch, Features, cosine
from harness.model.spec import DataInfo

from ..parts import losses
from ..parts.block import Block
from ..parts.clip import get_joint_width
from ..parts.clip_model import ClipModel, build_image_tower, build_text_tower
from ..parts.hinge import hinge
from ..parts.patch_dropout import PatchDropout
from .clip_settings import FineTunedSettings

_MAX_LOGIT_SCALE = 100
_PATCH_EMBEDDING_PREFIXES = ("net.conv1.", "net.trunk.patch_embed.")


class FineTuned(ClipModel):
    """A dual encoder that is trained with the losses in `model.losses`."""

    dataset_specific = ("classifier.", "soft_share")
    settings: FineTunedSettings
    soft_share: Tensor

    def __init__(self, settings: FineTunedSettings, data: DataInfo) -> None:
        super().__init__(settings)
        self.image = build_image_tower(settings)
        self.text = build_text_tower(settings, data.vocabulary)
        self.patch_dropout: PatchDropout | None = None
        if settings.patch_dropout:
            self.patch_dropout = PatchDropout(
                settings.patch_dropout, math.prod(self.image.net.grid_size)
            )
            self.image.net.patch_dropout = self.patch_dropout
        self.dropout_blocks = [block for block in self.text.modules() if isinstance(block, Block)]
        for block in self.dropout_blocks:
            block.attention_dropout = settings.text_dropout
        for name, parameter in self.image.named_parameters():
            if name.startswith(_PATCH_EMBEDDING_PREFIXES) and not settings.train_patches:
                parameter.requires_grad = False
        if settings.has_temperature and settings.temperature_rule != "fixed":
            self.logit_scale = nn.Parameter(torch.tensor(-math.log(settings.temperature)))
        if "identity" in settings.losses:
            identity_count = len(data.identity_pairs)
            self.classifier = losses.build_identity_classifier(
                get_joint_width(settings), identity_count
            )
        if "sigmoid" in settings.losses:
            self.sigmoid_scale = nn.Parameter(torch.tensor(math.log(10)))
            self.sigmoid_bias = nn.Parameter(torch.tensor(-10.0))
        if "n-itc" in settings.losses:
            self.register_buffer("soft_share", torch.zeros(()))

    def is_pretrained(self, parameter: str) -> bool:
        if parameter == "logit_scale":
            return self.settings.temperature_rule == "pretrained"
        return parameter.startswith("sigmoid_") or super().is_pretrained(parameter)

    def adapt_weights(self, given: dict[str, Tensor], settings: dict | None) -> dict[str, Tensor]:
        """Also map the sigmoid loss's scale and bias, if the backbone was trained with that loss."""
        state = super().adapt_weights(given, settings)
        if "logit_scale" in state:
            state["logit_scale"] = state["logit_scale"].reshape(())
        if "logit_bias" in state and "sigmoid" in self.settings.losses:
            state["sigmoid_scale"] = state["logit_scale"]
            state["sigmoid_bias"] = state.pop("logit_bias").reshape(())
        return state

    def rate_scale(self, parameter: str) -> float:
        if parameter.startswith("classifier."):
            return self.settings.new_lr_scale
        is_tower_bias = super().is_pretrained(parameter) and parameter.endswith("bias")
        return self.settings.bias_lr_scale if is_tower_bias else 1.0

    def decay_scale(self, parameter: str) -> float:
        is_decayed_by_rule = {
            "all": True,
            "all but biases": not parameter.endswith("bias"),
            "matrices": self.get_parameter(parameter).ndim > 1,
        }
        return float(is_decayed_by_rule[self.settings.decayed])

    def after_optimizer_step(self, epochs: float) -> None:
        if "n-itc" in self.settings.losses:
            self.soft_share.fill_(self.settings.soft_labels * min(1.0, epochs))

    def get_temperature(self) -> Tensor | float:
        """Return the fixed temperature, or the learned one with a lower bound of 0.01."""
        if not hasattr(self, "logit_scale"):
            return self.settings.temperature
        scale = self.logit_scale.exp()
        excess = (scale - _MAX_LOGIT_SCALE).clamp(min=0).detach()  # a straight-through clamp
        return 1 / (scale - excess)

    def encode_batch(self, batch: Batch) -> tuple[Features, Features]:
        with self.patch_dropout.apply_to(batch) if self.patch_dropout else nullcontext():
            images, texts = super().encode_batch(batch)
        if "n-itc" in self.settings.losses:
            with torch.no_grad():  # only dropout makes a second pass differ from the first
                has_dropout = self.training and self.dropout_blocks and self.settings.text_dropout
                teacher_texts = self.encode_texts(batch.texts) if has_dropout else texts
                texts = texts | {"teacher_global": teacher_texts["global"].detach()}
        return images, texts

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        settings = self.settings
        all_images = batch.gather(images["global"])
        all_texts = batch.gather(texts["global"])
        similarity = cosine(all_texts, all_images)
        is_match = losses.same_identity(batch)
        temperature = self.get_temperature()

        def compute_n_itc() -> Tensor:
            teacher_similarity = cosine(batch.gather(texts["teacher_global"]), all_images)
            return losses.n_itc(
                similarity, is_match, temperature, teacher_similarity, self.soft_share
            )

        loss_functions: dict[str, Callable[[], Tensor]] = {
            "infonce": lambda: losses.infonce(similarity, temperature),
            "sdm": lambda: losses.sdm(similarity, is_match, temperature),
            "identity": lambda: losses.identity_loss(
                self.classifier, batch, images["global"], texts["global"]
            ),
            "triplet": lambda: hinge(similarity, is_match, settings.margin, hardest=True),
            "tal": lambda: losses.tal(similarity, is_match, temperature, settings.tal_margin).sum(),
            "n-itc": compute_n_itc,
            "r-itc": lambda: losses.r_itc(similarity, is_match, temperature),
            "c-itc": lambda: losses.c_itc(all_images, all_texts),
            "sigmoid": lambda: losses.sigmoid(
                similarity, self.sigmoid_scale.exp(), self.sigmoid_bias
            ),
        }
        return {name: weight * loss_functions[name]() for name, weight in settings.losses.items()}
