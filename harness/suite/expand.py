"""Expansion of variants x datasets x grid x vary into rows. It reads neither store nor data."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from harness.data.dataset import Dataset
from harness.data.source import find_default_root
from harness.errors import InvalidInputError, suggest_name
from harness.registry import Registry

from .config import get_setting_keys, parse_section, require_known_keys
from .layers import Layer, iter_duplicate_notes, iter_sweep_points, merge_layers
from .loader import LoadedSuite
from .parents import link_parents
from .rows import DatasetReference, Row, TrainingSource
from .schema import DatasetEntry, SeedRange, SourceEntry, Suite, Variant

MAX_TRIALS = 20_000


def validate_suite(
    loaded: LoadedSuite,
    registry: Registry,
    rows: list[Row],
    test_on: list[DatasetReference],
    stored_result_datasets: list[DatasetReference],
) -> None:
    """Raise `InvalidInputError` if the suite is inconsistent or has too many trials.

    `rows` has one entry per variant and dataset.
    """
    suite = loaded.suite
    _require_unique_labels(
        [*(data for row in rows for data in row.datasets), *test_on, *stored_result_datasets]
    )
    if rows:
        _require_known_settings(loaded, registry, rows, test_on)
    names = [*suite.variants] or [rows[0].variant]
    if suite.baseline is not None and suite.baseline not in names:
        raise InvalidInputError(
            f"{loaded.get_location('baseline')}: no variant {suite.baseline}. "
            f"{suggest_name(suite.baseline, names)}"
        )
    if suite.ensemble and all(suite.ensemble > len(row.initial_seeds) for row in rows):
        raise InvalidInputError(
            f"{loaded.get_location('ensemble')}: an ensemble of {suite.ensemble} needs at least "
            f"{suite.ensemble} seeds."
        )

    trial_count = 0
    for row in rows:
        grid, vary = suite.get_sweep_layers(
            row.variant, get_setting_keys(row.model, row.data.dataset_class)
        )
        _require_one_source(loaded, grid, vary)
        varied_count = sum(len(setting.value) for setting in vary.values()) or 1
        trial_count += (
            prod(len(setting.value) for setting in grid.values())
            * varied_count
            * len(row.seeds)
            * max(1, len(row.targets))
        )
    trial_count *= 1 + len(test_on)
    if trial_count > MAX_TRIALS:
        raise InvalidInputError(
            f"{loaded.get_location()}: {trial_count:,} trials exceed the limit of {MAX_TRIALS:,} in a suite."
        )


def _require_unique_labels(choices: list[DatasetReference]) -> None:
    choices_by_label: dict[str, DatasetReference] = {}
    for choice in choices:
        existing = choices_by_label.setdefault(choice.label, choice)
        if (existing.dataset_class, existing.root) != (choice.dataset_class, choice.root):
            raise InvalidInputError(
                f"{choice.location}: two datasets are called {choice.label}. Give one a `label`."
            )


def _require_known_settings(
    loaded: LoadedSuite, registry: Registry, rows: list[Row], test_on: list[DatasetReference]
) -> None:
    """Require each suite-wide setting to belong to at least one of the suite's models or datasets."""
    suite = loaded.suite
    pairs = {(row.model, data.dataset_class) for row in rows for data in [*row.datasets, *test_on]}
    known_keys = {key for pair in pairs for key in get_setting_keys(*pair)}
    layers = [
        _drop_unused_inherited_settings(loaded, registry, known_keys),
        suite.grid,
        suite.vary,
        suite.search.space if suite.search else {},
        loaded.overrides,
        *(data.entry.settings for row in rows for data in row.datasets),
        *(choice.entry.settings for choice in test_on),
    ]
    for settings in layers:
        require_known_keys(settings, known_keys)


def _drop_unused_inherited_settings(
    loaded: LoadedSuite, registry: Registry, known_keys: set[str]
) -> Layer:
    """Return the suite's settings, minus inherited ones for models or datasets that it does not use."""
    settings = loaded.suite.settings
    unused_keys = loaded.inherited_keys - known_keys
    if not unused_keys:
        return settings
    catalogues: dict[str, Any] = {"model": registry.models, "data": registry.datasets}
    registered_keys = {
        f"{section}.{setting}"
        for section, catalogue in catalogues.items()
        for name in catalogue.list_names()
        for setting in catalogue[name].names()
    }
    return {
        key: value for key, value in settings.items() if key not in unused_keys & registered_keys
    }


def _require_one_source(loaded: LoadedSuite, grid: Layer, vary: Layer) -> None:
    """Require each setting's values to come from only one of `grid`, `vary`, a search and `--set`."""
    search = loaded.suite.search
    for key, setting in (grid | vary | (search.space if search else {})).items():
        if override := loaded.overrides.get(key):
            raise InvalidInputError(
                f"{override.location}: {key} is swept at {setting.location}. Change it there."
            )
        if key in grid and key in vary:
            raise InvalidInputError(f"{setting.location}: {key} is under both grid and vary.")
    if search and (grid or vary):
        raise InvalidInputError(
            f"{loaded.get_location('search')}: a search cannot be combined with grid or vary."
        )


@dataclass(frozen=True)
class Expansion:
    loaded: LoadedSuite
    registry: Registry
    rows: list[Row]
    """For a search, the rows do not have the searched values yet."""
    test_on: list[DatasetReference]
    stored_result_datasets: list[DatasetReference]
    """The datasets on which the rows of stored results are shown."""
    notes: list[str]

    @property
    def suite(self) -> Suite:
        return self.loaded.suite

    @property
    def variant_names(self) -> list[str]:
        return [*self.suite.variants] or [self.rows[0].variant]

    @property
    def interim_seed_counts(self) -> range | None:
        """The seed counts at which some row may stop. None if every row has a fixed list of seeds."""
        ranges = [(row.min_seed_count, len(row.seeds)) for row in self.rows if row.min_seed_count]
        if not ranges:
            return None
        return range(min(low for low, _ in ranges), max(high for _, high in ranges) + 1)

    def get_test_dataset(self, choice: DatasetReference) -> Dataset:
        """Return the settings of a test-only dataset. No variant's settings apply to it."""
        settings = merge_layers(
            self.suite.settings, choice.entry.settings, {}, self.loaded.overrides
        )
        return parse_section(choice.dataset_class, "data", settings)


def expand_suite(loaded: LoadedSuite, data_root: Path) -> Expansion:
    suite = loaded.suite
    registry = Registry(suite.plugins)
    variants = suite.variants or {"": Variant()}
    trained = {name: variant for name, variant in variants.items() if not variant.is_stored}
    base_rows = [
        row
        for name, variant in trained.items()
        for row in _create_variant_rows(name, variant, loaded, registry, data_root)
    ]
    test_on = _resolve_datasets(suite.test_on, loaded.get_location("test_on"), registry, data_root)
    stored_result_datasets = []
    if len(trained) < len(variants):
        stored_result_datasets = _resolve_datasets(
            suite.datasets, loaded.get_location("datasets"), registry, data_root
        )
    validate_suite(loaded, registry, base_rows, test_on, stored_result_datasets)

    rows = []
    notes: list[str] = []
    for row in base_rows:
        grid, vary = suite.get_sweep_layers(
            row.variant, get_setting_keys(row.model, row.data.dataset_class)
        )
        rows += [
            row.with_swept_values(point, varied) for point, varied in iter_sweep_points(grid, vary)
        ]
        notes += iter_duplicate_notes(grid | vary)
    seeds = (_get_seeds(loaded, variant) for variant in trained.values())
    if any(
        isinstance(seed_list, list) and len(set(seed_list)) < len(seed_list) for seed_list in seeds
    ):
        notes.insert(0, "A seed is listed twice; it is run once.")
    return Expansion(
        loaded,
        registry,
        link_parents(rows, suite),
        test_on,
        stored_result_datasets,
        list(dict.fromkeys(notes)),
    )


def _create_variant_rows(
    name: str, variant: Variant, loaded: LoadedSuite, registry: Registry, data_root: Path
) -> list[Row]:
    """Return one row for each dataset of `variant`, or one for its `train_on`, without swept values."""
    suite = loaded.suite
    model_name = variant.model or suite.model
    entries = variant.datasets or suite.datasets
    if not model_name or not entries:
        subject = f"the variant {name}" if suite.variants else "the suite"
        missing_key = "datasets" if model_name else "model"
        raise InvalidInputError(
            f"{loaded.get_location('variants', name)}: {subject} names no {missing_key}."
        )

    def get_location(key: str) -> str:
        return (
            loaded.get_location("variants", name, key)
            if getattr(variant, key)
            else loaded.get_location(key)
        )

    model = _get_registered_class(registry.models, model_name, get_location("model"))
    choices = _resolve_datasets(entries, get_location("datasets"), registry, data_root)
    source_entries = suite.train_on if variant.train_on is None else variant.train_on
    source_choices = _resolve_datasets(
        source_entries, get_location("train_on"), registry, data_root
    )
    for group in (choices, source_choices):
        if len({choice.label for choice in group}) < len(group):
            raise InvalidInputError(
                f"{group[0].location}: a dataset is listed twice. Give each a `label`."
            )
    known_keys = {
        key
        for choice in source_choices or choices
        for key in get_setting_keys(model, choice.dataset_class)
    }
    for settings in (variant.settings, variant.vary or {}, variant.grid or {}):
        require_known_keys(settings, known_keys)

    def merge_settings(choice: DatasetReference) -> Layer:
        return merge_layers(
            suite.settings, choice.entry.settings, variant.settings, loaded.overrides
        )

    sources = tuple(
        TrainingSource(choice, merge_settings(choice), entry.weight)
        for choice, entry in zip(source_choices, source_entries, strict=True)
    )
    for source in sources:
        _require_data_settings(source.data)
    seeds = _get_seeds(loaded, variant)
    return [
        Row(
            name or model.name,
            model,
            choice,
            merge_settings(choice),
            seeds=list(range(seeds.max) if isinstance(seeds, SeedRange) else dict.fromkeys(seeds)),
            min_seed_count=seeds.min if isinstance(seeds, SeedRange) else None,
            variant_keys=tuple(variant.settings),
            sources=sources,
            targets=tuple(choices) if sources else (),
        )
        for choice in source_choices[:1] or choices
    ]


def _require_data_settings(source: DatasetReference) -> None:
    for key, setting in source.entry.settings.items():
        if not key.startswith("data."):
            raise InvalidInputError(
                f"{setting.location}: an entry of train_on takes only data.* settings. "
                f"Move {key} to the variant."
            )
    require_known_keys(
        source.entry.settings, {f"data.{name}" for name in source.dataset_class.names()}
    )


def _get_seeds(loaded: LoadedSuite, variant: Variant) -> list[int] | SeedRange:
    if "seeds" in loaded.overridden_keys:
        return loaded.suite.seeds
    return variant.seeds or loaded.suite.seeds


def _resolve_datasets(
    entries: Sequence[DatasetEntry | SourceEntry],
    location: str,
    registry: Registry,
    data_root: Path,
) -> list[DatasetReference]:
    choices = []
    for entry in entries:
        dataset_class = _get_registered_class(registry.datasets, entry.name, location)
        root = entry.root or find_default_root(dataset_class, data_root.absolute())
        choices.append(
            DatasetReference(
                entry.label or dataset_class.name, dataset_class, root, entry, location
            )
        )
    return choices


def _get_registered_class(catalogue: Any, name: str, location: str) -> Any:
    try:
        return catalogue[name]
    except InvalidInputError as error:
        raise InvalidInputError(f"{location}: {error}") from error
