"""A plug-in model of pixels that trains in milliseconds, with state that a resume must restore."""

import os
import time

import torch
import torch.nn.functional as F
from torch import nn

from harness.model.module import Model, cosine
from harness.model.spec import ModelSettings, Needs, Pixels


class TinyPixelsSettings(ModelSettings):
    name = "tiny-pixels"

    dropout: float = 0.0
    attribute: str | None = None
    """A numeric column that a further loss predicts."""

    @classmethod
    def recipe(cls, dataset):
        return {"train.epochs": 2, "train.batch_size": 8, "train.lr": 0.01, "augment.flip": 0.5}

    def needs(self):
        return Needs(
            Pixels(12, 4), context_length=40, columns=(self.attribute,) if self.attribute else ()
        )

    def build(self, data):
        return TinyPixels(self, data)


class TinyPixels(Model):
    def __init__(self, settings, data):
        super().__init__()
        self.settings = settings
        self.step_count = 0
        self.image = nn.Linear(3 * 12 * 4, 16)
        self.words = nn.Embedding(len(data.vocabulary), 16)
        self.register_buffer("pair_weights", torch.ones(sum(data.identity_pairs)), persistent=False)

    def inspect_training_set(self, epoch, training_set):
        def measure(batch):
            return {"norm": self.encode_images(batch.images)["global"].norm(dim=1)}

        self.pair_weights.copy_(training_set.map(measure)["norm"].sigmoid())

    def after_optimizer_step(self, epochs):
        self.step_count += 1
        time.sleep(float(os.environ.get("STEP_PAUSE", 0)))  # gives a test time to kill the process

    def encode_images(self, images):
        return {"global": self.image(images.flatten(1) - 0.5)}

    def encode_texts(self, texts):
        words = F.dropout(self.words(texts.tokens), self.settings.dropout, self.training)
        return {"global": (words * texts.valid[:, :, None]).sum(1)}

    def losses(self, batch):
        images = batch.gather(self.encode_images(batch.images)["global"])
        texts = batch.gather(self.encode_texts(batch.texts)["global"])
        pair_losses = -(10 * cosine(texts, images)).log_softmax(1).diagonal()
        pair_losses = pair_losses * self.pair_weights[batch.gather(batch.samples)]
        losses = {"contrast": pair_losses.mean() * (1 + self.step_count / 100)}
        if name := self.settings.attribute:
            targets = batch.gather(batch.columns[name]).reshape(len(images), -1)
            losses["attribute"] = F.mse_loss(images[:, : targets.shape[1]], targets)
        return losses
