"""Generated people as tar shards and as a table, and suites that train on them."""

import io
import json
import tarfile
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image

from harness.data.prepare import PreparedDataset
from harness.data.toy.people import generate_caption, sample_population
from harness.data.toy.views import render_person

from . import suites

TINY_PIXELS = {"plugins": [str(suites.TINY.with_name("tiny_pixels.py"))], "model": "tiny-pixels"}
TOY = {"name": "toy-pedes", "settings": {"data.train": 8, "data.val": 4, "data.test": 6}}


class Sample(NamedTuple):
    key: str
    image: bytes
    captions: list[str]


def generate_samples(count, seed=0, caption_count=2):
    rng = Random(seed)
    noise_rng = np.random.default_rng(seed)
    samples = []
    for index, person in enumerate(sample_population(rng, {"train": count}, 0)["train"]):
        image = io.BytesIO()
        Image.fromarray(render_person(person, noise_rng)).save(image, "JPEG")
        captions = [generate_caption(person, rng) for _ in range(caption_count)]
        samples.append(Sample(f"{index:09d}", image.getvalue(), captions))
    return samples


def write_tar(path, members):
    """Write `members`, pairs of a name and its content, with PAX headers as img2dataset does."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))


def write_shards(directory, samples, shard_size=10):
    for start in range(0, len(samples), shard_size):
        members = [
            member
            for sample in samples[start : start + shard_size]
            for member in (
                (f"{sample.key}.jpg", sample.image),
                (f"{sample.key}.json", json.dumps({"captions": sample.captions})),
            )
        ]
        write_tar(Path(directory, f"{start // shard_size:05d}.tar"), members)
    return {
        "name": "webdataset",
        "root": str(Path(directory).absolute()),
        "label": Path(directory).name,
    }


def write_table(directory, samples, split="train", columns=lambda index: {}):
    Path(directory).mkdir(parents=True, exist_ok=True)
    path = Path(directory, "pairs.jsonl").absolute()
    with path.open("a") as file:
        for index, sample in enumerate(samples):
            name = f"{split}-{sample.key}.jpg"
            Path(directory, name).write_bytes(sample.image)
            row = {"image": name, "caption": sample.captions, "split": split} | columns(index)
            print(json.dumps(row), file=file)
    return {"name": "table", "root": str(path), "label": Path(directory).name}


def write_pixel_suite(name="suite.yaml", /, **keys):
    return suites.write_suite(name, **TINY_PIXELS | {"datasets": [TOY]} | keys)


def plan_job(**keys):
    return suites.plan_suite(write_pixel_suite(**keys)).trials[0].job


def prepare_training_split(**keys):
    job = plan_job(**keys)
    data = PreparedDataset(job.data, job.get_needs())
    return data.splits["train"], data.get_info().vocabulary
