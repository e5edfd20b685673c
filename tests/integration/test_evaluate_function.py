"""`harness.evaluate`, compared with `harness score` on the same embeddings."""

import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.api.inputs import open_dataset
from support import layouts


def encode_images(images):
    return np.stack([np.asarray(image.resize((2, 2)), np.float32).ravel() for image in images])


def encode_texts(captions):
    return [np.random.default_rng(zlib.crc32(text.encode())).normal(size=12) for text in captions]


def evaluate(dataset="flickr8k", **options):
    return harness.evaluate(
        dataset, **{"encode_images": encode_images, "encode_texts": encode_texts} | options
    )


@pytest.fixture
def split():
    layouts.write_flickr8k("data/flickr8k", count=30)
    return open_dataset("flickr8k", None, "data", [], []).get_split("test")


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_metrics_and_record_equal_those_of_score_command(cli, split, batch_size):
    np.save("images", encode_images([Image.open(path).convert("RGB") for path in split.images]))
    np.save("texts", encode_texts(split.captions))
    files = ("--image-embeddings", "images.npy", "--text-embeddings", "texts.npy")
    expected = cli("score", "flickr8k", *files, "--json", "--name", "Mine", "--store", "other").json
    assert evaluate(batch_size=batch_size) == expected
    assert not Path("runs").exists()

    assert evaluate(batch_size=batch_size, name="Mine") == expected
    (trial,) = cli("results", "--json").json
    assert (trial["kind"], trial["metrics"]["test"]) == ("imported", expected)
    assert trial["trial"] == harness.results("other")["trial"][0]


def test_leaderboard_has_the_row_and_other_scores_do_not_replace_it(split):
    metrics = evaluate(name="Mine")
    with pytest.raises(harness.InvalidInputError, match="already stored as Mine, seed 0"):
        evaluate(name="Mine", encode_images=lambda images: -encode_images(images))
    leaderboard = harness.report()
    assert leaderboard.results["rSum"].to_list() == [metrics["rSum"]]
    assert re.search(rf"Mine .*{metrics['t2i']['R@1']:.2f}", repr(leaderboard))


def test_tensors_with_gradients_and_lists_of_tensors_are_accepted(split):
    def encode_bfloat16(images):
        return torch.tensor(encode_images(images), requires_grad=True).bfloat16()

    def encode_rows(captions):
        return [torch.tensor(row, requires_grad=True) for row in encode_texts(captions)]

    assert evaluate(encode_images=encode_bfloat16, encode_texts=encode_rows) == evaluate()


def test_identical_items_are_encoded_once_and_tie():
    Path("people").mkdir()
    rows = ["image,caption,split"]
    for index in range(6):
        Image.new("L", (8, 8)).save(f"people/{index}.png")
        rows.append(f"{index}.png,a person,test")
    Path("people/pairs.csv").write_text("\n".join(rows))
    batches = []

    def encode(items):
        batches.append(items)
        return np.random.default_rng(len(batches)).normal(size=(len(items), 4))

    metrics = evaluate("table", root="people/pairs.csv", encode_images=encode, encode_texts=encode)
    captions, (image,) = batches
    assert (captions, image.mode, image.size) == (["a person"], "RGB", (8, 8))
    assert metrics["t2i"]["R@5"] == metrics["i2t"]["R@5"] == 0


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda items: None, "encode_images returned None. Expected"),
        (lambda items: {"pooled": 1}, "encode_images returned a value of type dict"),
        (lambda items: np.ones((12, len(items))), "returned the shape (12, 4). Expected"),
        (lambda items: np.ones((len(items), 3, 12)), "tensor of shape (4, width)"),
        (lambda items: np.full((len(items), 12), np.nan), "returned NaN"),
        (lambda items: np.ones((len(items), len(items))), "of width 4 and then of width"),
        (lambda items: np.ones((len(items), 5)), "widths differ: 12 and 5"),
    ],
)
def test_invalid_embeddings_are_rejected(split, encode, message):
    with pytest.raises(harness.InvalidInputError, match=re.escape(message)):
        evaluate(encode_images=encode, batch_size=4, name="Mine")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "flikr8k"}, "Did you mean flickr8k?"),
        ({"dataset": Path("data")}, "Pass its directory as root"),
        ({"dataset": "toy-regions", "set": {"data.train": 8}}, "has region features"),
        ({"protocol": "fivefold"}, "Did you mean five-fold?"),
        ({"split": "other"}, "has no other split"),
        ({"batch_size": 0}, "batch_size (0) must be an integer of at least 1"),
        ({"seed": -1}, "seed (-1) must be"),
        ({"name": " "}, "name is empty"),
        ({"encode_images": np.ones(3)}, "encode_images must be a function"),
    ],
)
def test_invalid_arguments_are_rejected_before_encoding(split, options, message):
    with pytest.raises(harness.InvalidInputError, match=re.escape(message)):
        evaluate(encode_texts=pytest.fail, **options)


def test_unusable_images_are_named(split):
    path = split.images[1]
    path.write_bytes(b"not an image")
    with pytest.raises(harness.InvalidInputError, match=f"{path.name} cannot be decoded"):
        evaluate()
    path.unlink()
    with pytest.raises(harness.InvalidInputError, match=f"are missing:\n.*{path.name}"):
        evaluate(encode_texts=pytest.fail)
