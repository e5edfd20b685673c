"""A plug-in whose step mutates its state: batch norm, a moving-average teacher and a queue."""

import copy
import itertools
import random
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from harness.model.module import Model, cosine
from harness.model.spec import ModelSettings, Needs, Regions

Habit = Literal[
    "none",
    "baked-in value",
    "cpu tensor",
    "item",
    "rebinds teacher",
    "counts steps",
    "hidden counter",
    "host random",
    "silent ramp",
    "waits",
]


class DistilledSettings(ModelSettings):
    name = "distilled"

    dropout: float = 0.0
    habit: Habit = "none"
    """Something that works eagerly on a CPU, and that a CUDA graph would get wrong."""

    @classmethod
    def recipe(cls, dataset):
        return {"train.epochs": 2, "train.batch_size": 16, "train.lr": 0.01, "augment.words": 0.1}

    def needs(self):
        return Needs(Regions(), context_length=40)

    def build(self, data):
        return Distilled(self, data)


class Distilled(Model):
    def __init__(self, settings, data):
        super().__init__()
        self.habit, self.steps, self.ramp = settings.habit, 0, 1.0
        self.counter = itertools.count(1)
        self.image = nn.Sequential(
            nn.Linear(data.region_width, 32, bias=False),
            nn.BatchNorm1d(32),
            nn.Dropout(settings.dropout),
        )
        self.teacher = copy.deepcopy(self.image).requires_grad_(False)
        self.words = nn.Embedding(len(data.vocabulary), 32)
        self.register_buffer("queue", torch.randn(48, 32))

    def blocks(self):
        return [self.image]

    def start_epoch(self, epoch):
        if self.habit == "silent ramp":  # without returning True
            self.ramp = 1.0 + epoch

    def encode_images(self, images):
        return {"global": self.image(images.mean(1))}

    def encode_texts(self, texts):
        return {"global": (self.words(texts.tokens) * texts.valid[:, :, None]).sum(1)}

    @torch.no_grad()
    def teach(self, images):
        for student, teacher in zip(
            self.image.parameters(), self.teacher.parameters(), strict=True
        ):
            if self.habit == "rebinds teacher":
                teacher.data = 0.9 * teacher.data + 0.1 * student.data
            else:
                teacher.lerp_(student, 0.1)
        targets = self.teacher(images.mean(1)).float()
        candidates = torch.cat([targets, self.queue])
        self.queue.copy_(candidates[: len(self.queue)])
        return candidates

    def weight(self, batch):
        match self.habit:
            case "baked-in value":
                return float(np.asarray(batch.texts.lengths).mean()) / 10
            case "cpu tensor":
                return (torch.ones(len(batch.identities)) * batch.texts.lengths).mean() / 10
            case "item":
                return batch.texts.lengths.max().item() / 10
            case "counts steps":
                self.steps += 1
                return min(1, self.steps / 5)
            case "hidden counter":
                return 1 + next(self.counter) / 1000
            case "host random":
                return 1 + (random.random() > 2)
            case "waits":
                torch.cuda.synchronize()
        return self.ramp

    def losses(self, batch):
        images = self.encode_images(batch.images)["global"]
        texts = self.encode_texts(batch.texts)["global"]
        matches = torch.arange(len(texts), device=texts.device)
        taught = F.cross_entropy(cosine(texts, self.teach(batch.images)) / 0.1, matches)
        contrast = F.cross_entropy(cosine(texts, images) / 0.1, matches)
        return {"contrast": contrast, "taught": self.weight(batch) * taught}
