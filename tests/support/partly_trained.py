"""A plug-in with trainable parameters that receive no gradient."""

import torch
from torch import nn

from harness.model.module import Model, cosine
from harness.model.spec import ModelSettings, Needs, Regions


class PartlyTrainedSettings(ModelSettings):
    name = "partly-trained"

    @classmethod
    def recipe(cls, dataset):
        return {
            "train.epochs": 2,
            "train.steps_per_epoch": 3,
            "train.batch_size": 8,
            "train.weight_decay": 0.1,
        }

    def needs(self):
        return Needs(Regions(), context_length=40)

    def build(self, data):
        return PartlyTrained(data)


class PartlyTrained(Model):
    def __init__(self, data):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(8))
        self.zeroed = nn.Parameter(torch.ones(8))
        self.late = nn.Parameter(torch.ones(8))
        # As in LoRA, `down` has a zero gradient until the first step has changed `up`.
        self.down = nn.Parameter(torch.ones(8))
        self.up = nn.Parameter(torch.zeros(8))
        self.image = nn.Linear(data.region_width, 8)
        self.words = nn.Embedding(len(data.vocabulary), 8)
        self.uses_late = False

    def start_epoch(self, epoch):
        self.uses_late = epoch > 0

    def encode_images(self, images):
        features = self.image(images.mean(1)) + 0 * self.zeroed + self.down * self.up
        return {"global": features + self.late if self.uses_late else features}

    def encode_texts(self, texts):
        return {"global": (self.words(texts.tokens) * texts.valid[:, :, None]).sum(1)}

    def loss_terms(self, batch, images, texts):
        logits = cosine(batch.gather(texts["global"]), batch.gather(images["global"]))
        return {"contrast": -logits.log_softmax(1).diagonal().mean()}
