"""A model of your own: two small networks, trained with InfoNCE.

Edit it and run `harness run suites/my-model.yaml` again. A change to the code gives new trials; a
change to a comment does not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model.module import Batch, Features, Model, Texts, cosine
from harness.model.spec import DataInfo, ModelSettings, Needs, Pixels
from harness.settings import Count, Positive


class MySettings(ModelSettings):
    """Two small convolutional networks, one over pixels and one over words."""

    name = "my-model"

    width: Count = 64
    """The width of both networks. A suite sets it as model.width."""
    temperature: Positive = 0.1
    """Divides the cosines in the loss."""

    def needs(self) -> Needs:
        return Needs(Pixels(48, 16), tokenizer="words", context_length=40)

    def build(self, data: DataInfo) -> Model:
        return MyModel(self, data)


class MyModel(Model):
    def __init__(self, settings: MySettings, data: DataInfo) -> None:
        super().__init__()
        self.temperature = settings.temperature
        width = settings.width
        self.image = nn.Sequential(
            nn.Conv2d(3, width, kernel_size=4, stride=4),  # [B, width, 12, 4]
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(width * 12 * 4, width),
        )
        self.embedding = nn.Embedding(len(data.vocabulary), width)
        self.phrases = nn.Conv1d(width, width, kernel_size=3, padding=1)
        self.project = nn.Linear(width, width)

    def encode_images(self, images: Tensor) -> Features:
        return {"global": self.image(images - 0.5)}

    def encode_texts(self, texts: Texts) -> Features:
        valid = texts.valid[:, None]  # padding must not change a caption's features
        phrases = self.phrases(self.embedding(texts.tokens).mT * valid).relu() * valid
        return {"global": self.project(phrases.amax(2))}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        # `gather` adds the other ranks' rows, so the loss is the same on one GPU as on eight.
        images = batch.gather(self.encode_images(batch.images)["global"])
        texts = batch.gather(self.encode_texts(batch.texts)["global"])
        logits = cosine(texts, images) / self.temperature
        matches = torch.arange(len(logits), device=logits.device)
        return {"t2i": F.cross_entropy(logits, matches), "i2t": F.cross_entropy(logits.T, matches)}
