"""A plug-in model that trains in milliseconds and supports fault injection."""

import ctypes
import itertools
import logging
import os
import signal
import sys
import time
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

from harness.model import distributed
from harness.model.module import Model, cosine
from harness.model.spec import ModelSettings, Needs, Regions

AtTheStart = Literal["raise", "memory", "crash"]
InAStep = Literal["exit", "segfault", "killed", "hang", "gloo", "breakpoint"]
poisoned = False


class TinySettings(ModelSettings):
    name = "tiny"

    width: int = 32
    temperature: float = 0.1
    dropout: float = 0.0
    pause: float = 0.0
    """Seconds to sleep at each epoch's start, so that a test has time to interfere."""
    fault: Literal["none", "build", "poison", "nan", AtTheStart, InAStep] = "none"
    on_rank: int = 0

    @classmethod
    def recipe(cls, dataset):
        return {"train.epochs": 2, "train.batch_size": 16, "train.lr": 0.01, "augment.words": 0.1}

    def needs(self):
        return Needs(Regions(), context_length=40)

    def build(self, data):
        if self.fault == "build":
            os._exit(7)
        return Tiny(self, data)


class Tiny(Model):
    def __init__(self, settings, data):
        super().__init__()
        self.settings, self.steps = settings, itertools.count(1)
        self.image = nn.Linear(data.region_width, settings.width)
        self.words = nn.Embedding(len(data.vocabulary), settings.width)

    def rate_scale(self, parameter):
        return 2.0 if parameter.startswith("words") else 1.0

    def start_epoch(self, epoch):
        print(f"process {os.getpid()} starts epoch {epoch + 1}")
        if epoch == 0:  # under --debug, what is printed goes to the terminal
            logging.getLogger("harness").info("From the beginning.")
        time.sleep(self.settings.pause)
        if self.settings.fault == "raise":
            raise ValueError("told to fail")
        if self.settings.fault == "memory":
            torch.empty(1 << 58)
        if self.settings.fault == "crash":
            os._exit(1)
        global poisoned
        if poisoned and self.settings.fault != "poison":
            raise RuntimeError("an earlier trial left this process broken")
        poisoned = self.settings.fault == "poison"
        if os.environ.get("CUDA_VISIBLE_DEVICES", "") == os.environ.get("FAULTY_GPU"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def inject_faults(self):
        match self.settings.fault:
            case "exit":
                sys.exit("told to exit")
            case "segfault":
                ctypes.string_at(0)
            case "killed":
                time.sleep(0.5)  # as filling the memory takes time
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                ctypes.PyDLL(None).sleep(1000)  # holding the interpreter's lock
            case "gloo":
                raise RuntimeError("gloo has no memory")
            case "breakpoint":
                breakpoint()

    def encode_images(self, images):
        return {"global": self.image(images - 0.7).mean(1)}

    def encode_texts(self, texts):
        words = F.dropout(self.words(texts.tokens), self.settings.dropout, self.training)
        return {"global": (words * texts.valid[:, :, None]).sum(1)}

    def losses(self, batch):
        if next(self.steps) == 3 and distributed.get_rank() == self.settings.on_rank:
            self.inject_faults()
        images = batch.gather(self.encode_images(batch.images)["global"])
        texts = batch.gather(self.encode_texts(batch.texts)["global"])
        logits = cosine(texts, images) / self.settings.temperature
        loss = -logits.log_softmax(1).diagonal().mean()
        return {"contrast": loss * torch.nan if self.settings.fault == "nan" else loss}
