"""Setting values with their source locations, and the precedence of layers of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from harness.data.adapters.files import as_list
from harness.errors import InvalidInputError

from .yaml_document import LocatedMapping, SourceLocation


@dataclass(frozen=True)
class LocatedValue:
    value: Any
    location: SourceLocation
    is_variant_name: bool = False
    """Whether `value` names a variant of the suite, and so is not a path."""


Layer = dict[str, LocatedValue]
"""Settings by dotted key. Under `vary` and `grid`, each value is a list."""


def flatten_settings(settings: Any) -> LocatedMapping:
    """Return `settings` with dotted keys, so that `train: {lr: 1}` becomes `train.lr: 1`."""
    flat = LocatedMapping()
    if settings is None:
        return flat
    if not isinstance(settings, LocatedMapping):
        raise ValueError("should be a mapping of settings, such as {train.lr: 1e-4}")
    for key, value in settings.items():
        if "." not in key and isinstance(value, LocatedMapping):
            for name, nested_value in value.items():
                flat.add_item(f"{key}.{name}", nested_value, value.locations[name])
        else:
            flat.add_item(key, value, settings.locations[key])
    return flat


def parse_layer(settings: Any) -> Layer:
    flat = flatten_settings(settings)
    return {key: LocatedValue(value, flat.locations[key]) for key, value in flat.items()}


def parse_swept_layer(settings: Any) -> Layer:
    """Return `settings` as a layer in which every value is a non-empty list."""
    swept = {
        key: LocatedValue(as_list(entry.value), entry.location)
        for key, entry in parse_layer(settings).items()
    }
    for key, setting in swept.items():
        if not setting.value:
            raise InvalidInputError(f"{setting.location}: {key} has no values.")
    return swept


def merge_layers(suite: Layer, dataset: Layer, variant: Layer, command_line: Layer) -> Layer:
    """Merge the layers; a later one takes precedence.

    The model's defaults have lower precedence than all of these, and a swept value has higher.
    """
    return suite | dataset | variant | command_line


def _get_equality_key(value: Any) -> str:
    """Return a key for comparing swept values, under which 1 and 1.0 are equal."""
    return repr(float(value) if type(value) is int and abs(value) < 2**53 else value)


def _deduplicate_values(swept: LocatedValue) -> list[LocatedValue]:
    values_by_key: dict[str, LocatedValue] = {}
    for value in swept.value:
        values_by_key.setdefault(_get_equality_key(value), LocatedValue(value, swept.location))
    return list(values_by_key.values())


def iter_duplicate_notes(swept: Layer) -> Iterator[str]:
    """Yield a note for each value that `swept` lists more than once."""
    for key, setting in swept.items():
        listed_keys = set()
        for value in setting.value:
            if _get_equality_key(value) in listed_keys:
                yield f"{setting.location}: {key} lists {value} twice; it is run once."
            listed_keys.add(_get_equality_key(value))


def iter_sweep_points(grid: Layer, vary: Layer) -> Iterator[tuple[Layer, Layer]]:
    """Yield each point of `grid` combined with each single value under `vary`."""
    factors = [
        {key: value} for key, setting in vary.items() for value in _deduplicate_values(setting)
    ]
    for values in product(*map(_deduplicate_values, grid.values())):
        for factor in factors or [{}]:
            yield dict(zip(grid, values, strict=True)), factor
