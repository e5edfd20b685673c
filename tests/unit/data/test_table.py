"""User-provided tables: every layout gives the same data, and malformed input raises an error."""

import csv
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.errors import InvalidInputError
from support import suites, tables
from support.layouts import create_data_source

hypothesis_settings = settings(
    max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

CLEAN_CSV = (
    'image,caption,identity,split\na/1.png,"Red, long coat",7,train\n'
    "a/2.png,A café,7,train\na/3.png,42,8,test\n"
)
ROWS = [
    {"image": "a/1.png", "caption": "Red, long coat", "identity": 7, "split": "train"},
    {"image": "a/2.png", "caption": "A café", "identity": 7, "split": "train"},
    {"image": "a/3.png", "caption": "42", "identity": 8, "split": "test"},
]


def load_table(name, text=None, **options):
    if text is not None:
        Path(name).write_text(text, newline="")
    splits = create_data_source("table", name, **options).corpus.splits
    return {
        k: (v.images, v.captions, v.identities.tolist(), v.caption_images.tolist())
        for k, v in splits.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", ";").replace('"Red; long coat"', "Red, long coat"),
        CLEAN_CSV.replace(",", "\t").replace('"Red\t long coat"', "Red, long coat"),
        "My captions, 2026\n\n"
        + CLEAN_CSV.replace("image,caption", " Image, CAPTION ")
        + ",,,\n\n",
        CLEAN_CSV.replace("Red, long", "Red,\nlong")
        .replace("a/", "a\\")
        .replace(",7,", ',"7.0",', 1),
        CLEAN_CSV.replace("\n", ",\n").replace("train", "Train"),
    ],
    ids=[
        "bom-crlf",
        "semicolons",
        "tabs",
        "title-and-blanks",
        "newline-backslash",
        "trailing-comma",
    ],
)
def test_table_formatting_does_not_change_data(text):
    assert load_table("saved.csv", text) == load_table("clean.csv", CLEAN_CSV)


def test_parquet_and_jsonl_tables_match_csv():
    pl.DataFrame(ROWS).write_parquet("t.parquet")
    lines = "\n\n".join(map(json.dumps, ROWS))
    assert (
        load_table("t.parquet")
        == load_table("t.jsonl", lines)
        == load_table("clean.csv", CLEAN_CSV)
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (CLEAN_CSV.replace('"', ""), "line 2: 5 cells under 4 columns"),
        (CLEAN_CSV.replace("A café", ""), "line 3: a caption is empty"),
        (CLEAN_CSV.replace("A café", '"A café'), "line 3: unexpected end of data"),
        (CLEAN_CSV.replace(",8,", ",,"), "line 4: no identity"),
        (CLEAN_CSV.replace(",8,", ",#N/A,"), "line 4: no identity"),
        (CLEAN_CSV.replace(",test", ","), "line 4: no split"),
        (
            CLEAN_CSV.replace("A café", '"A café').replace("42", '42"'),
            "line 3: .* closes on line 4",
        ),
        (CLEAN_CSV.replace("A café", "\"['A', nan]\""), "line 3: .* not a valid list"),
        (CLEAN_CSV.replace("identity", "Caption"), "line 1: the column caption appears twice"),
        (CLEAN_CSV.replace("a/2.png", "https://example.com/2.png"), "line 3: .* Download"),
        (CLEAN_CSV.replace("a/2.png", "../2.png"), "line 3: .* leaves .* data.images"),
        (CLEAN_CSV.replace("caption,identity", "title,text"), "text and title could each be"),
        (CLEAN_CSV.replace("split", "set"), "Add `data.split_column: set`"),
        (CLEAN_CSV.replace("test", "tset"), "line 4: unknown split 'tset'"),
        (
            CLEAN_CSV.replace("a/2.png,A café,7", "a/1.png,A café,9"),
            "line 3: a/1.png was given another identity",
        ),
        (CLEAN_CSV.replace("caption", "words"), "names the columns image and caption"),
    ],
)
def test_malformed_table_raises_error_with_cause(text, problem):
    with pytest.raises(InvalidInputError, match=problem):
        load_table("t.csv", text)


def get_pairs(split):
    image_paths = [split.images[image] for image in split.caption_images]
    return [
        (image.read_bytes(), text) for image, text in zip(image_paths, split.captions, strict=True)
    ]


@pytest.mark.parametrize("name", [*tables.WITH_SPLITS, *tables.WITHOUT_SPLITS])
def test_each_layout_gives_the_same_pairs_in_the_same_order(name):
    expected = tables.generate_splits()
    if name in tables.WITH_SPLITS:
        data_source = create_data_source("table", tables.WITH_SPLITS[name](Path("d"), expected))
    else:
        data_source = create_data_source(
            "table", tables.WITHOUT_SPLITS[name](Path("d"), expected), test_share=1
        )
        expected = {"test": [pair for pairs in expected.values() for pair in pairs]}
    assert list(data_source.corpus.splits) == list(expected)
    for split, pairs in expected.items():
        assert data_source.get_split(split).get_counts() == (len(pairs), 5 * len(pairs), len(pairs))
        assert get_pairs(data_source.get_split(split)) == [
            (image.read_bytes(), caption) for image, captions in pairs for caption in captions
        ]


@hypothesis_settings
@given(
    st.lists(st.text("ab '\",;|\\[]\né😀", min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from([repr, json.dumps, lambda captions: str(np.array(captions, object))]),
    st.sampled_from(",;\t|"),
)
def test_caption_list_in_cell_round_trips(captions, serialize, delimiter):
    with Path("test.csv").open("w", newline="") as file:
        rows = [("image", "caption"), ("a.png", serialize(captions)), ("b.png", "next")]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert load_table("test.csv")["test"][1] == [
        *(" ".join(text.split()) for text in captions),
        "next",
    ]


def test_unclosed_quotation_mark_does_not_merge_rows():
    captions = ['"Open late sign', "a grey cat", 'a ruler marked 12"', '"Stop" sign']
    rows = "".join(f"{n}.png\ttest\t{caption}\n" for n, caption in enumerate(captions))
    assert load_table("t.tsv", "image\tsplit\tcaption\n" + rows)["test"][1] == captions
    quoted = 'image\tcaption\na.png\t"two\nlines, ""quoted"""\n'
    assert load_table("test.tsv", quoted)["test"][1] == ['two lines, "quoted"']


def test_token_file_keeps_literal_quotes_and_strips_spreadsheet_quoting():
    text = 'a.png#0\t" Open late "\r\n"a.png#1"\t"a 12"" ruler, bent"\r\n'
    assert load_table("test.token", text)["test"][1] == ['" Open late "', 'a 12" ruler, bent']


def make_person_csv(column):
    rows = "".join(f"{n}.png,view {n},{n // 2},test,{n % 2}\n" for n in range(6))
    return f"image,caption,{column},split,camera\n{rows}"


@pytest.mark.parametrize("column", ["person_id", "image_id", "id", "PID", "Person ID", "label"])
def test_identity_column_is_never_inferred(column):
    line = f"data.identity_column: {column.lower().replace(' ', '_')}"
    with pytest.raises(
        InvalidInputError, match=f"line 3: .*`{line}`.*`data.identity_column: none`"
    ):
        load_table("t.csv", make_person_csv(column))
    assert load_table("t.csv", identity_column=column)["test"][2] == [0, 0, 1, 1, 2, 2]
    assert load_table("t.csv", identity_column="none")["test"][2] == list(range(6))


def test_person_search_needs_identities():
    with pytest.raises(
        InvalidInputError, match=r"person_search is on.*Ignored columns: who, camera"
    ):
        load_table("t.csv", make_person_csv("who"), person_search=True)
    assert load_table("t.csv", person_search=True, identity_column="who")["test"][2][-1] == 2
    with pytest.raises(InvalidInputError, match=r"identity_column is whom.*Did you mean who"):
        load_table("t.csv", identity_column="whom")


def test_image_and_caption_id_columns_are_ignored_with_warning(cli):
    rows = "".join(f"00.png,a{n},0,{n}\n01.png,b{n},1,{n}\n" for n in range(3))
    Path("test.csv").write_text("image,caption,image_id,rater_id\n" + rows)
    tables.generate_splits()
    report = cli("data", "check", "table", "--root", "test.csv", "--json").json
    assert report["splits"] == {"test": {"images": 2, "captions": 6, "identities": 2}}
    assert report["warnings"] == ["Columns passed over: image_id, rater_id."]


def test_suite_configures_columns_and_image_directory():
    Path("lists").mkdir()
    Path("photos").mkdir()
    Path("lists/t.csv").write_text("Foto;Wort;id;Teil\na.png;x;1;test\nb.png;y;1;test\n")
    Path("s.yaml").write_text(
        "model: clip-zero-shot\ndatasets: [{name: table, root: lists/t.csv}]\nsettings:\n  data:\n"
        "    {image_column: foto, caption_column: Wort, identity_column: none, split_column: teil,"
        " images: photos}\n"
    )
    split = suites.plan_suite(Path("s.yaml")).trials[0].job.data.open_source().get_split("test")
    assert split.images == [Path("photos", name).absolute() for name in ("a.png", "b.png")]
    assert split.get_counts() == (2, 2, 2)


def test_ambiguous_image_directory_is_rejected():
    splits = tables.generate_splits()
    path = tables.write_kaggle_flickr8k(Path("d"), splits)
    tables._copy_images(splits, Path("d/blurred"))
    with pytest.raises(InvalidInputError, match=r"several directories. Name one with data.images"):
        load_table(path)
    assert load_table(path, images="blurred", test_share=1)["test"][0][0].parent.name == "blurred"


def test_external_path_into_image_directory_is_accepted():
    Path("real").mkdir()
    Path("link").symlink_to("real")
    text = f"filepath,title\n{Path('link/a.png').absolute()},x\n../real/a.png,y\n"
    images, captions, *_ = load_table("test.csv", text, images="real")["test"]
    assert images == [Path("real/a.png").absolute()]
    assert captions == ["x", "y"]


def test_unrelated_or_incomplete_files_are_rejected_or_reported():
    root = tables.write_albef(Path("d"), tables.generate_splits()) / "annotations"
    (root / "notes.json").write_text("{}")
    assert "Files passed over: notes.json." in create_data_source("table", root).corpus.warnings
    (root / "coco_test.json").write_text("[]")
    with pytest.raises(
        InvalidInputError, match=r"several tables(?s:.*)coco_test.json\n  flickr30k_test"
    ):
        load_table(root)
    root = tables.write_parquet_shards(Path("e"), tables.generate_splits())
    (root / "data/test-00001-of-00002.parquet").unlink()
    with pytest.raises(InvalidInputError, match="one of 2 shards, but only 1 were found"):
        load_table(root)


def test_cocos_images_and_captions_each_keep_their_order():
    images = [{"id": 5, "file_name": "a.png"}, {"id": 3, "file_name": "b.png"}]
    annotations = [
        {"image_id": image_id, "caption": f"c{n}"} for n, image_id in enumerate((3, 5, 3))
    ]
    content = json.dumps({"images": images, "annotations": annotations})
    paths, captions, _, caption_images = load_table("captions_val2017.json", content)["val"]
    assert [path.name for path in paths] == ["a.png", "b.png"]
    assert (captions, caption_images) == (["c0", "c1", "c2"], [1, 0, 1])
    with pytest.raises(InvalidInputError, match=r"no test split, only: val.*data.test_share=1"):
        create_data_source("table", "captions_val2017.json").get_split("test")
    assert list(load_table("captions_val2017.json", test_share=1)) == ["test"]
    with pytest.raises(InvalidInputError, match="annotation 2: no image has the id 6"):
        load_table("t.json", content.replace('"image_id": 5', '"image_id": 6'))


def get_split_assignments(rows, header):
    splits = load_table("t.csv", "".join([header, *rows]))
    return {path.name: name for name, split in splits.items() for path in split[0]}


@hypothesis_settings
@given(st.randoms(use_true_random=False), st.booleans())
def test_split_assignment_is_stable_when_rows_are_reordered_added_or_removed(random, has_identity):
    header = f"image,caption,{'identity' if has_identity else 'note'}\n"
    rows = [f"{n}.png,c{n},p{n // 2}\n" for n in range(60)]
    before = get_split_assignments(rows, header)
    after = get_split_assignments([*random.sample(rows, 40), "new.png,c,new\n"], header)
    del after["new.png"]
    assert after.items() <= before.items()
    assert not has_identity or all(
        before[f"{n}.png"] == before[f"{n + 1}.png"] for n in range(0, 60, 2)
    )


def test_split_fractions_are_met_and_independent_of_table_path():
    rows = [f"{n}.png,c\n" for n in range(2000)]
    assignments = get_split_assignments(rows, "image,caption\n")
    fractions = [list(assignments.values()).count(name) / 2000 for name in ("train", "val", "test")]
    assert fractions == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    Path("moved").mkdir()
    moved = load_table(Path("t.csv").rename("moved/t.csv"))
    assert {assignments[path.name] for path in moved["test"][0]} == {"test"}
