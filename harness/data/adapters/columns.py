"""Column resolution for user-provided tables. An identity column is never inferred."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from harness.data.corpus import SPLITS, normalize_split_name
from harness.errors import InvalidInputError, suggest_name

from .annotation_table import AnnotationTable, normalize_column_name
from .reader import ColumnMapping, normalize_identity, parse_numbers

NO_COLUMN = "none"
_ID_COLUMN_PATTERN = re.compile(
    r"(?!caption|comment|sent|text|ann|(in)?valid$|grid$|paid$)"
    r"(.*(ids?|_idx|identity|identities|identifier)|(id|pid|identity|person)(_.*)?"
    r"|label|subject|individual|product|item|sku)"
)
_NO_IDENTITY_HINT = "`data.identity_column: none` if each image is a separate identity"


def resolve_required_column(
    table: AnnotationTable, role: str, configured: str | None, default_names: Sequence[str]
) -> str:
    """Return the name of the column for `role`, which is "image" or "caption".

    `configured` is the value of `data.{role}_column`. If it is None, a column named `role` takes
    precedence over the other `default_names`.
    """
    if configured is not None:
        return _resolve_configured_column(table, role, configured)
    candidates = [name for name in default_names if name in table.columns]
    if role in candidates or len(candidates) == 1:
        return candidates[0]
    problem = (
        f"{' and '.join(candidates)} could each be" if candidates else "no column is recognized as"
    )
    raise InvalidInputError(
        f"{table.get_location(0)}: {problem} the {role}. The columns are {', '.join(table.columns)}. "
        f"Add `data.{role}_column: {candidates[0] if candidates else 'NAME'}` to select one."
    )


def resolve_optional_column(
    table: AnnotationTable, role: str, configured: str | None
) -> str | None:
    """Return the name of the column for `role` ("identity" or "split"), or None if it has none."""
    if configured is not None:
        return (
            None
            if normalize_column_name(configured) == NO_COLUMN
            else _resolve_configured_column(table, role, configured)
        )
    cells = table.columns.get(role, ())
    has_values = any(cell is not None and normalize_identity(str(cell)) for cell in cells)
    return role if has_values else None


def _resolve_configured_column(table: AnnotationTable, role: str, configured: str) -> str:
    """Return the normalized name of the column `configured`, which must exist in `table`."""
    name = normalize_column_name(configured)
    if name not in table.columns:
        raise InvalidInputError(
            f"{table.get_location(0)}: data.{role}_column is {configured}, but there is no such column. "
            f"{suggest_name(name, table.columns)}"
        )
    return name


def list_ignored_columns(table: AnnotationTable, columns: ColumnMapping) -> list[str]:
    """Return the columns of `table` that are not in `columns`."""
    return [name for name in table.columns if name not in columns]


def list_numeric_columns(table: AnnotationTable, columns: ColumnMapping) -> list[str]:
    """Return the columns outside `columns` whose first value is a number or a list of numbers."""

    def is_numeric(name: str) -> bool:
        first_value = next((cell for cell in table.columns[name] if cell not in (None, "")), None)
        return not np.isnan(parse_numbers(first_value)).all()

    return [name for name in list_ignored_columns(table, columns) if is_numeric(name)]


def is_other_split(name: str) -> bool:
    """Return whether `name` is neither a known split nor a likely misspelling of one."""
    word = name.strip().lower()
    is_misspelt = word.isalpha() and get_close_matches(word, SPLITS, cutoff=0.65)
    return not (normalize_split_name(name) or is_misspelt)


def reject_independent_shards(shards: list[tuple[AnnotationTable, ColumnMapping]]) -> None:
    """Raise `InvalidInputError` if two of `shards` seem to give the same ids to different people.

    They share several identities, and either both count them up from the start or their images are
    in different directories. Parts of one sorted or shuffled table do neither.
    """
    previous = None
    for table, columns in shards if len(shards) > 1 else ():
        cells = table.columns[columns.identity or ""]
        names = [name for name in dict.fromkeys(map(normalize_identity, cells)) if name]
        is_ascending = all(map(str.isdecimal, names)) and names == sorted(names, key=int)
        paths = (str(path).replace("\\", "/") for path in table.columns[columns.image])
        directories = {path.rpartition("/")[0] for path in paths}
        if previous:
            previous_path, previous_names, was_ascending, previous_directories = previous
            shared_count = len(previous_names.intersection(names))
            is_apart = (is_ascending and was_ascending) or directories.isdisjoint(
                previous_directories
            )
            if shared_count > 1 and is_apart:
                raise InvalidInputError(
                    f"{previous_path} and {table.path.name} use {shared_count:,} of the same "
                    "identities. Add `data.shard_identities: separate` if each file numbers its own "
                    "people, or `data.shard_identities: shared` if they are the same people."
                )
        previous = table.path, set(names), is_ascending, directories


def reject_undeclared_identity(
    table: AnnotationTable, columns: ColumnMapping, person_search: bool
) -> None:
    """Raise `InvalidInputError` if a table without an identity column appears to need one.

    Without that column, each image is a separate identity.
    """
    ignored = list_ignored_columns(table, columns)
    ignored_note = f"Ignored columns: {', '.join(ignored) or 'none'}."
    for name in filter(_ID_COLUMN_PATTERN.fullmatch, ignored):
        row = _find_grouping_row(table.columns[name], table.columns[columns.image])
        if row is not None:
            raise InvalidInputError(
                f"{table.get_location(row)}: the column {name} looks like an identity: "
                f"{table.columns[name][row]} has several images. Add `data.identity_column: {name}` "
                f"if a caption matches all of them, or {_NO_IDENTITY_HINT}. {ignored_note}"
            )
    if person_search:
        suggested_column = next(filter(_ID_COLUMN_PATTERN.fullmatch, ignored), "NAME")
        raise InvalidInputError(
            f"{table.path}: data.person_search is on, but the table has no identity column. "
            f"Add `data.identity_column: {suggested_column}`, or {_NO_IDENTITY_HINT}. {ignored_note}"
        )


def _find_grouping_row(values: Sequence[Any], images: Sequence[Any]) -> int | None:
    """Return the first row that assigns a value to a second image.

    Return None if there is no such row, or if `values` is not a per-image attribute in most rows.
    """
    value_by_image: dict[str, str | None] = {}
    image_by_value: dict[str, str] = {}
    consistent_count = 0
    grouping_row = None
    for row, (cell, image) in enumerate(zip(values, map(str, images), strict=True)):
        value = normalize_identity(cell)
        if value_by_image.setdefault(image, value) == value:
            consistent_count += 1
        if (
            value is not None
            and image_by_value.setdefault(value, image) != image
            and grouping_row is None
        ):
            grouping_row = row
    return grouping_row if consistent_count > len(values) / 2 else None


def reject_undeclared_split(table: AnnotationTable, columns: ColumnMapping) -> None:
    """Raise `InvalidInputError` if an ignored column of a table to be partitioned holds split names."""
    for name in list_ignored_columns(table, columns):
        if all(
            isinstance(cell, str) and normalize_split_name(cell) for cell in table.columns[name]
        ):
            raise InvalidInputError(
                f"{table.get_location(0)}: the column {name} contains split names. Add "
                f"`data.split_column: {name}`, or `data.split_column: none` to generate new splits."
            )
