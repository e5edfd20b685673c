import numpy as np
import pytest
import torch
from torch.testing import assert_close

from harness_models.baselines.clip_settings import FineTunedSettings
from harness_models.parts.packing import Packing
from support.models import build_job, plan_model_job


@pytest.fixture
def built():
    return build_job(plan_model_job("clip", {"model.patch_dropout": 0.5})[0])


def test_training_encodes_the_selected_patches(built):
    batch, tower = built.load_batch(), built.model.image
    tokens = tower.embed(batch.images)
    patch_count = tokens.shape[1] - 1
    draws = batch.uniform("patch dropout", patch_count)
    is_selected = draws <= draws.kthvalue(patch_count // 2, keepdim=True).values
    patches = tokens[:, 1:][is_selected].unflatten(0, (len(tokens), -1))
    selected = torch.cat([tokens[:, :1], patches], 1)
    packing = Packing.of(torch.ones(selected.shape[:2], dtype=torch.bool))
    states = packing.pack(selected)
    for block in tower.blocks():
        states = block(states, packing)
    expected = tower.net.ln_post(packing.unpack(states)[:, 0]) @ tower.net.proj
    assert_close(built.model.encode_batch(batch)[0]["global"], expected)


def test_selection_does_not_depend_on_the_other_pairs(built):
    features = [built.model.encode_batch(built.load_batch(np.arange(n)))[0] for n in (2, 6)]
    assert_close(features[0]["global"], features[1]["global"][:2])


def test_evaluation_uses_all_patches(built):
    model, batch = built.model, built.load_batch()
    expected = model.encode_images(batch.images)
    assert_close(model.eval().encode_batch(batch)[0], expected)


def test_other_towers_are_refused():
    with pytest.raises(ValueError, match="patch_dropout applies only to a standard ViT"):
        FineTunedSettings(clip="RN50-quickgelu", patch_dropout=0.5)
