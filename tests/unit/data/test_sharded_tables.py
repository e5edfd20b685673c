import json
from pathlib import Path
from random import Random

import pytest

from harness.errors import InvalidInputError
from support.layouts import create_data_source


def write_rows(path, names, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = (
        {"image": f"{name}.png", "caption": f"about {name}"} | {k: v[i] for k, v in columns.items()}
        for i, name in enumerate(names)
    )
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def count_images(root="d", **options):
    source = create_data_source("table", root, **options)
    return {name: len(split.images) for name, split in source.corpus.splits.items()}


def write_split_directories():
    for number in range(11):
        write_rows(f"d/annotation/train/attr_{number}.json", [f"train/{number}/{n}" for n in "ab"])
    write_rows("d/annotation/test/attr.json", [f"test/{n}" for n in range(30)])


@pytest.mark.parametrize("root", ["d", "d/annotation"])
def test_split_directories_with_numbered_shards_are_read(root):
    write_split_directories()
    assert count_images(root, images=str(Path("d").absolute())) == {"train": 22, "test": 30}
    assert create_data_source("table", root).get_split("train").captions[4] == "about train/2/a"


def test_file_in_a_split_directory_keeps_its_split():
    write_split_directories()
    assert count_images("d/annotation/test/attr.json") == {"test": 30}


def test_directory_named_like_a_split_gives_no_split_on_its_own():
    write_rows("dev/pairs.jsonl", range(100))
    assert count_images("dev/pairs.jsonl").keys() == {"train", "val", "test"}


def test_gap_in_numbered_shards_is_refused():
    write_split_directories()
    Path("d/annotation/train/attr_4.json").unlink()
    with pytest.raises(InvalidInputError, match="lack the number 4"):
        count_images()


def test_files_numbered_by_year_are_not_shards():
    for year in (2023, 2024):
        write_rows(f"d/pairs_{year}.jsonl", [year])
    with pytest.raises(InvalidInputError, match="several tables"):
        count_images()


def test_file_of_a_fourth_split_is_left_out_with_a_note():
    for name, count in (("train", 5), ("dev", 3), ("test", 2), ("qual_dev", 1)):
        write_rows(f"d/{name}.jsonlines", [f"{name}{n}" for n in range(count)])
    assert count_images() == {"train": 5, "val": 3, "test": 2}
    assert "Files passed over: qual_dev.jsonlines." in create_data_source("table").corpus.warnings


def test_rows_of_a_fourth_split_are_left_out_with_a_note():
    write_rows("d/pairs.jsonl", range(4), split=["train", "test", "qual_dev", "qual_dev"])
    assert count_images() == {"train": 1, "test": 1}
    assert create_data_source("table").corpus.warnings == [
        "The split qual_dev of pairs.jsonl is left out: 2 rows."
    ]


@pytest.mark.parametrize("name", ["tset", "trian", "tests", "vall"])
def test_misspelt_split_is_refused(name):
    write_rows("d/pairs.jsonl", range(2), split=["train", name])
    with pytest.raises(InvalidInputError, match="unknown split"):
        count_images()


def write_identity_shards(identities_by_shard):
    for number, identities in enumerate(identities_by_shard):
        names = [f"{number}-{row}" for row in range(len(identities))]
        splits = ["train"] * len(names)
        write_rows(f"d/part-{number}.jsonl", names, identity=identities, split=splits)


def count_identities(**options):
    return create_data_source("table", **options).get_split("train").get_counts()[2]


def test_shards_that_each_count_identities_from_zero_need_a_setting():
    write_identity_shards([range(200), range(120)])
    with pytest.raises(
        InvalidInputError, match=r"120 of the same identities.*data\.shard_identities"
    ):
        count_identities()
    assert count_identities(shard_identities="separate") == 320
    assert count_identities(shard_identities="shared") == 200


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_shards_cut_from_one_table_share_identities(is_shuffled):
    identities = [row // 4 for row in range(200)]
    if is_shuffled:
        Random(0).shuffle(identities)
    write_identity_shards([identities[:102], identities[102:]])
    assert count_identities() == 50
