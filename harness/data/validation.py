"""Validation of a local copy of a dataset: counts, warnings and unusable images."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

import numpy as np

from harness.errors import InvalidInputError, abbreviate_names, format_list

from .image_files import MISSING_DIGEST, ImageFiles
from .image_index import MAX_SKIPPED_FRACTION
from .source import DataSource

_COUNT_NAMES = ("images", "captions", "identities")


@dataclass(frozen=True)
class DatasetFindings:
    splits: dict[str, dict[str, int]]
    warnings: list[str]
    faults: list[str]
    """One message for each unusable image that is not skipped. No trial starts while there are any."""

    def raise_for_faults(self, name: str) -> None:
        if self.faults:
            raise InvalidInputError(
                f"{name} has images that cannot be used:{format_list(self.faults)}\n"
                f"Only a training split skips such images, and at most {MAX_SKIPPED_FRACTION:.1%} of its own."
            )


def check_dataset(source: DataSource, splits: list[str]) -> DatasetFindings:
    """Return the counts, warnings and faults of `splits`. The result is cached."""

    def compute_findings() -> dict[str, Any]:
        result = DatasetFindings({}, _collect_warnings(source, splits), [])
        for name in splits:
            counts = source.get_split(name).get_counts()
            result.splits[name] = dict(zip(_COUNT_NAMES, counts, strict=True))
            index = source.get_image_index(name)
            if skipped := index.get_skipped_images(name):
                examples = abbreviate_names(index.describe_faults(), 3)
                result.warnings.append(f"Images that training skips: {len(skipped):,}. {examples}.")
            else:
                result.faults.extend(index.describe_faults())
        return asdict(result)

    return DatasetFindings(
        **source.get_cached(
            f"findings for {_get_image_fingerprints(source, splits)}", compute_findings
        )
    )


def get_dataset_warnings(source: DataSource, splits: list[str]) -> list[str]:
    """Return the warnings for `splits`. Only their images are read, and those may be missing."""
    name = f"warnings for {_get_image_fingerprints(source, splits)}"
    return source.get_cached(name, lambda: _collect_warnings(source, splits))


def _get_image_fingerprints(source: DataSource, splits: list[str]) -> dict[str, str]:
    """Return the image fingerprint of each split. Findings depend on these and the annotations."""
    return {name: source.get_fingerprint(name).images for name in splits}


def _collect_warnings(source: DataSource, splits: list[str]) -> list[str]:
    warnings = list(source.corpus.warnings)
    for name, official in source.dataset.official.items():
        if name not in source.corpus.splits:
            warnings.append(f"The official release has a {name} split and this copy has none.")
        elif name in splits and not source.is_official(name):
            actual = format_split_counts(source.corpus.splits[name].get_counts())
            warnings.append(
                f"{name} has {actual}; the official release has {format_split_counts(official)}."
            )
    for name in splits:
        if name != "train" and source.get_split(name).get_counts()[2] == 1:
            warnings.append(f"{name} has one identity, so any model scores 100 on it.")
        warnings += _check_duplicates(source, name)
    for split_a, split_b in combinations(source.corpus.splits, 2):
        if split_a in splits or split_b in splits:
            warnings += _check_leakage(
                source, split_a, split_b, by_content={split_a, split_b} <= set(splits)
            )
    return warnings


def format_split_counts(counts: tuple[int, int, int]) -> str:
    """Format the image, caption and identity `counts` of a split."""
    return ", ".join(f"{count:,} {noun}" for count, noun in zip(counts, _COUNT_NAMES, strict=True))


def _hash_strings(strings: Iterable[str]) -> np.ndarray:
    """Return 64-bit hashes, so that millions of `strings` can be compared in little memory."""
    return np.fromiter(map(hash, strings), np.int64)


def _get_existing_digests(source: DataSource, name: str) -> np.ndarray:
    digests = source.get_image_index(name).digests
    return digests[digests != MISSING_DIGEST]


def _check_duplicates(source: DataSource, name: str) -> list[str]:
    """Return warnings about duplicate images, shared captions and uncaptioned images in a split."""
    split = source.get_split(name)
    digests = _get_existing_digests(source, name)
    caption_hashes = _hash_strings(map(str.lower, split.captions))
    order = np.argsort(caption_hashes)
    sorted_hashes = caption_hashes[order]
    is_shared = (np.diff(sorted_hashes) == 0) & (
        np.diff(split.identities[split.caption_images[order]]) != 0
    )
    counts = {
        "Images that repeat another byte for byte": len(digests) - len(np.unique(digests)),
        "Captions given to more than one identity": len(np.unique(sorted_hashes[1:][is_shared])),
        "Images without a caption": len(split.images) - len(np.unique(split.caption_images)),
    }
    return [f"{label} in {name}: {count:,}." for label, count in counts.items() if count]


def _check_leakage(source: DataSource, split_a: str, split_b: str, by_content: bool) -> list[str]:
    """Return warnings about images and identities that are in both `split_a` and `split_b`.

    Images are compared by digest if `by_content` is true, and otherwise by path.
    """

    def get_image_keys(name: str) -> np.ndarray:
        if by_content and len(digests := _get_existing_digests(source, name)):
            return digests.view(np.int64)
        files = source.get_split(name).images
        return _hash_strings(files.iter_names() if isinstance(files, ImageFiles) else ())

    def get_identity_keys(name: str) -> np.ndarray:
        return _hash_strings(source.get_split(name).identity_names or ())

    counts = {
        label: len(np.intersect1d(get_keys(split_a), get_keys(split_b)))
        for label, get_keys in (
            ("Identical images", get_image_keys),
            ("Identities", get_identity_keys),
        )
    }
    return [
        f"{label} in both {split_a} and {split_b}: {count:,}."
        for label, count in counts.items()
        if count
    ]
