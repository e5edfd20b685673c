"""Timings of every command that reads a dataset or a store, at 0.01, 1 and 10 times the usual size."""

import csv
import io
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from harness.data.adapters.pedes import CuhkPedes
from harness.data.toy.people import generate_caption, sample_population
from harness.data.toy.views import render_person
from harness.store.store import Store
from support import suites
from support.results import make_query_results, save_finished_result

from .timing import Timing, get_finished_trials, time_command, wait_until_cacheable

_SCALE_FACTORS = (0.01, 1, 10)


def write_people(root: Path, factor: float) -> tuple[int, int]:
    """Write a dataset of `factor` times CUHK-PEDES's size, in 48 x 16 crops.

    Return the caption and image counts of the test split.
    """
    rng = Random(1)
    image_rng = np.random.default_rng(1)
    people = sample_population(rng, {"all": 2000}, 0)["all"]
    entries = []
    crops = []
    for person in people:
        Image.fromarray(render_person(person, image_rng)).save(file := io.BytesIO(), "JPEG")
        crops.append(file.getvalue())
    for split, (image_count, _, _) in CuhkPedes.official.items():
        (root / "imgs" / split).mkdir(parents=True)
        for number in range(round(image_count * factor)):
            name = f"{split}/{number}.jpg"
            person_index = number // 3 % len(people)
            (root / "imgs" / name).write_bytes(
                crops[person_index] + name.encode()
            )  # makes each file unique
            captions = [generate_caption(people[person_index], rng) for _ in range(2)]
            entry = {"split": split, "id": f"{split}{number // 3}", "file_path": name}
            entries.append(entry | {"captions": captions})
    (root / "reid_raw.json").write_text(json.dumps(entries))
    return 2 * (number + 1), number + 1


def benchmark_datasets() -> Iterator[Timing]:
    """Time the dataset commands. A small DEAAN without parsing keeps the model's cost low."""
    for factor in _SCALE_FACTORS:
        root = Path(f"data-{factor}").absolute()
        store = ("--store", f"runs-{factor}")
        for name, count in zip(("texts", "images"), write_people(root, factor), strict=True):
            np.save(name, np.random.default_rng(count).standard_normal((count, 512), np.float32))
        suite = suites.write_suite(
            extends=str(suites.SUITES / "small.yaml"),
            datasets=[{"name": "cuhk-pedes", "root": str(root)}],
            seeds=[0],
            settings={"model.dair": False, "train.epochs": 1, "train.steps_per_epoch": 20},
        )
        data = ("cuhk-pedes", "--root", root)
        title_suffix = f", {factor:g} x CUHK-PEDES"
        embeddings = "--text-embeddings", "texts.npy", "--image-embeddings", "images.npy"
        wait_until_cacheable()
        yield time_command("data check, the first" + title_suffix, "data", "check", *data)
        yield time_command("data check" + title_suffix, "data", "check", *data)
        yield time_command("plan" + title_suffix, "plan", suite, *store)
        yield time_command("score" + title_suffix, "score", *data, *embeddings)
        yield time_command("run --debug, the first" + title_suffix, "run", suite, "--debug", *store)
        trial = get_finished_trials(store[1])[0][0]["trial"]
        yield time_command("query, the first" + title_suffix, "query", trial, "a red coat", *store)
        yield time_command("query" + title_suffix, "query", trial, "black shoes", *store)
        yield time_command("query --image" + title_suffix, "query", trial, "--image", 0, *store)
        yield time_command("explain" + title_suffix, "explain", trial, *store)
        options = "--figure", "captions", "--against", trial, "--label", "A", "--label", "B"
        yield time_command(
            "explain, two models' captions" + title_suffix, "explain", trial, *options, *store
        )
        shutil.rmtree(root)


def write_table(root: Path, image_count: int = 200_000) -> Path:
    """Write a CSV dataset of `image_count` tiny images, with five captions each and four per identity."""
    rng = Random(1)
    people = sample_population(rng, {"all": 2000}, 0)["all"]
    Image.new("RGB", (2, 2)).save(image_file := io.BytesIO(), "BMP")
    (root / "images").mkdir(parents=True)
    with (root / "pairs.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "caption", "identity", "split"])
        for number in range(image_count):
            name = f"images/{number}.bmp"
            (root / name).write_bytes(image_file.getvalue() + name.encode())
            identity = number // 4
            split = {0: "test", 1: "val"}.get(identity % 10, "train")
            for index in range(5):
                caption = (
                    f"{generate_caption(people[identity % len(people)], rng)} {number} {index}"
                )
                writer.writerow([name, caption, identity, split])
    return root / "pairs.csv"


def benchmark_tables() -> Iterator[Timing]:
    arguments = ("data", "check", "table", "--root", write_table(Path("million")))
    wait_until_cacheable()
    yield time_command("data check, the first, a million captions", *arguments)
    yield time_command("data check, a million captions", *arguments)
    shutil.rmtree("million")


def benchmark_stores() -> Iterator[Timing]:
    rng = np.random.default_rng(0)
    ablation = suites.SUITES / "ablation.yaml"
    store = Store("many")
    record = suites.plan_suite(ablation).trials[0].record
    store.create()
    for number in range(10_000):
        changes = {
            "trial": f"t{number:015}",
            "settings": str(number // 4),
            "seed": number % 4,
            "config": record.config | {"train.lr": number // 4 / 1e6},
        }
        save_finished_result(
            store, record, make_query_results(rng.random(600) < 0.3 + number // 4 / 5000), **changes
        )
        if number + 1 in [1000 * factor for factor in _SCALE_FACTORS]:
            for arguments in ("report", "results", "results --json", "results --csv"):
                yield time_command(
                    f"{arguments}, {number + 1:,} trials", *arguments.split(), "--store", "many"
                )
            yield time_command(
                f"prune, {number + 1:,} trials", "prune", ablation, "--store", "many"
            )
