"""A pretrained backbone's two towers, scored by cosine similarity."""

from harness.model.spec import DataInfo

from ..parts.clip_model import ClipModel, build_image_tower, build_text_tower
from ..parts.settings import ClipSettings


class ZeroShot(ClipModel):
    def __init__(self, settings: ClipSettings, data: DataInfo) -> None:
        super().__init__(settings)
        self.image = build_image_tower(settings)
        self.text = build_text_tower(settings, data.vocabulary)
