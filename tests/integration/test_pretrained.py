"""Tests that the towers with pretrained weights match the reference libraries' models."""

from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from harness.data.images import load_pixels
from harness.data.loader import TextReader, to_model_input
from harness.data.text.captions import tokenize_captions
from harness.data.text.tokenizers import get_tokenizer
from harness.model.module import cosine
from harness.model.spec import DataInfo
from harness.registry import Registry
from harness_models.parts.backbones import get_backbone
from support.models import encode_pretrained, resolve_model_settings

pytestmark = pytest.mark.slow
CAPTIONS = ["A woman in a red coat, carrying a bag!", "dog"]


def build_pretrained(name, **settings):
    settings = Registry().models[name](**settings)
    needs = settings.needs()
    vocabulary = get_tokenizer(needs.tokenizer).get_vocabulary()
    model = settings.build(DataInfo(vocabulary, [1], 4))
    model.load_pretrained()
    reader = TextReader(
        tokenize_captions(CAPTIONS, needs.tokenizer, needs.context_length), None, vocabulary
    )
    return model.eval(), needs, reader.read_texts(np.arange(2), torch.device("cpu"))


@pytest.mark.parametrize("size", [None, (384, 128)])
@torch.no_grad()
def test_clip_embeddings_match_open_clip_end_to_end(size):
    model, needs, texts = build_pretrained("clip-zero-shot", image_size=size, context_length=40)
    reference, _, preprocess = open_clip.create_model_and_transforms(
        "ViT-B-16-quickgelu",
        "openai",
        force_image_size=size,
        image_resize_mode="squash" if size else None,
    )
    pil_image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (201, 333, 3), np.uint8))
    pil_image.save("p.png")
    image = to_model_input(torch.tensor(load_pixels(Path("p.png"), needs.images))[None])
    tolerance = {"rtol": 1e-3, "atol": 1e-3}
    assert_close(
        model.encode_images(image)["global"],
        reference.eval().encode_image(preprocess(pil_image)[None]),
        **tolerance,
    )
    assert_close(
        model.encode_texts(texts)["global"],
        reference.encode_text(open_clip.tokenize(CAPTIONS)),
        **tolerance,
    )


@torch.no_grad()
def test_siglip_scores_match_open_clip_end_to_end():
    name = "ViT-B-16-SigLIP"
    captions = [*CAPTIONS, "She isn’t wearing a T-shirt &amp; café_brown shoes </s>", "coat " * 70]
    pil_image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (201, 333, 3), np.uint8))
    pil_image.save("p.png")
    settings = resolve_model_settings(
        "clip-zero-shot", {"model.clip": name, "model.image_size": None}
    )
    actual = cosine(*encode_pretrained(settings, Path("p.png"), captions))
    reference, _, preprocess = open_clip.create_model_and_transforms(name, "webli")
    tokens = get_tokenizer(get_backbone(name).tokenizer).wrapper(captions, context_length=64)
    image = reference.eval().encode_image(preprocess(pil_image)[None])
    assert_close(actual, cosine(image, reference.encode_text(tokens)), rtol=0, atol=1e-5)

    text = "A man's T-shirt, in RED."
    words = {}
    for piece in get_tokenizer(get_backbone(name).tokenizer).split(text):
        words.setdefault(piece.word, []).append(piece)
    spans = [text[pieces[0].start : pieces[-1].end] for pieces in words.values()]
    assert spans == ["A", "man's", "T-shirt", "in", "RED"]


@torch.no_grad()
def test_bert_equals_transformers():
    from transformers import AutoModel

    model, needs, texts = build_pretrained("cdgcn", joint_width=8)
    states = AutoModel.from_pretrained(needs.tokenizer)(
        texts.tokens, texts.valid.long()
    ).last_hidden_state
    assert_close(
        model.text(texts)[texts.valid], model.text.fc(states)[texts.valid], rtol=1e-4, atol=1e-4
    )
    assert {model.rate_scale(name) for name, _ in model.text.named_parameters("text")} == {0.1, 1}
