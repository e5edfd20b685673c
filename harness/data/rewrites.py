"""Rewritten training captions, from the table that `data.extra_captions` names."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.errors import InvalidInputError, MissingDataError

from .adapters.annotation_table import CAPTION_COLUMN_NAMES, IMAGE_COLUMN_NAMES
from .adapters.reader import ColumnMapping, iter_entries, read_annotation_table
from .corpus import Entry, FeatureRows, Split, clean_caption
from .strings import StringArray, StringArrayBuilder

_ORIGINAL_COLUMN = "original"


@dataclass(frozen=True)
class Rewrites:
    captions: StringArray
    ranges: np.ndarray
    """[pairs, 2]: for each training pair, the start and end index of its rewrites in `captions`."""


def read_rewrites(split: Split, path: Path) -> Rewrites:
    """Read the rewrites of the pairs of `split`. Rows about other images are ignored.

    A row applies to every pair of its image or, in a table with an `original` column, to the pair
    that has that caption.
    """
    if not path.is_file():
        raise MissingDataError(f"data.extra_captions: there is no file {path}.")
    table = read_annotation_table(path)
    columns = ColumnMapping(
        table.require_column(*IMAGE_COLUMN_NAMES), table.require_column(*CAPTION_COLUMN_NAMES)
    )
    originals = table.columns.get(_ORIGINAL_COLUMN)
    finder = _ImageFinder(split)
    groups: dict[tuple[int, str], list[str]] = defaultdict(list)
    for row, entry in enumerate(iter_entries(table, columns)):
        if (image := finder.find_image(entry)) is not None:
            original = ""
            if originals:
                original = clean_caption(
                    str(originals[row] or ""), f"{entry.place}, {_ORIGINAL_COLUMN}"
                )
            groups[image, original] += (clean_caption(c, entry.place) for c in entry.captions)

    captions = StringArrayBuilder()
    range_by_key: dict[tuple[int, str], tuple[int, int]] = {}
    ranges = np.zeros((len(split.captions), 2), np.int64)
    for pair, image in enumerate(split.caption_images.tolist()):
        key = image, split.captions[pair] if originals else ""
        if key not in range_by_key and key in groups:
            start = len(captions)
            for caption in groups.pop(key):
                captions.append(caption)
            range_by_key[key] = start, len(captions)
        ranges[pair] = range_by_key.get(key, (0, 0))
    if originals and groups:
        image, original = next(iter(groups))
        raise InvalidInputError(
            f"data.extra_captions: {path} rewrites {original!r:.80}, which is not a caption of "
            f"{finder.paths[image]}. Correct its column {_ORIGINAL_COLUMN}, or remove the row."
        )
    if not captions:
        raise InvalidInputError(
            f"data.extra_captions: no row of {path} matches a training pair. Name each image by "
            f"the end of its path, as in {finder.paths[0]}."
        )
    return Rewrites(captions.build(), ranges)


class _ImageFinder:
    """Finds the images of a split by the last components of their paths."""

    def __init__(self, split: Split) -> None:
        images = split.images
        if isinstance(images, FeatureRows) and images.image_paths is None:
            raise InvalidInputError(
                "data.extra_captions names images by their files, and this dataset has only features."
            )
        self.paths = (
            [*map(str, images.image_paths or ())]
            if isinstance(images, FeatureRows)
            else [*images.iter_names()]
        )
        self.indices_by_suffix: dict[int, dict[str, int | None]] = {}
        """For each number of components, the image with that suffix, or None if there are several."""

    def find_image(self, entry: Entry) -> int | None:
        name = posixpath.normpath(entry.image.strip().replace("\\", "/")).lstrip("/")
        depth = name.count("/") + 1
        if depth not in self.indices_by_suffix:
            indices = self.indices_by_suffix[depth] = {}
            for index, path in enumerate(self.paths):
                suffix = "/".join(path.split("/")[-depth:])
                indices[suffix] = None if suffix in indices else index
        indices = self.indices_by_suffix[depth]
        if indices.get(name, 0) is None:
            raise InvalidInputError(
                f"{entry.place}: several training images are called {name}. Include their directories."
            )
        return indices.get(name)
