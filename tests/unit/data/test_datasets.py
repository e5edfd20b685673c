import json
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from harness.data.adapters.pedes import UFine6926
from harness.data.images import load_pixels, open_image
from harness.data.source import DataSource
from harness.errors import InvalidInputError, MissingDataError
from harness.model.spec import Pixels
from support import layouts, suites
from support.layouts import create_data_source


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        (
            "cuhk-pedes",
            layouts.write_person_search,
            dict.fromkeys(("train", "val", "test"), (8, 16, 4)),
        ),
        ("icfg-pedes", layouts.write_person_search, dict.fromkeys(("train", "test"), (8, 8, 4))),
        (
            "rstpreid",
            layouts.write_person_search,
            dict.fromkeys(("train", "val", "test"), (8, 16, 4)),
        ),
        ("flickr30k", layouts.write_karpathy, dict.fromkeys(("train", "val", "test"), (5, 25, 5))),
        (
            "coco",
            layouts.write_karpathy,
            {"train": (10, 50, 10), "val": (5, 25, 5), "test": (5, 25, 5)},
        ),
        (
            "flickr8k",
            lambda root, _: layouts.write_flickr8k(root),
            dict.fromkeys(("train", "val", "test"), (4, 20, 4)),
        ),
        (
            "f30k-precomp",
            lambda root, _: layouts.write_precomputed_layout(root),
            dict.fromkeys(("train", "val", "test"), (4, 20, 4)),
        ),
    ],
)
def test_native_layouts_load_with_expected_counts(cli, name, make, expected):
    make("d", name)
    report = cli("data", "check", name, "--root", "d", "--json").json
    assert {split: tuple(counts.values()) for split, counts in report["splits"].items()} == expected
    assert any("the official release has" in warning for warning in report["warnings"])


def test_flickr8k_split_is_in_the_order_of_its_list():
    layouts.write_flickr8k("d")
    assert [path.name for path in create_data_source("flickr8k").get_split("test").images] == [
        "11.jpg",
        "10.jpg",
        "9.jpg",
        "8.jpg",
    ]


def test_annotation_formatting_does_not_change_fingerprint():
    layouts.write_person_search("d", "rstpreid")
    expected = create_data_source("rstpreid").get_fingerprint("test")
    entries = [
        {
            "ID": str(entry["id"]),
            "File_Path": entry["img_path"].replace("/", "\\"),
            "Split": entry["split"].upper(),
            "captions": f" {caption.replace(' ', chr(10), 1)}",
        }
        for entry in json.loads(Path("d/data_captions.json").read_text())
        for caption in entry["captions"]
    ]
    Path("d/data_captions.json").unlink()
    Path("d/Data_Captions.json").write_text(
        json.dumps(entries, indent=1), "utf-8-sig", newline="\r\n"
    )
    assert create_data_source("rstpreid").get_fingerprint("test") == expected


def test_features_load_with_one_row_per_image_or_per_caption():
    per_image, per_caption = (
        create_data_source("f30k-precomp", layouts.write_precomputed_layout(f"d{n}", repeat=n))
        for n in (1, 5)
    )
    assert (
        per_image.get_split("test").get_counts()
        == per_caption.get_split("test").get_counts()
        == (4, 20, 4)
    )
    assert per_image.get_fingerprint("test") == per_caption.get_fingerprint("test")
    features = per_caption.get_split("test").images
    assert isinstance(features.open(), np.memmap)
    np.testing.assert_array_equal(features.open()[features.rows], np.load("d1/test_ims.npy"))
    np.save("d1/test_ims.npy", np.zeros((7, 8, 64)))
    with pytest.raises(InvalidInputError, match=r"20 captions and test_ims.npy has 7 rows"):
        create_data_source("f30k-precomp", "d1").get_split("test")


def load_features(rows, caption_count):
    np.save("test_ims.npy", np.array(rows, np.float32)[:, None, None].repeat(2, axis=2))
    Path("test_caps.txt").write_text("".join(f"caption {n}\n" for n in range(caption_count)))
    split = create_data_source("f30k-precomp", ".").get_split("test")
    return split.images.open()[split.images.rows, 0, 0].tolist(), split.caption_images.tolist()


def test_feature_rows_are_merged_only_where_they_repeat():
    assert load_features(range(10), 10) == (list(range(10)), list(range(10)))
    assert load_features([7, 8, 9], 6) == ([7, 8, 9], [0, 0, 1, 1, 2, 2])
    assert load_features([7, 8, 8, 8, 9, 7], 6) == ([7, 8, 9], [0, 1, 1, 1, 2, 0])
    duplicates_in_fives = np.repeat([7, 7, 8, 9], 5)
    assert load_features(duplicates_in_fives, 20)[0] == [7, 7, 8, 9]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20))
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_every_caption_maps_to_its_feature_row(rows):
    images, caption_images = load_features(rows, len(rows))
    assert [images[image_index] for image_index in caption_images] == rows


def test_captions_without_features_must_be_five_per_image():
    Path("test_caps.txt").write_text("a\n" * 7)
    with pytest.raises(InvalidInputError, match=r"7 captions.*Put test_ims.npy beside it"):
        create_data_source("f30k-precomp", ".").get_split("test")


def convert_to_kaggle_layout(root, name, header, row):
    tokens = Path(root, "Flickr8k.token.txt")
    rows = [re.split("[#\t]", line) for line in tokens.read_text().splitlines()[1:]]
    Path(root, name).write_text("\n".join([header, *(row.format(*cells) for cells in rows)]))
    tokens.unlink()


def test_kaggles_flickr8k_needs_the_lists_or_karpathys_file():
    root = layouts.write_flickr8k("d")
    official, test = (
        create_data_source("flickr8k").get_fingerprint("test"),
        create_data_source("flickr8k").get_split("test"),
    )
    (root / "Flicker8k_Dataset").rename(root / "Images")
    convert_to_kaggle_layout(root, "captions.txt", "image,caption", '{0},"{2}"')
    assert create_data_source("flickr8k").get_fingerprint("test") == official
    for path in root.glob("Flickr_8k.*"):
        path.unlink()
    with pytest.raises(
        MissingDataError, match=r"Flickr_8k.testImages.txt or Karpathy's dataset_flickr8k"
    ):
        create_data_source("flickr8k").get_split("test")
    sentences = [{"raw": caption} for caption in test.captions]
    images = [
        {"filename": path.name, "split": "test", "sentences": sentences[5 * n : 5 * n + 5]}
        for n, path in enumerate(test.images)
    ]
    (root / "dataset_flickr8k.json").write_text(json.dumps({"images": images}))
    assert create_data_source("flickr8k").get_fingerprint("test") == official


def test_kaggles_flickr30k_needs_lists_or_karpathys_file():
    root = layouts.write_flickr8k("d/flickr30k_images")
    official = create_data_source("flickr8k", root).get_fingerprint("test")
    (root / "Flicker8k_Dataset").rename(root / "flickr30k_images")
    convert_to_kaggle_layout(
        root, "results.csv", "image_name| comment_number| comment", "{0}| {1}| {2}"
    )
    with pytest.raises(MissingDataError, match=r"results.csv does not say.*dataset_flickr30k.json"):
        create_data_source("flickr30k").get_split("test")
    Path("d/test.txt").write_text("11\n10\n9\n8\n")
    assert create_data_source("flickr30k").get_fingerprint("test") == official
    assert "this copy's own" in create_data_source("flickr30k").corpus.warnings[-1]
    image = {"filename": "3.jpg", "split": "test", "sentences": [{"raw": "A coat"}]}
    Path("d/dataset_flickr30k.json").write_text(json.dumps({"images": [image]}))
    assert create_data_source("flickr30k").get_split("test").images == [
        root.absolute() / "flickr30k_images/3.jpg"
    ]


@pytest.mark.parametrize("files", [("all.json", "all.json"), ("train.json", "test.json")])
def test_ufine_loads_from_single_file_or_one_file_per_split(files):
    root = layouts.write_person_search("d", "icfg-pedes")
    expected = create_data_source("icfg-pedes").pin_splits(["train", "test"]).splits
    contents = {file: [] for file in files}
    for entry in json.loads((root / "ICFG-PEDES.json").read_text()):
        moved = entry | {"file_path": f"imgs/{entry['file_path']}"}
        contents[files[entry["split"] == "test"]].append(moved)
    (root / "ICFG-PEDES.json").unlink()
    for file, content in contents.items():
        (root / file).write_text(json.dumps(content))
    assert DataSource(UFine6926(), root.absolute()).pin_splits(["train", "test"]).splits == expected


def test_missing_and_corrupt_images_are_reported_before_training(cli):
    root = layouts.write_person_search("d")
    (root / "imgs/cam0/1.png").unlink()
    (root / "imgs/cam1/10.jpg").unlink()
    truncated_path = root / "imgs/cam1/6.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-150])
    path = suites.write_suite(
        model="deaan",
        datasets=[{"name": "cuhk-pedes", "root": "d"}],
        settings={"train.batch_size": 4},
    )
    for command in (["run", path], ["data", "check", "cuhk-pedes", "--root", "d"]):
        output = cli(*command, status=2).err
        assert all(
            name in output
            for name in ("1.png is missing", "10.jpg is missing", "6.jpg cannot be decoded")
        )
    assert not Path("runs").exists()


def test_duplicates_and_split_leakage_are_counted(cli):
    layouts.write_person_search("d")
    shutil.copy("d/imgs/cam0/1.png", "d/imgs/cam0/12.png")
    edit_json(
        "d/reid_raw.json", lambda entries: entries[2].update(captions=entries[0]["captions"][:1])
    )
    warnings = cli("data", "check", "cuhk-pedes", "--root", "d", "--json").json["warnings"]
    assert "Identical images in both train and test: 1." in warnings
    assert "Captions given to more than one identity in train: 1." in warnings


@pytest.mark.parametrize("protocol", ["five-fold", "5k"])
def test_cocos_protocols_need_testall(cli, protocol):
    layouts.write_precomputed_layout("data/coco_precomp", count=5)
    path = suites.write_suite(
        model="vse",
        datasets=[{"name": "coco-precomp", "protocol": protocol}],
        settings={"train.batch_size": 4},
    )
    assert "testall" in cli("run", path, status=2).err


@pytest.mark.parametrize(
    "path", ["../../secret.png", "/etc/passwd", "a/../../../b.png", "C:\\x.png", "..\\..\\x.png"]
)
def test_image_path_outside_root_is_rejected(path):
    layouts.write_person_search("d")
    edit_json("d/reid_raw.json", lambda entries: entries[3].update(file_path=path))
    with pytest.raises(InvalidInputError, match=r"entry 4: the image path .* leaves"):
        create_data_source("cuhk-pedes").get_split("train")


def test_symlinked_image_directory_is_followed():
    root = layouts.write_person_search("d")
    before = create_data_source("cuhk-pedes").get_fingerprint("train")
    (root / "imgs/cam0").symlink_to((root / "imgs/cam0").rename("elsewhere").absolute())
    assert create_data_source("cuhk-pedes").get_fingerprint("train") == before


def test_validation_split_held_out_from_train_shares_no_identity():
    layouts.write_person_search("d", "icfg-pedes", count=6)
    full_train, split_source = (
        create_data_source("icfg-pedes").get_split("train"),
        create_data_source("icfg-pedes", val_identities=2),
    )
    train, val = split_source.get_split("train"), split_source.get_split("val")
    assert (train.get_counts(), val.get_counts()) == ((8, 8, 4), (4, 4, 2))
    assert not set(train.identity_names) & set(val.identity_names)

    def get_pairs(split):
        return {
            (caption, split.images[image])
            for caption, image in zip(split.captions, split.caption_images, strict=True)
        }

    assert get_pairs(train) | get_pairs(val) == get_pairs(full_train)


def test_generated_test_identities_are_unseen_and_include_twins():
    from random import Random

    from harness.data.toy.people import sample_population

    people = sample_population(Random(0), {"test": 100, "train": 600}, 0.3)
    assert len(set(people["test"])) == 100
    assert not {
        candidate for person in people["test"] for candidate in (person, person.make_twin())
    } & set(people["train"])
    assert sum(person.make_twin() in people["test"] for person in people["test"]) == 30


def test_load_pixels_uses_configured_resize_filter():
    noise = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    Image.fromarray(noise).save("p.png")
    for name, resample in (("bicubic", Image.BICUBIC), ("bilinear", Image.BILINEAR)):
        np.testing.assert_array_equal(
            load_pixels(Path("p.png"), Pixels(8, 6, resample=name)),
            Image.fromarray(noise).resize((6, 8), resample),
        )


def test_open_image_converts_modes_and_applies_exif_orientation():
    image = Image.new("RGB", (16, 32), (255, 0, 0))
    image.paste((0, 0, 255), (0, 16, 16, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.convert("P").save("palette.png")
    image.convert("RGBA").save("rgba.png")
    image.convert("CMYK").save("cmyk.jpg", quality=100)
    image.rotate(90, expand=True).save("exif.jpg", exif=exif, quality=100, subsampling=0)
    for name in ("palette.png", "rgba.png", "cmyk.jpg", "exif.jpg"):
        np.testing.assert_allclose(
            np.asarray(open_image(Path(name)), int), np.asarray(image, int), atol=3
        )
    Image.new("L", (2, 2), 90).save("grey.bmp")
    Image.fromarray(np.full((2, 2), 90 << 8, np.uint16)).save("deep.png")
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save("clear.png")
    corners = [
        open_image(Path(name)).getpixel((0, 0)) for name in ("grey.bmp", "deep.png", "clear.png")
    ]
    assert corners == [(90, 90, 90), (90, 90, 90), (255, 255, 255)]


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_oversized_image_is_rejected_from_header(side):
    Image.new("L", (1, 1)).save("huge.png")
    data = bytearray(Path("huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    with pytest.raises(InvalidInputError, match="limit of 80,000,000 pixels"):
        open_image(Path("huge.png"))


@pytest.mark.slow
def test_grid_features_train_a_region_model_and_are_labelled(cli):
    layouts.write_flickr8k("d", count=2)
    cli("data", "features", "flickr8k", "--root", "d", "--out", "f", "--size", 96)
    assert np.load("f/test.npy").shape == (2, 36, 2048)
    assert (
        create_data_source("grid-features", "f").get_split("test").captions
        == create_data_source("flickr8k").get_split("test").captions
    )
    training_settings = {"train.epochs": 1, "train.batch_size": 4, "model.joint_width": 8}
    path = suites.write_suite(
        model="cdgcn-bigru",
        datasets=[{"name": "grid-features", "root": "f"}],
        settings=training_settings,
    )
    output = cli("run", path, "--debug").out
    assert (
        "cannot be compared with results on bottom-up features" in output
        and "no GloVe vectors" in output
    )
    assert (
        "already holds features"
        in cli("data", "features", "flickr8k", "--root", "d", "--out", "f", status=2).err
    )
