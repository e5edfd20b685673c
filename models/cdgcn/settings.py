"""CDGCN's settings. The defaults are the paper's, or its release's where the paper is silent."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from harness.data.dataset import Dataset
from harness.model.spec import DataInfo
from harness.settings import Weight

from ..parts.region_settings import REGION_MATCHING_RECIPE, RegionSettings

if TYPE_CHECKING:
    from harness.model.module import Model

Pooling = Literal[
    "cgdsa",
    "sdaa",
    "dda",
    "cgdsa-scalar",
    "cgdsa-row-wise",
    "cgdsa-concatenated",
    "mean",
    "max",
    "gpo",
]


class CdgcnSettings(RegionSettings):
    """CDGCN with BERT: word-region matching across dimensions, and CGDSA pooling."""

    name = "cdgcn"

    fine: bool = True
    """The fine-grained branch."""
    cross_dimension: bool = True
    """The fine branch's learned dimension dependencies. If false, it uses cosine similarity."""
    coarse: bool = True
    """The coarse-grained branch."""
    pooling: Pooling = "cgdsa"
    """How the coarse branch aggregates words and regions."""
    alpha: Weight = Field(0.06, title="Coarse loss weight α")
    """The weight of the coarse loss beside the fine one, in Eq. 16."""

    @model_validator(mode="after")
    def _validate_branches(self) -> Self:
        if not (self.fine or self.coarse):
            raise ValueError("model.fine and model.coarse cannot both be false")
        return self

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        is_coco = dataset.name.startswith("coco")
        return REGION_MATCHING_RECIPE | {
            "model.bigru_projection": True,
            "model.alpha": 0.1 if is_coco else 0.06,
            "train.lr": 5e-4 if is_coco else 2e-4,
            "train.epochs": 30,
        }

    @property
    def uses_coarse(self) -> bool:
        return self.coarse and (self.alpha > 0 or not self.fine)

    def idle(self) -> set[str]:
        names = super().idle() | {"coarse"}  # implied by whether `pooling` is in the id
        if not self.fine:
            names |= {"cross_dimension", "alpha"}
        if not self.uses_coarse:
            names |= {"pooling", "alpha"}
        return names

    def get_pipeline_version(self) -> int:
        has_word_dropout = self.fine and self.dropout > 0
        return 2 if has_word_dropout else super().get_pipeline_version()

    def build(self, data: DataInfo) -> Model:
        from .network import Cdgcn

        return Cdgcn(self, data)
