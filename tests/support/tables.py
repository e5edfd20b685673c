"""Writers of the same image-caption pairs in the layouts of common tools.

A writer takes `root` and `splits`, which maps each split to a list of (image file, captions).
It returns the dataset root.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

WITH_SPLITS, WITHOUT_SPLITS = {}, {}
PUNCTUATED_CAPTIONS = [
    '" Open " sign , lit',
    "It's 12\" long",
    '"Stop',
    "[sic] a café",
    "(two) dogs",
]


def generate_splits():
    splits = {}
    for split_index, split in enumerate(("train", "val", "test")):
        splits[split] = []
        for number in (2, 0, 1):
            image = Path(f"{split_index}{number}.png")
            Image.new("RGB", (2, 2), (split_index, number, 0)).save(image)
            splits[split].append(
                (image, [f"{caption} {image.stem}" for caption in PUNCTUATED_CAPTIONS])
            )
    return splits


def _register_layout(registry):
    return lambda writer: registry.setdefault(writer.__name__.removeprefix("write_"), writer)


def _flatten_splits(splits):
    return [
        (split, image, captions) for split, pairs in splits.items() for image, captions in pairs
    ]


def _copy_images(splits, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for _, image, _ in _flatten_splits(splits):
        shutil.copyfile(image, directory / image.name)


def _write_csv(path, header, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return path


def _write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def _write_json(path, content):
    return _write_lines(path, [json.dumps(content)])


@_register_layout(WITHOUT_SPLITS)
def write_kaggle_flickr8k(root, splits):
    _copy_images(splits, root / "Images")
    rows = [
        (image.name, caption)
        for _, image, captions in _flatten_splits(splits)
        for caption in captions
    ]
    return _write_csv(root / "captions.txt", ("image", "caption"), rows)


@_register_layout(WITHOUT_SPLITS)
def write_kaggle_flickr30k(root, splits):
    _copy_images(splits, root / "flickr30k_images/flickr30k_images")
    lines = [
        f"{i.name}| {n}| {c}"
        for _, i, captions in _flatten_splits(splits)
        for n, c in enumerate(captions)
    ]
    lines[4] = lines[4].replace("| 4| ", "| 4   ")
    _write_lines(
        root / "flickr30k_images/results.csv", ["image_name| comment_number| comment", *lines]
    )
    return root


@_register_layout(WITHOUT_SPLITS)
def write_token(root, splits):
    _copy_images(splits, root / "flickr30k-images")
    lines = [
        f"{i.name}#{n}\t{c}"
        for _, i, captions in _flatten_splits(splits)
        for n, c in enumerate(captions)
    ]
    absent = "2258277193_586949ec62.jpg.1#0\tpeople waiting for the subway"
    return _write_lines(root / "results_20130124.token", [*lines, absent])


@_register_layout(WITHOUT_SPLITS)
def write_open_clip(root, splits):
    _copy_images(splits, root / "x")
    rows = [
        (root.absolute() / "x" / i.name, c)
        for _, i, captions in _flatten_splits(splits)
        for c in captions
    ]
    return _write_csv(root / "pairs.csv", ("filepath", "title"), rows, "\t")


@_register_layout(WITHOUT_SPLITS)
def write_json_list(root, splits):
    _copy_images(splits, root / "x")
    items = [
        {"image": f"x/{image.name}", "caption": captions}
        for _, image, captions in _flatten_splits(splits)
    ]
    return _write_json(root / "pairs.json", items)


@_register_layout(WITH_SPLITS)
def write_albef(root, splits):
    _copy_images(splits, root / "images/x")
    for split, pairs in splits.items():
        items = [{"image": f"x/{image.name}", "caption": captions} for image, captions in pairs]
        if split == "train":
            items = [
                item | {"caption": caption, "image_id": number}
                for number, item in enumerate(items)
                for caption in item["caption"]
            ]
        _write_json(root / f"annotations/flickr30k_{split}.json", items)
    return root


@_register_layout(WITH_SPLITS)
def write_rasa(root, splits):
    _copy_images(splits, root / "imgs")
    for split, pairs in splits.items():
        items = [{"id": i.stem, "file_path": i.name, "captions": captions} for i, captions in pairs]
        _write_json(root / f"processed_data/{split}.json", items)
    return root / "processed_data"


@_register_layout(WITH_SPLITS)
def write_coco(root, splits):
    for split, pairs in splits.items():
        _copy_images({split: pairs}, root / f"{split}2017")
        images = [
            {"id": 900 - n, "file_name": i.name, "license": 1} for n, (i, _) in enumerate(pairs)
        ]
        pairs_by_id = [
            (900 - n, caption) for n, (_, captions) in enumerate(pairs) for caption in captions
        ]
        annotations = [
            {"image_id": i, "id": n, "caption": c} for n, (i, c) in enumerate(pairs_by_id)
        ]
        content = {"info": {}, "licenses": [], "images": images, "annotations": annotations}
        _write_json(root / f"annotations/captions_{split}2017.json", content)
        _write_json(root / f"annotations/instances_{split}2017.json", {})
    return root


@_register_layout(WITH_SPLITS)
def write_karpathy(root, splits):
    _copy_images(splits, root / "images")
    images = [
        {
            "filename": i.name,
            "imgid": n,
            "split": split,
            "sentences": [{"raw": c} for c in captions],
        }
        for n, (split, i, captions) in enumerate(_flatten_splits(splits))
    ]
    return _write_json(root / "dataset_flickr8k.json", {"images": images, "dataset": "flickr8k"})


@_register_layout(WITH_SPLITS)
def write_image_folder(root, splits):
    for split, pairs in splits.items():
        _copy_images({split: pairs}, root / split)
        lines = [
            json.dumps({"file_name": image.name, "text": captions}) for image, captions in pairs
        ]
        _write_lines(root / split / "metadata.jsonl", lines)
    return root


@_register_layout(WITH_SPLITS)
def write_image_folder_with_one_csv(root, splits):
    for split, pairs in splits.items():
        _copy_images({split: pairs}, root / split)
    rows = [
        (f"{split}/{i.name}", c) for split, i, captions in _flatten_splits(splits) for c in captions
    ]
    _write_csv(root / "metadata.csv", ("file_name", "text"), rows)
    return root


@_register_layout(WITH_SPLITS)
def write_parquet_shards(root, splits):
    """The second shard starts within an image's rows."""
    (root / "data").mkdir(parents=True)
    _write_json(root / "dataset_infos.json", {})
    for split, pairs in splits.items():
        rows = [
            {"image": {"bytes": image.read_bytes(), "path": None}, "caption": caption}
            for image, captions in pairs
            for caption in captions
        ]
        for number, shard in enumerate((rows[:7], rows[7:])):
            pl.DataFrame(shard).write_parquet(root / f"data/{split}-0000{number}-of-00002.parquet")
    return root


def _make_list_cell_writer(write):
    def writer(root, splits):
        _copy_images(splits, root)
        rows = [
            (n, i.name, write(captions), split)
            for n, (split, i, captions) in enumerate(_flatten_splits(splits))
        ]
        return _write_csv(root / "pairs.csv", ("", "image", "caption", "split"), rows)

    return writer


WITH_SPLITS["python_list"] = _make_list_cell_writer(repr)
WITH_SPLITS["json_cell"] = _make_list_cell_writer(json.dumps)
WITH_SPLITS["numpy_array"] = _make_list_cell_writer(
    lambda captions: str(np.array(captions, object))
)
