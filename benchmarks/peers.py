"""Whole processes beside open_clip's trainer and clip_benchmark, with OpenAI's ViT-B/32.

Both sides get the same JPEGs, captions, batch size and precision, on a GPU if there is one.
"""

import csv
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from support import suites

from .pretraining import generate_samples, list_photographs
from .timing import Timing, run_harness, time_function

_MODEL = "ViT-B-32-quickgelu"
_CAPTIONS_PER_TEST_IMAGE = 4


class _Workload(NamedTuple):
    device: str
    precision: str
    peer_precision: str
    batch_size: int
    step_counts: tuple[int, int]
    test_image_count: int


def _choose_workload() -> _Workload:
    if torch.cuda.is_available():
        return _Workload("cuda", "bf16", "amp_bf16", 256, (20, 200), 5000)
    return _Workload("cpu", "fp32", "fp32", 32, (1, 9), 250)


def _write_pairs(
    name: str, counts: dict[str, int], caption_count: int, sentence_count: int = 2
) -> Path:
    """Write `counts` images for each split, listed in pairs.csv and in a file for each split."""
    root = Path(name).absolute()
    root.mkdir()
    photographs = list_photographs()
    samples = enumerate(generate_samples(sum(counts.values()), sentence_count))
    rows: dict[str, list[tuple[str, str]]] = {split: [] for split in counts}
    for split, count in counts.items():
        for _, (index, (key, _, captions)) in zip(range(count), samples, strict=False):
            path = root / f"{key}.jpg"
            path.write_bytes(photographs[index % len(photographs)] + index.to_bytes(4))
            rows[split] += [(str(path), caption) for caption in captions[:caption_count]]
        lines = [f"{path},{caption.replace(',', '')}\n" for path, caption in rows[split]]
        (root / f"{split}.txt").write_text("filepath,title\n" + "".join(lines))
    with (root / "pairs.csv").open("w", newline="") as file:
        table = [(p, c.replace(",", ""), split) for split in rows for p, c in rows[split]]
        csv.writer(file).writerows([("image", "caption", "split"), *table])
    return root


def _time_process(module: str, options: str) -> float:
    command = [sys.executable, "-m", module, *options.split()]
    return time_function(partial(subprocess.run, command, check=True, capture_output=True))


def _time_harness(root: Path, model: str, settings: dict[str, object]) -> float:
    path = suites.write_suite(
        f"{root.name}.yaml",
        model=model,
        datasets=[{"name": "table", "root": str(root / "pairs.csv")}],
        seeds=0,
        settings={"model.clip": _MODEL, "model.image_size": None} | settings,
    )
    return _time_process("harness", f"run {path} --store {root}-runs")


def _compare_training(workload: _Workload, step_count: int) -> Timing:
    """Train one epoch, validate, and save the weights. Only the harness also runs a small test."""
    batch_size = workload.batch_size
    counts = {"train": step_count * batch_size, "val": batch_size, "test": 2}
    root = _write_pairs(f"train-{step_count}", counts, 1)
    settings = {"train.epochs": 1, "train.batch_size": batch_size}
    seconds = _time_harness(root, "clip", settings | {"train.precision": workload.precision})
    is_gpu = workload.device == "cuda"
    peer_seconds = _time_process(
        "open_clip_train.main",
        f"--model {_MODEL} --pretrained openai --dataset-type csv --csv-separator , "
        f"--train-data {root}/train.txt --val-data {root}/val.txt --epochs 1 --lr 1e-5 "
        f"--batch-size {batch_size} --precision {workload.peer_precision} --device {workload.device} "
        f"--workers {max(1, (os.process_cpu_count() or 1) - 1)} --opt-kwargs fused=True "
        f"--logs {root}-logs {'--torchcompile' if is_gpu else ''}",
    )
    return Timing(f"{step_count} steps of {batch_size}, beside open_clip", seconds, peer_seconds)


def _compare_evaluation(workload: _Workload, sentence_count: int) -> Timing:
    """Person search has captions of two sentences, and Flickr30K and COCO of one."""
    counts = {"test": workload.test_image_count}
    root = _write_pairs(
        f"zero-shot-{sentence_count}", counts, _CAPTIONS_PER_TEST_IMAGE, sentence_count
    )
    seconds = _time_harness(root, "clip-zero-shot", {"train.precision": workload.precision})
    peer_seconds = _time_process(
        "clip_benchmark.cli",
        f"eval --model {_MODEL} --pretrained openai --task zeroshot_retrieval --dataset flickr8k "
        f"--dataset_root {root} --annotation_file {root}/test.txt --recall_k 1 5 10 --num_workers 1 "
        f"--output {root}/peer.json {'--no_amp' if workload.precision == 'fp32' else ''}",
    )
    peer_recall = (
        100 * json.loads((root / "peer.json").read_text())["metrics"]["image_retrieval_recall@10"]
    )
    (trial,) = json.loads(run_harness("results", "--json", "--store", f"{root}-runs"))
    remark = f"t2i R@10 {trial['metrics']['test']['t2i']['R@10']:.2f} and {peer_recall:.2f}"
    cost = trial["inference"]
    remark += (
        f"; {cost['image_flops'] / 1e9:.2f} GFLOP an image, {cost['caption_flops'] / 1e9:.2f} "
        f"a caption of {cost['caption_tokens']} tokens"
    )
    title = f"Zero-shot on {workload.test_image_count:,} images, beside clip_benchmark"
    return Timing(title, seconds, peer_seconds, remark)


def benchmark_peers() -> Iterator[Timing]:
    workload = _choose_workload()
    short, long = (_compare_training(workload, count) for count in workload.step_counts)
    yield from (short, long)
    assert short.reference_seconds and long.reference_seconds
    pair_count = workload.batch_size * (workload.step_counts[1] - workload.step_counts[0])
    yield Timing(
        "Each further pair",
        (long.seconds - short.seconds) / pair_count,
        (long.reference_seconds - short.reference_seconds) / pair_count,
    )
    for sentence_count in (2, 1):
        yield _compare_evaluation(workload, sentence_count)
