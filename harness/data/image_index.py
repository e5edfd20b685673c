"""The index of a split's images: their locations, their digests, and which of them are unusable."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from harness.utils.cache import get_or_build_entry
from harness.utils.console import track_progress
from harness.utils.hashing import (
    compute_digest,
    compute_integer_digest,
    compute_list_digest,
    compute_stat_digest,
)
from harness.utils.tasks import map_chunks, map_in_threads

from .corpus import FeatureRows
from .image_files import MISSING_DIGEST, ImageFiles, get_digest
from .images import UnusableImageError, read_image

MAX_SKIPPED_FRACTION = 0.001
"""The fraction of a training split's images that may be unusable."""
_IMAGES_PER_TASK = 10_000
_STATS_PER_TASK = 200_000

Images = ImageFiles | FeatureRows


def describe_archives(images: Images) -> tuple[list[str], str] | None:
    """Return the files that hold `images` and a digest of the layout, or None for loose files."""
    if isinstance(images, FeatureRows):
        return [str(images.path)], compute_list_digest(images.rows)
    if images.extents is None:
        return None
    return [*dict.fromkeys(images.files)], compute_list_digest(images.digests, images.extents[:, 0])


def compute_stamp(archives: tuple[list[str], str] | None, get_images: Callable[[], Images]) -> str:
    """Return a key that changes whenever an image does. `archives` is from `describe_archives`.

    Every loose file is checked, since writing to a file does not change its directory's times.
    """
    if archives:
        return compute_digest(compute_stat_digest(archives[0]), archives[1])
    images = get_images()
    assert isinstance(images, ImageFiles)
    stamps = map_chunks(compute_stat_digest, images.files, _STATS_PER_TASK, is_local=True)
    return compute_digest(*stamps)


@dataclass(frozen=True)
class ImageFaults:
    reasons: dict[int, str]
    """Why each unusable image is unusable, by its index."""
    pixel_digests: np.ndarray
    """The digest of each image's decoded pixels. Empty for features."""


class ImageIndex:
    """The index under the cache key `stamp`. `get_images` is called only if it must be built."""

    def __init__(self, stamp: str, get_images: Callable[[], Images], title: str) -> None:
        self.title = title
        self.directory = get_or_build_entry(
            "images", stamp, lambda path: self._build(get_images(), path)
        )
        summary = json.loads((self.directory / "summary.json").read_bytes())
        self.fingerprint: str = summary["fingerprint"]
        self.byte_count: int = summary["bytes"]
        self._feature_path: str | None = summary["features"]

    def _build(self, images: Images, directory: Path) -> None:
        title = f"Fingerprinting {self.title}"
        byte_count = 0
        if isinstance(images, FeatureRows):
            digests = _hash_features(images, title)
            np.save(directory / "rows.npy", images.rows)
        elif images.digests is not None and images.extents is not None:
            digests, byte_count = images.digests, int(images.extents[:, 1].sum())
        else:
            rows = np.concatenate([*map_chunks(_hash_files, images, _IMAGES_PER_TASK, title)])
            digests, byte_count = rows[:, 0], int(rows[:, 1].sum())
        if isinstance(images, ImageFiles):
            images.save(directory)
        np.save(directory / "digests.npy", digests)
        hex_digests = np.frombuffer(digests.astype(">u8").tobytes().hex().encode(), "S16")
        summary = {
            "fingerprint": compute_list_digest(
                np.where(digests == MISSING_DIGEST, b"", hex_digests).astype(np.dtypes.StringDType)
            ),
            "bytes": byte_count,
            "features": str(images.path) if isinstance(images, FeatureRows) else None,
        }
        (directory / "summary.json").write_text(json.dumps(summary))

    @cached_property
    def digests(self) -> np.ndarray:
        """The uint64 digest of each image's file or features."""
        return np.load(self.directory / "digests.npy")

    @cached_property
    def images(self) -> Images:
        if self._feature_path:
            return FeatureRows(Path(self._feature_path), np.load(self.directory / "rows.npy"))
        return ImageFiles.load(self.directory)

    def is_reachable(self) -> bool:
        """Return whether this machine has the file of the first image that is not missing."""
        images = self.images
        first_index = int((self.digests != MISSING_DIGEST).argmax())
        return Path(
            images.path if isinstance(images, FeatureRows) else images.files[first_index]
        ).is_file()

    @cached_property
    def faults(self) -> ImageFaults:
        """The result of decoding every image once. It is cached by content."""

        def build(directory: Path) -> None:
            images = self.images
            title = f"Checking {self.title}"
            if isinstance(images, FeatureRows):
                parts = [ImageFaults(_check_features(images, title), np.empty(0, np.uint64))]
            else:
                parts = [*map_chunks(_check_files, images, _IMAGES_PER_TASK, title)]
            reasons = [
                (part_index * _IMAGES_PER_TASK + index, reason)
                for part_index, part in enumerate(parts)
                for index, reason in part.reasons.items()
            ]
            (directory / "reasons.json").write_text(json.dumps(reasons))
            np.save(directory / "pixels.npy", np.concatenate([p.pixel_digests for p in parts]))

        directory = get_or_build_entry("image-faults", self.fingerprint, build)
        reasons = dict(json.loads((directory / "reasons.json").read_bytes()))
        return ImageFaults(reasons, np.load(directory / "pixels.npy"))

    def get_skipped_images(self, split_name: str) -> list[int]:
        """Return the indices of the unusable images if training skips them, and otherwise []."""
        unusable = [*self.faults.reasons] if split_name == "train" else []
        return unusable if len(unusable) <= MAX_SKIPPED_FRACTION * len(self.digests) else []

    def describe_faults(self) -> list[str]:
        """Return a message for each unusable image."""
        images = self.images
        reasons = self.faults.reasons
        if isinstance(images, ImageFiles):
            return [f"{images[index]} {reason}" for index, reason in reasons.items()]
        if not images.path.is_file():
            return [f"{images.path} is missing"]
        return [f"{images.path}, row {images.rows[i]}, {reason}" for i, reason in reasons.items()]


def _hash_files(files: ImageFiles) -> np.ndarray:
    """Return the digest and the size of each of `files`, as uint64 [N, 2]."""
    contents = map(files.read_bytes, range(len(files)))
    return np.array([(get_digest(content), len(content or b"")) for content in contents], np.uint64)


def _hash_features(features: FeatureRows, title: str) -> np.ndarray:
    if not features.path.is_file():
        return np.full(len(features), MISSING_DIGEST, np.uint64)
    array = features.open()
    rows = track_progress(features.rows, title, len(features))
    return np.array([compute_integer_digest(array[row].tobytes()) for row in rows], np.uint64)


def _hash_pixels(files: ImageFiles, index: int) -> int | str:
    """Return the digest of the pixels of image `index`, or the reason that it is unusable."""
    try:
        return compute_integer_digest(read_image(files, index).tobytes())
    except UnusableImageError as error:
        return error.reason


def _check_files(files: ImageFiles) -> ImageFaults:
    results = [*map_in_threads(partial(_hash_pixels, files), range(len(files)))]
    reasons = {index: result for index, result in enumerate(results) if isinstance(result, str)}
    digests = [MISSING_DIGEST if isinstance(result, str) else result for result in results]
    return ImageFaults(reasons, np.array(digests, np.uint64))


def _check_features(features: FeatureRows, title: str) -> dict[int, str]:
    if not features.path.is_file():
        return dict.fromkeys(range(len(features)), "is missing")
    array = features.open()
    rows = enumerate(track_progress(features.rows, title, len(features)))
    return {index: "is not finite" for index, row in rows if not np.isfinite(array[row]).all()}
