"""Scores and embeddings from NumPy, PyTorch and safetensors files."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.corpus import Pairing, compute_row_digest
from harness.errors import InvalidInputError, format_error
from harness.store.record import Protocol
from harness.utils.console import print_message

from .protocols import Evaluation, Scorer, split_folds
from .ties import find_representatives, tie_tiles
from .tiles import Tiles, choose_tile_size, group_by_identity


def read_matrix(path: Path, is_expected_shape: Callable[[tuple[int, ...]], bool]) -> np.ndarray:
    """Read a numeric matrix from `path`.

    If the file has several, `path` may select one as `FILE:NAME`. Otherwise exactly one of them
    must satisfy `is_expected_shape`.
    """
    key = None
    if not path.exists() and ":" in path.name:
        name, _, key = path.name.rpartition(":")
        path = path.with_name(name)
    matrices = {
        name: array
        for name, array in _read_arrays(path).items()
        if array.ndim == 2 and array.dtype.kind in "fiu"
    }
    if not matrices:
        raise InvalidInputError(
            f"{path} contains no two-dimensional array of numbers. Save the matrix alone, or in a "
            "dictionary."
        )
    if key is not None:
        candidates = [name for name in matrices if name == key]
    else:
        candidates = [
            name
            for name, array in matrices.items()
            if len(matrices) == 1 or is_expected_shape(array.shape)
        ]
    if len(candidates) != 1:
        contents = ", ".join(
            f"{name} ({array.shape[0]:,} x {array.shape[1]:,})" for name, array in matrices.items()
        )
        raise InvalidInputError(
            f"{path} contains {contents}. Select one, as in {path}:{next(iter(matrices))}"
        )
    if key is None and len(matrices) > 1:
        print_message(
            f"Reading {candidates[0]} from {path}: no other array there has the right shape."
        )
    return matrices[candidates[0]]


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise InvalidInputError(f"Cannot read {path}: No such file.")
    if path.suffix.lower() in (".pt", ".pth", ".safetensors"):
        return _read_tensors(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"matrix": loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInputError(
            f"Cannot read {path}: not a valid array of numbers. "
            "Save it as .npy, .npz, .pt or .safetensors."
        ) from error


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Read the tensors of a PyTorch or safetensors file as arrays, without running pickled code."""
    import safetensors.torch
    import torch

    try:
        loaded: Any
        if path.suffix.lower() == ".safetensors":
            loaded = safetensors.torch.load_file(path)
        else:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InvalidInputError(
            f"Cannot read {path}: it contains something other than tensors, which could run code. "
            "Save the tensor alone, as in torch.save(torch.as_tensor(scores), path)."
        ) from error
    except Exception as error:  # unpickling a corrupt file can raise any exception
        raise InvalidInputError(
            f"Cannot read {path}: not a valid tensor file ({format_error(error)}). Save it again."
        ) from error
    arrays = {}
    for name, value in (loaded if isinstance(loaded, Mapping) else {"matrix": loaded}).items():
        if isinstance(value, torch.Tensor):
            tensor = value.detach().to_dense()
            if tensor.is_floating_point() and tensor.dtype != torch.float64:
                tensor = tensor.float()  # NumPy has no bfloat16
            arrays[str(name)] = tensor.numpy()
    return arrays


def load_matrix_scorer(path: Path, split: Pairing) -> Scorer:
    """Return a scorer for the matrix [captions, images] in `path`."""
    expected = (len(split.caption_images), len(split.identities))
    scores = read_matrix(path, lambda shape: shape == expected)
    if scores.shape != expected:
        is_transposed = scores.shape[::-1] == expected
        raise InvalidInputError(
            f"{path} is {scores.shape[0]:,} x {scores.shape[1]:,}, but the split has "
            f"{expected[0]:,} captions (rows) and {expected[1]:,} images (columns). "
            + ("Transpose it." if is_transposed else "Check --root and --split.")
        )
    if expected[0] == expected[1]:
        print_message(
            f"{path} is square: its rows were taken for captions and its columns for images. "
            "If it is the other way round, the two directions are swapped; transpose it."
        )

    def scorer(captions: np.ndarray, images: np.ndarray) -> np.ndarray:
        return scores if len(images) == expected[1] else scores[np.ix_(captions, images)]

    return scorer


def make_cosine_tiles(
    texts: np.ndarray, images: np.ndarray, text_identities: np.ndarray, image_identities: np.ndarray
) -> Tiles:
    """Return the cosine similarities of the embeddings `texts` and `images`, as tiles."""
    rows = group_by_identity(text_identities, choose_tile_size(len(images)))
    columns = group_by_identity(image_identities, choose_tile_size(len(texts)))
    text_groups = [_normalize_rows(texts[group]) for group in rows]
    image_groups = [_normalize_rows(images[group]) for group in columns]
    tiles = Tiles(rows, columns, lambda row, column: text_groups[row] @ image_groups[column].T)
    return tie_tiles(tiles, _find_equal_rows(texts), _find_equal_rows(images))


def _find_equal_rows(embeddings: np.ndarray) -> np.ndarray:
    """Return the index of the first row of `embeddings` that equals each row."""
    rows = np.asarray(embeddings)
    # Only rows that share their maximum are hashed, which is usually a small fraction.
    _, groups, counts = np.unique(rows.max(1, initial=0), return_inverse=True, return_counts=True)
    candidates = np.flatnonzero(counts[groups] > 1)
    # Adding 0 turns -0.0 into 0.0.
    digests = (compute_row_digest(rows[index] + 0) for index in candidates)
    representatives = np.arange(len(rows))
    representatives[candidates] = candidates[find_representatives(digests)]
    return representatives


def _normalize_rows(embeddings: np.ndarray) -> np.ndarray:
    rows = np.asarray(embeddings, np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)


def load_embedding_scorer(text_path: Path, image_path: Path, split: Pairing) -> Scorer:
    """Return a cosine-similarity scorer for the embeddings in `text_path` and `image_path`."""

    def read_embeddings(path: Path, expected_count: int, noun: str) -> np.ndarray:
        rows = read_matrix(path, lambda shape: shape[0] == expected_count)
        if len(rows) != expected_count:
            raise InvalidInputError(
                f"{path} has {len(rows):,} rows, but the split has {expected_count:,} {noun}. "
                "Give one row for each, in the order of the annotations."
            )
        return rows

    texts = read_embeddings(text_path, len(split.caption_images), "captions")
    gallery = read_embeddings(image_path, len(split.identities), "images")
    return make_embedding_scorer(texts, gallery, split)


def make_embedding_scorer(texts: np.ndarray, gallery: np.ndarray, split: Pairing) -> Scorer:
    """Return a cosine-similarity scorer for `texts` [captions, d] and `gallery` [images, d]."""
    if texts.shape[1] != gallery.shape[1]:
        raise InvalidInputError(
            f"The embeddings' widths differ: {texts.shape[1]} and {gallery.shape[1]}."
        )

    def scorer(captions: np.ndarray, images: np.ndarray) -> Tiles:
        caption_identities = split.identities[split.caption_images[captions]]
        if len(images) == len(gallery):
            return make_cosine_tiles(texts, gallery, caption_identities, split.identities)
        return make_cosine_tiles(
            texts[captions], gallery[images], caption_identities, split.identities[images]
        )

    return scorer


def get_chance_warning(evaluation: Evaluation, split: Pairing, protocol: Protocol) -> str | None:
    """Return a warning if the mean text-to-image rank is near or below chance level, or else None.

    The rank of each caption's first match is compared with its expectation under a random order,
    and with the worst possible rank.
    """
    galleries = split_folds(len(split.identities), protocol)
    gallery_size = len(galleries[0])
    match_counts = np.bincount(split.identities)[evaluation.queries["t2i.identity"]].clip(
        max=gallery_size
    )
    chance_rank = np.mean((gallery_size + 1) / (match_counts + 1))
    worst_rank = np.mean(gallery_size - match_counts + 1)
    mean_rank = evaluation.queries["t2i.rank"].mean()
    if mean_rank > chance_rank + (worst_rank - chance_rank) / 3:
        return (
            "These scores are far below chance. Larger must mean more alike, and ties count "
            "against a match: if they are distances, negate them."
        )
    if mean_rank - 1 > 0.8 * (chance_rank - 1):
        return (
            "These scores are about as good as chance. Check that captions and images are in "
            "the order of the annotations."
        )
    return None
