"""Random data at full size, with real caption lengths. It needs no download and no parser."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.data.adapters.pedes import CuhkPedes
from harness.data.augment import Augmenter
from harness.data.prepare import PreparedSplit
from harness.data.sampling import sample_epoch_batches
from harness.data.text.captions import TokenizedCaptions
from harness.data.text.tokenizers import build_compact_vocabulary
from harness.model.benchmark import Benchmark
from harness.model.module import Model
from harness.model.spec import DataInfo, Needs, Pixels
from harness.settings import AugmentSettings, TrainSettings
from harness.utils import devices

CAPTIONS_PER_IMAGE = 5
_IDENTITY_COUNT = 11_003
_REGION_SHAPE = (36, 2048)

# Quantiles of the token count, with start and end tokens: RSTPReid's validation captions under
# CLIP's tokenizer, and Flickr8k's captions stretched to Flickr30K's mean of 16.
_QUANTILES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_PERSON_LENGTHS = np.array([22, 25, 27, 28, 29, 30, 32, 34, 36, 39, 42, 48, 58])
_SCENE_LENGTHS = np.array([4, 9, 10, 11, 12, 13, 14, 15, 17, 19, 21, 25, 37]) * 16 / 13.8


@dataclass(frozen=True)
class Workload:
    model: Model
    info: DataInfo
    split: PreparedSplit
    train: TrainSettings
    augmenter: Augmenter

    def sample_batches(self) -> np.ndarray:
        """Return the batch indices of five epochs, which is more than a measurement needs."""
        identities = self.split.caption_identities
        return np.concatenate(
            [sample_epoch_batches(identities, self.train, 0, n) for n in range(5)]
        )


def resolve_benchmark_settings(
    benchmark: Benchmark, overrides: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the paper's recipe with `overrides` and without pretrained weights, by section."""
    values = benchmark.model.defaults(CuhkPedes()) | {"model.pretrained": False}
    sections: dict[str, dict[str, Any]] = {"model": {}, "train": {}, "augment": {}}
    for key, value in (values | benchmark.settings | overrides).items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    return sections


def has_pixel_input(benchmark: Benchmark) -> bool:
    settings = benchmark.model(**resolve_benchmark_settings(benchmark, {})["model"])
    return isinstance(settings.needs().images, Pixels)


def build_workload(
    benchmark: Benchmark, overrides: dict[str, Any], image_count: int = 1000
) -> Workload:
    """Build a model and `image_count` random images with captions, identically in every process."""
    if benchmark.cpu_batch_size and not devices.is_gpu(devices.get_default_device()):
        overrides = {"train.batch_size": benchmark.cpu_batch_size} | overrides
    vocabulary = build_compact_vocabulary([f"w{n}" for n in range(benchmark.words - 4)])
    with tempfile.TemporaryDirectory() as directory:
        files = benchmark.files(Path(directory)) if benchmark.files else {}
        sections = resolve_benchmark_settings(benchmark, files | overrides)
        settings = benchmark.model(**sections["model"])
        region_width = 0 if isinstance(settings.needs().images, Pixels) else _REGION_SHAPE[1]
        info = DataInfo(vocabulary, [6] * _IDENTITY_COUNT, region_width)
        torch.manual_seed(0)
        model = settings.build(info)
    split = _generate_split(settings.needs(), vocabulary.pieces, image_count)
    augmenter = Augmenter(AugmentSettings(**sections["augment"]), vocabulary)
    return Workload(model, info, split, TrainSettings(**sections["train"]), augmenter)


def _generate_split(needs: Needs, pieces: list[str], image_count: int) -> PreparedSplit:
    generator = np.random.default_rng(0)
    caption_count = CAPTIONS_PER_IMAGE * image_count
    quantiles = _PERSON_LENGTHS if isinstance(needs.images, Pixels) else _SCENE_LENGTHS
    lengths = (
        np.interp(generator.random(caption_count), _QUANTILES, quantiles).round().astype(np.int64)
    )
    width = lengths.max()
    tokens = generator.integers(4, len(pieces), (caption_count, width), np.int32)
    word_indices = np.tile(np.arange(width, dtype=np.int16), (caption_count, 1))
    image_data: np.ndarray
    if isinstance(needs.images, Pixels):
        shape = (image_count, needs.images.height, needs.images.width, 3)
        image_data = generator.integers(0, 256, shape, np.uint8)
    else:
        image_data = generator.random((image_count, *_REGION_SHAPE), np.float32)
    return PreparedSplit(
        image_data,
        np.arange(image_count),
        np.arange(image_count) % _IDENTITY_COUNT,
        np.arange(image_count).repeat(CAPTIONS_PER_IMAGE),
        TokenizedCaptions(pieces, tokens, word_indices, lengths, 0),
        generator.integers(0, 8, (caption_count, width, width), np.uint8) if needs.parses else None,
    )
