"""Tests that compare complete trials on a real GPU with the CPU. Run with `make test-gpu`."""

import logging
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import harness
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.scoring import ModelScorer
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.utils import devices
from support import hub, suites
from support.models import DISTILLED, build_small_model
from support.short_trials import MODELS, SHORT, plan_short_job, run_short_trial

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cpu():
    """Yield a single-process pool with no visible GPU."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("CUDA_VISIBLE_DEVICES", "")) as pool:
        yield pool


def assert_same_losses(actual, expected, tolerance=2e-3):
    assert_close(actual.losses, expected.losses, rtol=tolerance, atol=tolerance / 10)


def assert_matches_cpu(job, cpu, level):
    cpu_future = cpu.submit(run_short_trial, job, Path("on the cpu").absolute())
    actual = run_short_trial(job, "on the gpu")
    expected = cpu_future.result()
    assert actual.record.environment["hardware"] == torch.cuda.get_device_name()
    assert expected.record.environment["hardware"].startswith("CPU")
    assert_same_losses(actual, expected)
    for direction in ("t2i", "i2t"):
        mean_ap = expected.record.metrics["test"][direction]["mAP"]
        assert actual.record.metrics["test"][direction]["mAP"] == pytest.approx(mean_ap, abs=0.5)
    if job.is_training:
        assert actual.record.environment["fast_path"] == level


@pytest.mark.parametrize("name", [*MODELS, "hooked"])
def test_fp32_trial_matches_cpu(name, cpu):
    assert_matches_cpu(plan_short_job(name), cpu, "compiled graph")


@pytest.mark.parametrize("name", [name for name in MODELS if name != "clip-zero-shot"])
def test_bf16_trial_uses_graph_and_matches_eager(name):
    settings = {"train.precision": "bf16"}
    actual = run_short_trial(plan_short_job(name, **settings), "captured")
    expected = run_short_trial(
        plan_short_job(name, **settings, **{"train.capture": False}), "eager"
    )
    assert actual.record.environment["fast_path"] == "compiled graph"
    assert_same_losses(actual, expected, 0.05)


@pytest.mark.parametrize("name", ["irra", "cdgcn-bigru"])
@pytest.mark.parametrize(
    ("train", "level"),
    [
        ({"zero_stage": 1}, "encoder graph"),
        ({"zero_stage": 2, "clip_norm": 0.5}, "encoder graph"),
        ({"zero_stage": 2, "offload": True}, "encoder graph"),
        ({"activation_checkpointing": True}, "compiled blocks"),
        ({"micro_batch": 4}, "micro-batch graph"),
        ({"freeze": ["text"], "optimizer": "adamw", "weight_decay": 0.1}, "compiled graph"),
    ],
    ids=str,
)
def test_every_training_mode_matches_cpu(name, train, level, cpu):
    settings = {f"train.{key}": value for key, value in train.items()}
    assert_matches_cpu(plan_short_job(name, **settings), cpu, level)


def test_micro_batches_use_same_dropout_mask_in_both_passes():
    settings = {"model.dropout": 0.3, "train.micro_batch": 4, "train.epochs": 3}
    losses = run_short_trial(plan_short_job("cdgcn-bigru", **settings), "runs").losses
    assert losses[2]["fine"] < losses[0]["fine"]


@pytest.mark.parametrize("kind", [kind for kind in hub.KINDS if kind != "plain"])
def test_every_backbone_matches_eager_training(kind, monkeypatch, tmp_path):
    hub.use_cache(monkeypatch, tmp_path / "hub")
    monkeypatch.setattr(
        "harness.data.text.captions.TokenizedCaptions.compute_unknown_fraction", lambda *_: 0
    )
    settings = suites.SMALL_SPLIT_SIZES | SHORT | {"model.clip": hub.publish(kind)[0]}
    settings |= {"model.image_size": [96, 32], "train.precision": "bf16"}

    def run_training(capture):
        trial_settings = settings | {"train.capture": capture}
        model = "clip" if kind == "resnet" else "rde"
        path = suites.write_suite(model=model, datasets="toy-pedes", settings=trial_settings)
        return run_short_trial(suites.plan_suite(path).trials[0].job, f"capture {capture}")

    actual = run_training(True)
    assert_same_losses(actual, run_training(False), 0.05)
    assert actual.record.environment["fast_path"] == "compiled graph"


@pytest.mark.parametrize("name", ["distilled", "cdgcn-bigru"])
def test_resumed_trial_matches_uninterrupted_trial(name):
    job = plan_short_job(name, **{"train.epochs": 4, "model.dropout": 0.2})
    expected = run_short_trial(job, "whole")
    with closing(execute_job(job, Store("broken"))) as steps:
        next(progress for progress in steps if progress.epochs > 2)
    assert_same_losses(run_short_trial(job, "broken"), expected, 1e-4)


@pytest.mark.parametrize(
    ("habit", "level", "cause"),
    [
        ("item", "eager", "to or from the host"),
        ("rebinds teacher", "eager", "assigns to teacher.0.weight"),
        ("counts steps", "eager", "assigns to steps"),
        ("host random", "eager", "draws random numbers on the host"),
        ("silent ramp", "compiled graph", ""),
    ],
)
def test_graph_unsafe_model_matches_cpu(habit, level, cause, cpu, caplog):
    with caplog.at_level(logging.WARNING):
        assert_matches_cpu(plan_short_job("distilled", **{"model.habit": habit}), cpu, level)
    assert cause in caplog.text


@pytest.mark.parametrize("name", ["cdgcn-bigru", "scan", "chan-bigru"])
def test_fp16_scoring_matches_fp32_metrics(name):
    built = build_small_model(name, {"data.test": 100})
    device = devices.get_default_device()
    scorer = ModelScorer(devices.move_to_device(built.model, device), built.info.vocabulary, device)
    split = built.data.splits["test"]
    actual, expected = (
        evaluate_scorer(scorer.make_scorer(split, in_fp16), split.identities, split.caption_images)
        for in_fp16 in (True, False)
    )
    for direction in ("t2i", "i2t"):  # fp32 itself rounds a pair differently alone and in a block
        assert (
            actual.queries[f"{direction}.rank"] != expected.queries[f"{direction}.rank"]
        ).sum() <= 1


def compute_scores(trial_id, store, images):
    return harness.load(trial_id, store).score(["a red coat", "a man with a bag"], images)


def test_stored_model_scores_match_cpu(cpu):
    record = run_short_trial(plan_short_job("cdgcn-bigru"), "runs").record
    width = harness.load(record.trial).region_width
    images = np.random.default_rng(0).random((5, 8, width), np.float32)
    arguments = (record.trial, Path("runs").absolute(), images)
    expected = cpu.submit(compute_scores, *arguments).result()
    np.testing.assert_allclose(compute_scores(*arguments), expected, rtol=1e-3, atol=1e-4)


_RUN_SCRIPT = """
import sys
from pathlib import Path
from harness.cli.options import open_plan
from harness.sweep.run import run_plan

plan = open_plan(Path(sys.argv[1]), [], "runs", Path("data"), False)
run_plan(plan, None, True, [], False)
"""


def test_sweep_continues_in_new_process_after_failed_capture():
    variants = {name: {"model.habit": name} for name in ("waits", "none")}
    path = suites.write_tiny_suite(settings=SHORT, variants=variants, seeds=[0], **DISTILLED)
    result = subprocess.run(
        [sys.executable, "-c", _RUN_SCRIPT, path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    levels = {
        r.config["model.habit"]: r.environment["fast_path"] for r in Store("runs").list_records()
    }
    assert levels == {"waits": "eager", "none": "compiled graph"}, result.stderr
    assert "Trying again without" in result.stderr
