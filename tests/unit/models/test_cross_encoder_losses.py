"""The cross-encoders' losses, each against a loop over single captions without padding."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from harness.model.module import Texts
from harness.model.rng import compute_sample_keys
from harness_models.cross_encoder.losses import sample_negatives, sample_tokens
from support.models import assert_same_gradients, build_small_model

ALPHA = 0.2  # half of model.distillation, after half an epoch


def read_caption(texts, row):
    return texts.tokens[row, : texts.lengths[row]]


def make_texts(tokens):
    return Texts(tokens[None], torch.tensor([len(tokens)]))


def fuse_pair(model, tokens, image):
    """Return the fused states [L, d] of the caption `tokens` and the features of one `image`."""
    return model.fuse_captions(make_texts(tokens), image["tokens"])[0]


def compute_cross_entropy(logits, label):
    return logits.logsumexp(0) - logits[label]


def make_training_set(built):
    """Return a `TrainingSet` that has all pairs in one batch."""
    rows = np.arange(sum(built.info.identity_pairs))
    return SimpleNamespace(map=lambda measure: measure(built.load_batch(rows)))


class Reference:
    """A model after one step, with a separate copy as its moving average."""

    def __init__(self, name, rows=None):
        settings = {"model.encoder_layers": 2, "model.momentum": 0.75, "model.redraw_rate": 0.5}
        built = build_small_model(name, settings | {"augment.words": 0})
        self.name = name
        self.model = model = built.model
        self.batch = batch = built.load_batch(rows)
        self.average = copy.deepcopy(model).requires_grad_(False)
        model.start_epoch(0)
        model.inspect_training_set(0, make_training_set(built))
        with torch.no_grad():
            model.losses(built.load_batch(np.arange(2, 14)))  # so that the queue has matches
            for parameter, average in zip(
                model.parameters(), self.average.parameters(), strict=True
            ):
                parameter += 0.02 * torch.randn_like(parameter)
                average.copy_(0.75 * average + 0.25 * parameter)
            model.after_optimizer_step(0.5)
        self.indices = range(len(batch.samples))
        self.labels = batch.identities.tolist()
        self.matching_texts = model.editor.remove_punctuation(batch.texts)
        redrawn = model.editor.remove_punctuation(model.captions.redraw(batch, 0.5)[0])
        self.captions = [read_caption(redrawn, i) for i in self.indices]
        self.images = [model.image(image[None]) for image in batch.images]
        self.texts = [model.text(make_texts(tokens)) for tokens in self.captions]
        is_flipped = batch.uniform("average flip", 1)[:, 0] < model.settings.average_flip
        self.average_images = [
            self.average.image((image.flip(2) if flip else image)[None])
            for image, flip in zip(batch.images, is_flipped, strict=True)
        ]
        self.average_texts = [self.average.text(make_texts(tokens)) for tokens in self.captions]

    def compute_contrast(self):
        model = self.model
        labels = torch.tensor(self.labels + model.queue.identities.tolist())
        image = self.images, self.average_images, model.queue.images
        text = self.texts, self.average_texts, model.queue.texts
        directions = [(image, text), (text, image)]
        directions += [(image, image), (text, text)] if self.name == "rasa" else []
        losses = []
        for (queries, average_queries, _), (_, keys, queue) in directions:
            candidates = torch.cat([*(key["global"] for key in keys), queue])
            for i in self.indices:
                hard = (labels == self.labels[i]) / (labels == self.labels[i]).sum()
                soft = candidates @ average_queries[i]["global"][0] / model.temperature.item()
                target = (1 - ALPHA) * hard + ALPHA * soft.softmax(0)
                logits = candidates @ queries[i]["global"][0] / model.temperature
                losses.append(-(target * logits.log_softmax(0)).sum())
        return {"blip": 1, "rasa": 0.5}[self.name] * torch.stack(losses).mean()

    def draw_negative(self, i, queries, candidates, purpose):
        uniform = self.batch.uniform(purpose, len(candidates))[i]
        weights = {
            j: (queries[i]["global"][0] @ candidate["global"][0] / self.model.temperature).exp()
            for j, candidate in enumerate(candidates)
            if self.labels[j] != self.labels[i]
        }
        # Of exponential variables with these rates, each is the smallest in proportion to its rate.
        return min(weights, key=lambda j: -uniform[j].log() / weights[j], default=None)

    def compute_matching(self):
        pairs = [(i, i, 1) for i in self.indices]
        for i in self.indices:
            pairs.append((self.draw_negative(i, self.images, self.texts, "negative caption"), i, 0))
            pairs.append((i, self.draw_negative(i, self.texts, self.images, "negative image"), 0))
        losses = []
        for caption, image, label in (pair for pair in pairs if None not in pair):
            fused = fuse_pair(self.model, self.captions[caption], self.images[image])
            losses.append(compute_cross_entropy(self.model.matching_head(fused[0]), label))
        return torch.stack(losses).mean()

    def compute_relation(self):
        labels = [
            not self.captions[i].equal(read_caption(self.matching_texts, i)) for i in self.indices
        ]
        assert 0 < sum(labels) < len(labels)
        losses = []
        for caption, image, label in zip(self.captions, self.images, labels, strict=True):
            logits = self.model.relation_head(fuse_pair(self.model, caption, image)[0])
            losses.append(compute_cross_entropy(logits, int(label)))
        return 0.5 * torch.stack(losses).mean()

    def predict_with_average(self, tokens, i):
        fused = fuse_pair(self.average, tokens, self.average_images[i])
        return self.average.mlm_head(fused).softmax(1)

    def compute_masked_token(self):
        model = self.model
        masked, is_selected = model.editor.mask(
            self.batch, self.matching_texts, 0.15, "masked token"
        )
        losses = []
        for i, position in is_selected.nonzero().tolist():
            tokens = read_caption(masked, i)
            logits = model.mlm_head(fuse_pair(model, tokens, self.images[i]))[position]
            hard = compute_cross_entropy(logits, self.matching_texts.tokens[i, position])
            soft = -(self.predict_with_average(tokens, i)[position] * logits.log_softmax(0)).sum()
            losses.append((1 - ALPHA) * hard + ALPHA * soft)
        return torch.stack(losses).mean()

    def compute_replaced_token(self):
        model = self.model
        masked, _ = model.editor.mask(self.batch, self.matching_texts, 0.3, "replaced token")
        uniform = self.batch.uniform("sampled token", masked.tokens.shape[1])
        losses = []
        for i in self.indices:
            original = read_caption(self.matching_texts, i)
            probabilities = self.predict_with_average(read_caption(masked, i), i)
            rewritten = original.clone()
            for position in range(1, len(original)):
                below = probabilities[position].cumsum(0) <= uniform[i, position]
                rewritten[position] = below.sum()
            logits = model.replaced_token_head(fuse_pair(model, rewritten, self.images[i]))
            labels = (rewritten != original).long()
            losses += map(compute_cross_entropy, logits[1:], labels[1:], strict=True)
        return 0.5 * torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("blip", ["contrast", "matching"]),
        ("rasa", ["contrast", "matching", "relation", "masked token", "replaced token"]),
    ],
)
def test_each_loss_and_the_gradients_match_the_reference(name, terms):
    reference = Reference(name)
    assert np.isin(reference.labels, reference.model.queue.identities).any()
    expected = {term: getattr(reference, f"compute_{term.replace(' ', '_')}")() for term in terms}
    assert_same_gradients(reference.model, reference.model.losses(reference.batch), expected)


def test_batch_of_one_identity_has_only_positive_pairs():
    reference = Reference("blip", np.arange(4))
    assert len(set(reference.labels)) == 1
    assert_close(reference.model.losses(reference.batch)["matching"], reference.compute_matching())


def test_negatives_and_tokens_are_drawn_from_the_softmax():
    logits = torch.tensor([500.0, 0.0, 1.0, 2.0]).expand(20_000, 4)
    is_match = torch.tensor([True, False, False, False])
    uniform = torch.rand(20_000, 4, generator=torch.Generator().manual_seed(0))
    expected = logits[0, 1:].softmax(0)
    negatives = sample_negatives(logits, is_match, uniform).bincount() / 20_000
    assert_close(negatives, F.pad(expected, (1, 0)), atol=0.01, rtol=0)
    tokens = sample_tokens(logits[:, 1:], uniform[:, 0].contiguous()).bincount() / 20_000
    assert_close(tokens, expected, atol=0.01, rtol=0)


@pytest.fixture
def rasa():
    return build_small_model("rasa", {"augment.words": 0})


def repeat_batch(built, count):
    """Return `count` copies of the first training pair, each with its own random key."""
    batch = built.load_batch(np.zeros(count, int))
    return replace(batch, keys=compute_sample_keys(0, 0, torch.arange(count)))


def test_masking_selects_at_the_rate_and_splits_80_10_10(rasa):
    batch = repeat_batch(rasa, 1000)
    masked, is_selected = rasa.model.editor.mask(batch, batch.texts, 0.3, "test")
    assert not is_selected[:, 0].any() and not is_selected[~batch.texts.valid].any()
    assert masked.tokens[~is_selected].equal(batch.texts.tokens[~is_selected])
    fractions = [
        is_selected.sum() / (batch.texts.lengths - 1).sum(),
        (masked.tokens == rasa.info.vocabulary.mask)[is_selected].float().mean(),
        (masked.tokens == batch.texts.tokens)[is_selected].float().mean(),
    ]
    assert fractions == pytest.approx([0.3, 0.8, 0.1], abs=0.02)


def test_redrawn_captions_cover_the_identity_and_no_other(rasa):
    rasa.model.inspect_training_set(0, make_training_set(rasa))
    batch = repeat_batch(rasa, 1000)
    redrawn, is_changed = rasa.model.captions.redraw(batch, 0.5)
    identities = rasa.data.splits["train"].caption_identities
    matching = rasa.load_batch(np.flatnonzero(identities == identities[0])).texts
    expected = [tuple(read_caption(matching, i).tolist()) for i in range(len(matching.tokens))]
    actual = [tuple(read_caption(redrawn, i).tolist()) for i in range(1000)]
    assert set(actual) == set(expected)
    assert is_changed.tolist() == [caption != expected[0] for caption in actual]
    changed_fraction = 0.5 * np.mean([caption != expected[0] for caption in expected])
    assert is_changed.float().mean() == pytest.approx(changed_fraction, abs=0.05)


def test_punctuation_is_removed_and_the_words_keep_their_order(rasa):
    texts, pieces = rasa.load_batch().texts, rasa.info.vocabulary.pieces
    cleaned = rasa.model.editor.remove_punctuation(texts)
    assert cleaned.lengths.sum() < texts.lengths.sum()
    for row in range(len(texts.tokens)):
        expected = [pieces[i] for i in read_caption(texts, row) if pieces[i] not in ",.-"]
        assert [pieces[i] for i in read_caption(cleaned, row)] == expected


@torch.no_grad()
def test_queue_keeps_the_newest_pairs_and_alpha_rises_for_one_epoch():
    built = build_small_model("blip", {"model.queue_size": 12})
    model, identities, embeddings, alphas = built.model, [], [], []
    model.start_epoch(0)
    for step in (1, 2, 3):
        batch = built.load_batch(np.arange(5) + 20 * step)
        model.losses(batch)
        model.losses(batch)  # as the checks before an epoch do
        model.after_optimizer_step(step / 2)
        identities.insert(0, batch.identities)
        embeddings.insert(0, model.encode_images(batch.images)["global"])
        alphas.append(model.alpha.item())
    assert_close(model.queue.identities, torch.cat(identities)[:12])
    assert_close(model.queue.images, torch.cat(embeddings)[:12])
    assert alphas == pytest.approx([0.2, 0.4, 0.4])


def test_temperature_beyond_its_range_is_clamped_and_keeps_its_gradient():
    model = build_small_model("blip").model
    model.temperature.data.fill_(0.7)
    model.get_temperature().backward()
    assert (model.get_temperature().item(), model.temperature.grad) == (pytest.approx(0.5), 1)


def test_empty_queue_trains_and_frozen_parameters_get_no_average():
    built = build_small_model("blip", {"model.queue_size": 0})
    built.model.image.requires_grad_(False)
    built.model.start_epoch(0)
    assert all(loss.isfinite() for loss in built.model.losses(built.load_batch()).values())
    averaged_modules = {name.partition("/")[0] for name in built.model.average.state_dict()}
    assert averaged_modules == {"text", "matching_head", "temperature"}
