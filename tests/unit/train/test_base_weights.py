"""Stored weights omit their frozen base, and every reader restores it or refuses another one."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import harness
from harness.errors import InvalidInputError
from harness.model.tensor_files import BASE_DIGESTS_KEY
from harness.store.store import Store
from harness.train.base_weights import BaseWeights
from harness.train.checkpoint import Checkpoint
from harness.train.execute import execute_job
from harness.train.weights import Weights
from support import suites
from support.dual_encoders import CAPTIONS, plan_backbone_job, save_dual_encoder, write_images
from support.emulated_graphs import emulated_gpu
from support.models import run_trials, train_and_read_state

LORA = {"model.lora_rank": 2}
FREEZE = {"train.freeze": ["text", "image.net.transformer"]}


@given(st.sets(st.integers(0, 6)), st.booleans(), st.integers(0, 6))
def test_reduced_state_is_completed_exactly_or_refused(changed_rows, is_bias_changed, damaged_row):
    base = {"table": torch.arange(21.0).view(7, 3), "bias": torch.ones(3)}
    state = {name: tensor.clone() for name, tensor in base.items()} | {"head": torch.zeros(2)}
    state["table"][list(changed_rows)] += 0.5
    state["bias"][0] += is_bias_changed
    reduced = BaseWeights(base).reduce_state(state)
    assert ("table" in reduced, "bias" in reduced) == (len(changed_rows) > 3, is_bias_changed)
    assert_close(BaseWeights(base).complete_state(reduced), state, rtol=0, atol=0)

    base["table"][damaged_row, 1] += 1e-5
    if "table" in reduced or damaged_row in changed_rows:
        assert_close(BaseWeights(base).complete_state(reduced), state, rtol=0, atol=0)
    else:
        with pytest.raises(InvalidInputError, match=r"hash differs .* such as table"):
            BaseWeights(base).complete_state(reduced)


def train_trial(backbone, settings, store="runs"):
    job = plan_backbone_job(backbone, store=store, **settings)
    Store(store).create()
    list(execute_job(job, Store(store)))
    return Store(store).reload_record(job.record)


def compute_scores(trial):
    return harness.load(trial).score(CAPTIONS, write_images((40, 20), (30, 30)))


def change_base(backbone):
    path = Path(backbone, "model.safetensors")
    state = safetensors.torch.load_file(path)
    state["text_model.encoder.layers.1.mlp.fc1.weight"][0, 0] += 1e-4
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in state.items()}, path)


@pytest.mark.parametrize("settings", [LORA, FREEZE], ids=["lora", "freeze"])
@pytest.mark.slow
def test_checkpoint_holds_what_was_trained_and_resumes_exactly(settings):
    backbone = save_dual_encoder("clip")
    job = plan_backbone_job(backbone, **settings, **{"train.epochs": 2})
    expected = train_and_read_state(job, Store("unbroken"))
    with closing(execute_job(job, Store("resumed"))) as steps:
        next(progress for progress in steps if progress.epochs >= 1)
    shutil.copytree("resumed", "changed")
    checkpoint = Checkpoint.read(Store("resumed").get_directory(job.record))
    trained = {name.partition("/")[2] for name in checkpoint.moments}
    assert checkpoint.latest.keys() == expected.keys()
    assert {name for name in expected.keys() - trained if not name.endswith(".scale")} <= {
        *(BASE_DIGESTS_KEY, "image.mean", "image.std", "text.net.token_embedding.weight:rows"),
        *("image.net.positional_embedding", "text.net.positional_embedding"),
    }
    assert not any(name.endswith("c_fc.weight") for name in trained)
    assert_close(train_and_read_state(job, Store("resumed")), expected, rtol=0, atol=0)

    change_base(backbone)
    with pytest.raises(InvalidInputError, match="hash differs"):
        list(execute_job(job, Store("changed")))


@pytest.mark.slow
def test_readers_restore_the_base_and_refuse_another(cli):
    backbone = save_dual_encoder("clip")
    record = train_trial(backbone, LORA)
    scores = compute_scores(record.trial)
    cli("export", record.trial, "--out", "shared")
    assert Weights.read_file(Path("shared/weights.safetensors")).is_complete

    # With the same rank the factors are kept. With any other they are merged.
    for source, rank in ((record.trial, 2), (record.trial, 3), ("./shared", 0)):
        settings = {"train.init_from": source, "train.epochs": 0, "model.lora_rank": rank}
        evaluation = train_trial(backbone, settings)
        np.testing.assert_allclose(compute_scores(evaluation.trial), scores, atol=1e-5)
        assert len(evaluation.loading_notes) == 1
    continued = train_trial(backbone, LORA | {"train.init_from": record.trial})
    assert continued.cost.weights_bytes < 1.1 * record.cost.weights_bytes
    pending_job = plan_backbone_job(backbone, **{"train.init_from": record.trial})
    weights_file = f"runs/trials/{record.trial}/weights.safetensors"
    with pytest.raises(InvalidInputError, match="holds only the weights that its trial trained"):
        train_trial(backbone, {"model.clip_weights": weights_file})

    change_base(backbone)
    with pytest.raises(InvalidInputError, match=r"hash differs for 1 of .*1\.mlp\.c_fc\.weight"):
        harness.load(record.trial)
    with pytest.raises(InvalidInputError, match="hash differs"):
        list(execute_job(pending_job, Store("runs")))
    for options in ([], ["--format", "open_clip"]):
        assert "hash differs" in cli("export", record.trial, "--out", "x", *options, status=2).err
    assert not Path("x").exists()

    Path(backbone, "model.safetensors").unlink()
    with pytest.raises(InvalidInputError, match="base weights, which cannot be loaded"):
        harness.load(record.trial)
    shutil.rmtree(backbone)
    np.testing.assert_array_equal(compute_scores("shared"), scores)


def test_ensemble_and_resized_evaluation_read_reduced_weights():
    plan_backbone_job(save_dual_encoder("clip"), **LORA, **{"model.image_size": [32, 16]})
    variants = {"Same": {}, "Larger": {"test.image_size": [48, 16]}}
    path = suites.write_suite(
        "both.yaml", extends="suite.yaml", seeds=[0, 1], ensemble=2, variants=variants
    )
    records = run_trials(path)
    assert {record.state for record in records} == {"done"}
    assert {len(record.members) for record in records} == {0, 1, 2}


def test_random_frozen_weights_are_stored():
    backbone = save_dual_encoder("clip")
    record = train_trial(backbone, LORA | {"model.pretrained": False})
    assert "text.net.token_embedding.weight" in Weights.read(record, Store("runs")).state
    assert np.isfinite(compute_scores(record.trial)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "train", [{}, {"train.micro_batch": 4}, {"train.zero_stage": 2}], ids=["graph", "micro", "zero"]
)
def test_lora_trains_equally_in_every_mode(train):
    backbone = save_dual_encoder("clip")
    settings = LORA | {"model.lora_targets": ["query", "mlp"], "train.epsilon": 1e-3}
    expected = train_and_read_state(plan_backbone_job(backbone, **settings), Store("eager"))
    job = plan_backbone_job(backbone, **settings, **train)
    if train:
        actual = train_and_read_state(job, Store("runs"))
    else:
        with emulated_gpu():
            actual = train_and_read_state(job, Store("runs"))
        assert Store("runs").reload_record(job.record).environment["fast_path"] == "compiled graph"
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_model_that_ignores_its_lora_settings_is_refused(workspace):
    workspace.insert("imports", "from harness.model.lora_settings import LoraSettings")
    workspace.edit("MineSettings(ModelSettings)", "MineSettings(LoraSettings)")
    assert "has no LoRA layer" in workspace.run(workspace.write_suite(settings=LORA), status=1).err
