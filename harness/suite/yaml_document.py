"""A YAML 1.2 reader whose mappings record the source location of each key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from harness.data.adapters.files import read_text
from harness.errors import InvalidInputError, format_error

MAX_BYTES = 128 * 1024
MAX_VALUES = 100_000
MAX_DEPTH = 20
_TAG_PREFIX = "tag:yaml.org,2002:"
_TEXT_KEYS = {"name", "label", "baseline", "root", "extends"}


@dataclass(frozen=True)
class SourceLocation:
    """Where a value was written, such as a line of a file or a `--set` option."""

    label: str
    base_directory: Path
    """The directory against which a relative path at this location is resolved."""

    def __str__(self) -> str:
        return self.label

    def resolve_path(self, text: str) -> Path:
        try:
            return (self.base_directory / Path(text.replace("\\", "/")).expanduser()).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidInputError(
                f"{self}: {text!r} is not a usable path ({format_error(error)})."
            ) from error


class LocatedMapping(dict[str, Any]):
    """A dictionary that also stores the source location of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.locations: dict[str, SourceLocation] = {}

    def set_item(self, key: str, value: Any, location: SourceLocation) -> None:
        self[key] = value
        self.locations[key] = location

    def add_item(self, key: str, value: Any, location: SourceLocation) -> None:
        """Set `key`, and raise `InvalidInputError` if it is already present."""
        if key in self:
            raise InvalidInputError(
                f"{location}: {key} is given twice; the first is at {self.locations[key]}."
            )
        self.set_item(key, value, location)

    def merge_with(self, overrides: LocatedMapping) -> LocatedMapping:
        """Return a new mapping in which `overrides` takes precedence."""
        result = LocatedMapping()
        result.update(self | overrides)
        result.locations = self.locations | overrides.locations
        return result


def read_document(path: Path) -> Any:
    try:
        if not path.is_file():
            raise InvalidInputError(f"There is no suite file {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise InvalidInputError(
                f"{path} exceeds the limit of {MAX_BYTES // 1024} KiB for a suite."
            )
        text = read_text(path)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from error
    return _YamlReader(str(path), path.absolute().parent, has_line_numbers=True).read(text, "")


def read_value(text: str, key: str, location: SourceLocation) -> Any:
    """Parse the command-line value `text` as it would be parsed under `key` in a file."""
    return _YamlReader(location.label, location.base_directory, has_line_numbers=False).read(
        text, key
    )


def read_object(value: Any, label: str) -> Any:
    """Parse the Python object `value` as the equivalent file in the working directory would be."""
    return read_value(format_value(value, label), "", SourceLocation(label, Path.cwd()))


def format_value(value: Any, label: str) -> str:
    """Return the Python object `value` as one line of YAML. `label` names it in an error."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_convert_to_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{label}: {error}.") from error


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, type):
        raise TypeError(
            f"{value.__name__} is a class. Save it in a file, list that file under plugins, and give its name"
        )
    if hasattr(value, "tolist"):  # an array or a NumPy scalar
        return value.tolist()
    raise TypeError(
        f"{value!r:.60} has the unsupported type {type(value).__name__}. "
        "Use numbers, strings, paths, lists and dicts"
    )


class _YamlReader:
    def __init__(self, name: str, base_directory: Path, has_line_numbers: bool) -> None:
        self.name = name
        self.base_directory = base_directory
        self.has_line_numbers = has_line_numbers
        self.yaml = YAML(typ="safe", pure=True)
        self.value_count = 0

    def get_location(self, mark: Any) -> SourceLocation:
        line = f", line {mark.line + 1}" if self.has_line_numbers and mark else ""
        return SourceLocation(self.name + line, self.base_directory)

    def read(self, text: str, key: str) -> Any:
        try:
            node = self.yaml.compose(text)
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            problem = getattr(error, "problem", None) or format_error(error)
            location = self.get_location(getattr(error, "problem_mark", None))
            hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
            raise InvalidInputError(f"{location}: not valid YAML ({problem}).{hint}") from error
        except RecursionError:
            raise InvalidInputError(
                f"{self.name}: nesting exceeds the limit of {MAX_DEPTH} levels."
            ) from None
        return None if node is None else self.read_node(node, key, 0)

    def read_node(self, node: Node, key: str, depth: int) -> Any:
        self.value_count += 1
        if depth > MAX_DEPTH:
            raise InvalidInputError(
                f"{self.get_location(node.start_mark)}: nesting exceeds the limit of {MAX_DEPTH} levels."
            )
        if self.value_count > MAX_VALUES:
            raise InvalidInputError(
                f"{self.name}: its expanded aliases exceed the limit of {MAX_VALUES:,} values."
            )
        if isinstance(node, ScalarNode):
            return self.read_scalar(node, key)
        if isinstance(node, MappingNode):
            return self.read_mapping(node, key, depth)
        return [self.read_node(item, "", depth + 1) for item in node.value]

    def read_scalar(self, node: ScalarNode, key: str) -> Any:
        kind = str(node.tag).removeprefix(_TAG_PREFIX)
        if kind == "null":
            return None
        if key in _TEXT_KEYS or kind not in ("bool", "int", "float"):
            return node.value
        try:
            return self.yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError) as error:
            raise InvalidInputError(
                f"{self.get_location(node.start_mark)}: {node.value[:40]!r} is not a valid {kind}."
            ) from error

    def read_mapping(self, node: MappingNode, parent: str, depth: int) -> LocatedMapping:
        inherited = LocatedMapping()
        explicit = LocatedMapping()
        for key_node, value_node in node.value:
            location = self.get_location(key_node.start_mark)
            if not isinstance(key_node, ScalarNode):
                raise InvalidInputError(f"{location}: a key must be plain text.")
            if str(key_node.tag) == f"{_TAG_PREFIX}merge":
                bases = self.read_node(value_node, parent, depth + 1)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, LocatedMapping):
                        raise InvalidInputError(f"{location}: only mappings can be merged with <<.")
                    inherited = base.merge_with(inherited)
            elif parent in ("variants", "tables"):  # user-chosen names keep their case
                explicit.add_item(
                    key_node.value, self.read_node(value_node, "", depth + 1), location
                )
            else:
                key = key_node.value.strip().lower()
                explicit.add_item(key, self.read_node(value_node, key, depth + 1), location)
        return inherited.merge_with(explicit)
