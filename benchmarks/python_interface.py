"""`harness.evaluate` beside a direct NumPy evaluation, and the functions beside the commands."""

import csv
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

import harness
from harness.data.toy.people import generate_caption, sample_population
from harness.data.toy.views import render_person
from support import suites
from support.results import make_query_results, save_finished_result

from .timing import Timing, run_harness, time_function

_IMAGE_COUNTS = (500, 5_000)
_CAPTIONS_PER_IMAGE = 5
_WIDTH = 512
_BATCH_SIZE = 64
_EMBEDDINGS = np.random.default_rng(0).standard_normal((1 << 15, _WIDTH), np.float32)


# The encoders only look up a row, so the time is that of the evaluation around a model.
def _encode_images(images: list[Image.Image]) -> np.ndarray:
    keys = [zlib.crc32(image.crop((200, 180, 300, 184)).tobytes()) for image in images]
    return _EMBEDDINGS[np.array(keys) % len(_EMBEDDINGS)]


def _encode_texts(captions: list[str]) -> np.ndarray:
    keys = [zlib.crc32(caption.encode()) for caption in captions]
    return _EMBEDDINGS[np.array(keys) % len(_EMBEDDINGS)]


def _write_dataset(image_count: int) -> Path:
    """Write a table of `image_count` JPEG files of Flickr30K's usual size, and return its path."""
    directory = Path(f"photos-{image_count}")
    directory.mkdir()
    rng = Random(0)
    image_rng = np.random.default_rng(0)
    rows = [("image", "caption", "split")]
    for index, person in enumerate(sample_population(rng, {"test": image_count}, 0)["test"]):
        image = Image.fromarray(render_person(person, image_rng)).resize((500, 375))
        image.save(directory / f"{index}.jpg", quality=90)
        rows += [
            (f"{index}.jpg", generate_caption(person, rng), "test")
            for _ in range(_CAPTIONS_PER_IMAGE)
        ]
    with (directory / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "pairs.csv"


def _evaluate_with_numpy(table: Path) -> float:
    """Return the text-to-image mAP, having ranked both directions by sorting the whole matrix."""
    with table.open() as file:
        rows = list(csv.DictReader(file))
    names, caption_images = np.unique([row["image"] for row in rows], return_inverse=True)
    images = np.concatenate(
        [
            _encode_images([Image.open(table.with_name(name)).convert("RGB") for name in batch])
            for batch in batched(names.tolist(), _BATCH_SIZE, strict=False)
        ]
    )
    texts = np.concatenate(
        [
            _encode_texts([row["caption"] for row in batch])
            for batch in batched(rows, _BATCH_SIZE, strict=False)
        ]
    )
    images /= np.linalg.norm(images, axis=1, keepdims=True)
    texts /= np.linalg.norm(texts, axis=1, keepdims=True)
    scores = texts @ images.T
    matches = caption_images[:, None] == np.arange(len(names))
    mean_precisions = []
    for matrix, relevance in ((scores, matches), (scores.T, matches.T)):
        positions = np.take_along_axis(relevance, np.argsort(-matrix, axis=1), 1).nonzero()[1]
        ranks = positions.reshape(len(matrix), -1) + 1
        mean_precisions.append(100 * float((np.arange(1, ranks.shape[1] + 1) / ranks).mean()))
    return mean_precisions[0]


def _measure[T](function: Callable[[], T]) -> tuple[T, float, float]:
    """Return the result of `function`, its wall-clock seconds and its CPU seconds."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    result = function()
    return result, time.perf_counter() - start_time, time.process_time() - start_cpu_time


def _time_evaluation(image_count: int) -> Iterator[Timing]:
    table = _write_dataset(image_count)
    expected, reference_seconds, reference_cpu_seconds = _measure(
        partial(_evaluate_with_numpy, table)
    )
    evaluate = partial(
        harness.evaluate,
        "table",
        root=table,
        encode_images=_encode_images,
        encode_texts=_encode_texts,
    )
    for label in ("first call", "later call"):
        metrics, seconds, cpu_seconds = _measure(evaluate)
        np.testing.assert_allclose(metrics["t2i"]["mAP"], expected, rtol=0.05)  # ties differ
        yield Timing(
            f"harness.evaluate, {image_count:,} images, {label}",
            seconds,
            reference_seconds,
            f"CPU time {cpu_seconds:.2f} s, reference {reference_cpu_seconds:.2f} s",
        )


def benchmark_python() -> Iterator[Timing]:
    for image_count in _IMAGE_COUNTS:
        yield from _time_evaluation(image_count)

    rng = np.random.default_rng(0)
    ablation = suites.SUITES / "ablation.yaml"
    plan = suites.plan_suite(ablation, store="python")
    plan.store.create()
    for trial in plan.trials:
        queries = make_query_results(rng.random(6_000) < 0.6, per_identity=6)
        save_finished_result(plan.store, trial.record, queries)
    calls: dict[str, Callable[[], object]] = {
        "plan": lambda: repr(harness.plan(ablation, store="python")),
        "report": lambda: repr(harness.report(ablation, store="python")),
    }
    for name, call in calls.items():
        yield Timing(
            f"harness.{name} in a running process, 24 trials",
            time_function(call, 3),
            time_function(partial(run_harness, name, ablation, "--store", "python"), 3),
            "the reference is the command",
        )
