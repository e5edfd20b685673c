"""The in-memory representation that every dataset adapter produces."""

import hashlib
import math
import os
import posixpath
import unicodedata
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from harness.errors import InvalidInputError, suggest_name
from harness.utils.hashing import compute_digest

from .image_files import ArchiveMember, ImageFiles
from .strings import StringArray, StringArrayBuilder

SPLITS = ("train", "val", "test")
_SPLIT_ALIASES = {
    **{name: name for name in SPLITS},
    **{"training": "train", "restval": "train", "testing": "test"},
    **{"dev": "val", "valid": "val", "validation": "val"},
}


def normalize_split_name(name: str) -> str | None:
    """Return the canonical name of the split `name`, or None if it is not a split name."""
    return _SPLIT_ALIASES.get(name.strip().lower())


def compute_row_digest(row: np.ndarray) -> str:
    return hashlib.sha256(row.tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class FeatureRows:
    """Rows of an [N, regions, width] array on disk, which is memory-mapped and never fully loaded."""

    path: Path
    rows: np.ndarray
    image_paths: list[Path] | None = None
    """The paths of the images that the rows were computed from, if they are known."""

    def __len__(self) -> int:
        return len(self.rows)

    def open(self) -> np.ndarray:
        return np.load(self.path, mmap_mode="r")


@dataclass(frozen=True)
class Pairing:
    """The ground-truth matches between a split's captions and images, which suffice for ranking."""

    identities: np.ndarray
    caption_images: np.ndarray

    def get_counts(self) -> tuple[int, int, int]:
        """Return the numbers of images, captions and identities."""
        return len(self.identities), len(self.caption_images), int(self.identities.max()) + 1


@dataclass(frozen=True)
class Split:
    """A split's annotations, in arrays. Lists of paths and strings are converted."""

    images: ImageFiles | FeatureRows
    identities: np.ndarray
    """The identity of each image, numbered from 0 in order of appearance."""
    captions: StringArray
    caption_images: np.ndarray
    """For each caption, the index of its image."""
    identity_names: StringArray | None = None
    """The name of each identity in the annotations, if they have names."""
    ids: tuple[list[int], list[int]] | None = None
    """The caption ids and image ids that external annotations refer to."""
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """Further float32 values, with a row per caption. NaN marks a cell that is not numeric."""

    def __post_init__(self) -> None:
        if isinstance(self.images, list):
            object.__setattr__(self, "images", ImageFiles.from_paths(self.images))
        if isinstance(self.captions, list):  # an adapter need not call `clean_caption`
            normalized = (unicodedata.normalize("NFC", caption) for caption in self.captions)
            object.__setattr__(self, "captions", StringArray.from_strings(normalized))
        if isinstance(self.identity_names, list):
            object.__setattr__(
                self, "identity_names", StringArray.from_strings(self.identity_names)
            )

    def get_counts(self) -> tuple[int, int, int]:
        """Return the numbers of images, captions and identities."""
        return Pairing(self.identities, self.caption_images).get_counts()

    def select_images(self, keep: np.ndarray) -> Split:
        """Return the images for which the mask `keep` is true, with their captions."""
        image_indices = np.flatnonzero(keep)
        caption_indices = np.flatnonzero(keep[self.caption_images])
        images: ImageFiles | FeatureRows
        if isinstance(self.images, FeatureRows):
            image_paths = self.images.image_paths and [
                self.images.image_paths[i] for i in image_indices
            ]
            images = FeatureRows(self.images.path, self.images.rows[image_indices], image_paths)
        else:
            images = self.images[image_indices]
        kept_identities, identities = np.unique(self.identities[image_indices], return_inverse=True)
        return Split(
            images,
            identities,
            self.captions[caption_indices],
            (np.cumsum(keep) - 1)[self.caption_images[caption_indices]],
            self.identity_names and self.identity_names[kept_identities],
            columns={name: values[caption_indices] for name, values in self.columns.items()},
        )


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, Split]
    warnings: list[str] = field(default_factory=list)
    split_advice: str = ""
    """Advice that is appended to errors about a missing split or an unexpected split size."""

    def hold_out_validation(self, identity_count: int) -> Corpus:
        """Move `identity_count` identities from train to val.

        The selection depends only on the data.
        """
        if "val" in self.splits:
            raise InvalidInputError(
                "data.val_identities is for datasets without a validation split."
            )
        total = self.splits["train"].get_counts()[2] if "train" in self.splits else 0
        if identity_count >= total:
            raise InvalidInputError(
                f"data.val_identities is {identity_count}, but train has only {total}."
            )
        train = self.splits["train"]
        is_held_out = np.isin(
            train.identities, sorted(range(total), key=compute_digest)[:identity_count]
        )
        new_splits = {
            "train": train.select_images(~is_held_out),
            "val": train.select_images(is_held_out),
        }
        return replace(self, splits=self.splits | new_splits)


class Entry(NamedTuple):
    """An image with some of its captions, as read from an annotation file."""

    place: str
    """The file and the line or entry number, for error messages."""
    split: str
    image: str
    """The image's path, relative to the image directory."""
    captions: list[str]
    identity: str | None = None
    image_directory: Path | None = None
    """The image directory of this entry, if the dataset has several."""
    columns: Mapping[str, float | Sequence[float]] | None = None
    """Numbers that a model can request through `Needs.columns`. They apply to all `captions`."""
    member: ArchiveMember | None = None
    """The image's location within the file `image`, if that is an archive."""


class _SplitBuilder:
    """Accumulates the entries of one split, without a Python object per caption."""

    def __init__(self, first_entry: Entry) -> None:
        self.first_entry = first_entry
        self.image_indices: dict[str | int, int] = {}
        """The index of each image, by every spelling of its path or, in an archive, by its digest."""
        self.files = StringArrayBuilder()
        self.member_names = StringArrayBuilder()
        self.member_numbers = array("Q")
        """The offset, size and digest of each member."""
        self.identity_indices: dict[str, int] = {}
        self.identity_count = 0
        self.identities = array("q")
        self.captions = StringArrayBuilder()
        self.caption_images = array("q")
        self.columns = {name: array("f") for name in first_entry.columns or ()}

    def _add_image(self, entry: Entry, image_directory: Path) -> int:
        """Return the index of the image of `entry`, which is added if it is new."""
        member = entry.member
        key = member.digest if member else entry.image
        if key in self.image_indices:
            return self.image_indices[key]
        path = _resolve_image_path(entry, image_directory)
        new_index = len(self.identities)
        index = self.image_indices.setdefault(key if member else path, new_index)
        self.image_indices[key] = index
        if index == new_index:
            self.files.append(f"{image_directory}/{path}")
            if member:
                self.member_names.append(member.name)
                self.member_numbers.extend(member[1:])
            identity = self.identity_count
            if entry.identity is not None:
                identity = self.identity_indices.setdefault(entry.identity, identity)
            self.identities.append(identity)
            self.identity_count = max(self.identity_count, identity + 1)
        return index

    def add_entry(self, entry: Entry, image_directory: Path) -> None:
        image_index = self._add_image(entry, image_directory)
        if (
            entry.identity is not None
            and self.identity_indices.get(entry.identity) != self.identities[image_index]
        ):
            raise InvalidInputError(
                f"{entry.place}: {entry.image} was given another identity earlier. "
                "Use the same identity in all rows of an image."
            )
        for caption in entry.captions:
            self.captions.append(clean_caption(caption, entry.place))
            self.caption_images.append(image_index)
        for name, values in self.columns.items():
            values.extend(self._get_numbers(entry, name) * len(entry.captions))

    def _get_numbers(self, entry: Entry, name: str) -> list[float]:
        """Return the cell `name` of `entry`, or NaNs if its shape differs from the first entry's."""
        assert self.first_entry.columns
        first, cell = self.first_entry.columns[name], (entry.columns or {}).get(name)
        if isinstance(first, int | float):
            return [cell if isinstance(cell, int | float) else math.nan]
        is_same_shape = isinstance(cell, list | tuple) and len(cell) == len(first)
        return list(cell) if is_same_shape else [math.nan] * len(first)  # type: ignore[arg-type]

    def build_split(self) -> Split:
        first_entry = self.first_entry
        if not self.captions:
            raise InvalidInputError(
                f"{first_entry.place}: the split '{first_entry.split}' has no captions. "
                "Add some, or remove its images."
            )
        images = ImageFiles(self.files.build())
        if first_entry.member:
            numbers = np.asarray(self.member_numbers).reshape(-1, 3)
            extents = numbers[:, :2].astype(np.int64)
            images = ImageFiles(images.files, self.member_names.build(), extents, numbers[:, 2])
        has_names = len(self.identity_indices) == self.identity_count
        return Split(
            images,
            np.asarray(self.identities),
            self.captions.build(),
            np.asarray(self.caption_images),
            StringArray.from_strings(self.identity_indices) if has_names else None,
            columns={
                name: np.asarray(self.columns[name]).reshape(len(self.captions), *np.shape(cell))
                for name, cell in (first_entry.columns or {}).items()
            },
        )


def assemble(entries: Iterable[Entry], folder: Path) -> Corpus:
    """Group `entries` by split and image, keeping their order.

    Image paths are relative to `folder`.
    """
    builders: dict[str, _SplitBuilder] = {}
    for entry in entries:
        name = normalize_split_name(entry.split)
        if name is None:
            raise InvalidInputError(
                f"{entry.place}: unknown split '{entry.split}'. {suggest_name(entry.split, SPLITS)}"
            )
        if name not in builders:
            builders[name] = _SplitBuilder(entry)
        builders[name].add_entry(entry, entry.image_directory or folder)
    return Corpus({name: builders[name].build_split() for name in SPLITS if name in builders})


def clean_caption(caption: str, location: str) -> str:
    """Normalize whitespace and Unicode (to NFC). Tokenizers ignore both, so fingerprints must too.

    Raise `InvalidInputError`, prefixed with `location`, if `caption` is empty.
    """
    text = " ".join(unicodedata.normalize("NFC", caption).split())
    if not text:
        raise InvalidInputError(f"{location}: a caption is empty. Fill it in, or remove it.")
    return text


def _resolve_image_path(entry: Entry, image_directory: Path) -> str:
    """Return the normalized path of `entry.image` relative to `image_directory`.

    Raise `InvalidInputError` if it is outside that directory. The check uses the path as written, so
    symbolic links inside the directory may point elsewhere.
    """
    path = posixpath.normpath(entry.image.strip().replace("\\", "/"))
    if path == "." or "\0" in path:
        raise InvalidInputError(
            f"{entry.place}: {entry.image!r} is not an image's path. Give one, or remove the row."
        )
    if "://" in entry.image:
        raise InvalidInputError(
            f"{entry.place}: {entry.image} is a URL. Download the images, and give their paths."
        )
    has_drive = path[1:2] == ":" and PureWindowsPath(path).drive
    if path.partition("/")[0] not in ("", "..") and not has_drive:
        return path
    parent, name = posixpath.split(path)
    relative_parent = None if has_drive or name == ".." else _make_relative(parent, image_directory)
    if relative_parent is None:
        raise InvalidInputError(
            f"{entry.place}: the image path {entry.image} leaves {image_directory}. Use paths "
            "relative to it or, for a `table`, set data.images to a directory that contains all images."
        )
    return posixpath.normpath(f"{relative_parent}/{name}")


@lru_cache(maxsize=1024)
def _make_relative(directory: str, image_directory: Path) -> Path | None:
    """Return `directory` relative to `image_directory`, or None if it is outside.

    `directory` is absolute or starts with `..`.
    """
    path = Path(os.path.normpath(image_directory / directory))
    for ancestor in (*reversed(path.parents), path):
        if ancestor.resolve() == image_directory.resolve():
            return path.relative_to(ancestor)
    return None
