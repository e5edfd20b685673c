"""Contract tests for every registered model."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from harness.data.loader import TextReader
from harness.data.text.captions import fill_distances, tokenize_captions
from harness.fingerprint.code.snapshot_importer import load_class
from harness.model.module import Texts
from harness.model.rng import seed_torch
from harness.registry import Registry
from harness.store.record import COLLAPSED_NOTE
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.fast_path.capture import find_host_transfers
from harness.train.step import Step, sum_losses
from support.models import CPU, build_job, build_small_model, plan_model_job, reads_regions

MODELS = Registry().models.list_names()
TRAINABLE = [name for name in MODELS if Registry().models[name].trains]
TRAINABLE_FAMILIES = [
    name for name in TRAINABLE if Registry().models[name].family() is Registry().models[name]
]
"""The models that are not presets of another model."""


def get_trainable_parameters(built):
    parameters = dict(built.model.named_parameters())
    assert {k for k, p in parameters.items() if not p.requires_grad} == set()
    return {k: p for k, p in parameters.items() if p.requires_grad}


@pytest.mark.parametrize("name", MODELS)
def test_scores_are_invariant_to_block_size_order_and_padding(name):
    built = build_small_model(name)
    split, rng = built.data.splits["test"], np.random.default_rng(0)
    captions, images = np.arange(0, 44, 4), np.arange(7)
    expected = built.scoring.make_scorer(split)(captions, images)
    assert expected.shape == (11, 7) and expected.std() > 0
    for block_size in (1, 3):
        built.model.pairs_per_block = block_size * block_size
        rows, columns = rng.permutation(11), rng.permutation(7)
        actual = replace(built.scoring, block_size=block_size).make_scorer(split)(
            captions[rows], images[columns]
        )
        np.testing.assert_allclose(actual, expected[np.ix_(rows, columns)], atol=2e-5)

    shortest_captions = captions[np.argsort(split.text.lengths[captions], kind="stable")[:3]]
    texts = TextReader(split.text, None, built.scoring.vocabulary).read_texts(
        shortest_captions, CPU
    )
    tokens = F.pad(texts.tokens, (0, 32 - texts.tokens.shape[1]))
    padded = Texts(tokens.masked_fill(torch.arange(32) >= texts.lengths[:, None], 9), texts.lengths)
    gallery = built.scoring.encode_images(7, lambda rows: split.images[rows])
    with torch.no_grad():
        actual = built.model.score(built.model.encode_texts(padded), gallery)
    np.testing.assert_allclose(actual, expected[shortest_captions // 4], atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_model_handles_very_short_and_very_long_captions(name):
    built = build_small_model(name)
    needs, captions = built.data.needs, ["a", "red coat " * 100] * 2
    text, distances = tokenize_captions(captions, needs.tokenizer, needs.context_length), None
    if needs.parses:
        distances = np.empty((4, 32, 32), np.uint8)
        fill_distances(distances, captions, needs.tokenizer, None)
    split = replace(
        built.data.splits["train"], text=text, distances=distances, caption_images=np.arange(4) * 3
    )
    assert np.isfinite(built.scoring.make_scorer(split)(np.arange(4), np.arange(3))).all()
    if name in TRAINABLE:
        built.data.splits["train"] = split
        sum_losses(
            built.model.losses(built.build_augmenter()(*built.load_raw_batch(np.arange(4))))
        ).backward()
        assert all(
            parameter.grad.isfinite().all()
            for parameter in get_trainable_parameters(built).values()
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", TRAINABLE)
def test_step_gives_every_parameter_a_gradient_without_host_transfers(name, precision):
    built = build_small_model(name)
    step, raw = Step(built.model, built.build_augmenter(), precision), built.load_raw_batch()
    for epoch in (0, 1):
        built.model.start_epoch(epoch)
        built.model.zero_grad()
        assert find_host_transfers(lambda: sum_losses(step(*raw)).backward()) == []
        without_gradient = [
            k
            for k, p in get_trainable_parameters(built).items()
            if p.grad is None or not p.grad.abs().max() > 0
        ]
        assert without_gradient == []


def test_same_setting_name_has_same_description_in_all_models():
    descriptions = {}
    for name in MODELS:
        for key, field in Registry().models[name].model_fields.items():
            assert field.description, f"{name} does not explain {key}"
            assert descriptions.setdefault(key, field.description) == field.description, key


_LOAD_SCRIPT = """
import sys, numpy as np, harness
for trial in sys.argv[1:]:
    model = harness.load(trial)
    given = np.load(f"{trial}.npz")
    images = given["regions"] if "regions" in given else given["paths"].tolist()
    np.save(f"{trial}.npy", model.score(given["captions"].tolist(), images))
"""


def train_built_model(built):
    """Run the job of `built`, which trains `built.model` in place, and return its record."""
    store = Store("runs")
    with patch.object(load_class(built.job.code), "build", return_value=built.model):
        list(execute_job(built.job, store))
    return store.find_finished_record(built.job.record.trial)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINABLE_FAMILIES)
def test_model_learns(name):
    # One epoch on all negatives is too few steps here, and hardest negatives then collapse.
    sizes = {"data.train": 200, "data.test": 50, "data.val": 0, "train.epochs": 4}
    sizes |= {"model.all_negatives_epochs": 3} if reads_regions(name) else {}
    # From random weights, contrastive losses alone stay at chance for the first hundred steps.
    sizes |= {"train.epochs": 12} if name in ("rde", "irra") else {}
    record = train_built_model(build_small_model(name, sizes))
    assert record.metrics["test"]["t2i"]["R@5"] > 30  # chance is 10
    assert COLLAPSED_NOTE not in record.notes


@pytest.mark.slow
def test_every_stored_model_scores_the_same_in_a_new_process():
    """All models are in one test so that they share one subprocess."""
    expected = {}
    for name in MODELS:
        job, _ = plan_model_job(name, {"data.val": 0, "train.steps_per_epoch": 3})
        built = build_job(job)
        if name not in TRAINABLE:  # the weights are not stored, but rebuilt from the seed
            seed_torch(job.record.seed)
            built.model = job.load_settings().build(built.info)
        record = train_built_model(built)
        split = job.data.open_source().get_split("test")
        images = (
            {"regions": split.images.open()[:4]}
            if reads_regions(name)
            else {"paths": list(map(str, split.images[:4]))}
        )
        np.savez(f"{record.trial}.npz", captions=split.captions[:6], **images)
        expected[record.trial] = built.scoring.make_scorer(built.data.splits["test"])(
            np.arange(6), np.arange(4)
        )

    subprocess.run([sys.executable, "-c", _LOAD_SCRIPT, *expected], check=True)
    for trial, scores in expected.items():
        assert_close(np.load(Path(f"{trial}.npy")), scores, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_building_model_writes_nothing_to_stderr():
    command = [sys.executable, "-m", "harness", "show", "deaan", "--parameters"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""


def test_list_does_not_import_torch_and_shows_class_summaries():
    script = "import sys, harness.cli.catalogue as c; c.list_everything(); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not {"torch", "harness_models.deaan.network"} & set(output.split())
    for catalogue in (Registry().models, Registry().datasets):
        for name in catalogue.list_names():
            assert f"{name:16}{catalogue[name].__doc__.splitlines()[0]}" in output
