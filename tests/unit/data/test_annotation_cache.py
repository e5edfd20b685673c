"""Unchanged annotations are served from the cache, and any dataset change invalidates it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.data import annotation_cache
from harness.data.adapters import pedes
from harness.data.adapters.pedes import CuhkPedes
from harness.data.adapters.table import TableDataset
from harness.data.source import DataSource
from harness.data.validation import check_dataset
from harness.utils.cache import get_cache_root
from support import layouts, suites, tables


@pytest.fixture(autouse=True)
def cache_new_files(monkeypatch):
    monkeypatch.setattr(annotation_cache, "_CLOCK_TICK_SECONDS", 0)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "people"
    (root / "imgs").mkdir(parents=True)
    entries = []
    for number in range(8):
        Image.new("RGB", (4, 8), (number, 0, 0)).save(root / f"imgs/{number}.bmp")
        entry = {"split": "train" if number < 4 else "test", "id": number}
        entries.append(entry | {"file_path": f"{number}.bmp", "captions": [f"coat {number}"]})
    (root / "reid_raw.json").write_text(json.dumps(entries))
    return root


def inspect_dataset(root, dataset=None):
    source = DataSource(dataset or CuhkPedes(), root)
    return source.pin_splits(source.split_names).splits, check_dataset(source, source.split_names)


def replace_bytes(path, old, new):
    """Replace `old` with `new` in `path`, preserving its size and modification time."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_plan_and_check_use_cache_for_unchanged_annotations(root, monkeypatch):
    datasets = [{"name": "cuhk-pedes", "root": str(root)}]
    suite = suites.write_suite(model="irra", datasets=datasets, settings={"train.batch_size": 4})
    records = [trial.record for trial in suites.plan_suite(suite).trials]
    expected = inspect_dataset(root)
    monkeypatch.delattr(pedes, "read_annotation_table")
    assert inspect_dataset(root) == expected
    assert [(t.record.trial, t.record.saw) for t in suites.plan_suite(suite).trials] == [
        (record.trial, record.saw) for record in records
    ]


def test_score_uses_cache_for_unchanged_annotations(cli, root, monkeypatch):
    images, captions, _ = DataSource(CuhkPedes(), root).get_split("test").get_counts()
    np.save("scores.npy", np.random.default_rng(0).random((captions, images)))
    command = ("score", "cuhk-pedes", "--root", root, "--scores", "scores.npy")
    first = cli(*command)
    monkeypatch.delattr(pedes, "read_annotation_table")
    second = cli(*command)
    assert second.out == first.out and "the official release has" in second.err


def test_edited_caption_invalidates_cache(root):
    before, _ = inspect_dataset(root)
    replace_bytes(root / "reid_raw.json", b"coat 7", b"coat 6")
    after, findings = inspect_dataset(root)
    assert after["train"] == before["train"]
    assert after["test"].annotations != before["test"].annotations
    assert "Captions given to more than one identity in test: 1." in findings.warnings


def test_edited_or_removed_image_invalidates_cache(root):
    before, _ = inspect_dataset(root)
    replace_bytes(root / "imgs/7.bmp", b"BM", b"XX")
    (root / "imgs/0.bmp").unlink()
    after, findings = inspect_dataset(root)
    assert all(after[name].images != before[name].images for name in before)
    assert ["0.bmp is missing" in fault for fault in findings.faults] == [True, False]


def test_renamed_image_directory_is_resolved(root):
    before = inspect_dataset(root)
    (root / "imgs").rename(root / "Imgs")
    assert inspect_dataset(root) == before


def test_changed_settings_or_noise_file_invalidate_cache(root):
    noise_index_path = root.with_name("order.npy")
    digests = {
        inspect_dataset(root)[0]["train"],
        inspect_dataset(root, CuhkPedes(train_share=0.5))[0]["train"],
    }
    for rows in ([1, 0, 2, 3], [0, 1, 3, 2]):
        np.save(noise_index_path, rows)
        digests.add(inspect_dataset(root, CuhkPedes(noise_index=str(noise_index_path)))[0]["train"])
    assert len(digests) == 4


def test_custom_reader_and_recently_written_file_are_not_cached(root, monkeypatch):
    class CustomDataset(CuhkPedes):
        def read(self, root):
            return super().read(Path((root / "link.txt").read_text()))

    assert annotation_cache.AnnotationCache(CuhkPedes(), root).key
    assert annotation_cache.AnnotationCache(CustomDataset(), root).key is None
    monkeypatch.setattr(annotation_cache, "_CLOCK_TICK_SECONDS", 3600)
    assert annotation_cache.AnnotationCache(CuhkPedes(), root).key is None


def assert_second_read_is_cached(name, root, monkeypatch, **options):
    """Assert that the dataset `name` gives the results of an uncached read, without parsing."""

    def inspect_source():
        source = layouts.create_data_source(name, root, **options)
        return inspect_dataset(source.root, source.dataset)

    with monkeypatch.context() as patch:
        patch.setattr(annotation_cache, "_CLOCK_TICK_SECONDS", 3600)
        expected = inspect_source()
    assert inspect_source() == expected
    monkeypatch.setattr(annotation_cache.AnnotationCache, "_parse_corpus", None)
    assert inspect_source() == expected


@pytest.mark.parametrize("layout", [*tables.WITH_SPLITS, *tables.WITHOUT_SPLITS])
def test_table_of_each_layout_is_parsed_once(layout, monkeypatch):
    root = (tables.WITH_SPLITS | tables.WITHOUT_SPLITS)[layout](Path("d"), tables.generate_splits())
    assert_second_read_is_cached("table", root, monkeypatch)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("flickr30k", layouts.write_karpathy),
        ("coco", lambda root: layouts.write_karpathy(root, "coco")),
        ("flickr8k", layouts.write_flickr8k),
        ("coco-precomp", layouts.write_precomputed_layout),
    ],
)
def test_benchmark_is_parsed_once_and_again_after_edit_of_any_file(name, write, monkeypatch):
    root = write("d")
    keys = [layouts.create_data_source(name)._cache.key]
    for path in filter(Path.is_file, root.iterdir()):
        content = path.read_bytes()
        path.rename("previous")  # a new inode, since the clock may not have advanced
        path.write_bytes(content)
        keys.append(layouts.create_data_source(name)._cache.key)
    assert len(set(keys)) == len(keys) > 1
    assert_second_read_is_cached(name, root, monkeypatch)


def read_table(root):
    return DataSource(TableDataset(test_share=1), Path(root).absolute()).corpus


def test_cached_table_follows_images_that_arrive_or_move():
    table = tables.write_kaggle_flickr8k(Path("data/d"), tables.generate_splits())
    Path("data/d/Images").rename("archive")
    assert not read_table(table).splits["test"].images[0].exists()
    location = Path("archive")
    for directory in ("data/d/photos", "data/d/other/photos"):
        Path(directory).parent.mkdir(exist_ok=True)
        location = location.rename(directory)
        assert read_table(table).splits["test"].images[0].parent == location.absolute()


def test_cached_table_takes_split_from_new_sibling_directory():
    table = tables.write_json_list(Path("d/val"), tables.generate_splits())

    def list_splits():
        return DataSource(TableDataset(), table.absolute()).split_names

    assert "train" in list_splits()
    shutil.copytree("d/val", "d/test")
    assert list_splits() == ["val"]


def test_cached_parquet_table_unpacks_deleted_images_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    root = tables.write_parquet_shards(Path("d"), tables.generate_splits())
    expected = read_table(root).splits["test"].images[0].read_bytes()
    shutil.rmtree(get_cache_root() / "unpacked")
    assert read_table(root).splits["test"].images[0].read_bytes() == expected
