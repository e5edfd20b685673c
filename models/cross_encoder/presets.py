"""RaSa, a preset that changes only BLIP's defaults."""

from typing import Any

from harness.data.dataset import Dataset

from .settings import BlipSettings


class Rasa(BlipSettings):
    """RaSa (Bai et al., 2023): ALBEF's cross-encoder, with relation and token-level losses."""

    name = "rasa"

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return super().recipe(dataset) | {
            "model.fusion": "upper",
            "model.context_length": 64,
            "model.removed_punctuation": ",.'!?\"()*#:;~-/",
            "model.add_cosine": False,
            "model.queue_size": 65_536,
            "model.average_flip": 0.5,
            "model.intra_modal": True,
            "model.contrast_weight": 0.5,
            "model.redraw_rate": 0.1,
            "model.relation_weight": 0.5,
            "model.masked_token_weight": 1.0,
            "model.replaced_token_weight": 0.5,
            "model.decay_vectors": False,
            "train.epochs": 30,
            "train.batch_size": 52,
            "train.weight_decay": 0.02,
            "train.cosine_to": 0.1,
            "test.rerank": 128,
        }
