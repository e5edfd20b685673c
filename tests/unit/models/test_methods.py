"""The baselines against reference implementations of their formulas."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from harness.errors import InvalidInputError
from harness.model.module import Texts
from harness.settings import TrainSettings
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.optim import build_parameter_groups, compute_lr_factor
from harness_models.baselines.division import classify_clean_pairs, combine_labels
from harness_models.parts import losses
from support import formulas, suites
from support.models import (
    assert_same_gradients,
    build_job,
    build_small_model,
    plan_model_job,
    resolve_model_settings,
)

LOSS_WEIGHTS = {
    "infonce": 1.0,
    "sdm": 0.5,
    "identity": 2.0,
    "triplet": 0.25,
    "tal": 3.0,
    "n-itc": 1.5,
    "r-itc": 0.75,
    "c-itc": 4.0,
    "sigmoid": 0.1,
}


def test_every_loss_of_clip_equals_its_formula_times_its_weight():
    settings = {"model.losses": LOSS_WEIGHTS, "model.temperature_rule": "learned"}
    built = build_small_model(
        "clip", settings | {"model.temperature": 0.05, "model.encoder_layers": 2}
    )
    model, batch = built.model, built.load_batch()
    model.after_optimizer_step(0.4)
    identities, temperature = batch.identities.tolist(), 1 / model.logit_scale.exp()
    assert len(set(identities)) < len(identities) and temperature.item() == pytest.approx(0.05)
    images, texts = formulas.compute_global_features(model, batch)
    scores = formulas.compute_cosines(images, texts)
    expected = {
        "infonce": formulas.compute_infonce(scores, temperature),
        "sdm": formulas.compute_divergence(scores, identities, temperature, 1e-8).sum(),
        "identity": formulas.compute_identity_loss(model.classifier, images, texts, identities),
        "triplet": formulas.compute_hinge(scores, identities, 0.2, hardest=True),
        "tal": formulas.compute_tal(scores, identities, temperature, 0.1).sum(),
        "n-itc": formulas.compute_n_itc(scores, scores, identities, temperature, 0.2),
        "r-itc": formulas.compute_divergence(scores, identities, temperature, 0.01).mean(),
        "c-itc": formulas.compute_c_itc(images, texts),
        "sigmoid": formulas.compute_sigmoid_loss(
            scores, model.sigmoid_scale.exp(), model.sigmoid_bias
        ),
    }
    weighted = {name: LOSS_WEIGHTS[name] * loss for name, loss in expected.items()}
    assert_same_gradients(model, model.losses(batch), weighted)


def test_equivalent_loss_settings_share_trial_id_and_invalid_ones_are_rejected():
    spellings = [["SDM", "n_itc"], {"n-itc": 1, "sdm": 1.0, "tal": 0}]
    ids = {
        plan_model_job("clip", {"model.losses": spelling})[0].record.trial for spelling in spellings
    }
    assert len(ids) == 1
    assert plan_model_job("clip", {"model.losses": "sdm"})[0].record.trial not in ids
    for invalid_losses, message in (
        ({"infonse": 1}, "Did you mean infonce"),
        ({"sdm": 0}, "at least one"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            plan_model_job("clip", {"model.losses": invalid_losses})


def test_batch_of_one_identity_has_no_triplet_alignment_loss_and_no_nan():
    scores = torch.rand(4, 4, requires_grad=True)
    loss = losses.tal(scores, torch.ones(4, 4, dtype=torch.bool), 0.015, 0.1)
    loss.sum().backward()
    assert not loss.any() and not scores.grad.any()


def test_tbps_clip_equals_its_formulas_with_the_scale_at_its_cap():
    built = build_small_model("tbps-clip", {"model.text_dropout": 0})
    model, batch = built.model, built.load_batch()
    model.after_optimizer_step(3.0)
    model.logit_scale.data.fill_(math.log(130))
    scale = model.logit_scale.exp()
    temperature = 1 / (scale - scale.detach() + 100)
    scores, identities = (
        formulas.compute_cosines(*formulas.compute_global_features(model, batch)),
        batch.identities,
    )
    expected = {
        "n-itc": formulas.compute_n_itc(scores, scores, identities, temperature, 0.5),
        "r-itc": formulas.compute_divergence(scores, identities, temperature, 0.01).mean(),
    }
    assert_same_gradients(model, model.losses(batch), expected)
    assert_close(model.image.mean, torch.tensor([0.485, 0.456, 0.406]))


def test_tbps_clips_soft_labels_come_from_a_second_pass_with_other_dropout():
    built = build_small_model("tbps-clip", {"model.text_dropout": 0.5})
    model, batch = built.model, built.load_batch()
    model.after_optimizer_step(1.0)
    images, texts = model.encode_batch(batch)
    assert not texts["teacher_global"].requires_grad and not texts["teacher_global"].allclose(
        texts["global"]
    )
    student_scores, teacher_scores = (
        formulas.compute_cosines(images["global"], texts[name])
        for name in ("global", "teacher_global")
    )
    expected = formulas.compute_n_itc(
        student_scores, teacher_scores, batch.identities, model.get_temperature(), 0.5
    )
    assert_close(model.loss_terms(batch, images, texts)["n-itc"], expected)


def test_tbps_clip_matches_released_schedule_and_decays_only_matrices():
    path = suites.write_suite(
        model="tbps-clip", datasets=["cuhk-pedes"], settings={"model.pretrained": False}
    )
    train = suites.plan_suite(path).trials[0].row.config.train
    rates = [train.lr * compute_lr_factor(train, epochs) for epochs in (0, 1, 3, 5)]
    assert rates == pytest.approx([1e-6, 1e-4, 5.25e-5, 5e-6]) and train.epochs == 5
    groups = build_parameter_groups(build_small_model("tbps-clip").model, train)
    decays = {(p.ndim > 1, group["weight_decay"]) for group in groups for p in group["params"]}
    assert decays == {(True, 0.02), (False, 0)}


def test_tbps_clip_without_pretraining_trains_its_patches_from_clips_initial_temperature():
    model = build_small_model("tbps-clip").model
    assert model.image.net.conv1.weight.requires_grad
    assert model.get_temperature().item() == pytest.approx(0.07)
    assert not resolve_model_settings("tbps-clip", {}).train_patches
    explicit = {"model.pretrained": False, "model.train_patches": False, "model.temperature": 0.5}
    model = build_small_model("tbps-clip", explicit).model
    assert [k for k, p in model.named_parameters() if not p.requires_grad] == [
        "image.net.conv1.weight"
    ]
    assert model.get_temperature().item() == pytest.approx(0.5)


def test_plan_warns_when_tbps_clips_warmup_is_too_short_for_its_learning_rate(cli):
    job, path = plan_model_job("tbps-clip")
    assert job.record.family == "clip"
    assert cli("plan", path).err.count("assumes 212 warm-up steps at batch size 320") == 1
    assert "warm-up" not in cli("plan", path, "--set", "train.lr=1e-5").err
    release = TrainSettings(lr=1e-4, batch_size=320, warmup_epochs=1)
    assert (
        resolve_model_settings("tbps-clip", {}).check_training(release, steps_per_epoch=108) == []
    )


def test_irra_parameter_groups_match_released_code():
    model = build_small_model("irra", {"model.new_lr_scale": 5}).model
    expected = {
        "image.net.proj": (1, 1),
        "text.net.ln_final.bias": (2, 0),
        "mlm.cross_attention.in_proj_weight": (5, 1),
        "mlm.cross_attention.in_proj_bias": (2, 0),
        "mlm.blocks.0.ln_1.weight": (5, 1),
        "mlm.blocks.0.mlp.c_fc.bias": (2, 0),
        "mlm.text_norm.weight": (1, 1),
        "mlm.image_norm.weight": (1, 1),
        "mlm.final_norm.weight": (1, 1),
        "mlm.final_norm.bias": (2, 0),
        "mlm.head.2.weight": (5, 1),
        "mlm.head.3.bias": (5, 0),
        "classifier.bias": (5, 0),
    }
    assert expected.keys() <= dict(model.named_parameters()).keys()
    assert {k: (model.rate_scale(k), model.decay_scale(k)) for k in expected} == expected


def test_irra_initializes_its_interaction_encoder_like_its_release():
    mlm = build_small_model("irra", {"model.interaction_layers": 4}).model.mlm
    expected = {
        "cross_attention.in_proj_weight": 32**-0.5,
        "cross_attention.out_proj.weight": 1 / 16,
        "blocks.3.attn.in_proj_weight": 32**-0.5,
        "blocks.3.attn.out_proj.weight": 1 / 16,
        "blocks.3.mlp.c_fc.weight": 1 / 8,
        "blocks.3.mlp.c_proj.weight": 1 / 16,
        "head.0.weight": 1 / 8,
        "head.3.weight": 1 / 16,
    }
    actual = {name: mlm.get_parameter(name).std().item() for name in expected}
    assert actual == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("irra", {"model.resize_filter": "bilinear"}),
        ("rde", {"model.resize_filter": "bilinear", "augment.unit": "token"}),
        ("tbps-clip", {"augment.unit": "word"}),
        ("chan-bigru", {"model.dropout": 0, "model.bigru_projection": False}),
        ("cdgcn-bigru", {"model.dropout": 0.1, "model.bigru_projection": True}),
    ],
)
def test_defaults_match_released_code(name, expected):
    assert expected.items() <= plan_model_job(name)[0].record.config.items()


@pytest.mark.parametrize("masked_contrast", [True, False])
def test_irra_equals_its_formulas(masked_contrast):
    built = build_small_model(
        "irra", {"model.masked_contrast": masked_contrast, "model.interaction_layers": 2}
    )
    model, batch, mlm = built.model, built.load_batch(), built.model.mlm
    masking, identities = mlm.mask(batch), batch.identities.tolist()
    images, texts, mlm_losses = [], [], []
    for i, masked in enumerate(formulas.unpad_captions(masking.texts)):
        patches, _ = formulas.compute_image_tokens(model.image, batch.images[i])
        words, _ = formulas.compute_text_tokens(model.text, masked)
        unmasked, _ = formulas.compute_text_tokens(
            model.text, formulas.unpad_captions(batch.texts)[i]
        )
        images.append(patches[0])
        texts.append(words[-1] if masked_contrast else unmasked[-1])
        x, _ = formulas.apply_attention(
            mlm.cross_attention, mlm.text_norm(words), mlm.image_norm(patches)
        )
        logits = mlm.head(mlm.final_norm(formulas.apply_transformer(mlm.blocks, x)[0]))
        for position in masking.positions[i][masking.valid[i]]:
            mlm_losses.append(-logits[position].softmax(0)[batch.originals[i, position]].log())
    expected = {
        "sdm": formulas.compute_divergence(
            formulas.compute_cosines(images, texts), identities, 0.02, 1e-8
        ).sum(),
        "id": formulas.compute_identity_loss(model.classifier, images, texts, identities),
        "mlm": sum(mlm_losses) / len(mlm_losses),
    }
    assert_same_gradients(model, model.losses(batch), expected)


def embed_selected_tokens(head, rows, size, batch_statistics):
    """Embed the `size` most attended tokens of each (tokens, attention) pair in `rows`."""
    selected = [
        formulas.normalize_rows(tokens[attention.argsort(descending=True)[:size]])
        for tokens, attention in rows
    ]
    hidden = head.first(torch.cat(selected))
    mean, variance = (hidden.mean(0), hidden.var(0, correction=0)) if batch_statistics else (0, 1)
    normed = (hidden - mean) / (variance + 1e-5) ** 0.5 * head.norm.weight + head.norm.bias
    z = head.linear(torch.cat(selected)) + head.second(normed.relu())
    return [
        sample_features.amax(0) for sample_features in z.split([len(tokens) for tokens in selected])
    ]


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_rde_equals_its_formulas(batch_statistics):
    settings = {"model.batch_statistics": batch_statistics, "model.selection_ratio": 0.55}
    built = build_small_model("rde", settings | {"model.encoder_layers": 2, "augment.words": 0.5})
    model, batch = built.model, built.load_batch()
    model.clean[batch.samples[::3]] = 0
    images = [formulas.compute_image_tokens(model.image, image) for image in batch.images]
    texts = [
        formulas.compute_text_tokens(model.text, tokens)
        for tokens in formulas.unpad_captions(batch.texts)
    ]
    word_counts = [len(tokens) - 2 for tokens, _ in texts]
    assert min(word_counts) < 16 < max(word_counts)  # of 30 positions, and 6 of 12 patches
    image_candidates = [(tokens[1:], attention[1:]) for tokens, attention in images]
    text_candidates = [(tokens[1:-1], attention[1:-1]) for tokens, attention in texts]
    branches = {
        "bge": formulas.compute_cosines([x[0] for x, _ in images], [x[-1] for x, _ in texts]),
        "tse": formulas.compute_cosines(
            embed_selected_tokens(model.image_selection, image_candidates, 6, batch_statistics),
            embed_selected_tokens(model.text_selection, text_candidates, 16, batch_statistics),
        ),
    }
    clean = torch.arange(8) % 3 > 0
    expected = {
        name: formulas.compute_tal(scores, batch.identities, 0.015, 0.1)[clean].sum()
        for name, scores in branches.items()
    }
    actual = model.score(model.encode_texts(batch.texts), model.encode_images(batch.images))
    assert_close(actual, (branches["bge"] + branches["tse"]).T / 2)
    assert_same_gradients(model, model.losses(batch), expected)
    assert bool(model.text_selection.norm.running_mean.any()) == batch_statistics


@pytest.mark.parametrize("fit", ["quick", "close"])
def test_classify_clean_pairs_flags_high_loss_pairs_as_noisy(fit):
    random = np.random.default_rng(0)
    noisy = random.random(1000) < 0.3
    is_clean = classify_clean_pairs(
        np.where(noisy, 3, 0.5) + 0.2 * random.standard_normal(1000), fit
    )
    assert (is_clean == ~noisy).all() and classify_clean_pairs(np.zeros(9), fit).all()
    first, second, random_labels = (
        np.array(list(x)) == "1" for x in ("110001", "100110", "001010")
    )
    assert combine_labels(first, second, random_labels).tolist() == [
        True,
        False,
        False,
        False,
        True,
        False,
    ]


def test_rde_classifies_pairs_by_loss_before_every_epoch(monkeypatch, caplog):
    job, _ = plan_model_job("rde", {"train.epochs": 2, "train.steps_per_epoch": 1})
    built, clean_labels = build_job(job), []
    model = built.model

    def compute_stub_losses(batch, images, texts):
        """Return stub losses that are high for every third pair, in both branches."""
        pair_losses = (batch.samples % 3 == 0) + 0.01 * batch.uniform("spread", 1)[:, 0]
        pair_losses = pair_losses + 0 * images["selected"].sum() + 0 * texts["selected"].sum()
        if model.training:
            clean_labels.append(model.clean.clone())
            model.clean.fill_(0.5)
        return {"global": pair_losses, "selected": pair_losses}

    monkeypatch.setattr(model, "pair_losses", compute_stub_losses)
    monkeypatch.setattr(type(job.load_settings()), "build", lambda *_: model)
    list(execute_job(job, Store("runs")))
    expected = (torch.arange(len(model.clean)) % 3 > 0).float()
    assert_close(clean_labels, [expected, expected])


@pytest.mark.parametrize("hardest", [False, True])
@pytest.mark.parametrize("name", ["chan", "chan-bigru"])
def test_chan_equals_its_formulas(name, hardest):
    built = build_small_model(name, {"model.dropout": 0})
    model, batch = built.model, built.load_batch()
    model.start_epoch(int(hardest))
    regions = [model.image.fc(image) for image in batch.images]
    if name == "chan-bigru":
        normed = map(model.image.norm, regions)
        regions = [
            x + formulas.apply_attention(model.image.attention, n, n)[0]
            for x, n in zip(regions, normed, strict=True)
        ]
    rows = []
    for tokens in formulas.unpad_captions(batch.texts):
        words = model.text(Texts(tokens[None], torch.tensor([len(tokens)])))[0]
        best = torch.stack(
            [
                (F.normalize(words) @ F.normalize(image_regions).T).amax(1)
                for image_regions in regions
            ]
        )
        rows.append(best.mean(1) if name == "chan" else (best / 0.1).exp().sum(1).log())
    scores = torch.stack(rows)
    texts, images = model.encode_texts(batch.texts), model.encode_images(batch.images)
    assert_close(model.score(texts, images), scores)
    assert_close(model.score_pairs(texts, images), scores.diagonal())
    expected = {"ranking": formulas.compute_hinge(scores, batch.identities, 0.05, hardest)}
    assert_same_gradients(model, model.losses(batch), expected)
