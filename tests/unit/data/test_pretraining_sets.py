import json
from pathlib import Path

import pytest

from harness.errors import InvalidInputError, MissingDataError
from support.layouts import create_data_source


def write_json(path, content, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding)


def read_pairs(name, **options):
    split = create_data_source(name, **options).get_split("train")
    root = Path("d").absolute()
    return [
        (split.images[image].relative_to(root).as_posix(), int(split.identities[image]), caption)
        for image, caption in zip(split.caption_images, split.captions, strict=True)
    ]


SYNTH_RECORDS = [
    {
        "id": 7,
        "file_path": f"Part1/7/{n}.jpg",
        "captions": [f"café {n}"],
        "prompt_caption": ["prompt"],
    }
    for n in (1, 2)
]


@pytest.mark.parametrize("name", ["synthpedes_dataset.json", "synthpedes-dataset.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_synth_pedes_groups_images_by_identity(name, encoding):
    write_json(f"d/{name}", SYNTH_RECORDS, encoding)
    assert read_pairs("synth-pedes") == [
        ("Part1/7/1.jpg", 0, "café 1"),
        ("Part1/7/2.jpg", 0, "café 2"),
    ]
    assert len(read_pairs("synth-pedes", prompt_captions=True)) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(SYNTH_RECORDS)[:-30], "not valid JSON"),
        ("{}", "must contain a list"),
        ("[]", "has no captions"),
        ('[{"id": 1, "captions": ["a"]}]', "entry 1: file_path is missing"),
        ('[{"id": 1, "file_path": "../x.jpg", "captions": ["a"]}]', "leaves"),
    ],
)
def test_invalid_annotations_are_refused_with_their_location(text, message):
    write_json("d/synthpedes_dataset.json", None)
    Path("d/synthpedes_dataset.json").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        read_pairs("synth-pedes")


@pytest.mark.parametrize("directory", ["gene_crop/c_g_a_0", "c_g_a_0"])
def test_mals_finds_its_groups_and_provides_attributes(directory):
    Path("d", directory).mkdir(parents=True)
    for group, label in (("c_g_a_10", [1, -1]), ("c_g_a_2", [0, 1])):
        record = {"image": f"gene_crop/c_g_a_0/{group}.jpg", "caption": group, "label": label}
        write_json(f"d/gene_attrs/g_{group}_attrs.json", [record])
    assert read_pairs("mals") == [
        (f"{directory}/c_g_a_2.jpg", 0, "c_g_a_2"),
        (f"{directory}/c_g_a_10.jpg", 1, "c_g_a_10"),
    ]
    assert create_data_source("mals").get_column("label").tolist() == [[0, 1], [1, -1]]


def test_luperson_mllm_joins_on_base_names_and_replaces_failed_captions():
    write_json("d/caption/Ts-qwen.json", {"/x/a.jpg": "static a", "/x/b.jpg": "<box>"})
    write_json("d/caption/Ts-shikra.json", {"/y/a.jpg": "[age description]"})
    write_json("d/caption/Td-qwen.json", {"z/b.jpg": "dynamic b"})
    write_json("d/caption/Td-shikra.json", {})
    directory = "LUPerson_images/LUPerson-MLLM"
    assert read_pairs("luperson-mllm") == [
        (f"{directory}/a.jpg", 0, "static a"),
        (f"{directory}/b.jpg", 1, "dynamic b"),
        (f"{directory}/a.jpg", 0, "static a"),
    ]
    assert create_data_source("luperson-mllm").corpus.warnings == [
        "Captions left out as empty or failed: 1."
    ]


def test_webperson_gives_each_image_two_captions():
    write_json("d/100w.json", [{"0/a.jpg": {"caption1": "red/n coat", "caption2": "a man"}}])
    assert read_pairs("webperson") == [
        ("images/0/a.jpg", 0, "red coat"),
        ("images/0/a.jpg", 0, "a man"),
    ]


@pytest.mark.parametrize(
    "name", ["synth-pedes", "mals", "luperson-mllm", "webperson", "webdataset"]
)
def test_missing_dataset_says_how_to_obtain_it(name):
    with pytest.raises(MissingDataError, match=f"{name} is missing"):
        read_pairs(name)
