"""Embeddings of a split from a caller's functions, one for images and one for captions."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from harness.data.image_files import MISSING_DIGEST, ImageFiles
from harness.data.images import read_image
from harness.data.source import DataSource
from harness.errors import InvalidInputError, format_error, format_list
from harness.utils.console import track_progress
from harness.utils.machine import get_cpu_count

from .imported import make_embedding_scorer
from .protocols import Scorer
from .ties import find_duplicates, find_representatives

Encoder = Callable[[list[Any]], Any]


def encode_split(
    source: DataSource, split: str, encode_images: Encoder, encode_texts: Encoder, batch_size: int
) -> Scorer:
    """Encode `split` of `source` in batches of `batch_size`, and return its cosine scorer.

    Identical items are encoded once. They then tie, although rounding may depend on the batch.
    """
    files = _require_image_files(source, split)
    captions = source.get_split(split).captions.tolist()
    representatives = find_representatives(captions)
    # Captions of similar length need less padding. The longest come first, to fail early on memory.
    order = sorted(np.unique(representatives).tolist(), key=lambda index: -len(captions[index]))
    texts = _encode_items(
        encode_texts,
        "encode_texts",
        (captions[index] for index in order),
        order,
        representatives,
        batch_size,
    )

    representatives = find_representatives(source.get_image_index(split).digests.tolist())
    order = np.unique(representatives).tolist()
    with ThreadPoolExecutor(get_cpu_count()) as pool:  # decodes a batch ahead of the model
        decoded = pool.map(partial(read_image, files), order, buffersize=batch_size)
        images = _encode_items(
            encode_images, "encode_images", decoded, order, representatives, batch_size
        )
    return make_embedding_scorer(texts, images, source.get_pairing(split))


def _require_image_files(source: DataSource, split: str) -> ImageFiles:
    files = source.get_split(split).images
    if not isinstance(files, ImageFiles):
        raise InvalidInputError(
            f"{source.dataset.name} has region features and no images to pass to encode_images. "
            "Choose a dataset of images, or save the embeddings and use `harness score`."
        )
    missing = np.flatnonzero(source.get_image_index(split).digests == MISSING_DIGEST)
    if len(missing):
        raise InvalidInputError(
            f"These images of the {split} split of {source.dataset.name} are missing:"
            f"{format_list([*files[missing].iter_names()])}"
        )
    return files


def _encode_items(
    encode: Encoder,
    name: str,
    items: Iterable[Any],
    order: list[int],
    representatives: np.ndarray,
    batch_size: int,
) -> np.ndarray:
    """Return the embeddings [len(representatives), d] from `encode`, which errors call `name`.

    `items` are the distinct items, and `order` has the index of each in the split.
    """
    embeddings = None
    batches = batched(zip(order, items, strict=True), batch_size, strict=False)
    for batch in track_progress(batches, f"Calling {name}", len(order), batch_size):
        rows = _convert_embeddings(encode([item for _, item in batch]), name, len(batch))
        if embeddings is None:
            embeddings = np.empty((len(representatives), rows.shape[1]), np.float32)
        if rows.shape[1] != embeddings.shape[1]:
            raise InvalidInputError(
                f"{name} returned embeddings of width {embeddings.shape[1]} and then of width {rows.shape[1]}."
            )
        embeddings[[index for index, _ in batch]] = rows
    assert embeddings is not None
    duplicates = find_duplicates(representatives)
    embeddings[duplicates] = embeddings[representatives[duplicates]]
    return embeddings


def _convert_to_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a tensor may have a gradient, be on a GPU, or be in bfloat16
        value = value.detach().cpu().float().numpy()
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [*map(_convert_to_array, value)]
    return np.asarray(value, np.float32)


def _convert_embeddings(output: Any, name: str, item_count: int) -> np.ndarray:
    """Return the `output` of the function `name` as float32 [item_count, d], or raise an error."""
    expected = (
        f"Expected an array or tensor of shape ({item_count}, width), with a row for each item."
    )
    try:
        rows = _convert_to_array(output)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{name} returned a value of type {type(output).__name__} ({format_error(error)}). {expected}"
        ) from error
    if rows.ndim != 2 or len(rows) != item_count or not rows.size:
        actual = "None" if output is None else f"the shape {rows.shape}"
        raise InvalidInputError(f"{name} returned {actual}. {expected}")
    if not np.isfinite(rows).all():
        raise InvalidInputError(f"{name} returned NaN or infinite values.")
    return rows
