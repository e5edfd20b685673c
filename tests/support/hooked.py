"""A plug-in with hooks that inspect the training set before each epoch and run after each step."""

import copy

import torch
from torch import nn

from harness.model.module import Model, cosine
from harness.model.spec import ModelSettings, Needs, Regions


class HookedSettings(ModelSettings):
    name = "hooked"

    assigns: bool = False
    """Keep the ramp in a Python number, which a CUDA graph would not see change."""

    @classmethod
    def recipe(cls, dataset):
        return {"train.epochs": 3, "train.batch_size": 12, "train.lr": 0.01, "augment.words": 0.1}

    def needs(self):
        return Needs(Regions(), context_length=40)

    def build(self, data):
        return Hooked(self, data)


class Hooked(Model):
    dataset_specific = ("weights",)

    def __init__(self, settings, data):
        super().__init__()
        self.assigns, self.ramp = settings.assigns, 0.0
        self.image = nn.Linear(data.region_width, 16)
        self.words = nn.Embedding(len(data.vocabulary), 16)
        self.teacher = copy.deepcopy(self.image).requires_grad_(False)
        self.register_buffer("weights", torch.ones(sum(data.identity_pairs)))

    def encode_images(self, images):
        return {"global": self.image(images.mean(1) - 0.7)}

    def encode_texts(self, texts):
        return {"global": (self.words(texts.tokens) * texts.valid[:, :, None]).sum(1)}

    def pair_losses(self, batch, images, texts):
        logits = cosine(batch.gather(texts["global"]), batch.gather(images["global"])) / 0.1
        return -logits.log_softmax(1).diagonal()

    def inspect_training_set(self, epoch, training_set):
        def measure(batch):
            assert not self.training and not torch.is_grad_enabled()
            losses = self.pair_losses(batch, *self.encode_batch(batch))
            return {"gathered": losses, "own": batch.samples}

        measurements = training_set.map(measure)
        assert measurements["own"].tolist() == list(range(len(self.weights)))
        self.weights.lerp_(1 / (1 + measurements["gathered"]), 0.5)

    def after_optimizer_step(self, epochs):
        for student, teacher in zip(
            self.image.parameters(), self.teacher.parameters(), strict=True
        ):
            teacher.lerp_(student, 0.1)
        if self.assigns:
            self.ramp = epochs

    def loss_terms(self, batch, images, texts):
        weighted_losses = self.weights[batch.gather(batch.samples)] * self.pair_losses(
            batch, images, texts
        )
        drift = (images["global"] - self.teacher(batch.images.mean(1) - 0.7)).square().mean(1)
        return {
            "contrast": weighted_losses.mean(),
            "drift": (1 + self.ramp) * batch.gather(drift).mean(),
        }
