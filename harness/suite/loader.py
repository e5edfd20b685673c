"""Loading of a suite: apply `extends`, then `--set`, then validate against the schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from harness.data.adapters.files import as_list
from harness.data.dataset import Dataset
from harness.errors import InvalidInputError, suggest_name

from . import schema
from .config import require_known_keys
from .layers import Layer, LocatedValue, flatten_settings, parse_layer
from .schema import SECTIONS, PaperTable, SeedRange, Suite, TableRow
from .yaml_document import LocatedMapping, SourceLocation, read_document, read_object, read_value

MAX_EXTENDS = 16
_MAPPING_LABEL = "The suite"
_MAPPING_NAME = "suite"
_SCHEMA_BY_KEY: dict[str, type[BaseModel]] = {
    "datasets": schema.DatasetEntry,
    "test_on": schema.DatasetEntry,
    "train_on": schema.SourceEntry,
    "variants": schema.Variant,
    "resources": schema.Resources,
    "search": schema.Search,
    "seeds": SeedRange,
    "tables": PaperTable,
    "rows": TableRow,
}


@dataclass(frozen=True)
class LoadedSuite:
    suite: Suite
    path: Path | None
    """The suite's file, or None if it was given as a mapping."""
    overrides: Layer
    """The settings that `--set` gives."""
    overridden_keys: set[str]
    """The top-level suite keys that `--set` gives."""
    document: LocatedMapping
    inherited_keys: set[str]
    """The settings that only a base suite gives."""

    def get_location(self, *keys: str | int) -> str:
        """Return the source location of the innermost of the nested `keys` that exists."""
        return _find_location(self.document, keys, str(self.path or _MAPPING_LABEL))


def load_suite(
    source: str | Path | Mapping[str, Any], assignments: Sequence[str] = ()
) -> LoadedSuite:
    """Load `source`: a file, or a mapping whose relative paths start at the working directory."""
    path = None if isinstance(source, Mapping) else Path(source)
    root_document = _read_suite_file(path) if path else read_object(source, _MAPPING_LABEL)
    document = _merge_with_bases(root_document, [path.resolve()] if path else [])
    overrides = LocatedMapping()
    overridden_keys = set()
    inherited_keys = set()
    if document.get("extends"):
        inherited_keys = _get_settings(document).keys() - _get_settings(root_document).keys()
    for assignment in assignments:
        key, value, location = parse_assignment(assignment)
        top_key, _, subkey = key.removeprefix("settings.").partition(".")
        assigned = LocatedMapping()
        assigned.set_item(key.removeprefix("settings."), value, location)
        if top_key in SECTIONS and (subkey or isinstance(value, LocatedMapping)):
            overrides = overrides.merge_with(flatten_settings(assigned))
        elif top_key == "settings":
            overrides = overrides.merge_with(_get_settings(assigned))
        elif top_key == "extends":
            raise InvalidInputError(f"{location}: extends can only be given in a file.")
        elif subkey:
            overridden_keys.add(top_key)
            existing = document.get(top_key)
            nested = LocatedMapping()
            nested.set_item(subkey, value, location)
            document.set_item(
                top_key,
                existing.merge_with(nested) if isinstance(existing, LocatedMapping) else nested,
                location,
            )
        else:
            overridden_keys.add(top_key)
            document = _merge_documents(document, assigned)

    values = {
        key: value
        for key, value in document.items()
        if value is not None or key not in Suite.model_fields
    }
    values.setdefault("name", path.stem if path else _MAPPING_NAME)
    if "plugins" in values:
        files = as_list(values["plugins"])
        values["plugins"] = [
            document.locations["plugins"].resolve_path(str(file)) for file in files
        ]
    try:
        suite = Suite.model_validate(values)
    except ValidationError as error:
        label = str(path or _MAPPING_LABEL)
        raise InvalidInputError(_format_validation_error(error, document, label)) from error
    return LoadedSuite(
        suite, path, parse_layer(overrides), overridden_keys, document, inherited_keys
    )


def parse_assignment(text: str) -> tuple[str, Any, SourceLocation]:
    """Parse the `--set` argument `text` into its key, value and location."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InvalidInputError(f"--set {text}: expected KEY=VALUE, such as train.lr=1e-4.")
    key = key.strip().lower()
    location = SourceLocation(f"--set {text}", Path.cwd())
    return key, read_value(value, key, location), location


def parse_data_assignments(dataset_class: type[Dataset], assignments: Sequence[str]) -> Layer:
    """Parse the `data.*` assignments of a command that reads a dataset without a suite."""
    settings = {
        key: LocatedValue(value, location)
        for key, value, location in map(parse_assignment, assignments)
    }
    require_known_keys(settings, {f"data.{name}" for name in dataset_class.names()})
    return settings


def _read_suite_file(path: Path) -> LocatedMapping:
    document = read_document(path)
    if not isinstance(document, LocatedMapping):
        raise InvalidInputError(
            f"{path}: a suite is a mapping with keys such as model and datasets."
        )
    return document


def _merge_with_bases(document: LocatedMapping, extends_chain: list[Path]) -> LocatedMapping:
    """Merge `document` over its base suites. `extends_chain` has the files that were read so far."""
    if document.get("extends") is None:
        return _merge_documents(LocatedMapping(), document)
    location = document.locations["extends"]
    if not isinstance(document["extends"], str):
        raise InvalidInputError(f"{location}: extends names one file.")
    base = location.resolve_path(document["extends"])
    if base in extends_chain:
        raise InvalidInputError(
            f"{location}: extends forms a cycle: {' -> '.join(p.name for p in [*extends_chain, base])}."
        )
    if len(extends_chain) > MAX_EXTENDS:
        raise InvalidInputError(f"{location}: extends exceeds the limit of {MAX_EXTENDS} files.")
    if not base.is_file():
        raise InvalidInputError(f"{location}: there is no suite file {base}.")
    inherited = _merge_with_bases(_read_suite_file(base), [*extends_chain, base])
    inherited.pop("name", None)  # otherwise this suite's report would overwrite its base's
    return _merge_documents(inherited, document)


def _get_settings(document: LocatedMapping) -> LocatedMapping:
    try:
        return flatten_settings(document.get("settings"))
    except ValueError as error:
        raise InvalidInputError(f"{document.locations['settings']}: settings {error}.") from error


def _merge_documents(base: LocatedMapping, overrides: LocatedMapping) -> LocatedMapping:
    result = base.merge_with(overrides)
    if "settings" in result:
        result["settings"] = _get_settings(base).merge_with(_get_settings(overrides))
    if all(isinstance(document.get("resources"), LocatedMapping) for document in (base, overrides)):
        result["resources"] = base["resources"].merge_with(overrides["resources"])
    return result


def _find_location(node: Any, keys: Sequence[str | int], fallback: str) -> str:
    for key in keys:
        if isinstance(node, LocatedMapping) and key in node:
            fallback = str(node.locations[str(key)])
            node = node[str(key)]
        elif isinstance(node, list) and isinstance(key, int) and key < len(node):
            node = node[key]
    return fallback


def _format_validation_error(error: ValidationError, document: LocatedMapping, label: str) -> str:
    errors = error.errors()
    first_error = next((item for item in errors if item["type"] == "extra_forbidden"), errors[0])
    keys = first_error["loc"]
    location = _find_location(document, keys, label)
    if first_error["type"] == "extra_forbidden":
        key = str(keys[-1])
        if key.partition(".")[0] in SECTIONS:
            return f"{location}: {key} belongs under `settings:`."
        owners = [_SCHEMA_BY_KEY[str(k)] for k in keys[:-1] if k in _SCHEMA_BY_KEY]
        known_keys = (owners[-1] if owners else Suite).model_fields
        return f"{location}: unknown key {key}. {suggest_name(key, known_keys)}"
    name = ".".join(key for key in keys if isinstance(key, str) and key != "[key]")
    return f"{location}: {name}: {first_error['msg'].removeprefix('Value error, ')}."
