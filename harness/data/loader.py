"""Batch assembly from prepared arrays, and transfer to the device."""

import sys
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.model import distributed, rng
from harness.model.module import Texts
from harness.model.spec import Vocabulary
from harness.settings import TrainSettings
from harness.utils import devices

from .image_sources import DecodePool, is_compressed
from .prepare import PreparedSplit
from .sampling import sample_epoch_batches
from .text.captions import TokenizedCaptions

RawBatch = dict[str, Tensor]
"""A step's input before augmentation."""
COLUMN_PREFIX = "column "
"""The prefix of the keys of a `RawBatch` that hold `Batch.columns`."""

_CAPACITY_STANDARD_DEVIATIONS = 5
"""Of a batch's token count. About one batch in a million exceeds this."""


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def to_model_input(images: Tensor) -> Tensor:
    """Convert stored images (uint8 [B, H, W, 3]) or region features to a model's float input."""
    if images.dtype == torch.uint8:
        return images.permute(0, 3, 1, 2) / 255
    return images.float()


class TextReader:
    """Reads tokenized captions by row, as the token ids of `vocabulary`."""

    def __init__(
        self, text: TokenizedCaptions, distances: np.ndarray | None, vocabulary: Vocabulary
    ):
        self.text = text
        self.distances = distances
        self.token_ids = text.map_token_ids(vocabulary)

    def get_padded_width(self, rows: np.ndarray) -> int:
        """Return the length of the longest of `rows`, rounded up to a multiple of 8 if that fits."""
        return min(_round_up(int(self.text.lengths[rows].max()), 8), self.text.tokens.shape[1])

    def read_arrays(self, rows: np.ndarray, width: int) -> dict[str, np.ndarray]:
        arrays = {
            "tokens": self.token_ids[self.text.tokens[rows, :width]],
            "lengths": self.text.lengths[rows],
        }
        if self.distances is not None:
            arrays["distances"] = self.distances[rows, :width, :width]
        return arrays

    def read_texts(self, rows: np.ndarray, device: torch.device) -> Texts:
        arrays = self.read_arrays(rows, int(self.text.lengths[rows].max()))
        tensors = {name: devices.copy_to_device(array, device) for name, array in arrays.items()}
        capacity = int(arrays["lengths"].sum())
        return Texts(tensors["tokens"], tensors["lengths"], tensors.get("distances"), capacity)


class BatchShape(NamedTuple):
    """The padded width and the token capacity of one rank's shard of a batch, or of a micro-batch."""

    width: int
    capacity: int


def estimate_batch_shape(
    split: PreparedSplit, train: TrainSettings, micro_batch_count: int = 1
) -> BatchShape:
    """Return a shape that fits nearly every epoch.

    It does not depend on the seed, so all seeds share compiled code.
    """
    full_epoch = train.model_copy(update={"steps_per_epoch": None})
    batches = sample_epoch_batches(split.caption_identities, full_epoch, 0, 0, split.sources)
    token_counts = _count_tokens(split, batches, micro_batch_count)
    max_tokens = max(
        token_counts.max(), token_counts.mean() + _CAPACITY_STANDARD_DEVIATIONS * token_counts.std()
    )
    return BatchShape(split.text.tokens.shape[1], _round_up(int(max_tokens), 8))


def fit_batch_shape(
    split: PreparedSplit, batches: np.ndarray, default_shape: BatchShape, micro_batch_count: int = 1
) -> BatchShape:
    """Return `default_shape`, enlarged if necessary to fit all of an epoch's `batches`.

    With one shape per epoch, no batch needs a separate code path and memory.
    """
    max_tokens = int(_count_tokens(split, batches, micro_batch_count).max())
    return default_shape._replace(capacity=max(default_shape.capacity, _round_up(max_tokens, 8)))


def _count_tokens(split: PreparedSplit, batches: np.ndarray, micro_batch_count: int) -> np.ndarray:
    """Return the maximum number of tokens in each rank's micro-batches of each of `batches`."""
    lengths = split.max_lengths.take(batches, mode="wrap")
    part_count = len(batches) * distributed.get_world_size() * micro_batch_count
    return lengths.reshape(part_count, -1).sum(1)


class Loader:
    """Loads this rank's shard of each global batch, with its `Texts.capacity`.

    If `shape` is given, batches are padded to it and must fit in it.
    """

    def __init__(
        self,
        split: PreparedSplit,
        vocabulary: Vocabulary,
        device: torch.device,
        shape: BatchShape | None = None,
    ) -> None:
        self.split = split
        self.device = device
        self.shape = shape
        self.reader = TextReader(split.text, split.distances, vocabulary)

    def iter_epoch(
        self, batches: np.ndarray, seed: int, epoch: int
    ) -> Generator[tuple[RawBatch, int | None]]:
        """Yield each of `batches` of samples with its token capacity. A GPU's is prefetched."""
        split = self.split
        shard_size = batches.shape[1] // distributed.get_world_size()
        shard = slice(
            distributed.get_rank() * shard_size, (distributed.get_rank() + 1) * shard_size
        )
        image_rows = split.image_rows[split.caption_images.take(batches[:, shard], mode="wrap")]
        with closing(self._open_images(image_rows)) as images:
            host_batches = (
                self._read_batch(samples, shard, next(images), seed, epoch) for samples in batches
            )
            if not devices.is_gpu(self.device):
                yield from host_batches
                return
            with ThreadPoolExecutor(1) as executor:
                prefetch = executor.submit(next, host_batches, None)
                while host_batch := prefetch.result():
                    prefetch = executor.submit(next, host_batches, None)
                    raw, capacity = host_batch
                    # Pinning stays in this thread: no other may call CUDA while a graph is captured.
                    on_device = {
                        name: tensor.pin_memory().to(self.device, non_blocking=True)
                        for name, tensor in raw.items()
                    }
                    yield on_device, capacity

    def _open_images(self, image_rows: np.ndarray) -> DecodePool | Generator[np.ndarray]:
        """Return an iterator over the batches `image_rows`. The worker's other cores decode them."""
        images = self.split.images
        process_count = max(torch.get_num_threads() - 1, int(devices.is_gpu(self.device)))
        # macOS's libraries are not fork-safe.
        if (
            is_compressed(images)
            and process_count
            and len(image_rows) > 1
            and sys.platform == "linux"
        ):
            return DecodePool(images, image_rows, process_count)
        return (images[rows] for rows in image_rows)

    def _get_shape(self, global_rows: np.ndarray, rows: np.ndarray) -> tuple[int, int | None]:
        if self.shape:
            return self.shape
        if devices.is_gpu(self.device):
            return self.reader.get_padded_width(global_rows), int(
                self.split.text.lengths[rows].sum()
            )
        # On a CPU, counting tokens is cheap, so it is deferred until augmentation has removed some.
        return self.reader.get_padded_width(global_rows), None

    def _read_batch(
        self, samples: np.ndarray, shard: slice, images: np.ndarray, seed: int, epoch: int
    ) -> tuple[RawBatch, int | None]:
        """Return the `shard` of the global batch `samples`, whose `images` are already read."""
        split = self.split
        keys = rng.compute_sample_keys(seed, epoch, torch.from_numpy(np.ascontiguousarray(samples)))
        global_rows = samples % len(split.caption_images)
        pairs = global_rows[shard]
        if split.rewrites:
            draws = rng.draw_uniform(keys, "rewrites", 2).numpy()
            global_rows = split.rewrites.select_rows(global_rows, draws)
        rows = global_rows[shard]
        width, capacity = self._get_shape(global_rows, rows)
        arrays = self.reader.read_arrays(rows, width) | {
            "words": split.text.words[rows, :width].astype(np.int16),
            "images": images,
            "identities": split.identities[split.caption_images[pairs]],
            "samples": pairs,
            **{COLUMN_PREFIX + name: values[pairs] for name, values in split.columns.items()},
        }
        raw = {
            name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()
        }
        return raw | {"keys": keys[shard]}, capacity
