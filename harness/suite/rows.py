"""A suite's rows. Each is a variant on a dataset, at one combination of the swept values."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.data.dataset import DEGRADATION_DEFAULTS, Dataset
from harness.model.spec import ModelSettings
from harness.store.record import ProtocolName

from .config import Config, get_section_classes, resolve_config
from .layers import Layer
from .schema import DatasetEntry, SourceEntry


@dataclass(frozen=True)
class DatasetReference:
    """A dataset entry of a suite, resolved to its class and root."""

    label: str
    dataset_class: type[Dataset]
    root: Path
    entry: DatasetEntry | SourceEntry
    location: str

    @property
    def protocols(self) -> list[ProtocolName]:
        return self.entry.protocol if isinstance(self.entry, DatasetEntry) else []


@dataclass(frozen=True)
class TrainingSource:
    """An entry of `train_on`, with the explicit settings that apply to it."""

    data: DatasetReference
    settings: Layer
    weight: float


@dataclass(frozen=True, eq=False)
class Row:
    """One experiment. It has a trial for each seed and for each further evaluation of those models."""

    variant: str
    model: type[ModelSettings]
    data: DatasetReference
    """The dataset that determines the recipe: its own, or the first of `sources`."""
    settings: Layer
    """All explicit settings, including the swept values."""
    seeds: list[int]
    min_seed_count: int | None = None
    """The initial number of seeds. More are added while a verdict is undecided."""
    variant_keys: tuple[str, ...] = ()
    """The keys of the settings that the variant itself gives."""
    grid_keys: tuple[str, ...] = ()
    varied_key: str | None = None
    finalist_rank: int | None = None
    """The row's rank among the finalists of a search, from 1."""
    sources: tuple[TrainingSource, ...] = ()
    """The datasets under `train_on`, if it has any."""
    targets: tuple[DatasetReference, ...] = ()
    """With `sources`, the datasets that it is tested on."""
    parent: Row | None = None
    """The row whose trials give the initial weights, if `train.init_from` names a trained variant."""
    stored_parents: tuple[str, ...] = ()
    """The ids of those trials, if it names a variant of stored trials."""

    def with_swept_values(self, grid: Layer, varied: Layer | None = None) -> Row:
        """Return this row at the grid or search point `grid`, with at most one value from `vary`."""
        swept = grid | (varied or {})
        return replace(
            self,
            settings=self.settings | swept,
            sources=tuple(replace(s, settings=s.settings | swept) for s in self.sources),
            grid_keys=tuple(grid),
            varied_key=next(iter(varied or ()), None),
        )

    @property
    def datasets(self) -> list[DatasetReference]:
        """Every dataset that the row itself names."""
        return [*(source.data for source in self.sources), *self.targets] or [self.data]

    @property
    def training_label(self) -> str:
        return " + ".join(source.data.label for source in self.sources) or self.data.label

    @property
    def name(self) -> str:
        return f"{self.variant} #{self.finalist_rank}" if self.finalist_rank else self.variant

    @property
    def initial_seeds(self) -> list[int]:
        return self.seeds[: self.min_seed_count]

    @cached_property
    def config(self) -> Config:
        return resolve_config(self.model, self.data.dataset_class, self.settings)

    @cached_property
    def source_datasets(self) -> list[Dataset]:
        """The `data.*` settings of each of `sources`."""
        return [
            resolve_config(self.model, s.data.dataset_class, s.settings).data for s in self.sources
        ]

    @property
    def notes(self) -> list[str]:
        """The notes on the model and on its training data."""
        if len(self.sources) < 2 or not self.config.train.epochs:
            return self.config.notes
        return self.config.model.notes() + [
            f"{note} ({source.data.label})"
            for source, dataset in zip(self.sources, self.source_datasets, strict=True)
            for note in dataset.get_training_notes()
        ]

    @property
    def shares_pretraining(self) -> bool:
        """Whether its seeds descend from one training run of another variant."""
        if parent := self.parent:
            is_single_run = len(parent.seeds) == 1 and parent.config.train.epochs > 0
            return is_single_run or parent.shares_pretraining
        return len(self.stored_parents) == 1

    @property
    def flat_values(self) -> dict[str, Any]:
        return self.config.flat_values

    @cached_property
    def grid(self) -> dict[str, Any]:
        return {key: self.flat_values[key] for key in self.grid_keys}

    @property
    def factor(self) -> tuple[str, Any] | None:
        """The one setting under `vary` that this row changes, with its value."""
        return (self.varied_key, self.flat_values[self.varied_key]) if self.varied_key else None

    @cached_property
    def swept_values(self) -> dict[str, Any]:
        return self.grid | dict([self.factor] if self.factor else [])

    @property
    def degradation_values(self) -> dict[str, Any]:
        """The swept settings that can degrade the training split."""
        return {
            key: value for key, value in self.swept_values.items() if key in DEGRADATION_DEFAULTS
        }

    @cached_property
    def key(self) -> str:
        """An identifier that is the same every time the suite is planned."""
        return json.dumps([self.name, self.data.label, self.grid, self.factor])

    @property
    def titles(self) -> dict[str, str]:
        """The display title of each setting that has one."""
        return {
            f"{section}.{name}": field_info.title
            for section, group in get_section_classes(self.model, self.data.dataset_class).items()
            for name, field_info in group.named_fields().items()
            if field_info.title
        }


@dataclass(frozen=True, eq=False)
class StoredRow:
    """A row that refers to stored results. It has the attributes of `Row` that tables read."""

    variant: str
    flat_values: dict[str, Any]
    grid: dict[str, Any] = field(default_factory=dict)
    factor: None = None
    swept_values: dict[str, Any] = field(default_factory=dict)
    degradation_values: dict[str, Any] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.variant
