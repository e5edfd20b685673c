"""Helpers that read annotation files, with errors that name the file and the location in it."""

import codecs
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from harness.errors import InvalidInputError, format_error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(
            f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from error


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Return the location and the stripped text of each non-blank line of `path`."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [
        (f"{path}, line {line_number}", line.strip()) for line_number, line in lines if line.strip()
    ]


def parse_json(text: str, location: str) -> Any:
    """Parse `text` as JSON. `location` prefixes error messages."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}" if "\n" in text else f"column {error.colno}"
        raise InvalidInputError(
            f"{location}, {position}: not valid JSON ({error.msg}). Correct it, or save the file again."
        ) from error
    except RecursionError as error:
        raise InvalidInputError(f"{location}: the JSON is nested too deeply.") from error


def stream_json(path: Path, is_mapping: bool = False) -> Iterator[Any]:
    """Yield the items of the JSON list in `path`, or its key-value pairs if `is_mapping`.

    Only one item is in memory at a time.
    """
    import ijson

    with path.open("rb") as file:
        content_start = len(codecs.BOM_UTF8) if file.peek().startswith(codecs.BOM_UTF8) else 0
        file.seek(content_start)
        if not file.peek().lstrip().startswith(b"{" if is_mapping else b"["):
            expected = "an object" if is_mapping else "a list"
            raise InvalidInputError(f"{path} must contain {expected} in JSON, saved as UTF-8.")
        parse = (
            partial(ijson.kvitems, prefix="") if is_mapping else partial(ijson.items, prefix="item")
        )
        try:
            yield from parse(file, use_float=True)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise InvalidInputError(
                f"{path} is not valid JSON ({format_error(error)}). Download it again."
            ) from error


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def validate_schema[T: BaseModel](schema: type[T], value: Any, location: str) -> T:
    """Validate `value` against `schema`. `location` prefixes error messages."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        problem = f"{field}: {first_error['msg']}" if field else "expected an object"
        raise InvalidInputError(f"{location}: {problem}.") from error
