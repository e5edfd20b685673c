"""Built-in models at their small size, with a batch of prepared data."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.testing import assert_close

from harness.data.adapters.pedes import CuhkPedes
from harness.data.augment import Augmenter
from harness.data.images import load_pixels
from harness.data.loader import (
    Loader,
    TextReader,
    estimate_batch_shape,
    fit_batch_shape,
    to_model_input,
)
from harness.data.prepare import PreparedDataset
from harness.data.text.captions import tokenize_captions
from harness.data.text.tokenizers import get_tokenizer
from harness.evaluation.scoring import ModelScorer
from harness.model.spec import DataInfo, Regions
from harness.registry import Registry
from harness.settings import TrainSettings
from harness.suite.config import resolve_config
from harness.suite.layers import LocatedValue
from harness.suite.yaml_document import SourceLocation
from harness.train.engine import Engine
from harness.train.execute import execute_job
from harness.train.step import Step, sum_losses
from harness.train.weights import Weights

from . import suites

CPU = torch.device("cpu")
DISTILLED = {"plugins": [str(suites.TINY.with_name("distilled.py"))], "model": "distilled"}
HOOKED = {"plugins": [str(suites.TINY.with_name("hooked.py"))], "model": "hooked"}
TWO_STAGES = {"plugins": [str(suites.TINY.with_name("two_stages.py"))], "model": "two-stages"}
DIVIDED = {"plugins": [str(suites.TINY.with_name("divided.py"))], "model": "divided"}
PARTLY_TRAINED = {
    "plugins": [str(suites.TINY.with_name("partly_trained.py"))],
    "model": "partly-trained",
}
REGION_SIZES = {"model.joint_width": 32, "model.word_width": 32, "model.bert_lr_scale": 1}
CROSS_ENCODERS = ("blip", "rasa")
CROSS_ENCODER_SIZES = {
    "model.queue_size": 24,
    "model.momentum": 0.5,  # the default averages over more steps than a test has
    "model.bert_dropout": 0,  # its masks depend on the device and on how a batch is divided
    "train.epsilon": 1e-6,  # a key bias has only rounding error as its gradient
}


def reads_regions(name):
    return isinstance(Registry().models[name]().needs().images, Regions)


def plan_model_job(name, settings=None, file="suite.yaml"):
    """Return a job for model `name` and its suite path.

    The suite also has a DEAAN row, because the small suite has DEAAN-only settings.
    """
    dataset = "toy-regions" if reads_regions(name) else "toy-pedes"
    sizes = REGION_SIZES if reads_regions(name) else {}
    path = suites.write_small_suite(
        file,
        settings=CROSS_ENCODER_SIZES if name in CROSS_ENCODERS else sizes,
        variants={"it": {"model": name, "datasets": [dataset], **(settings or {})}, "other": {}},
    )
    return suites.plan_suite(path).trials[0].job, path


def plan_distilled_job(settings):
    return suites.plan_suite(suites.write_tiny_suite(settings=settings, **DISTILLED)).trials[0].job


def plan_hooked_job(settings=None):
    return suites.plan_suite(suites.write_tiny_suite(settings=settings, **HOOKED)).trials[0].job


def train_and_read_state(job, store):
    list(execute_job(job, store))
    return Weights.read(store.reload_record(job.record), store).state


def run_trials(path, store="runs"):
    """Run the pending trials of `path` in this process, without a report. Return all records."""
    plan = suites.plan_suite(path, store=store)
    plan.store.create()
    for trial in sorted(plan.get_pending_trials(), key=lambda trial: bool(trial.record.members)):
        list(execute_job(trial.job, plan.store))
    return [trial.record for trial in plan.reload_results().get_unique_trials()]


def compute_engine_gradients(model, built, train, epoch=1):
    """Return the gradients of one step, which are 10 times Adam's first moments after it."""
    model.start_epoch(epoch)
    with closing(
        Engine(Step(model, built.build_augmenter(), train.precision), train, 2, CPU)
    ) as engine:
        engine.backward(*built.load_raw_batch())
        engine.update_parameters()
        moments = engine.get_moments().items()
        return {k.removeprefix("exp_avg/"): 10 * v for k, v in moments if k.startswith("exp_avg/")}


@dataclass
class BuiltJob:
    job: object
    data: PreparedDataset
    info: DataInfo
    model: torch.nn.Module

    @property
    def scoring(self):
        return ModelScorer(self.model, self.info.vocabulary, CPU)

    def load_raw_batch(self, rows=None, fixed=False):
        """Load the training `rows`. `fixed` pads to the static shape of a CUDA graph."""
        split = self.data.splits["train"]
        rows = np.array([0, 1, 7, 13, 20, 31, 44, 45]) if rows is None else rows
        shape = None
        if fixed:
            estimated_shape = estimate_batch_shape(split, TrainSettings(batch_size=len(rows)))
            shape = fit_batch_shape(split, rows[None], estimated_shape)
        return next(Loader(split, self.info.vocabulary, CPU, shape).iter_epoch(rows[None], 0, 0))

    def build_augmenter(self):
        return Augmenter(self.job.augment, self.info.vocabulary)

    def load_batch(self, rows=None):
        return self.build_augmenter()(*self.load_raw_batch(rows))


def assert_same_gradients(model, *losses):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [torch.autograd.grad(sum_losses(terms), trainable) for terms in losses]
    assert_close(*losses, rtol=1e-4, atol=1e-5)
    assert_close(*gradients, rtol=2e-3, atol=2e-3)


def build_job(job):
    settings = job.load_settings()
    data = PreparedDataset(job.data, settings.needs())
    torch.manual_seed(0)
    return BuiltJob(job, data, data.get_info(), settings.build(data.get_info()))


def build_small_model(name, settings=None):
    return build_job(plan_model_job(name, settings)[0])


def resolve_model_settings(name, settings):
    """Return the `model.*` settings as resolved for a person search dataset."""
    located_values = {
        key: LocatedValue(value, SourceLocation("test", Path.cwd()))
        for key, value in settings.items()
    }
    return resolve_config(Registry().models[name], CuhkPedes, located_values).model


@torch.no_grad()
def encode_pretrained(settings, image, captions):
    """Return the pretrained global features of the file `image` and of `captions`."""
    needs = settings.needs()
    vocabulary = get_tokenizer(needs.tokenizer).get_vocabulary()
    model = settings.build(DataInfo(vocabulary, [1])).eval()
    model.load_pretrained()
    reader = TextReader(
        tokenize_captions(captions, needs.tokenizer, needs.context_length), None, vocabulary
    )
    pixels = to_model_input(torch.tensor(load_pixels(image, needs.images))[None])
    texts = reader.read_texts(np.arange(len(captions)), CPU)
    return model.encode_images(pixels)["global"], model.encode_texts(texts)["global"]
