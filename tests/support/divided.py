"""A plug-in with losses that do and do not depend on how the batch is divided."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

from harness.model.module import Model, cosine
from harness.model.spec import ModelSettings, Needs, Regions

Dependent = Literal[
    "local negatives", "gathered too late", "local sum", "from epoch 2", "noisy local"
]
Independent = Literal["gathered", "local mean", "noisy", "needs training mode"]


class DividedSettings(ModelSettings):
    name = "divided"

    loss: Literal[Dependent, Independent] = "gathered"

    @classmethod
    def recipe(cls, dataset):
        return {"train.epochs": 2, "train.steps_per_epoch": 2, "train.batch_size": 8}

    def needs(self):
        return Needs(Regions(), context_length=40)

    def build(self, data):
        return Divided(self, data)


def compute_pair_losses(images, texts):
    return -cosine(texts, images).log_softmax(1).diagonal()


class Divided(Model):
    def __init__(self, settings, data):
        super().__init__()
        self.loss, self.epoch = settings.loss, 0
        self.image = nn.Linear(data.region_width, 8)
        self.words = nn.Embedding(len(data.vocabulary), 8)

    def start_epoch(self, epoch):
        self.epoch = epoch

    def encode_images(self, images):
        return {"global": F.dropout(self.image(images.mean(1)), 0.2, self.training)}

    def encode_texts(self, texts):
        return {"global": (self.words(texts.tokens) * texts.valid[:, :, None]).sum(1)}

    def loss_terms(self, batch, images, texts):
        images, texts = images["global"], texts["global"]
        assert self.training or self.loss != "needs training mode"
        if self.loss.startswith("noisy"):
            images = images + 0.02 * torch.randn_like(images)
        local = compute_pair_losses(images, texts)
        gathered = compute_pair_losses(batch.gather(images), batch.gather(texts))
        distances = 1 - F.cosine_similarity(images, texts)
        losses = {
            "local negatives": local.mean(),
            "noisy local": local.mean(),
            "gathered too late": batch.gather(local).mean(),
            "local sum": distances.sum(),
            "local mean": distances.mean(),
            "from epoch 2": (local if self.epoch else gathered).mean(),
        }
        return {"term": losses.get(self.loss, gathered.mean())}
