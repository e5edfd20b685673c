"""Evaluation of 100,000 captions against 100,000 images, compared with the matrix products.

Each measurement runs in a fresh process, to isolate its peak memory.
"""

import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.data.prepare import PreparedSplit
from harness.data.text.captions import TokenizedCaptions
from harness.evaluation.imported import make_cosine_tiles
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.scoring import ModelScorer
from harness.model.module import Features, Model, Texts
from harness.model.spec import Vocabulary
from harness.utils.devices import CPU
from harness.utils.memory import retain_freed_memory

from .timing import Timing, time_function

SIZE = 100_000
WIDTH = 512
_IMAGES_PER_IDENTITY = 3  # as in CUHK-PEDES
_TILE_SIZE = 2000


class _Lookup(Model):
    """A model with free encoders: a caption's only token is a row index into `table`."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = table

    def encode_images(self, images: Tensor) -> Features:
        return {"global": images[:, 0]}

    def encode_texts(self, texts: Texts) -> Features:
        return {"global": self.table[texts.tokens[:, 1] - 4]}


def _evaluate_model(texts: np.ndarray, images: np.ndarray, identities: np.ndarray) -> None:
    indices = np.arange(len(texts))
    vocabulary = Vocabulary([str(number) for number in range(4 + len(indices))], 0, 1, 2, 3)
    tokens = np.stack([0 * indices, 4 + indices, 0 * indices + 1], axis=1)
    text = TokenizedCaptions(vocabulary.pieces, tokens, tokens, np.full(len(indices), 3), 0)
    split = PreparedSplit(images[:, None], indices, identities, indices, text, None)
    scoring = ModelScorer(_Lookup(torch.from_numpy(texts)), vocabulary, CPU)
    with retain_freed_memory():
        evaluate_scorer(scoring.make_scorer(split), identities, indices)


def _evaluate_embeddings(texts: np.ndarray, images: np.ndarray, identities: np.ndarray) -> None:
    tiles = make_cosine_tiles(texts, images, identities, identities)
    evaluate_scorer(lambda *_: tiles, identities, np.arange(len(texts)))


def _multiply_tiles(multiply: Callable[..., Any], texts: Any, images: Any, out: Any) -> None:
    for top in range(0, len(texts), _TILE_SIZE):
        for left in range(0, len(images), _TILE_SIZE):
            rows = texts[top : top + _TILE_SIZE]
            multiply(rows, images[left : left + _TILE_SIZE].T, out=out)


def _multiply_in_numpy(texts: np.ndarray, images: np.ndarray, identities: np.ndarray) -> None:
    _multiply_tiles(np.matmul, texts, images, np.empty((_TILE_SIZE, _TILE_SIZE), np.float32))


def _multiply_in_torch(texts: np.ndarray, images: np.ndarray, identities: np.ndarray) -> None:
    out = torch.empty(_TILE_SIZE, _TILE_SIZE)
    _multiply_tiles(torch.mm, torch.from_numpy(texts), torch.from_numpy(images), out)


class _ResourceUsage(NamedTuple):
    seconds: float
    processor_seconds: float
    gibibytes: float
    """The peak memory in addition to the input."""


def _measure_usage(
    function: Callable[[np.ndarray, np.ndarray, np.ndarray], None], size: int
) -> _ResourceUsage:
    rng = np.random.default_rng(0)
    texts = rng.standard_normal((size, WIDTH), np.float32)
    images = rng.standard_normal((size, WIDTH), np.float32)
    identities = rng.permutation(size) // _IMAGES_PER_IDENTITY
    initial_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_time = time.process_time()
    seconds = time_function(lambda: function(texts, images, identities))
    rss_increase = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss
    return _ResourceUsage(seconds, time.process_time() - start_time, rss_increase / 2**20)


def benchmark_galleries(size: int = SIZE) -> Iterator[Timing]:
    cases = {
        "a model": (_evaluate_model, _multiply_in_torch),
        "embeddings": (_evaluate_embeddings, _multiply_in_numpy),
    }
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        for name, functions in cases.items():
            evaluation, products = pool.map(_measure_usage, functions, [size, size])
            remark = (
                f"{evaluation.seconds / products.seconds:.2f} times the products alone "
                f"({products.seconds:.1f} s), and in processor time "
                f"{evaluation.processor_seconds / products.processor_seconds:.2f} times "
                f"({products.processor_seconds:.1f} s); {evaluation.gibibytes:.2f} GiB beyond the features"
            )
            yield Timing(
                f"Testing {name}, {size:,} x {size:,}, both directions",
                evaluation.seconds,
                remark=remark,
            )
