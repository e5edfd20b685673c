"""Pretraining data at scale, and the loader's speed beside open_clip's WebDataset pipeline."""

import io
import json
import os
import shutil
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from pathlib import Path
from random import Random
from subprocess import DEVNULL, PIPE
from typing import Any

import numpy as np
import psutil
from PIL import Image

from harness.data.toy.people import generate_caption, sample_population
from harness.utils.cache import get_cache_root
from support import suites

from .timing import Timing, wait_until_cacheable

_SHARD_SIZE = 10_000
_CAPTIONS_PER_IMAGE = 4
_DECODED_BYTES = 384 * 128 * 3
_GPU_PAIRS_PER_SECOND = 3000
_BATCH_SIZE = 64
_SETTINGS = {
    **{"model.pretrained": False, "model.image_size": [384, 128], "model.patch_size": 32},
    **{"model.encoder_width": 16, "model.encoder_layers": 1, "model.encoder_heads": 1},
    **{"train.epochs": 1, "train.steps_per_epoch": 30, "train.batch_size": _BATCH_SIZE},
}
_TEST_SET = {"name": "toy-pedes", "settings": {"data.train": 0, "data.val": 0, "data.test": 10}}


def generate_samples(count: int, sentence_count: int = 2) -> Iterator[tuple[str, bytes, list[str]]]:
    """Yield distinct 48 x 16 JPEGs, so that a million fit on a laptop, with captions."""
    rng = Random(0)
    people = sample_population(rng, {"train": 1000}, 0)["train"]
    sentences = [generate_caption(person, rng) for person in people for _ in range(4)]
    images = []
    for pixels in np.random.default_rng(0).integers(0, 256, (100, 6, 2, 3), np.uint8):
        Image.fromarray(pixels).resize((16, 48)).save(file := io.BytesIO(), "JPEG")
        images.append(file.getvalue())
    for index in range(count):
        captions = [
            " ".join(rng.choices(sentences, k=sentence_count)) for _ in range(_CAPTIONS_PER_IMAGE)
        ]
        yield f"{index:09d}", images[index % 100] + index.to_bytes(4), captions


def _write_shard(path: Path, members: list[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def _write_shards(root: Path, count: int) -> None:
    samples = generate_samples(count)
    for start in range(0, count, _SHARD_SIZE):
        members = []
        for key, image, captions in islice(samples, _SHARD_SIZE):
            metadata = json.dumps({"captions": captions}).encode()
            members += [(f"{key}.jpg", image), (f"{key}.json", metadata)]
        _write_shard(root / f"{start // _SHARD_SIZE:05d}.tar", members)


def _write_loose_files(root: Path, count: int) -> None:
    """Write SYNTH-PEDES's layout."""
    with (root / "synthpedes_dataset.json").open("w") as file:
        for index, (key, image, captions) in enumerate(generate_samples(count)):
            name = f"Part{index // _SHARD_SIZE}/{key}.jpg"
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_bytes(image)
            record = {"id": index // 15, "file_path": name, "captions": captions}
            file.write(("," if index else "[") + json.dumps(record))
        file.write("]")


def _measure_command(title: str, *arguments: object) -> Timing:
    """Time a `harness` command, with the peak RSS of its processes."""
    start_time = time.perf_counter()
    command_line = [sys.executable, "-m", "harness", *map(str, arguments)]
    driver = psutil.Popen(command_line, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True)
    peaks = {"driver": 0, "other": 0}
    with ThreadPoolExecutor(1) as executor:
        output = executor.submit(driver.communicate)
        while not wait([output], 0.2).done:
            with suppress(psutil.NoSuchProcess):
                for process in (driver, *driver.children(recursive=True)):
                    role = "driver" if process is driver else "other"
                    peaks[role] = max(peaks[role], process.memory_info().rss)
    if driver.returncode:
        raise RuntimeError("".join(output.result())[-3000:])
    remark = (
        f"driver {peaks['driver'] / 2**30:.2f} GiB, "
        f"largest other process {peaks['other'] / 2**30:.2f} GiB"
    )
    return Timing(title, time.perf_counter() - start_time, remark=remark)


def _get_cache_bytes() -> int:
    return sum(path.stat().st_size for path in get_cache_root().rglob("*") if path.is_file())


def _write_suite(name: str, root: Path, **settings: object) -> Path:
    source = {"name": name, "root": str(root.absolute())}
    return suites.write_suite(
        model="clip", datasets=[_TEST_SET], train_on=[source], settings=_SETTINGS | settings
    )


def _measure_layout(
    name: str, write: Callable[[Path, int], None], count: int, is_trained: bool
) -> Iterator[Timing]:
    root = Path(f"{name}-{count}")
    root.mkdir()
    write(root, count)
    wait_until_cacheable()
    cache_bytes = _get_cache_bytes()
    suite = _write_suite(name, root)
    title = f"{name}, {count:,} images"
    yield _measure_command(f"{title}: first plan", "plan", suite)
    yield _measure_command(f"{title}: plan, unchanged", "plan", suite)
    if is_trained:
        yield _measure_command(f"{title}: first run, 30 steps", "run", suite, "--debug")
        timing = _measure_command(
            f"{title}: run, another seed", "run", suite, "--debug", "--set", "seeds=1"
        )
        yield timing
        fraction = (_get_cache_bytes() - cache_bytes) / (count * _DECODED_BYTES)
        print(f"{title}: the cache is {fraction:.2%} of the decoded size")
    shutil.rmtree(root)


def benchmark_pretraining() -> Iterator[Timing]:
    for count in (100_000, 1_000_000):
        yield from _measure_layout("webdataset", _write_shards, count, is_trained=True)
        yield from _measure_layout("synth-pedes", _write_loose_files, count, is_trained=False)


def list_photographs() -> list[bytes]:
    """Return the JPEGs under $BENCHMARK_IMAGES, or else scikit-learn's two photographs, cropped."""
    if directory := os.environ.get("BENCHMARK_IMAGES"):
        return [path.read_bytes() for path in sorted(Path(directory).rglob("*.jpg"))[:2000]]
    from sklearn.datasets import load_sample_images

    rng = Random(0)
    crops = []
    for pixels in load_sample_images().images * 300:
        height = rng.randrange(150, 420)
        top, left = rng.randrange(427 - height), rng.randrange(640 - height // 3)
        crop = pixels[top : top + height, left : left + height // 3]
        Image.fromarray(crop).save(file := io.BytesIO(), "JPEG", quality=90)
        crops.append(file.getvalue())
    return crops


def _measure_cpu_seconds(batches: Iterator[Any], batch_count: int) -> float:
    """Return this process's CPU time for each pair, after one batch of warm-up."""
    next(batches)
    start_seconds = time.process_time()
    pair_count = _BATCH_SIZE * sum(1 for _ in islice(batches, batch_count))
    return (time.process_time() - start_seconds) / pair_count


def benchmark_loader() -> Iterator[Timing]:
    """Read the same shard on one core with both loaders, alternately, and take the median of five.

    Each loader does all that precedes the transfer to the device. Ours augments and normalises there.
    """
    import open_clip
    import torch
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    from harness.data.loader import Loader
    from harness.data.prepare import PreparedDataset

    torch.set_num_threads(1)
    photographs = list_photographs()
    pair_count = 32 * _BATCH_SIZE
    members = []
    for index, (key, _, captions) in enumerate(generate_samples(pair_count)):
        image = photographs[index % len(photographs)] + index.to_bytes(4)
        members += [(f"{key}.jpg", image), (f"{key}.txt", captions[0].encode())]
    Path("photographs").mkdir()
    shard = Path("photographs/00000.tar").absolute()
    _write_shard(shard, members)

    os.environ["HARNESS_DECODED_GB"] = "0"
    job = suites.plan_suite(_write_suite("webdataset", shard.parent)).trials[0].job
    data = PreparedDataset(job.data, job.get_needs())
    del os.environ["HARNESS_DECODED_GB"]
    loader = Loader(data.splits["train"], data.get_info().vocabulary, torch.device("cpu"))
    batches = np.random.default_rng(0).permutation(pair_count).reshape(-1, _BATCH_SIZE)

    options = f"--train-data {shard} --train-num-samples {pair_count} --batch-size {_BATCH_SIZE} --workers 0"
    arguments = parse_args(options.split())
    arguments.world_size, arguments.rank = 1, 0
    transform = open_clip.image_transform((384, 128), is_train=True)
    tokenizer = open_clip.get_tokenizer("ViT-B-16")
    peer = get_wds_dataset(
        arguments, transform, is_train=True, tokenizer=tokenizer, model_traits=CLIP_TRAITS
    ).dataloader

    rounds = [
        [
            _measure_cpu_seconds(iter(epoch), len(batches) - 1)
            for epoch in (loader.iter_epoch(batches, 0, 0), peer)
        ]
        for _ in range(5)
    ]
    seconds, peer_seconds = np.median(rounds, axis=0)
    remark = (
        f"{1 / seconds:,.0f} and {1 / peer_seconds:,.0f} pairs a second; "
        f"{_GPU_PAIRS_PER_SECOND:,} a second need {_GPU_PAIRS_PER_SECOND * seconds:.1f} cores"
    )
    yield Timing("A pair at 384 x 128 on one core, beside open_clip", seconds, peer_seconds, remark)
