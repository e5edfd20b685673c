"""Every kind of open_clip backbone matches open_clip's output and is trainable."""

from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from harness.errors import InvalidInputError, TrialError
from harness.store.merge import merge_stores
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.step import sum_losses
from harness_models.parts import backbones
from harness_models.parts.backbones import get_backbone, load_builtin_configs
from support import hub, suites
from support.models import CPU, build_job, encode_pretrained, resolve_model_settings

CAPTIONS = ["A woman in a red coat, with a bag!", "dog", "the man wearing blue_shoes " * 9]


@pytest.fixture(autouse=True)
def private_hub(monkeypatch, tmp_path):
    hub.use_cache(monkeypatch, tmp_path / "hub")
    yield
    backbones.get_backbone.cache_clear()


def plan_job(name, model="clip-zero-shot", **settings):
    small_settings = {
        "data.train": 8,
        "data.val": 0,
        "data.test": 4,
        "train.batch_size": 8,
        "train.epochs": 1,
    }
    overrides = small_settings | {"model.clip": name, "model.image_size": [48, 16]} | settings
    return (
        suites.plan_suite(suites.write_suite(model=model, datasets="toy-pedes", settings=overrides))
        .trials[0]
        .job
    )


@pytest.mark.parametrize("kind", hub.KINDS)
@torch.no_grad()
@pytest.mark.slow
def test_hub_model_embeddings_match_open_clip(kind):
    name, model_directory = hub.publish(kind)
    reference, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{model_directory}")
    tokens = open_clip.get_tokenizer(f"local-dir:{model_directory}")(CAPTIONS)
    input_image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (71, 43, 3), np.uint8))
    input_image.save("p.png")
    settings = resolve_model_settings(
        "clip-zero-shot", {"model.clip": name, "model.image_size": None}
    )
    image, texts = encode_pretrained(settings, Path("p.png"), CAPTIONS)
    tolerances = {"rtol": 1e-4, "atol": 1e-4}
    assert_close(
        image, reference.eval().encode_image(preprocess(input_image)[None], False), **tolerances
    )
    assert_close(texts, reference.encode_text(tokens, normalize=False), **tolerances)


@pytest.mark.parametrize("kind", [kind for kind in hub.KINDS if kind != "resnet"])
@pytest.mark.slow
def test_every_transformer_backbone_outputs_tokens_and_saliency(kind, monkeypatch):
    monkeypatch.setattr(
        "harness.data.text.captions.TokenizedCaptions.compute_unknown_fraction", lambda *_: 0
    )
    name, _ = hub.publish(kind)
    small_settings = {
        "model.interaction_layers": 1,
        "model.dair": False,
        "augment.words": 0,
        "model.selection_width": 8,
    }
    built = build_job(plan_job(name, "deaan", **small_settings))
    model, batch = built.model, built.load_batch(np.arange(4) * 3)
    model.load_pretrained()
    sum_losses(model.losses(batch)).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    assert model.image_selection.fc.weight.grad.any() and model.mlm.head[3].weight.grad.any()

    model.eval()
    image, text = model.image(batch.images), model.text(batch.texts)
    assert image.tokens.shape == (4, 13, 64) and text.tokens.shape[:2] == batch.texts.tokens.shape
    assert_close(image.tokens[:, 0], image.pooled)
    for saliency in (image.saliency, text.saliency):
        assert (saliency >= 0).all() and (saliency.sum(1) <= 1.001).all() and saliency.std() > 0
    assert (text.saliency[batch.texts.content] > 0).all()
    reference = build_job(plan_job(name)).model.eval()
    reference.load_pretrained()
    assert_close(reference.text(batch.texts).pooled, text.pooled)
    assert_close(reference.image(batch.images).pooled, image.pooled)


def test_siglip_saliency_equals_pooling_attention():
    built = build_job(plan_job(hub.publish("siglip")[0], "rde"))
    tower, images = built.model.image.eval(), torch.rand(2, 3, 48, 16)
    pool, states = (
        tower.net.trunk.attn_pool,
        tower.net.trunk.forward_features(tower.normalize_pixels(images)),
    )
    query = pool.q(pool.latent)[0, 0].view(2, 32)
    keys = pool.kv(states)[:, :, :64].view(2, 12, 2, 32)
    expected = (torch.einsum("he,bnhe->bhn", query, keys) / 32**0.5).softmax(2).mean(1)
    assert_close(tower(images).saliency[:, 1:], expected)


def test_resnet_is_fine_tuned_by_clip_and_rejected_by_the_models_that_need_tokens():
    name, _ = hub.publish("resnet")
    job = plan_job(name, "clip", **{"model.image_size": [96, 32]})
    list(execute_job(job, Store("runs"), CPU))
    assert Store("runs").reload_record(job.record).epoch == 1
    for model in ("irra", "deaan", "rde"):
        with pytest.raises(InvalidInputError, match=f"{model} needs the features of image patches"):
            plan_job(name, model)


def test_every_pretrained_open_clip_model_resolves_its_preprocessing():
    for name, tag in open_clip.list_pretrained():
        expected = open_clip.get_pretrained_cfg(name, tag)
        config = load_builtin_configs()[name]
        if "audio_cfg" in config or "text_cfg" not in config:
            with pytest.raises(ValueError, match="not a pair of an image and a text encoder"):
                get_backbone(name)
        elif tag != "openai" or config.get("quick_gelu"):
            overrides = {"model.clip": name, "model.clip_weights": tag, "model.image_size": None}
            needs = resolve_model_settings("clip-zero-shot", overrides).needs()
            assert needs.images.resample == expected["interpolation"], name
            assert (needs.images.fit == "stretch") == (expected["resize_mode"] == "squash"), name
            assert needs.context_length == config["text_cfg"].get("context_length", 77), name
    assert resolve_model_settings("irra", {"model.clip": "ViT-B-16-SigLIP"}).clip_weights == "webli"


def test_repository_with_only_a_pytorch_file_loads():
    name, _ = hub.publish("plain", file="open_clip_pytorch_model.bin")
    list(execute_job(plan_job(name), Store("runs"), CPU))


@pytest.mark.slow
def test_changed_hub_weights_change_trial_id(tmp_path, monkeypatch):
    name, _ = hub.publish("plain")
    first, store = plan_job(name), Store("runs")
    store.create()
    list(execute_job(first, store, CPU))
    recorded = store.reload_record(first.record).downloads["tests/plain"]
    assert plan_job(name).record.trial == first.record.trial

    hub.publish("plain", revision=2)
    second = plan_job(name)
    assert second.record.trial != first.record.trial
    assert suites.plan_suite("suite.yaml").trials[0].record.state == "new"
    with pytest.raises(TrialError, match="has changed on the hub"):  # planned before the change
        list(execute_job(first, Store("other"), CPU))
    list(execute_job(second, store, CPU))
    assert store.reload_record(second.record).downloads["tests/plain"] != recorded

    hub.publish("plain", revision=1)
    assert suites.plan_suite("suite.yaml").trials[0].record.downloads["tests/plain"] == recorded


def test_merge_skips_results_with_conflicting_download_digests():
    stores = {}
    for revision in (1, 2):
        name, _ = hub.publish("plain", revision=revision)
        stores[revision] = Store(f"runs{revision}")
        stores[revision].create()
        list(execute_job(plan_job(name, **{"data.test": 3 + revision}), stores[revision], CPU))
    merged = merge_stores(stores[1], stores[2])
    assert not merged.added_ids
    assert "tests/plain was downloaded with different content" in merged.messages[0]

    empty = Store("empty")
    assert len(merge_stores(empty, stores[2]).added_ids) == 1
    assert empty.load_download_digests() == stores[2].load_download_digests()
