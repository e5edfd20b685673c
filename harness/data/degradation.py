"""Degradations of the training split: caption noise, and subsampling of identities or images."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from harness.errors import InvalidInputError, MissingDataError

from .corpus import Split


def _sample_indices(total: int, fraction: float, seed: list[int]) -> np.ndarray:
    """Sample floor(`fraction` * `total`) indices without replacement.

    Trial ids depend on the result, so it uses `RandomState`, whose stream is stable across
    versions.
    """
    count = int(Fraction(str(fraction)) * total)
    return np.random.RandomState(seed).permutation(total)[:count]


def _permute_captions(split: Split, sources: np.ndarray) -> Split:
    """Return `split` with caption i replaced by caption `sources[i]`."""
    return replace(split, captions=split.captions[sources], ids=None)


def add_caption_noise(split: Split, rate: float, seed: int) -> Split:
    """Shuffle the fraction `rate` of the captions. Each pair keeps its image and its identity."""
    sources = np.arange(len(split.captions))
    noisy_indices = _sample_indices(len(sources), rate, [seed, 0])
    sources[np.sort(noisy_indices)] = noisy_indices
    return _permute_captions(split, sources)


def subsample_identities(split: Split, fraction: float, seed: int) -> Split:
    """Return a random `fraction` of the identities of `split`, with their images and captions."""
    identity_count = split.get_counts()[2]
    kept_identities = _sample_indices(identity_count, fraction, [seed, 1])
    if len(kept_identities) < 2:
        raise InvalidInputError(
            f"data.train_share is {fraction:g}, which leaves {len(kept_identities)} of the {identity_count:,} training "
            "identities. Training needs at least 2."
        )
    return split.select_images(np.isin(split.identities, kept_identities))


def subsample_images(split: Split, count: int, seed: int) -> Split:
    """Return `count` random images of `split` with their captions. A smaller count gives a subset."""
    image_count = len(split.images)
    if count > image_count:
        raise InvalidInputError(
            f"data.sample_count is {count:,}, but the training split has only {image_count:,} images."
        )
    keep = np.zeros(image_count, bool)
    keep[_sample_indices(image_count, 1, [seed, 2])[:count]] = True
    return split.select_images(keep)


def apply_noise_index(split: Split, path: Path) -> Split:
    """Permute the captions of `split` by the indices in the .npy file `path`."""
    if not path.is_file():
        raise MissingDataError(f"data.noise_index: there is no file {path}.")
    try:
        sources = np.asarray(np.load(path, allow_pickle=False))
    except (ValueError, EOFError, BadZipFile) as error:
        raise InvalidInputError(
            f"data.noise_index: {path} is not a valid .npy file of numbers."
        ) from error
    pair_count = len(split.captions)
    if sources.ndim != 1 or sources.dtype.kind not in "iuf":
        raise InvalidInputError(
            f"data.noise_index: {path} must contain a one-dimensional array of integers."
        )
    if len(sources) != pair_count:
        raise InvalidInputError(
            f"data.noise_index: {path} has {len(sources):,} rows, and the training split has "
            f"{pair_count:,} pairs. Use a file that was made for this dataset's full training split."
        )
    if not np.array_equal(np.sort(sources), np.arange(pair_count)):
        raise InvalidInputError(
            f"data.noise_index: {path} should name each pair from 0 to {pair_count - 1:,} once, as "
            "RDE's files do. A file that names an image for each caption is not supported."
        )
    return _permute_captions(split, sources.astype(np.int64))
