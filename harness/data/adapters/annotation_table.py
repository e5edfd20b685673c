"""A format-independent representation of an annotation file, as named columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError

IMAGE_COLUMN_NAMES = (
    *("image", "image_path", "image_name", "image_file", "image_filename", "img", "img_path"),
    *("file", "file_path", "filepath", "file_name", "filename", "path", "jpg", "png", "webp"),
)
CAPTION_COLUMN_NAMES = (
    *("caption", "captions", "text", "txt", "title", "comment", "description"),
    *("sentence", "sentences", "raw"),
)


def normalize_column_name(name: str) -> str:
    """Normalize `name`, so that `File Name`, `file-name` and `file_name` are equal."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@dataclass(frozen=True)
class AnnotationTable:
    path: Path
    columns: dict[str, Sequence[Any]]
    """The cells of each column, all of equal length. A missing cell is None."""
    get_location: Callable[[int], str]
    """Maps a row index to its file and line, for error messages."""
    unpacked_directory: Path | None = None
    """The directory to which the file's embedded images were unpacked, if it has any."""

    def require_column(self, *names: str) -> str:
        """Return the first of `names` that is a column. Raise `InvalidInputError` if none is."""
        for name in names:
            if name in self.columns:
                return name
        raise InvalidInputError(
            f"{self.get_location(0)}: there is no {names[0]}, only: {', '.join(self.columns)}. "
            "Read a file of another layout as the dataset `table`."
        )


def build_table_from_objects(
    path: Path, objects: Sequence[Any], get_location: Callable[[int], str]
) -> AnnotationTable:
    """Build a table from JSON `objects`, whose keys become the columns."""
    if not objects:
        raise InvalidInputError(f"{path} has no rows. Name a file of images and their captions.")
    columns: dict[str, Any] = {}
    cells_by_key: dict[str, list[Any]] = {}
    for row, item in enumerate(objects):
        if not isinstance(item, dict):
            raise InvalidInputError(
                f'{get_location(row)}: expected an object such as {{"image": ..., "caption": ...}}, '
                f"but found {item!r:.40}."
            )
        for key, value in item.items():
            if key not in cells_by_key:
                cells_by_key[key] = columns.setdefault(
                    normalize_column_name(key), [None] * len(objects)
                )
            cells_by_key[key][row] = value
    return AnnotationTable(path, columns, get_location)
