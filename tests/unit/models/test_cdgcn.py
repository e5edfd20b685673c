"""CDGCN's equations against reference implementations based on the paper and released code."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from harness.data.text.tokenizers import build_compact_vocabulary
from harness.errors import InvalidInputError
from harness_models.cdgcn.encoders import read_glove
from harness_models.cdgcn.fine import DimensionDependency
from harness_models.parts.pooling import POOLINGS
from support.models import build_small_model


def compute_dependency_matrix(module):
    """Compute the dependency matrix of `module` row by row (Eq. 3-6)."""
    rows = []
    for weights, alpha in zip(module.weight, module.alpha, strict=True):
        p = weights.sigmoid()
        row = torch.tanh(torch.exp(module.log_gamma.exp() * (p - (p.mean() + alpha * p.std())))) * p
        rows.append(row / row.norm())
    return torch.stack(rows)


def compute_fine_score(branch, a, words, regions):
    """Compute the fine score of one pair of `words` and `regions` (Eq. 7 and 12-14)."""
    products = words[:, None] * regions
    r = products.sum(2) if a is None else (products @ a.T).sum(2).tanh()
    r = F.leaky_relu(r, 0.1)
    r = r / r.norm(dim=0)
    scores = []
    for word, row in zip(words, r, strict=True):
        context = (branch.log_lambda.exp() * row).softmax(0) @ regions
        z = None if a is None else a @ (word * context)
        scores.append(
            F.cosine_similarity(word, context, dim=0) if a is None else z.sum() / z.norm()
        )
    return sum(scores) / len(scores)


def pool_tokens(name, module, u):
    """Pool the unpadded `u` [N, d] with method `name` (Eq. 8-11, Tables 5 and 6)."""
    if name in ("mean", "max"):
        return u.mean(0) if name == "mean" else u.max(0).values
    if name == "gpo":
        angles = torch.tensor(
            [[n / 1e4 ** (2 * (i // 2) / 32) for i in range(32)] for n in range(len(u))]
        )
        positions = torch.where(torch.arange(32) % 2 == 0, angles.sin(), angles.cos())
        states = module.generator.forwards(positions)[0] + module.generator.backwards(
            positions.flip(0)
        )[0].flip(0)
        return (
            (module.logit(states / 2) / 0.1).softmax(0) * u.sort(0, descending=True).values
        ).sum(0)
    f = module.enhance(u)
    logits = ([] if name == "dda" else [f @ module.external.weight.T]) + (
        [] if name == "sdaa" else [f]
    )
    if name == "cgdsa-scalar":
        logits = [branch_logits.mean(1, keepdim=True) for branch_logits in logits]
    sums = [
        (branch_logits.softmax(1 if name == "cgdsa-row-wise" else 0) * u).sum(0)
        for branch_logits in logits
    ]
    return module.fuse(torch.cat(sums)) if name == "cgdsa-concatenated" else sum(sums)


def compute_ranking_loss(score, identities, hardest):
    """Compute the ranking loss of the matrix `score` (Eq. 15)."""
    total = 0
    for i, identity in enumerate(identities):
        others = [j for j, other in enumerate(identities) if other != identity]
        for negatives in ([score[i][j] for j in others], [score[j][i] for j in others]):
            costs = [(0.2 - score[i][i] + negative).clamp(min=0) for negative in negatives]
            total += max(costs) if hardest else sum(costs)
    return total


@pytest.mark.parametrize("epoch", [0, 1], ids=["all negatives", "hardest negatives"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"model.cross_dimension": False}, {"model.fine": False}, {"model.coarse": False}],
)
@pytest.mark.slow
def test_losses_and_gradients_equal_the_papers_equations(settings, epoch):
    built = build_small_model("cdgcn-bigru", {"model.dropout": 0} | settings)
    model, batch, s = built.model, built.load_batch(), built.job.load_settings()
    model.start_epoch(epoch)
    identities = batch.identities.tolist()
    assert len(set(identities)) < len(identities)  # two captions of one image
    words = [
        row[:length]
        for row, length in zip(model.text(batch.texts), batch.texts.lengths, strict=True)
    ]
    regions, expected = model.image(batch.images), {}
    if s.fine:
        a = compute_dependency_matrix(model.fine.dependency) if s.cross_dimension else None
        scores = [
            [compute_fine_score(model.fine, a, F.normalize(u), F.normalize(v)) for v in regions]
            for u in words
        ]
        expected["fine"] = compute_ranking_loss(scores, identities, epoch > 0)
    if s.coarse:
        pooled_images = [pool_tokens("cgdsa", model.image_pooling, v) for v in regions]
        coarse = [
            [
                F.cosine_similarity(pool_tokens("cgdsa", model.text_pooling, u), v, dim=0)
                for v in pooled_images
            ]
            for u in words
        ]
        expected["coarse"] = (0.06 if s.fine else 1) * compute_ranking_loss(
            coarse, identities, epoch > 0
        )  # Eq. 16

    actual = model.losses(batch)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    gradients = [
        torch.autograd.grad(sum(losses.values()), list(model.parameters()))
        for losses in (actual, expected)
    ]
    assert_close(*gradients, rtol=2e-3, atol=2e-3)
    test_scores = model.score(model.encode_texts(batch.texts), model.encode_images(batch.images))
    assert_close(
        test_scores,
        torch.stack([torch.stack(row) for row in (scores if s.fine else coarse)]),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", POOLINGS)
def test_each_pooling_matches_reference_regardless_of_padding_values(name):
    torch.manual_seed(0)
    module, tokens, lengths = POOLINGS[name](6), 3 * torch.randn(3, 5, 6), torch.tensor([5, 1, 3])
    expected = torch.stack(
        [pool_tokens(name, module, row[:n]) for row, n in zip(tokens, lengths, strict=True)]
    )
    actual = module(tokens, torch.arange(5) < lengths[:, None])
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    if parameters := list(module.parameters()):
        assert all(
            gradient.abs().max() > 1e-7
            for gradient in torch.autograd.grad(actual.square().sum(), parameters)
        )


def test_dependencies_stay_in_fp32_and_finite():
    module = DimensionDependency(64)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(module(), compute_dependency_matrix(module))
    with torch.no_grad():
        module.log_gamma.fill_(8)
        module.alpha.fill_(0)
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(module().sum(), list(module.parameters()))
    )


@pytest.mark.parametrize("name", ["cdgcn", "x-dim", "cdgcn-bigru"])
def test_dropout_applies_to_the_words_of_the_fine_branch_in_training_only(name):
    built = build_small_model(name)
    model, batch = built.model, built.load_batch()
    model.text.eval()
    training = model.encode_texts(batch.texts)
    assert (training["tokens"][batch.texts.valid] == 0).float().mean() == pytest.approx(
        0.1, abs=0.03
    )
    assert model.encode_images(batch.images)["tokens"].all()
    evaluation = model.eval().encode_texts(batch.texts)
    assert evaluation["tokens"][batch.texts.valid].all()
    assert_close(training.get("global"), evaluation.get("global"))


def test_linear_layer_follows_the_bigru():
    built = build_small_model("cdgcn-bigru")
    encoder, texts = built.model.text.eval(), built.load_batch().texts
    states = sum(encoder.gru(encoder.embedding(texts.tokens), texts.lengths)) / 2
    assert_close(encoder(texts), states @ encoder.fc.weight.T + encoder.fc.bias)


def test_batch_of_one_image_has_no_negatives():
    built = build_small_model("cdgcn-bigru")
    built.model.start_epoch(1)
    losses = built.model.losses(
        built.build_augmenter()(*built.load_raw_batch(torch.arange(4).numpy()))
    )
    assert [loss.item() for loss in losses.values()] == [0, 0]


def test_glove_vectors_are_loaded_into_embedding():
    Path("g.txt").write_text("\ufeffshoes 1 2 3\r\n. . . 9 9 9\r\nzebra 7 8 9\r\nhair 4 5 6")
    built = build_small_model("cdgcn-bigru", {"model.glove": "g.txt", "model.word_width": 3})
    built.model.load_pretrained()
    rows = [built.data.get_info().vocabulary.pieces.index(word) for word in ("shoes", "hair")]
    assert built.model.text.embedding.weight[rows].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert built.job.record.notes == []
    with pytest.raises(InvalidInputError, match=r"line 4: 3 numbers; model.word_width is 5"):
        read_glove(Path("g.txt"), build_compact_vocabulary(["hair"]), 5)
