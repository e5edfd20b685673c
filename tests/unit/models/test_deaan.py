"""DEAAN's and IRRA's equations against reference implementations based on the papers."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from harness.model.module import Texts, cosine
from harness.model.rng import compute_sample_keys
from harness_models.deaan.dair import dependency_mask
from harness_models.deaan.rats import identity_weights
from harness_models.deaan.text_encoders import RanLayer, apply_rotary_embedding
from harness_models.parts.losses import sdm
from harness_models.parts.recurrent import BidirectionalRnn
from harness_models.parts.selection import compute_selection_size
from support.models import build_small_model


def compute_gaussian(distance, sigma):
    return (
        0.0
        if distance == 255
        else math.exp(-(distance**2) / (2 * sigma**2)) / (sigma * math.sqrt(2 * math.pi))
    )


def apply_attention(layer, queries, keys, bias=0.0):
    """Apply `layer` to one sequence (Eq. 5 and 6). Return the output and each head's map."""
    weights, biases = layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3)
    q, k, v = (x @ w.T + b for x, w, b in zip((queries, keys, keys), weights, biases, strict=True))
    heads = torch.arange(q.shape[1]).chunk(layer.num_heads)
    maps = [(q[:, head] @ k[:, head].T / math.sqrt(len(head)) + bias).softmax(1) for head in heads]
    return layer.out_proj(
        torch.cat([a @ v[:, head] for a, head in zip(maps, heads, strict=True)], 1)
    ), maps


def run_blocks(blocks, x, bias=0.0):
    for block in blocks:
        attended, maps = apply_attention(block.attn, block.ln_1(x), block.ln_1(x), bias)
        x = x + attended
        x = x + block.mlp(block.ln_2(x))
    return x, torch.stack(maps).mean(0)


def encode_image(tower, image):
    """Encode `image` (Eq. 1). Return its tokens and the [CLS] row of the last attention map."""
    net = tower.net
    patches = (
        net.conv1(((image.permute(1, 2, 0) - tower.mean) / tower.std).permute(2, 0, 1)).flatten(1).T
    )
    x = net.ln_pre(torch.cat([net.class_embedding[None], patches]) + net.positional_embedding)
    x, attention = run_blocks(net.transformer.resblocks, x)
    return net.ln_post(x) @ net.proj, attention[0]


def encode_text(tower, tokens):
    """Encode unpadded `tokens` (Eq. 2). Also return the [EOS] row of the last attention map."""
    net, causal = tower.net, torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
    x = net.token_embedding(tokens) + net.positional_embedding[: len(tokens)]
    x, attention = run_blocks(net.transformer.resblocks, x, causal)
    return net.ln_final(x) @ net.text_projection, attention[-1]


def embed_selected_tokens(module, tokens, attention, count):
    """Embed the `count` most attended `tokens` (Eq. 11-13)."""
    selected_indices = sorted(range(len(tokens)), key=lambda index: -attention[index].item())[
        : max(1, count)
    ]
    normalized = module.norm(tokens[selected_indices])
    return (module.mlp(normalized) + module.fc(normalized)).max(0).values


def compute_relevance_loss(images, texts, weights, tau):
    """Compute the weighted contrastive loss at temperature `tau` (Eq. 10, 15 and 16)."""
    s = [[F.cosine_similarity(v, t, dim=0) / tau for t in texts] for v in images]
    indices = range(len(images))
    i2t = -sum(
        weights[i] * (s[i][i] - torch.stack([s[i][j] for j in indices]).logsumexp(0))
        for i in indices
    )
    t2i = -sum(
        weights[i] * (s[i][i] - torch.stack([s[j][i] for j in indices]).logsumexp(0))
        for i in indices
    )
    return (i2t + t2i) / 2


def compute_reference_losses(model, batch, pairs):
    """Compute the losses of `batch` (Eq. 17), one pair at a time and without padding."""
    s, mlm, masking = model.settings, model.mlm, model.mlm.mask(batch)
    frequency = [1 / count / np.mean([1 / n for n in pairs for _ in range(n)]) for count in pairs]
    identities = batch.identities.tolist()
    v_cls, t_eos, v_ts, t_ts, mlm_losses, identity_losses = [], [], [], [], [], []
    for i, identity in enumerate(identities):
        length = int(batch.texts.lengths[i])
        patches, image_attention = encode_image(model.image, batch.images[i])
        words, text_attention = encode_text(model.text, batch.texts.tokens[i, :length])
        v_cls.append(patches[0])
        t_eos.append(words[-1])
        identity_losses += [
            -model.classifier(x).log_softmax(0)[identity] for x in (patches[0], words[-1])
        ]
        if s.tsitc:
            v_ts.append(
                embed_selected_tokens(
                    model.image_selection,
                    patches[1:],
                    image_attention[1:],
                    int(s.kappa * (len(patches) - 1)),
                )
            )
            t_ts.append(
                embed_selected_tokens(
                    model.text_selection,
                    words[1:-1],
                    text_attention[1:-1],
                    min(int(s.kappa * s.context_length), length - 2),
                )
            )

        bias = 0.0
        if s.dair:  # Eq. 4
            rows = batch.texts.distances[i, :length, :length].tolist()
            bias = s.lambda_ * torch.tensor(
                [[compute_gaussian(d, s.sigma) for d in row] for row in rows]
            )
        masked, _ = encode_text(model.text, masking.texts.tokens[i, :length])
        attended, _ = apply_attention(
            mlm.cross_attention, mlm.text_norm(masked), mlm.image_norm(patches)
        )
        logits = mlm.head(mlm.final_norm(run_blocks(mlm.blocks, attended, bias)[0]))  # Eq. 8
        for position in masking.positions[i][masking.valid[i]]:  # Eq. 9
            mlm_losses.append(
                -frequency[identity] * logits[position].log_softmax(0)[batch.originals[i, position]]
            )

    p = [
        frequency[pair_identity]
        * (Counter(identities)[pair_identity] + s.smoothing)
        / len(identities)
        for pair_identity in identities
    ]  # Eq. 14
    losses = {
        "id": sum(identity_losses) / len(identity_losses),
        "mlm": sum(mlm_losses) / len(mlm_losses),
        "bitc": 0.5
        * compute_relevance_loss(v_cls, t_eos, p if s.bitc else [1 / len(p)] * len(p), 0.02),
    }
    return losses | (
        {"tsitc": 0.5 * compute_relevance_loss(v_ts, t_ts, p, 0.02)} if s.tsitc else {}
    )


@pytest.mark.parametrize(
    "settings",
    [
        {
            "model.lambda": 2.0,
            "model.encoder_layers": 2,
            "model.interaction_layers": 2,
            "augment.words": 0.3,
        },
        {"model.kappa": 0.01},
        {"model.kappa": 1.0, "model.bitc": False},
        {"model.dair": False, "model.bitc": False, "model.tsitc": False},
    ],
)
def test_losses_and_gradients_equal_the_papers_equations(settings):
    built = build_small_model("deaan", settings)
    pairs = [1 + identity % 5 for identity in range(32)]  # unequal, or F_id would be 1
    model = built.job.load_settings().build(replace(built.data.get_info(), identity_pairs=pairs))
    torch.nn.init.normal_(model.classifier.weight)
    batch = built.load_batch()
    actual, expected = model.losses(batch), compute_reference_losses(model, batch, pairs)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    gradients = [
        torch.autograd.grad(sum(losses.values()), list(model.parameters()))
        for losses in (actual, expected)
    ]
    assert_close(*gradients, rtol=2e-3, atol=2e-4)


def test_mask_is_at_most_a_tenth_of_a_logit_at_the_papers_lambda():
    assert 0.3 * dependency_mask(torch.tensor([0, 1, 255]), 1.2) == pytest.approx(
        [0.0997, 0.0705, 0], abs=1e-4
    )


def test_identity_weights_have_a_mean_of_one_over_pairs():
    assert identity_weights([1, 3]).tolist() == pytest.approx([2, 2 / 3])


def test_selection_rounds_down_exactly():
    assert [
        compute_selection_size(*case) for case in ((0.4, 192), (0.4, 77), (0.29, 100), (0.001, 12))
    ] == [76, 30, 29, 1]


def test_masking_selects_fifteen_percent_split_80_10_10_and_at_least_one():
    built = build_small_model("deaan")
    lengths = torch.tensor([3, 22] * 2000)
    tokens = torch.full((4000, 24), 7)
    batch = replace(
        built.load_batch(),
        texts=Texts(tokens, lengths),
        originals=tokens,
        keys=compute_sample_keys(0, 0, torch.arange(4000)),
    )
    masking = built.model.mlm.mask(batch)
    assert masking.valid[::2].sum(1).unique().tolist() == [1]
    assert masking.valid[1::2].sum(1).float().mean() == pytest.approx(3, abs=0.05)
    assert batch.texts.content.gather(1, masking.positions)[masking.valid].all()
    input_tokens = masking.texts.tokens.gather(1, masking.positions)[masking.valid]
    fractions = [
        (input_tokens == token).float().mean() for token in (built.model.mlm.mask_token, 7)
    ]
    assert fractions == pytest.approx([0.8, 0.1], abs=0.015)
    assert (masking.texts.tokens != 7).sum() == (input_tokens != 7).sum()


def test_evaluation_score_is_mean_of_both_cosines():
    built = build_small_model("deaan")
    batch = built.load_batch()
    texts, images = built.model.encode_texts(batch.texts), built.model.encode_images(batch.images)
    cosines = [
        F.cosine_similarity(texts[key][:, None], images[key], dim=2)
        for key in ("global", "selected")
    ]
    assert_close(built.model.score(texts, images), sum(cosines) / 2)


def test_new_lr_scale_applies_to_new_modules_only():
    model = build_small_model("deaan", {"model.new_lr_scale": 100}).model
    scales = {(name.split(".")[0], model.rate_scale(name)) for name, _ in model.named_parameters()}
    new_modules = ("mlm", "classifier", "image_selection", "text_selection")
    assert scales == {("image", 1), ("text", 1), *((name, 100) for name in new_modules)}


def test_sdm_loss_matches_reference():
    torch.manual_seed(0)
    similarity, identities = cosine(torch.randn(5, 8), torch.randn(5, 8)), [0, 1, 0, 2, 0]
    expected = 0
    for matrix in (similarity, similarity.T):
        for i, row in enumerate(matrix):
            for j, p in enumerate((row / 0.1).softmax(0).tolist()):
                expected += (
                    p
                    * math.log(
                        p
                        / (
                            (identities[i] == identities[j]) / identities.count(identities[i])
                            + 1e-8
                        )
                    )
                    / 5
                )
    same_identity = torch.tensor(identities)[:, None] == torch.tensor(identities)
    assert sdm(similarity, same_identity, 0.1) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_fixed_shape_rnn_matches_pytorch_bidirectional_rnn(kind):
    rnn, reference = BidirectionalRnn(kind, 3, 4), kind(3, 4, bidirectional=True)
    backwards = {f"{name}_reverse": value for name, value in rnn.backwards.state_dict().items()}
    reference.load_state_dict(rnn.forwards.state_dict() | backwards)
    x, lengths = torch.randn(3, 6, 3), torch.tensor([6, 1, 4])
    actual = torch.cat(rnn(x, lengths), 2)
    for row, length in enumerate(lengths):
        assert_close(actual[row, :length], reference(x[row, :length])[0])


def test_ran_layer_matches_reference_with_window_memory_and_review():
    torch.manual_seed(0)
    layer, x = RanLayer(8, 1, 3), torch.randn(7, 8)

    def apply_rotation(rows):
        angles = torch.arange(len(rows))[:, None] * 1e4 ** (-torch.arange(4) / 4)
        rotated = torch.complex(rows[:, :4], rows[:, 4:]) * torch.polar(
            torch.ones_like(angles), angles
        )
        return torch.cat([rotated.real, rotated.imag], 1)

    memory, memories, outputs = layer.first_memory, [], []
    for window in x.split(3):
        rows = torch.cat([memory[None], window])
        q, k, v = layer.qkv(layer.norm(rows)).chunk(3, 1)
        update = layer.out((apply_rotation(q) @ apply_rotation(k).T / 8**0.5).softmax(1) @ v)
        rows = rows + layer.gate(torch.cat([rows, update], 1)).sigmoid() * update
        memory = layer.memory_norm(rows[0])
        memories.append(memory)
        outputs.append(rows[1:])
    y, (keys, values) = torch.cat(outputs), layer.review_memory(torch.stack(memories)).chunk(2, 1)
    expected = y + (layer.review_query(y) @ keys.T / 8**0.5).softmax(1) @ values
    assert_close(apply_rotary_embedding(x[None, None])[0, 0], apply_rotation(x))
    assert_close(layer(F.pad(x, (0, 0, 0, 5))[None], (torch.arange(12) < 7)[None])[0, :7], expected)
