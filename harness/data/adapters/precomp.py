"""Bottom-up region features in SCAN's layout: `{split}_ims.npy` and `{split}_caps.txt`."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from harness.data.corpus import Corpus, FeatureRows, Split, clean_caption, compute_row_digest
from harness.data.dataset import Dataset, find_entry
from harness.data.strings import StringArray
from harness.errors import InvalidInputError
from harness.utils.cache import get_or_build_entry
from harness.utils.console import track_progress
from harness.utils.hashing import compute_stat_digest

from .files import read_text
from .karpathy import CAPTIONS_PER_IMAGE, make_official_counts


def open_features(path: Path) -> np.ndarray:
    """Memory-map the float array [images, regions, width] in `path`."""
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InvalidInputError(f"{path} is not a valid NumPy array of numbers: {error}") from error
    if not isinstance(array, np.ndarray) or array.ndim != 3 or array.dtype.kind != "f":
        raise InvalidInputError(f"{path} must contain floats of shape [images, regions, width].")
    return array


def _find_representative_rows(path: Path) -> np.ndarray:
    """Return the first row that holds each caption's image, for an array with one row per caption."""

    def build(directory: Path) -> None:
        array = open_features(path)
        rows = enumerate(track_progress(array, f"Comparing the rows of {path.name}", len(array)))
        first_rows: dict[str, int] = {}
        np.save(
            directory / "rows.npy",
            [first_rows.setdefault(compute_row_digest(row), index) for index, row in rows],
        )

    representatives = np.load(
        get_or_build_entry("repeats", compute_stat_digest([path]), build) / "rows.npy"
    )
    # If rows repeat in blocks of five, duplicate photographs remain separate images, as in papers.
    block_starts = np.arange(len(representatives)) // CAPTIONS_PER_IMAGE * CAPTIONS_PER_IMAGE
    copy_counts = np.unique(representatives, return_counts=True)[1]
    has_blocks_of_five = len(representatives) % CAPTIONS_PER_IMAGE == 0 and np.array_equal(
        representatives, representatives[block_starts]
    )
    return (
        block_starts
        if has_blocks_of_five and np.median(copy_counts) == CAPTIONS_PER_IMAGE
        else representatives
    )


def _map_captions_to_rows(captions_path: Path, caption_count: int, array_path: Path) -> np.ndarray:
    """Return the index of each caption's row in the array at `array_path`."""
    if not array_path.exists():  # `harness score` needs only the captions
        if caption_count % CAPTIONS_PER_IMAGE:
            raise InvalidInputError(
                f"{captions_path} has {caption_count:,} captions, which is not a multiple of five. "
                f"Put {array_path.name} beside it to determine the number of images."
            )
        return np.arange(caption_count) // CAPTIONS_PER_IMAGE
    row_count = len(open_features(array_path))
    if row_count == caption_count:
        return _find_representative_rows(array_path)
    if not row_count or caption_count % row_count:
        raise InvalidInputError(
            f"{captions_path} has {caption_count:,} captions and {array_path.name} has {row_count:,} rows, so captions "
            "cannot be assigned to images. Use the same number of captions for every image, or one "
            "row per caption."
        )
    return np.arange(caption_count) // (caption_count // row_count)


def _read_split(captions_path: Path, stem: str) -> Split:
    lines = enumerate(read_text(captions_path).rstrip().split("\n"), 1)
    captions = [
        clean_caption(line, f"{captions_path}, line {line_number}") for line_number, line in lines
    ]
    name = f"{stem}_ims.npy"
    array_path = find_entry(captions_path.parent, name) or captions_path.with_name(name)
    rows, caption_images = np.unique(
        _map_captions_to_rows(captions_path, len(captions), array_path), return_inverse=True
    )
    return Split(
        FeatureRows(array_path, rows),
        np.arange(len(rows)),
        StringArray.from_strings(captions),
        caption_images,
    )


def read_image_ids(split: Split) -> list[int]:
    """Return the id of each image of `split`, from the `{stem}_ids.txt` beside its features.

    The file has a line for each caption, or for each image.
    """
    assert isinstance(split.images, FeatureRows)
    features = split.images.path
    name = features.name.lower().replace("_ims.npy", "_ids.txt")
    path = find_entry(features.parent, name)
    if path is None:
        raise InvalidInputError(
            f"{features.with_name(name)} was not found, and without it the order of the images "
            "is unknown. Copy it from the release of these features, or write it: the COCO image "
            "id of each caption, one per line."
        )
    lines = read_text(path).split()
    if invalid := [line for line in lines if not line.isdecimal()]:
        raise InvalidInputError(
            f"{path}: {invalid[0][:40]!r} is not an image id. Write one integer per line."
        )
    ids = np.array([int(line) for line in lines])
    image_count, caption_count, _ = split.get_counts()
    if len(ids) not in (image_count, caption_count):
        raise InvalidInputError(
            f"{path} has {len(ids):,} ids. Expected one for each of the {caption_count:,} "
            f"captions, or of the {image_count:,} images."
        )
    image_ids = ids
    if len(ids) == caption_count:
        image_ids = ids[np.unique_all(split.caption_images).indices]
        if len(conflicts := np.flatnonzero(image_ids[split.caption_images] != ids)):
            raise InvalidInputError(
                f"{path}, line {conflicts[0] + 1}: this id differs from that of an earlier caption "
                f"of the same image. Use the ids file that was released with {features.name}."
            )
    return image_ids.tolist()


class Precomputed(Dataset):
    """The base class of datasets of region features in SCAN's layout."""

    provides = "regions"
    obtain = "The features are linked from https://github.com/kuanghuei/SCAN."
    split_advice: ClassVar[str] = ""

    def files_read(self, root: Path) -> list[Path]:
        patterns = "*_caps.txt", "*_ims.npy"
        return sorted(
            path for pattern in patterns for path in root.glob(pattern, case_sensitive=False)
        )

    def read(self, root: Path) -> Corpus:
        has_testall = find_entry(root, "testall_caps.txt") is not None
        stems = {"train": "train", "val": "dev", "test": "testall" if has_testall else "test"}
        splits = {
            name: _read_split(captions_path, stem)
            for name, stem in stems.items()
            if (captions_path := find_entry(root, f"{stem}_caps.txt"))
        }
        if not splits:
            raise self.missing(root / "test_caps.txt")
        return Corpus(splits, split_advice=self.split_advice)


class F30kPrecomp(Precomputed):
    """Flickr30K as 36 bottom-up region features an image."""

    name = benchmark = "f30k-precomp"
    folders = ("f30k_precomp",)
    official = make_official_counts(train=29_000, val=1_014, test=1_000)


class CocoPrecomp(Precomputed):
    """COCO as 36 bottom-up region features an image."""

    name = benchmark = "coco-precomp"
    folders = ("coco_precomp",)
    # Releases differ in how much of the validation split their `dev` files hold.
    official = make_official_counts(train=113_287, test=5_000)
    split_advice = (
        "All 5,000 test images are in testall_ims.npy and testall_caps.txt; "
        "the `test` files hold only the first 1,000."
    )
