"""The settings of pretrained CLIP, evaluated without training."""

from typing import TYPE_CHECKING, Any

from harness.data.dataset import Dataset
from harness.model.spec import DataInfo

from ..parts.settings import ClipSettings

if TYPE_CHECKING:
    from harness.model.module import Model


class ZeroShotSettings(ClipSettings):
    """Pretrained CLIP with no training. Person crops are resized to 384 x 128."""

    name = "clip-zero-shot"
    trains = False
    uses_tokens = False

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return {} if dataset.people else {"model.image_size": None}

    def has_fixed_weights(self) -> bool:
        return self.pretrained

    def build(self, data: DataInfo) -> Model:
        from .zero_shot import ZeroShot

        return ZeroShot(self, data)
