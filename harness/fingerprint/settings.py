"""The settings that affect a result, and their comparison with those of a stored trial."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from harness.model.spec import ModelSettings, Pixels
from harness.settings import AugmentSettings, Settings
from harness.store.legacy import is_legacy
from harness.store.record import Record
from harness.utils.hashing import compute_content_digest, compute_digest
from harness.versions import ERASING_PIPELINE_VERSION, PIPELINE_VERSION

from .code.released import get_changed_defaults

_SECTIONS = ("model", "train", "augment")


def _dump_values(group: Settings, excluded: set[str]) -> dict[str, Any]:
    """Return the values of `group` for hashing, with each file replaced by its content hash.

    Settings in `excluded` and those at their `Before` value are omitted.
    """
    values = group.model_dump(mode="json")
    excluded = excluded | {
        n for n, previous in group.values_before().items() if values[n] == previous
    }
    values = {name: value for name, value in values.items() if name not in excluded}
    for name in group.file_names():
        if values.get(name) and Path(values[name]).is_absolute():
            values[name] = compute_content_digest(Path(values[name]))
    return values


def get_effective_values(group: Settings) -> dict[str, Any]:
    """Return the values of the settings in `group` that can affect the result."""
    return _dump_values(group, group.idle())


def get_pipeline_version(model: ModelSettings | None, augment: AugmentSettings) -> int:
    """Return the last pipeline version that changed training with these settings.

    `model` is None if its class is not available.
    """
    images = model.needs().images if model else None
    is_oblong = isinstance(images, Pixels) and images.height != images.width
    # The pool's erased rectangle always fits a square image, so it was never clamped there.
    uses_erasing = augment.erase or (augment.pool and is_oblong)
    return max(
        ERASING_PIPELINE_VERSION if uses_erasing else PIPELINE_VERSION,
        model.get_pipeline_version() if model else 0,
    )


@dataclass(frozen=True)
class EffectiveSettings:
    """The settings that affect training. `data.*` settings enter through the data's hash instead."""

    family: str
    parser: str | None
    groups: tuple[Settings, Settings, Settings]
    """The `model.*`, `train.*` and `augment.*` settings."""
    initial_weights_digest: str | None
    """The hash of the initial weights."""
    explicit_keys: frozenset[str] = frozenset()
    """The settings that the suite gives. The others are defaults."""

    @cached_property
    def values(self) -> list[dict[str, Any]]:
        return [get_effective_values(group) for group in self.groups]

    @cached_property
    def _digest(self) -> str:
        return compute_digest(self.family, self.parser, *self.values)

    def compute_key(self, kind: str) -> str:
        return compute_digest(self._digest, self.initial_weights_digest, kind)

    def compute_search_key(self) -> str:
        """Return a key that includes idle settings, since another point of a search may activate them."""
        values = [_dump_values(group, set(group.never_decisive)) for group in self.groups]
        return compute_digest(self.initial_weights_digest, *values)

    def get_compatible_keys(self, stored: Record) -> set[str]:
        """Return the keys that these settings could have had under the code that produced `stored`.

        A setting that was added since must be at its default. A removed setting is assumed either
        to have had its stored value or to have been idle.
        """
        with_removed = []
        without_removed = []
        for section, group, values in zip(_SECTIONS, self.groups, self.values, strict=True):
            stored_values = stored.get_section(section)
            added = values.keys() - stored_values.keys()
            if added & group.changed_names():
                return set()
            common = {name: value for name, value in values.items() if name not in added}
            without_removed.append(common)
            with_removed.append(
                common | {k: v for k, v in stored_values.items() if k not in group.names()}
            )
        return {
            compute_digest(
                compute_digest(stored.family, self.parser, *values),
                self.initial_weights_digest,
                stored.kind,
            )
            for values in (with_removed, without_removed)
        }

    def get_former_keys(self, stored: Record) -> set[str]:
        """Return `get_compatible_keys(stored)` under the defaults of the releases with store format 1."""
        variants = self._former_variants if is_legacy(stored) else []
        return {key for variant in variants for key in variant.get_compatible_keys(stored)}

    def get_changed_defaults(self, stored: Record) -> list[str]:
        """Return the keys of the settings whose former defaults `stored` was trained with."""
        if stored.settings in self.get_compatible_keys(stored):
            return []
        return [f"{section}.{name}" for section, name in self._former_values]

    @cached_property
    def _former_values(self) -> dict[tuple[str, str], list[Any]]:
        groups = dict(zip(_SECTIONS, self.groups, strict=True))
        former_values: dict[tuple[str, str], list[Any]] = {}
        for key, old, new in get_changed_defaults(type(groups["model"])):
            section, _, name = key.partition(".")
            if key not in self.explicit_keys and getattr(groups[section], name) == new:
                former_values.setdefault((section, name), []).append(old)
        return former_values

    @cached_property
    def _former_variants(self) -> list[EffectiveSettings]:
        former_values = self._former_values
        variants = []
        for values in product(*former_values.values()) if former_values else ():
            former = dict(zip(_SECTIONS, self.groups, strict=True))
            for (section, name), value in zip(former_values, values, strict=True):
                former[section] = former[section].model_copy(update={name: value})
            model, train, augment = former.values()
            variants.append(replace(self, groups=(model, train, augment)))
        return variants
