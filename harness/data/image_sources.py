"""Sources of a split's pixels by index. All give the same pixels, so the choice is in no id."""

import gc
import mmap
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, Protocol

import numpy as np

from harness.errors import InvalidInputError
from harness.fingerprint.code.tracing import suspend_tracing
from harness.model.spec import Pixels

from .image_files import ImageFiles
from .images import read_image, resize_image

_DECODED_LIMIT_VARIABLE = "HARNESS_DECODED_GB"
_MIN_DECODED_LIMIT, _MAX_DECODED_LIMIT = 10e9, 50e9
_PREFETCHED_BATCHES = 3


class ImageSource(Protocol):
    """Pixels [N, H, W, 3] or region features [N, regions, width]. An array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def get_decoded_bytes(image_count: int, shape: Pixels) -> int:
    return image_count * shape.height * shape.width * 3


def should_decode_once(image_count: int, file_bytes: int, shape: Pixels) -> bool:
    """Return whether a split is small enough to be decoded into the cache.

    Large files are slow to decode, so the limit grows with their total size, `file_bytes`.
    """
    limit = min(max(file_bytes, _MIN_DECODED_LIMIT), _MAX_DECODED_LIMIT)
    if value := os.environ.get(_DECODED_LIMIT_VARIABLE):
        try:
            limit = float(value) * 1e9
        except ValueError:
            raise InvalidInputError(
                f"{_DECODED_LIMIT_VARIABLE} is {value!r}. It must be a number of gigabytes."
            ) from None
    return get_decoded_bytes(image_count, shape) <= limit


class CompressedImages:
    """Decodes `files` whenever they are read."""

    ndim = 4

    def __init__(self, files: ImageFiles, shape: Pixels) -> None:
        self.files = files
        self.pixels = shape
        self.shape = (len(files), shape.height, shape.width, 3)

    def decode_image(self, row: int) -> np.ndarray:
        with suspend_tracing():  # a model's hook may be reading the training set
            return resize_image(read_image(self.files, row), self.pixels)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self.decode_image(row) for row in rows.tolist()])


class ConcatenatedImages:
    """The rows of several sources of one shape, one after another."""

    def __init__(self, parts: Sequence[ImageSource]) -> None:
        self.parts = parts
        self.offsets = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = (int(self.offsets[-1]), *parts[0].shape[1:])
        self.ndim = len(self.shape)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        part_indices = np.searchsorted(self.offsets, rows, side="right") - 1
        images = np.empty((len(rows), *self.shape[1:]), np.uint8 if self.ndim == 4 else np.float32)
        for index in np.unique(part_indices):
            is_in_part = part_indices == index
            images[is_in_part] = self.parts[index][rows[is_in_part] - self.offsets[index]]
        return images


def is_compressed(images: ImageSource) -> bool:
    parts = images.parts if isinstance(images, ConcatenatedImages) else [images]
    return any(isinstance(part, CompressedImages) for part in parts)


_inherited: dict[str, Any] = {}
"""In a process of a `DecodePool`: the source and the shared buffer."""


class _DecoderContext(ForkContext):
    class Process(ForkProcess):
        terminate = ForkProcess.kill  # a broken pool terminates its decoders, which ignore SIGTERM


def _initialize_decoder(images: ImageSource, buffer: np.ndarray) -> None:
    gc.freeze()  # collecting the parent's garbage could call CUDA
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # training continues until a checkpoint
        signal.signal(signal_number, signal.SIG_IGN)
    _inherited.update(images=images, buffer=buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _decode_rows(slot: int, start: int, rows: np.ndarray) -> None:
    images, buffer = _inherited["images"], _inherited["buffer"]
    for offset in range(len(rows)):  # one at a time, so that the pixels stay in the CPU's cache
        buffer[slot, start + offset] = images[rows[offset : offset + 1]][0]


class DecodePool(Iterator[np.ndarray]):
    """Yields `images[rows]` for each row of `batches`, decoded ahead by forked processes.

    Threads would contend with the training step for the GIL. The pixels pass through anonymous
    shared memory, which a container's small /dev/shm does not limit.
    """

    def __init__(self, images: ImageSource, batches: np.ndarray, process_count: int) -> None:
        shape = (_PREFETCHED_BATCHES, batches.shape[1], *images.shape[1:])
        self.buffer = np.ndarray(shape, np.uint8, mmap.mmap(-1, int(np.prod(shape))))
        self.batches = iter(batches)
        self.chunk_size = -(-batches.shape[1] // process_count)
        self.executor = ProcessPoolExecutor(
            process_count,
            _DecoderContext(),
            _initialize_decoder,
            (images, self.buffer),
        )
        self.pending: deque[tuple[int, list[Future[None]]]] = deque()
        for slot in range(_PREFETCHED_BATCHES):
            self._submit_batch(slot)

    def _submit_batch(self, slot: int) -> None:
        if (rows := next(self.batches, None)) is not None:
            futures = [
                self.executor.submit(
                    _decode_rows, slot, start, rows[start : start + self.chunk_size]
                )
                for start in range(0, len(rows), self.chunk_size)
            ]
            self.pending.append((slot, futures))

    def __next__(self) -> np.ndarray:
        if not self.pending:
            raise StopIteration
        slot, futures = self.pending.popleft()
        for future in futures:
            future.result()
        images = self.buffer[slot].copy()
        self._submit_batch(slot)
        return images

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)
