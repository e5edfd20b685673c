"""The tiny model with a second stage, and a classifier that only training uses."""

from torch import nn

from support.tiny import Tiny, TinySettings


class TwoStagesSettings(TinySettings):
    name = "two-stages"

    def build(self, data):
        return TwoStages(self, data)


class TwoStages(Tiny):
    def __init__(self, settings, data):
        super().__init__(settings, data)
        self.classifier = nn.Linear(settings.width, 7)
        self.metric = nn.Linear(settings.width, 1, bias=False).requires_grad_(False)

    def rerank_pairs(self, texts, images):
        return self.metric(texts["global"] * images["global"])[:, 0]

    def losses(self, batch):
        features = self.encode_images(batch.images)["global"]
        penalty = batch.gather(self.classifier(features)).square().mean()
        return super().losses(batch) | {"penalty": penalty}
