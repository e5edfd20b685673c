"""End-to-end timings of the commands, each in a subprocess."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from harness.data.prepare import PreparedDataset
from harness.data.toy.people import generate_caption, sample_population
from harness.data.toy.views import render_person
from harness.data.validation import check_dataset
from harness.store.store import Store
from support import suites
from support.results import make_query_results, save_finished_result

from .timing import Timing, get_finished_trials, run_harness, time_command, time_function

_CORE_COUNT = os.cpu_count() or 2
_LAYOUTS = {
    "one rank": {"cpus": _CORE_COUNT, "gpus": 0},
    "two ranks": {"workers": 2, "cpus": _CORE_COUNT // 2, "gpus": 0},
}
_time_three_runs = partial(time_command, repeats=3)


def benchmark_startup() -> Iterator[Timing]:
    yield _time_three_runs("--help", "--help")
    for arguments in ("list", "show deaan", "schema"):
        yield _time_three_runs(arguments, *arguments.split())
    yield time_command("init", "init", "mine")
    for points in (1, 10):
        grid = {
            "train.lr": [n / 1e4 for n in range(1, 10 * points + 1)],
            "model.kappa": [n / 10 for n in range(1, 11)],
        }
        path = suites.write_suite(
            extends=str(suites.SUITES / "small.yaml"), grid=grid, seeds=list(range(10))
        )
        run_harness("plan", path, "--set", "seeds=0")
        yield _time_three_runs(
            f"plan, {1000 * points:,} trials", "plan", path, repeats=3 // points or 1
        )
        yield time_command(
            f"submit --dry-run, {1000 * points:,} trials", "submit", path, "--dry-run"
        )


def benchmark_reports() -> Iterator[Timing]:
    rng = np.random.default_rng(0)
    ablation = suites.SUITES / "ablation.yaml"
    plan = suites.plan_suite(ablation, store="large")
    plan.store.create()
    for trial in plan.trials:
        save_finished_result(
            plan.store, trial.record, make_query_results(rng.random(19_848) < 0.6, per_identity=20)
        )
    yield _time_three_runs(
        "report, 24 trials of ICFG-PEDES's size", "report", ablation, "--store", "large"
    )
    yield _time_three_runs("run with nothing to do, the same", "run", ablation, "--store", "large")


def benchmark_sweep() -> Iterator[Timing]:
    """Time the overhead per trial of a sweep, and an epoch on one rank and on two."""
    seed_count = 30
    for name, resources in _LAYOUTS.items():
        settings = {"train.epochs": 1, "train.steps_per_epoch": 1}
        path = suites.write_tiny_suite(
            seeds=list(range(seed_count)), settings=settings, resources=resources
        )
        total_seconds = time_function(partial(run_harness, "run", path, "--store", name))
        trial_seconds = float(get_finished_trials(name)[1].mean())
        yield Timing(
            f"A one-step trial in a sweep, {name}",
            trial_seconds,
            remark=f"the first, with Ray's start: {total_seconds - trial_seconds * (seed_count - 1):.0f} s",
        )

    settings = {"data.train": 256, "train.epochs": 4, "train.batch_size": 128}
    settings |= {"data.val": 0, "data.test": 10, "model.joint_width": 512}
    for name, resources in _LAYOUTS.items():
        path = suites.write_suite(
            model="cdgcn-bigru", datasets="toy-regions", settings=settings, resources=resources
        )
        run_harness("run", path, "--store", f"epochs on {name}")
        store = Store(f"epochs on {name}")
        epoch_seconds = [point.seconds for point in store.load_curve(*store.list_records())[1:]]
        yield Timing(
            f"An epoch of CDGCN at width 512, the same cores as {name}",
            float(np.median(epoch_seconds)),
        )


def benchmark_exports() -> Iterator[Timing]:
    """Time each format of `harness export`, for a tiny model and for ViT-B/32."""
    sizes = {"data.train": 4, "data.val": 0, "data.test": 4}
    models = {
        "a tiny CLIP": {
            "extends": str(suites.SUITES / "small.yaml"),
            "model": "clip",
            "settings": sizes | {"train.batch_size": 8, "train.epochs": 1},
        },
        "ViT-B/32": {
            "model": "clip-zero-shot",
            "datasets": "toy-pedes",
            "settings": sizes | {"model.clip": "ViT-B-32-quickgelu", "model.image_size": None},
        },
    }
    for index, (name, keys) in enumerate(models.items()):
        store = f"exported-{index}"
        run_harness("run", suites.write_suite(seeds=0, **keys), "--debug", "--store", store)
        trial = get_finished_trials(store)[0][0]["trial"]
        for library in ("", "open_clip", "transformers"):
            options = ["--format", library] if library else []
            arguments = trial, "--store", store, "--out", f"export-{index}{library}", *options
            yield time_command(f"{' '.join(['export', *options])}, {name}", "export", *arguments)


def benchmark_preparation() -> Iterator[Timing]:
    """Time the preparation of a dataset of CUHK-PEDES's size.

    It has 40,206 JPEG crops, decoded to 384 x 128, and two captions for each, which are parsed.
    """
    rng = Random(0)
    image_rng = np.random.default_rng(0)
    entries = []
    Path("data/cuhk-pedes/imgs").mkdir(parents=True)
    sizes = {"train": 11_351, "val": 1_026, "test": 1_025}
    for split, people in sample_population(rng, sizes, 0).items():
        for index, person in enumerate(people):
            for view in range(3):
                name = f"{split}{index}-{view}.jpg"
                Image.fromarray(render_person(person, image_rng)).resize((96, 256)).save(
                    f"data/cuhk-pedes/imgs/{name}"
                )
                captions = [generate_caption(person, rng) for _ in range(2)]
                entries.append(
                    {
                        "split": split,
                        "id": f"{split}{index}",
                        "file_path": name,
                        "captions": captions,
                    }
                )
    Path("data/cuhk-pedes/reid_raw.json").write_text(json.dumps(entries))
    path = suites.write_suite(model="deaan", datasets="cuhk-pedes")

    def prepare() -> None:
        job = suites.plan_suite(path).trials[0].job
        check_dataset(job.data.open_source(), list(sizes)).raise_for_faults("it")
        PreparedDataset(job.data, job.load_settings().needs())

    yield Timing("Checking and preparing CUHK-PEDES's size, once", time_function(prepare))
    job = suites.plan_suite(path).trials[0].job
    yield Timing(
        "  opening it in a trial",
        time_function(lambda: PreparedDataset(job.data, job.load_settings().needs()).get_info(), 3),
    )
    yield _time_three_runs("plan on it", "plan", path)
