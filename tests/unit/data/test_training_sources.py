"""Tests of mixtures, subsets, rewritten captions, numeric columns and skipped images."""

import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.data.loader import Loader
from harness.data.sampling import SourceSize, sample_epoch_batches
from harness.data.strings import StringArray
from harness.data.text import cache
from harness.data.text.captions import tokenize_captions
from harness.data.text.tokenizers import clean_text, get_tokenizer
from harness.errors import InvalidInputError
from harness.model.spec import Needs, Regions
from harness.settings import TrainSettings
from harness.utils.devices import CPU
from harness.utils.hashing import compute_digest, compute_list_digest
from support.layouts import create_data_source
from support.shards import (
    TOY,
    generate_samples,
    plan_job,
    prepare_training_split,
    write_pixel_suite,
    write_shards,
    write_table,
)

SAMPLES = generate_samples(24)
TEXTS = st.text(st.characters() | st.sampled_from("ab &;'. \t"), max_size=30)


@given(st.lists(TEXTS, max_size=8), st.data())
def test_string_array_behaves_like_a_list(strings, data):
    array = StringArray.from_strings(strings)
    indices = data.draw(st.lists(st.sampled_from(range(len(strings))))) if strings else []
    view = array[np.array(indices, int)]
    assert list(array) == [array[i] for i in range(len(array))] == strings
    assert list(pickle.loads(pickle.dumps(view))) == [strings[i] for i in indices]


def test_digest_of_arrays_equals_the_digest_of_lists():
    strings = [f'é "{n}"' for n in range(70_000)]
    actual = compute_list_digest(StringArray.from_strings(strings), np.arange(70_000), np.arange(0))
    assert actual == compute_digest(strings, [*range(70_000)], [])


@pytest.mark.parametrize("name", ["words", "clip", "clip-unpunctuated"])
@given(
    st.lists(st.text(st.sampled_from("abΣİé1 &lt;'s.,!\n"), max_size=30), min_size=1, max_size=4)
)
def test_tokenizing_word_by_word_equals_tokenizing_whole_captions(name, captions):
    text = tokenize_captions(captions, name, 12)
    for row, caption in enumerate(captions):
        pieces = [*get_tokenizer(name).split(clean_text(caption))][:10]
        words = [piece.word for piece in pieces]
        body = slice(1, text.lengths[row] - 1)
        assert [text.pieces[i] for i in text.tokens[row, body]] == (
            [p.text for p in pieces] or ["[UNK]"]
        )
        assert text.words[row, body].tolist() == ([1 + words.index(word) for word in words] or [1])
    assert set(text.tokens.ravel()) >= set(range(4, len(text.pieces)))


def test_tokenizing_in_parallel_tasks_equals_one_pass(monkeypatch):
    monkeypatch.setattr(cache, "_TOKENIZED_PER_TASK", 7)
    captions = StringArray.from_strings(c for sample in SAMPLES for c in sample.captions)
    actual, _ = cache.prepare_text("in tasks", lambda: captions, Needs(Regions()), None, "").load()
    expected = tokenize_captions(captions, "words", 77)
    assert np.array_equal(
        np.array(actual.pieces)[actual.tokens], np.array(expected.pieces)[expected.tokens]
    )
    assert np.array_equal(actual.words, expected.words)


@given(
    st.lists(
        st.tuples(st.integers(4, 30), st.sampled_from([0.5, 1, 2, 2.5])), min_size=1, max_size=3
    )
)
def test_epoch_uses_each_pair_as_often_as_its_weight(sizes):
    sources = [SourceSize(2 * (count // 2), weight) for count, weight in sizes]
    pair_count = sum(source.pair_count for source in sources)
    sample_count = int(sum(source.pair_count * source.weight for source in sources))
    train = TrainSettings(batch_size=sample_count)
    (samples,) = sample_epoch_batches(np.arange(pair_count), train, 0, 0, sources)
    assert len(set(samples)) == sample_count
    uses = np.bincount(samples % pair_count, minlength=pair_count)
    for source, source_uses in zip(
        sources, np.split(uses, np.cumsum([s.pair_count for s in sources])), strict=False
    ):
        assert source_uses.mean() == source.weight and np.ptp(source_uses) <= 1


def test_each_source_keeps_its_own_identities_and_captions():
    tables = [
        write_table(name, samples, columns=lambda index: {"identity": index // 2})
        for name, samples in (("a", SAMPLES[:16]), ("b", SAMPLES[16:]))
    ]
    split, _ = prepare_training_split(train_on=tables)
    assert split.identities.tolist() == [index // 2 for index in range(24)]
    expected = tokenize_captions([c for sample in SAMPLES for c in sample.captions], "words", 40)
    assert np.array_equal(
        np.array(split.text.pieces)[split.text.tokens], np.array(expected.pieces)[expected.tokens]
    )


def test_weight_and_order_of_sources_are_in_the_trial_id():
    a, b = write_shards("a", SAMPLES[:12]), write_shards("b", SAMPLES[12:])
    mixtures = [[a, b], [b, a], [a, b | {"weight": 2}], [a], [a | {"weight": 2}]]
    assert len({plan_job(train_on=sources).record.trial for sources in mixtures}) == 5
    relabelled = [a | {"label": "x", "weight": 1}, b]
    assert plan_job(train_on=relabelled).record.trial == plan_job(train_on=[a, b]).record.trial


def test_training_on_the_test_sets_own_dataset_gives_the_usual_trial_id():
    assert plan_job(train_on=TOY).record.trial == plan_job().record.trial


def test_smaller_sample_is_a_subset_and_the_seed_changes_it():
    write_shards("d", SAMPLES)

    def sample_images(count, seed=0):
        source = create_data_source("webdataset", sample_count=count, draw_seed=seed)
        assert source.get_counts("train") == (count, 2 * count, count)
        return set(source.get_split("train").images)

    assert sample_images(5) < sample_images(12) != sample_images(12, seed=1)
    with pytest.raises(InvalidInputError, match="only 24 images"):
        sample_images(25)


def read_captions_by_pair(settings, epoch_count=1):
    """Return how often each pair gets each caption, over `epoch_count` epochs."""
    split, vocabulary = prepare_training_split(
        train_on=write_shards("a", SAMPLES), settings=settings
    )
    counts = Counter()
    for epoch in range(epoch_count):
        ((raw, _),) = Loader(split, vocabulary, CPU).iter_epoch(np.arange(48)[None], 0, epoch)
        for pair, tokens, length in zip(
            *(raw[k].tolist() for k in ("samples", "tokens", "lengths")), strict=True
        ):
            counts[
                pair, " ".join(vocabulary.pieces[token] for token in tokens[1 : length - 1])
            ] += 1
    return counts


def test_rewritten_captions_are_used_with_their_probability():
    rows = [
        {"image": "000000001.jpg", "caption": ["one", "two"]},
        {"image": "x.jpg", "caption": "no"},
    ]
    Path("extra.json").write_text(json.dumps(rows))
    settings = {"data.extra_captions": "extra.json", "data.extra_caption_probability": 0.4}
    counts = read_captions_by_pair(settings, 400)
    rewritten = {key: count for key, count in counts.items() if " " not in key[1]}
    assert rewritten == pytest.approx(
        {(pair, text): 80 for pair in (2, 3) for text in ("one", "two")}, abs=25
    )


def test_rewrite_with_an_original_applies_to_that_pair_only():
    row = {"image": "000000001.jpg", "caption": "one", "original": SAMPLES[1].captions[1]}
    Path("extra.json").write_text(json.dumps([row]))
    counts = read_captions_by_pair(
        {"data.extra_captions": "extra.json", "data.extra_caption_probability": 1}
    )
    assert [pair for pair, text in counts if text == "one"] == [3]


def test_rewrites_and_their_probability_are_in_the_trial_id():
    source = write_shards("a", SAMPLES)

    def get_trial_id(text, probability):
        Path("extra.csv").write_text(f"image,caption\n000000001.jpg,{text}\n")
        settings = {
            "data.extra_captions": "extra.csv",
            "data.extra_caption_probability": probability,
        }
        return plan_job(train_on=source, settings=settings).record.trial

    assert (
        len(
            {
                get_trial_id("a", 0.5),
                get_trial_id("b", 0.5),
                get_trial_id("a", 1),
                get_trial_id("a", 0),
            }
        )
        == 4
    )
    assert get_trial_id("a", 0) == plan_job(train_on=source).record.trial


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption\nother.jpg,a\n", "matches a training pair"),
        ("image,caption,original\n000000001.jpg,a,typo\n", "'typo', which is not a caption of"),
    ],
)
def test_rewrites_that_match_no_pair_are_refused(text, message):
    Path("extra.csv").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        plan_job(train_on=write_shards("a", SAMPLES), settings={"data.extra_captions": "extra.csv"})


def test_requested_column_reaches_the_batch_with_its_pair():
    source = write_table("a", SAMPLES, columns=lambda i: {"Top Colour": f"[{i}, {-i}]", "age": 3})
    settings = {"model.attribute": "Top Colour", "data.sample_count": 10}
    split, vocabulary = prepare_training_split(train_on=source, settings=settings)
    ((raw, _),) = Loader(split, vocabulary, CPU).iter_epoch(np.arange(20)[None], 0, 0)
    images = create_data_source("table", source["root"], sample_count=10).get_split("train").images
    indices = [int(image.stem[-3:]) for image in images for _ in range(2)]
    assert raw["column Top Colour"].tolist() == [[index, -index] for index in indices]


def test_only_requested_columns_are_in_the_trial_id():
    def get_trial_id(name, age, height):
        source = write_table(name, SAMPLES, columns=lambda _: {"age": age, "height": height})
        return plan_job(train_on=source, settings={"model.attribute": "age"}).record.trial

    assert get_trial_id("a", 1, 1) == get_trial_id("b", 1, 2) != get_trial_id("c", 2, 1)


@pytest.mark.parametrize(
    ("name", "message"), [("agee", "Did you mean age"), ("age", "in 2 training pairs")]
)
def test_missing_or_incomplete_column_is_refused(name, message):
    source = write_table("a", SAMPLES, columns=lambda index: {"age": "" if index == 5 else index})
    with pytest.raises(InvalidInputError, match=message):
        plan_job(train_on=source, settings={"model.attribute": name})


def write_damaged_shards(directory, damaged_count):
    """Write 1,000 distinct images, of which the first `damaged_count` are cut off."""
    image = SAMPLES[0].image
    samples = [
        SAMPLES[0]._replace(
            key=f"{n:04d}", image=(image[:300] if n < damaged_count else image) + b"%d" % n
        )
        for n in range(1000)
    ]
    return write_shards(directory, samples, 1000)


@pytest.mark.parametrize("decoded_limit", ["0", "1"])
@pytest.mark.slow
def test_one_undecodable_image_in_a_thousand_is_skipped_and_reported(
    cli, monkeypatch, decoded_limit
):
    monkeypatch.setenv("HARNESS_DECODED_GB", decoded_limit)
    settings = {"train.epochs": 1, "train.batch_size": 999}
    path = write_pixel_suite(train_on=write_damaged_shards("a", 1), settings=settings)
    assert "00000.tar/0000.jpg cannot be decoded" in cli("run", path, "--debug").err
    assert "unusable images skipped: 1 of 1,000" in Path("reports/suite/README.md").read_text()


def test_more_undecodable_images_are_refused(cli):
    path = write_pixel_suite(train_on=write_damaged_shards("a", 2))
    assert "00000.tar/0001.jpg cannot be decoded" in cli("run", path, "--debug", status=2).err


def test_test_split_skips_no_image(cli):
    write_damaged_shards("d/test", 1)
    assert "0000.jpg" in cli("data", "check", "webdataset", "--root", "d", status=2).err
