"""The shared reader of annotation files. Layouts differ only in their column mapping."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.corpus import Entry
from harness.errors import InvalidInputError

from .annotation_table import CAPTION_COLUMN_NAMES, IMAGE_COLUMN_NAMES, AnnotationTable
from .delimited import read_delimited
from .files import as_list
from .json_files import read_json, read_json_lines

ANNOTATION_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".token",
    ".json",
    ".jsonl",
    ".jsonlines",
    ".parquet",
)
_MISSING_VALUE = re.compile(r"|nan|n/a|null|#n/a|#.+[!?]", re.IGNORECASE)
_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+" """.strip())
_LIST = re.compile(rf"\s*[\[(]\s*(?:(?:{_QUOTED.pattern})\s*,?\s*)*+[\])]\s*")
_LIST_START = re.compile(r"""\s*\[\s*(['"{]|np\.str_)""")


class ColumnMapping(NamedTuple):
    """The name of the column that holds each field of an `Entry`."""

    image: str
    caption: str
    identity: str | None = None
    split: str | None = None


def read_annotation_table(
    path: Path,
    image_columns: Sequence[str] = IMAGE_COLUMN_NAMES,
    caption_columns: Sequence[str] = CAPTION_COLUMN_NAMES,
) -> AnnotationTable:
    """Read `path` in the format that its suffix names.

    `image_columns` and `caption_columns` are the accepted names of those two columns.
    """
    suffix = path.suffix.lower()
    if suffix not in ANNOTATION_SUFFIXES:
        raise InvalidInputError(
            f"{path} has an unsupported file type. Supported: {', '.join(ANNOTATION_SUFFIXES)}."
        )
    if suffix == ".json":
        return read_json(path)
    if suffix in (".jsonl", ".jsonlines"):
        return read_json_lines(path)
    if suffix == ".parquet":
        from .parquet import read_parquet

        return read_parquet(path, image_columns)
    return read_delimited(path, image_columns, caption_columns)


def iter_entries(
    table: AnnotationTable,
    columns: ColumnMapping,
    split: str = "train",
    image_directory: Path | None = None,
    numeric_columns: Sequence[str] = (),
) -> Iterator[Entry]:
    """Yield an `Entry` for each row of `table`. `split` is the default if there is no split column."""
    cells = (table.columns[name] if name else repeat(None) for name in columns)
    for row, (image, caption, identity, row_split) in enumerate(zip(*cells, strict=False)):
        location = table.get_location(row)
        if not isinstance(image, str):
            raise _make_cell_error(location, columns.image, image, "an image's path")
        name = normalize_identity(identity)
        if columns.identity and name is None:
            raise _make_cell_error(location, columns.identity, identity, "a name or a number")
        if columns.split and not (isinstance(row_split, str) and row_split.strip()):
            raise _make_cell_error(location, columns.split, row_split, "train, val or test")
        captions = parse_captions(caption, columns.caption, location)
        numbers = {column: parse_numbers(table.columns[column][row]) for column in numeric_columns}
        yield Entry(location, row_split or split, image, captions, name, image_directory, numbers)


def parse_numbers(cell: Any) -> float | list[float]:
    """Return the number or the list of numbers in `cell`, which may be text. Otherwise return NaN."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = cell.strip().strip("[]").replace(",", " ").split()
    try:
        return [*map(float, cell)] if isinstance(cell, list) and cell else float(cell)
    except TypeError, ValueError, OverflowError:
        return math.nan


def _make_cell_error(location: str, column: str, value: Any, expected: str) -> InvalidInputError:
    problem = (
        f"no {column}"
        if normalize_identity(str(value)) in (None, "None")
        else f"{column} is {value!r:.60}"
    )
    return InvalidInputError(f"{location}: {problem}. Provide {expected}, or remove the row.")


def normalize_identity(value: Any) -> str | None:
    """Normalize an identity cell, so that 7, "7" and "7.0" are equal.

    Return None for the placeholders that tools write for a missing value.
    """
    if not isinstance(value, int | float | str):
        return None
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if _MISSING_VALUE.fullmatch(text):
        return None
    return text[:-2] if _INTEGRAL_FLOAT.fullmatch(text) else text


def parse_captions(cell: Any, column: str, location: str) -> list[str]:
    """Parse a caption cell: a string, a list, a serialized list, or Karpathy's sentence objects."""
    if isinstance(cell, str):
        return (
            _parse_string_list(cell, location) if cell.lstrip().startswith(("[", "(")) else [cell]
        )
    captions = []
    for item in as_list(cell):
        if isinstance(item, dict):
            item = next(
                (value for key, value in item.items() if key.strip().lower() == "raw"), item
            )
        captions += as_list(item)
    if not all(isinstance(caption, str) for caption in captions):
        raise _make_cell_error(location, column, cell, "a string or a list of strings")
    return captions


def _parse_string_list(cell: str, location: str) -> list[str]:
    """Parse a list of strings as JSON, Python or NumPy prints it. Any other `cell` is one caption.

    NumPy omits the commas, so each quoted string is parsed separately.
    """
    try:
        if _LIST.fullmatch(cell):
            return [_unquote_string(text) for text in _QUOTED.findall(cell)]
        if _LIST_START.match(cell) and ("]" not in cell or cell.rstrip().endswith("]")):
            raise ValueError(cell)
    except (ValueError, SyntaxError) as error:
        raise InvalidInputError(
            f"{location}: {cell[:60]!r} starts a list, but is not a valid list of strings. "
            "Write it as JSON, or give each caption a row."
        ) from error
    return [cell]


def _unquote_string(text: str) -> str:
    if "\\" not in text:
        return text[1:-1]
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)
