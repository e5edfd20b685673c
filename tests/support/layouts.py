"""Synthetic datasets in the file layouts of the real datasets."""

import csv
import json
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from harness.data.source import DataSource
from harness.data.toy.people import generate_caption, sample_population
from harness.data.toy.views import generate_region_features, render_person
from harness.registry import Registry

_PERSON_SEARCH = {
    "cuhk-pedes": ("reid_raw.json", "file_path", 1, 2, ("train", "val", "test")),
    "icfg-pedes": ("ICFG-PEDES.json", "file_path", 0, 1, ("train", "test")),
    "rstpreid": ("data_captions.json", "img_path", 0, 2, ("train", "val", "test")),
}


def create_data_source(name, root="d", **options):
    return DataSource(Registry().datasets[name](**options), Path(root).absolute())


def _generate_people(splits, count, seed=0):
    random, rng = Random(seed), np.random.default_rng(seed)
    for split, people in sample_population(random, dict.fromkeys(splits, count), 0).items():
        for person in people:
            yield split, person, [generate_caption(person, random) for _ in range(7)], rng


def _save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_person_search(root, name="cuhk-pedes", count=4):
    root = Path(root)
    file, path_key, first_id, captions_per_image, splits = _PERSON_SEARCH[name]
    entries = []
    for identity, (split, person, captions, rng) in enumerate(
        _generate_people(splits, count), first_id
    ):
        for view, suffix in enumerate(("png", "jpg")):
            image = f"cam{view}/{identity}.{suffix}"
            _save_image(root / "imgs" / image, render_person(person, rng))
            image_captions = captions[view * captions_per_image : (view + 1) * captions_per_image]
            entries.append(
                {"split": split, "id": identity, path_key: image, "captions": image_captions}
            )
    (root / file).write_text(json.dumps(entries))
    return root


def write_custom_people(root, count):
    """Write a custom dataset: three images per person and a table without splits."""
    root = Path(root)
    random = Random(0)
    rng = np.random.default_rng(0)
    rows = [("file", "caption", "person")]
    for number, person in enumerate(sample_population(random, {"all": count}, 0)["all"]):
        for view in range(3):
            file = f"photos/{number}-{view}.png"
            _save_image(root / file, render_person(person, rng))
            rows += [(file, generate_caption(person, random), number) for _ in range(2)]
    with (root / "captions.csv").open("w", newline="") as table:
        csv.writer(table).writerows(rows)


def write_karpathy(root, name="flickr30k", count=5):
    root, coco, images = Path(root), name == "coco", []
    splits = ("train", "val", "test") + ("restval",) * coco
    for number, (split, person, captions, rng) in enumerate(_generate_people(splits, count)):
        directory = "val2014" if coco else "flickr30k-images"
        _save_image(root / directory / f"{number}.jpg", render_person(person, rng))
        sentences = [{"raw": caption} for caption in captions[: 7 if coco and number == 0 else 5]]
        image = {"filename": f"{number}.jpg", "split": split, "sentences": sentences}
        images.append(image | {"filepath": directory} if coco else image)
    (root / f"dataset_{name}.json").write_text(json.dumps({"images": images}))
    return root


def write_flickr8k(root, count=4):
    root, lists = Path(root), {}
    lines = ["ghost.jpg.1#0\tAn image that does not exist ."]
    for number, (split, person, captions, rng) in enumerate(
        _generate_people(("train", "dev", "test"), count)
    ):
        _save_image(root / "Flicker8k_Dataset" / f"{number}.jpg", render_person(person, rng))
        lines += [f"{number}.jpg#{index}\t{caption}" for index, caption in enumerate(captions[:5])]
        lists.setdefault(split, []).insert(0, f"{number}.jpg")
    (root / "Flickr8k.token.txt").write_text("\n".join(lines) + "\n")
    for split, names in lists.items():
        (root / f"Flickr_8k.{split}Images.txt").write_text("\n".join(names) + "\n")
    return root


def write_precomputed_layout(root, stems=("train", "dev", "test"), count=4, repeat=1, seed=0):
    root = Path(root)
    root.mkdir(parents=True, exist_ok=True)
    all_entries = list(_generate_people(stems, count, seed))
    for stem in stems:
        split_entries = [entry for entry in all_entries if entry[0] == stem]
        features = np.stack(
            [generate_region_features(person, rng) for _, person, _, rng in split_entries]
        )
        np.save(root / f"{stem}_ims.npy", features.repeat(repeat, axis=0))
        (root / f"{stem}_caps.txt").write_text(
            "\n".join(c for _, _, captions, _ in split_entries for c in captions[:5])
        )
    return root
