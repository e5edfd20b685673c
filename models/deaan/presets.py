"""Presets of DEAAN for the rows of the paper's Table 3. They change only its defaults."""

from typing import Any

from .settings import DeaanSettings


class ClipMlm(DeaanSettings):
    """The baseline of DEAAN's paper: CLIP with InfoNCE, the ID loss and masked language modelling."""

    name = "clip-mlm"

    @classmethod
    def recipe(cls, dataset: object) -> dict[str, Any]:
        overrides = {"model.dair": False, "model.bitc": False, "model.tsitc": False}
        return super().recipe(dataset) | overrides


class DeaanBiLstm(DeaanSettings):
    """DEAAN with a BiLSTM in place of CLIP's text encoder."""

    name = "deaan-bilstm"

    @classmethod
    def recipe(cls, dataset: object) -> dict[str, Any]:
        return super().recipe(dataset) | {"model.text_encoder": "bilstm"}


class DeaanRan(DeaanSettings):
    """DEAAN with a Recurrent Attention Network in place of CLIP's text encoder."""

    name = "deaan-ran"

    @classmethod
    def recipe(cls, dataset: object) -> dict[str, Any]:
        return super().recipe(dataset) | {"model.text_encoder": "ran"}
