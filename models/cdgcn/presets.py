"""Presets of CDGCN, which change only its defaults."""

from typing import Any

from harness.data.dataset import Dataset

from .settings import CdgcnSettings


class CdgcnBiGru(CdgcnSettings):
    """CDGCN with a BiGRU over GloVe vectors."""

    name = "cdgcn-bigru"

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return super().recipe(dataset) | {"model.text_encoder": "bigru"}


class Vse(CdgcnSettings):
    """A visual-semantic embedding: CDGCN's coarse branch alone, with any pooling."""

    name = "vse"

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return super().recipe(dataset) | {"model.fine": False}


class XDim(CdgcnSettings):
    """X-Dim (Zhang et al., 2023): CDGCN without the coarse branch."""

    name = "x-dim"

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return super().recipe(dataset) | {"model.coarse": False}


class Scan(CdgcnSettings):
    """SCAN (Lee et al., 2018), text to image: the fine branch alone, with a plain cosine."""

    name = "scan"

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return super().recipe(dataset) | {"model.coarse": False, "model.cross_dimension": False}
