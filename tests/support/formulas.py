"""Unvectorized reference formulas of the methods. They share no code with the models."""

import math

import torch
import torch.nn.functional as F


def normalize_rows(x):
    return x / x.norm(dim=-1, keepdim=True)


def compute_cosines(rows, columns):
    return torch.stack(
        [torch.stack([normalize_rows(a) @ normalize_rows(b) for b in columns]) for a in rows]
    )


def compute_match_mask(identities, i):
    return torch.tensor([float(label == identities[i]) for label in identities])


def apply_both_directions(compute_row, scores):
    """Apply `compute_row` to each row of `scores` and of its transpose. Returns [2, B]."""
    return torch.stack(
        [
            torch.stack([compute_row(i, row) for i, row in enumerate(matrix)])
            for matrix in (scores, scores.T)
        ]
    )


def compute_infonce(scores, temperature):
    return apply_both_directions(
        lambda i, row: -(row / temperature).softmax(0)[i].log(), scores
    ).mean()


def compute_divergence(scores, identities, temperature, floor):
    def compute_row(i, row):
        log_p, y = (row / temperature).log_softmax(0), compute_match_mask(identities, i)
        return (log_p.exp() * (log_p - (y / y.sum() + floor).log())).sum()

    return apply_both_directions(compute_row, scores).mean(1)


def compute_n_itc(scores, second_pass, identities, temperature, alpha):
    def compute_direction_loss(first_scores, second_scores):
        rows = []
        for i in range(len(first_scores)):
            y = compute_match_mask(identities, i)
            r = (
                alpha * (second_scores[i] / temperature).softmax(0).detach()
                + (1 - alpha) * y / y.sum()
            )
            rows.append(-(r * (first_scores[i] / temperature).log_softmax(0)).sum())
        return sum(rows) / len(rows)

    return (
        compute_direction_loss(scores, second_pass)
        + compute_direction_loss(scores.T, second_pass.T)
    ) / 2


def compute_c_itc(images, texts):
    v, t = normalize_rows(images), normalize_rows(texts)
    pairs = [(i, j) for i in range(len(v)) for j in range(len(v))]
    within = sum((v[i] @ v[j] - t[i] @ t[j]) ** 2 for i, j in pairs)
    across = sum((v[i] @ t[j] - v[j] @ t[i]) ** 2 for i, j in pairs)
    return 0.25 * (within + across) / len(pairs)


def compute_tal(scores, identities, temperature, margin):
    def compute_row(i, row):
        y, powers = compute_match_mask(identities, i), (row.double() / temperature).exp()
        if y.all():
            return 0 * row.sum()
        a = (y * powers / (y * powers).sum()).detach()
        loss = margin - (a * row).sum() + temperature * ((1 - y) * powers).sum().log()
        return loss.relu().float()

    return apply_both_directions(compute_row, scores).sum(0)


def compute_hinge(scores, identities, margin, hardest):
    def compute_row(i, row):
        costs = (margin + row - row[i]).relu()[compute_match_mask(identities, i) == 0]
        return costs.max() if hardest else costs.sum()

    return apply_both_directions(compute_row, scores).sum()


def compute_sigmoid_loss(scores, scale, bias):
    count = len(scores)
    terms = [
        -torch.sigmoid((1 if i == j else -1) * (scale * scores[i, j] + bias)).log()
        for i in range(count)
        for j in range(count)
    ]
    return sum(terms) / count


def compute_identity_loss(classifier, images, texts, identities):
    terms = [
        -classifier(feature).softmax(0)[label].log()
        for side in (images, texts)
        for feature, label in zip(side, identities, strict=True)
    ]
    return sum(terms) / len(terms)


def apply_attention(layer, queries, keys, causal=False):
    """Return the output of `layer` and its attention map averaged over heads."""
    inputs = zip(
        (queries, keys, keys),
        layer.in_proj_weight.chunk(3),
        layer.in_proj_bias.chunk(3),
        strict=True,
    )
    q, k, v = ((x @ weight.T + bias).chunk(layer.num_heads, 1) for x, weight, bias in inputs)
    maps = []
    for head in range(layer.num_heads):
        logits = q[head] @ k[head].T / math.sqrt(q[head].shape[1])
        if causal:
            logits = logits + torch.full_like(logits, -torch.inf).triu(1)
        maps.append(logits.softmax(1))
    mixed = torch.cat([head_map @ values for head_map, values in zip(maps, v, strict=True)], 1)
    return layer.out_proj(mixed), sum(maps) / len(maps)


def apply_transformer(blocks, x, causal=False):
    """Return the hidden states and the last block's attention map."""
    for block in blocks:
        normed = block.ln_1(x)
        mixed, last_map = apply_attention(block.attn, normed, normed, causal)
        x = x + mixed
        hidden = block.mlp.c_fc(block.ln_2(x))
        x = x + block.mlp.c_proj(hidden * torch.sigmoid(1.702 * hidden))
    return x, last_map


def compute_image_tokens(tower, image):
    """Return the tokens [1 + patches, width] and the class token's attention."""
    net = tower.net
    pixels = (image - tower.mean[:, None, None]) / tower.std[:, None, None]
    patches = F.conv2d(pixels, net.conv1.weight, stride=net.conv1.stride).flatten(1).T
    x = net.ln_pre(torch.cat([net.class_embedding[None], patches]) + net.positional_embedding)
    x, last_map = apply_transformer(net.transformer.resblocks, x)
    return net.ln_post(x) @ net.proj, last_map[0]


def compute_text_tokens(tower, tokens):
    """Return the tokens [length, width] and the end token's attention."""
    net = tower.net
    x = net.token_embedding(tokens) + net.positional_embedding[: len(tokens)]
    x, last_map = apply_transformer(net.transformer.resblocks, x, causal=True)
    return net.ln_final(x) @ net.text_projection, last_map[-1]


def unpad_captions(texts):
    return [row[:length] for row, length in zip(texts.tokens, texts.lengths, strict=True)]


def compute_global_features(model, batch):
    return (
        torch.stack([compute_image_tokens(model.image, image)[0][0] for image in batch.images]),
        torch.stack(
            [
                compute_text_tokens(model.text, tokens)[0][-1]
                for tokens in unpad_captions(batch.texts)
            ]
        ),
    )
