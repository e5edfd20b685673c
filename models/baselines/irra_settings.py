"""IRRA's settings. The defaults are those of its release."""

from typing import TYPE_CHECKING, Any

from harness.model.spec import DataInfo
from harness.settings import Positive

from ..parts.settings import IRRA_OPTIMIZER, PersonSearchSettings

if TYPE_CHECKING:
    from harness.model.module import Model


class IrraSettings(PersonSearchSettings):
    """IRRA (Jiang and Ye, 2023): similarity distribution matching, the ID loss and MLM."""

    name = "irra"

    masked_contrast: bool = True
    """Give the SDM and ID losses the caption with its MLM masks, as the release does."""
    bias_lr_scale: Positive = 2.0
    """The factor on train.lr for the biases of CLIP, and of the interaction encoder if any."""

    @classmethod
    def recipe(cls, dataset: object) -> dict[str, Any]:
        overrides = {
            "model.resize_filter": "bilinear",
            "model.interaction_init": "clip",
            "model.new_lr_scale": 5,
        }
        return super().recipe(dataset) | IRRA_OPTIMIZER | overrides

    def get_pipeline_version(self) -> int:
        return 2  # the release's parameter groups

    def has_fixed_weights(self) -> bool:
        return self.pretrained

    def build(self, data: DataInfo) -> Model:
        from .irra import Irra

        return Irra(self, data)
