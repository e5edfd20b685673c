import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.data.image_sources import CompressedImages
from harness.data.loader import Loader
from harness.data.prepare import PreparedDataset
from harness.data.sampling import sample_epoch_batches
from harness.errors import InvalidInputError
from harness.settings import TrainSettings
from harness.utils.devices import CPU
from support.layouts import create_data_source
from support.shards import (
    generate_samples,
    plan_job,
    prepare_training_split,
    write_shards,
    write_table,
    write_tar,
)

SAMPLES = generate_samples(24)


def read_split(split="train", **options):
    return create_data_source("webdataset", **options).get_split(split)


def write_text_samples(path, texts):
    members = [
        member
        for sample, text in zip(SAMPLES, texts, strict=False)
        for member in ((f"{sample.key}.jpg", sample.image), (f"{sample.key}.txt", text))
    ]
    write_tar(path, members)


def test_img2dataset_layout_is_read_without_its_parquet_files():
    members = [
        (f"{sample.key}.{extension}", content)
        for sample in SAMPLES[:3]
        for extension, content in (
            ("jpg", sample.image),
            ("json", json.dumps({"caption": "ignored", "url": "x"})),
            ("txt", sample.captions[0]),
        )
    ]
    write_tar("d/00000.tar", members)
    Path("d/00000.parquet").write_text("not the dataset")
    Path("d/00000_stats.json").write_text("{}")
    split = read_split()
    assert split.captions == [sample.captions[0] for sample in SAMPLES[:3]]
    assert [split.images.read_bytes(i) for i in range(3)] == [s.image for s in SAMPLES[:3]]
    assert split.images[1] == Path("d/00000.tar/000000001.jpg").absolute()


def test_members_of_a_sample_may_be_apart_and_hidden_files_are_ignored():
    images = [(f"./x/{s.key}.JPG", s.image) for s in SAMPLES[:3]]
    texts = [(f"./x/{s.key}.txt", "\ufeff" + s.captions[0] + "\r\n") for s in SAMPLES[:3]]
    write_tar("d/a.tar", [("./x/._000000000.jpg", "resource fork"), *images, *texts[::-1]])
    assert read_split().captions == [sample.captions[0] for sample in SAMPLES[:3]]


def test_shards_and_loose_files_give_the_same_trial_id():
    jobs = [
        plan_job(train_on=write(name, SAMPLES))
        for write, name in ((write_shards, "a"), (write_table, "b"))
    ]
    assert jobs[0].record.trial == jobs[1].record.trial


def test_image_repeated_for_each_caption_is_one_image():
    members = [
        (f"{sample.key}_{number}.{extension}", content)
        for sample in SAMPLES
        for number, caption in enumerate(sample.captions)
        for extension, content in (("jpg", sample.image), ("txt", caption))
    ]
    write_tar("d/00000.tar", members)
    assert read_split().get_counts() == (24, 48, 24)


def test_split_comes_from_the_names_of_shards_and_directories():
    write_shards("d/train", SAMPLES[:12])
    write_shards("d/validation", SAMPLES[12:16])
    write_shards("d/other", SAMPLES[16:])
    Path("d/other/00000.tar").rename("d/other/test-00000.tar")
    assert [len(read_split(name).images) for name in ("train", "val", "test")] == [12, 4, 8]


def test_identity_and_captions_come_from_named_metadata_keys():
    members = [
        member
        for index, sample in enumerate(SAMPLES[:4])
        for member in (
            (f"{sample.key}.jpg", sample.image),
            (f"{sample.key}.txt", "alt text"),
            (f"{sample.key}.json", json.dumps({"pid": index // 2, "long": f"long {index}"})),
        )
    ]
    write_tar("d/0.tar", members)
    split = read_split(identity_column="pid", caption_column="long")
    assert (split.identities.tolist(), split.captions[3]) == ([0, 0, 1, 1], "long 3")
    with pytest.raises(InvalidInputError, match=r"sample 000000000.*Did you mean pid"):
        read_split(identity_column="pidd")


def test_multiline_text_files_need_a_setting():
    write_text_samples("d/0.tar", ["red coat\nblue bag", "tall man\nshort man"])
    with pytest.raises(InvalidInputError, match=r"data\.caption_lines"):
        read_split()
    assert len(read_split(caption_lines=True).captions) == 4
    assert read_split(caption_lines=False).captions[0] == "red coat blue bag"


def test_sample_without_a_caption_is_left_out_of_training_but_refused_in_a_test_split():
    write_text_samples("d/train.tar", ["red", " ", "blue"])
    source = create_data_source("webdataset")
    assert source.get_split("train").captions == ["red", "blue"]
    assert source.corpus.warnings == [
        "Training samples left out for lack of an image or a caption: 1."
    ]
    shutil.copy("d/train.tar", "d/test.tar")
    with pytest.raises(InvalidInputError, match=r"test\.tar, sample 000000001"):
        read_split()


def test_shard_cut_at_any_block_is_named():
    write_shards("d", SAMPLES[:12])
    path = Path("d/00001.tar")
    content = path.read_bytes()
    for size in [*range(0, len(content.rstrip(b"\0")), 256)]:
        path.write_bytes(content[:size])
        with pytest.raises(InvalidInputError, match=r"00001\.tar"):
            read_split()


def test_compressed_shard_is_refused_with_a_remedy():
    write_shards("d", SAMPLES[:2])
    path = Path("d/00000.tar")
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(InvalidInputError, match="Decompress it"):
        read_split()


@pytest.mark.parametrize("thread_count", [1, 3])
def test_compressed_images_give_the_batches_of_the_decoded_cache(monkeypatch, thread_count):
    sources = [write_shards("a", SAMPLES[:14]), write_table("b", SAMPLES[14:])]

    def read_epoch():
        split, vocabulary = prepare_training_split(train_on=sources)
        batches = sample_epoch_batches(split.caption_identities, TrainSettings(batch_size=5), 0, 0)
        return split, [raw for raw, _ in Loader(split, vocabulary, CPU).iter_epoch(batches, 0, 0)]

    decoded_split, expected = read_epoch()
    monkeypatch.setenv("HARNESS_DECODED_GB", "0")
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    compressed_split, actual = read_epoch()
    assert {type(part) for part in decoded_split.images.parts} == {np.memmap}
    assert {type(part) for part in compressed_split.images.parts} == {CompressedImages}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_image_that_changes_during_training_is_detected(monkeypatch):
    monkeypatch.setenv("HARNESS_DECODED_GB", "0")
    split, _ = prepare_training_split(train_on=write_table("a", SAMPLES))
    Path("a/train-000000003.jpg").write_bytes(SAMPLES[4].image)
    with pytest.raises(InvalidInputError, match=r"000000003\.jpg no longer matches"):
        split.images[np.array([3])]


def test_node_generates_images_that_exist_only_in_the_drivers_cache(monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", "driver")
    job = plan_job()
    expected = PreparedDataset(job.data, job.get_needs()).splits["train"].images[:]
    shutil.copytree("driver/images", "node/images")
    shutil.rmtree("driver/generated")
    monkeypatch.setenv("HARNESS_CACHE", "node")
    assert np.array_equal(
        PreparedDataset(job.data, job.get_needs()).splits["train"].images, expected
    )
