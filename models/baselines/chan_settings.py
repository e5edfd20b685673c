"""CHAN's settings. The defaults are those of its release."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from harness.data.dataset import Dataset
from harness.model.spec import DataInfo

from ..parts.region_settings import REGION_MATCHING_RECIPE, RegionSettings

if TYPE_CHECKING:
    from harness.model.module import Model


class ChanSettings(RegionSettings):
    """CHAN (Pan et al., 2023) with BERT: each word is matched with its best region alone."""

    name = "chan"

    word_pooling: Literal["mean", "log-sum-exp"] = "mean"
    """How the word scores are pooled into the caption's score."""
    region_heads: Annotated[int, Field(ge=0)] = 0
    """The number of heads of a self-attention over the regions; 0 disables it."""

    @model_validator(mode="after")
    def _validate_region_heads(self) -> Self:
        if self.region_heads and self.joint_width % self.region_heads:
            raise ValueError(
                f"model.joint_width ({self.joint_width}) must be divisible by "
                f"model.region_heads ({self.region_heads})"
            )
        return self

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return REGION_MATCHING_RECIPE | {"model.margin": 0.05, "train.lr": 5e-4, "train.epochs": 25}

    def build(self, data: DataInfo) -> Model:
        from .chan import Chan

        return Chan(self, data)


class ChanBiGru(ChanSettings):
    """CHAN with a BiGRU over GloVe vectors, and attention over the regions."""

    name = "chan-bigru"

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return super().recipe(dataset) | {
            "model.text_encoder": "bigru",
            "model.dropout": 0,
            "model.word_pooling": "log-sum-exp",
            "model.region_heads": 8,
            "train.batch_size": 384,
            "train.weight_decay": 0.01,
        }
