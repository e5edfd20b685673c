"""Readers for delimited text files: CSV, TSV and Flickr's `.token`."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import InvalidInputError

from .annotation_table import AnnotationTable, normalize_column_name
from .files import read_text

_HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"
_UNQUOTED_DELIMITERS = "\t|"
"""Delimiters that are rare in captions, so files that use them often have no quoting."""
_TOKEN_LINE = re.compile(r'\s*"?([^\t]+)#\d+"? *\t([^\t]*)\s*')
_SPREADSHEET_QUOTES = re.compile(r'"(?! )((?:[^"]|"")*+)"')
"""A cell quoted by a spreadsheet. In a token file, a caption's quotation marks are space-separated."""
_FILE_NAME = re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?) *[,;\n]", re.IGNORECASE)
_NUMBER_AND_CAPTION = re.compile(r"(\d+)\s+(\S.*)")

NumberedCells = tuple[int, list[str]]
"""The line number at which a row starts, and its cells."""


def read_delimited(
    path: Path, image_columns: Sequence[str], caption_columns: Sequence[str]
) -> AnnotationTable:
    """Read a delimited text file.

    The header is the first line that contains one of `image_columns` and one of `caption_columns`.
    It determines the delimiter.
    """
    lines = read_text(path).split("\n")
    for start, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        if _TOKEN_LINE.fullmatch(line):
            return _build_table(path, ["image", "caption"], _iter_token_records(path, lines))
        for delimiter in _DELIMITERS:
            names = {normalize_column_name(cell.strip(' "')) for cell in line.split(delimiter)}
            if names.intersection(image_columns) and names.intersection(caption_columns):
                return _read_with_header(
                    path, lines, start, delimiter, {*image_columns, *caption_columns}
                )
    first_line = next((line for line in lines if line.strip()), "")
    raise InvalidInputError(
        f"{path}: none of the first {_HEADER_SEARCH_LINES} lines names the columns {image_columns[0]} and "
        f"{caption_columns[0]}; the file starts with {first_line[:100]!r}. Add a header line, or name its "
        "columns with data.image_column and data.caption_column."
    )


def _iter_token_records(path: Path, lines: list[str]) -> Iterator[NumberedCells]:
    for line_number, line in enumerate(lines, 1):
        if match := _TOKEN_LINE.fullmatch(line):
            quoted = _SPREADSHEET_QUOTES.fullmatch(match[2])
            yield (
                line_number,
                [match[1].strip(), quoted[1].replace('""', '"') if quoted else match[2]],
            )
        elif line.strip():
            raise InvalidInputError(
                f"{path}, line {line_number}: expected `image#number`, a tab, and the caption."
            )


def _build_table(path: Path, names: list[str], records: Iterator[NumberedCells]) -> AnnotationTable:
    line_numbers: list[int] = []
    columns: list[list[str]] = [[] for _ in names]
    for line_number, cells in records:
        line_numbers.append(line_number)
        for column, cell in zip(columns, cells, strict=False):
            column.append(cell)
    if not line_numbers:
        raise InvalidInputError(f"{path} has no rows under its header. Add a row for each caption.")
    return AnnotationTable(
        path,
        dict(zip(names, columns, strict=True)),
        lambda row: f"{path}, line {line_numbers[row]}",
    )


def _read_with_header(
    path: Path, lines: list[str], start: int, delimiter: str, used_columns: set[str]
) -> AnnotationTable:
    """Read the table whose header is `lines[start]`. No name in `used_columns` may occur twice."""
    records = _iter_records(path, lines, start, delimiter)
    _, header = next(records)
    names = [normalize_column_name(cell) for cell in header]
    while not names[-1]:
        names.pop()
    for index, name in enumerate(names):
        is_duplicate = name in names[:index]
        if is_duplicate and name in {*used_columns, "identity", "split"}:
            raise InvalidInputError(
                f"{path}, line {start + 1}: the column {name} appears twice. Rename one."
            )
        if is_duplicate or not name:
            names[index] = f"column_{index + 1}"

    def iter_rows() -> Iterator[NumberedCells]:
        for line_number, cells in records:
            if len(cells) != len(names):
                cells = _pad_cells(cells, names, delimiter, f"{path}, line {line_number}")
            if cells[: len(names)] != header[: len(names)]:  # concatenated files repeat the header
                yield line_number, cells

    return _build_table(path, names, iter_rows())


def _pad_cells(cells: list[str], names: list[str], delimiter: str, location: str) -> list[str]:
    """Pad `cells` to the length of `names`. Raise `InvalidInputError` if a surplus cell is not empty."""
    if any(cell.strip() for cell in cells[len(names) :]):
        raise InvalidInputError(
            f"{location}: {len(cells)} cells under {len(names)} columns. "
            f"Put a caption that contains {delimiter!r} in quotes."
        )
    # One row of Kaggle's Flickr30k lacks the `|` after its comment number.
    merged_cells = _NUMBER_AND_CAPTION.fullmatch(cells[-1])
    if merged_cells and names[len(cells) - 1 :] == ["comment_number", "comment"]:
        return [*cells[:-1], *merged_cells.groups()]
    return cells + [""] * (len(names) - len(cells))


def _iter_records(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[NumberedCells]:
    """Yield the non-blank rows of `lines` from the index `start`.

    If quoting is optional for `delimiter`, an unmatched quotation mark is part of the caption.
    """
    while start < len(lines):
        offset = start
        remaining_lines = (lines[index] + "\n" for index in range(offset, len(lines)))
        reader = csv.reader(
            remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                end = offset + reader.line_num
                if end > start + 1 and any(_contains_rows(cell, delimiter) for cell in cells):
                    raise csv.Error(f"a quotation mark opens here and closes on line {end}")
                if "".join(cells).strip():
                    yield start + 1, cells
                start = end
        except csv.Error as error:
            if delimiter not in _UNQUOTED_DELIMITERS:
                raise InvalidInputError(
                    f"{path}, line {start + 1}: {error}. Put a cell that contains a quotation mark "
                    "in quotes, and double the mark."
                ) from error
            yield start + 1, [cell.strip() for cell in lines[start].split(delimiter)]
            start += 1


def _contains_rows(cell: str, delimiter: str) -> bool:
    """Return whether a multi-line `cell` contains later rows, because of an unclosed quote."""
    if "\n" not in cell or delimiter not in cell:
        return False
    return delimiter in _UNQUOTED_DELIMITERS or bool(_FILE_NAME.search(cell))
