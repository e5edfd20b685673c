"""The schema of a suite file, with its `seeds` and `tables`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from harness.data.adapters.files import as_list
from harness.data.hub_root import is_hub_root
from harness.evaluation.metrics import METRIC_LABELS
from harness.settings import Count, Positive, Weight
from harness.store.record import ProtocolName

from .layers import Layer, flatten_settings, parse_layer, parse_swept_layer
from .yaml_document import LocatedMapping


class SchemaModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


Seed = Annotated[int, Field(ge=0, lt=2**32)]


class SeedRange(SchemaModel):
    """Seeds are numbered from 0, and a row gets more while its verdict is undecided."""

    min: Annotated[int, Field(ge=2)] = 3
    max: Annotated[int, Field(le=100)]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max < self.min:
            raise ValueError(f"max is {self.max}, which is below min, {self.min}")
        return self


_SEED_LIST_ADAPTER: TypeAdapter[list[int]] = TypeAdapter(Annotated[list[Seed], Field(min_length=1)])


def _parse_seeds(value: Any) -> list[int] | SeedRange:
    if isinstance(value, dict):
        return SeedRange.model_validate(value)
    return _SEED_LIST_ADAPTER.validate_python(as_list(value))


Seeds = Annotated[
    list[int] | SeedRange,
    PlainValidator(_parse_seeds, json_schema_input_type=int | list[int] | SeedRange),
]


_RESERVED_NAMES = ("report", "trials")


def _normalize_metric_name(name: str) -> str:
    """Return the canonical spelling of the metric `name`. The default direction is `t2i`."""
    metrics_by_alias = {metric.lower(): metric for metric in METRIC_LABELS}
    metrics_by_alias |= {
        alias.removeprefix("t2i "): metric for alias, metric in metrics_by_alias.items()
    }
    normalized = " ".join(name.lower().split())
    if normalized not in metrics_by_alias:
        raise ValueError(f"there is no metric {name}. Known: {', '.join(METRIC_LABELS)}")
    return metrics_by_alias[normalized]


def _validate_citation_key(key: str) -> str:
    if not re.fullmatch(r"[\w:./+-]+", key):
        raise ValueError(f"{key!r} is not a citation key: use only letters, digits and _:./+-")
    return key


def _validate_table_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", name):
        raise ValueError("a table's name is used for its files: use only letters, digits, - and _")
    if name.lower() in _RESERVED_NAMES:
        raise ValueError(f"the report has a file of its own called {name}")
    return name


def _parse_headings(value: Any) -> Any:
    """Convert a list of names to a mapping from each name to None, the default heading."""
    return value if isinstance(value, dict) else dict.fromkeys(map(str, as_list(value)))


TableName = Annotated[str, AfterValidator(_validate_table_name)]
MetricName = Annotated[str, AfterValidator(_normalize_metric_name)]
Headings = Annotated[
    dict[str, str | None],
    BeforeValidator(
        _parse_headings, json_schema_input_type=str | list[str] | dict[str, str | None]
    ),
]
PublishedFigures = dict[str, dict[MetricName, Annotated[float, Field(ge=0)] | None]]
"""Values by dataset, then by metric."""


class _StringCoercingModel(SchemaModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class TableRow(_StringCoercingModel):
    """One of `variant`, `published` and `figures`; or `rows`, which makes it a group."""

    variant: str | None = None
    where: dict[str, Any] = {}
    """For a swept variant, select only the rows with these values."""
    ensemble: bool = False
    """Show the variant's ensembles instead of its single models."""
    published: str | None = None
    """A method whose figures ship with the harness."""
    figures: PublishedFigures | None = None
    """Published figures of your own, by dataset and metric."""
    source: str | None = None
    """Where the `figures` were published."""
    label: str | None = None
    cite: Annotated[
        list[Annotated[str, AfterValidator(_validate_citation_key)]],
        BeforeValidator(as_list, json_schema_input_type=str | list[str]),
    ] = []
    venue: str | None = None
    """The publication venue, such as CVPR23, shown in a separate column."""
    group: str | None = None
    """The heading over `rows`."""
    rows: Rows = []

    @model_validator(mode="before")
    @classmethod
    def _normalize_input(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"variant": value}

    @model_validator(mode="after")
    def _check_row_kind(self) -> Self:
        kinds = [kind for kind in _ALLOWED_KEYS_BY_KIND if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError(f"a row needs exactly one of {', '.join(_ALLOWED_KEYS_BY_KIND)}")
        if unexpected := sorted(self.model_fields_set - {*kinds, *_ALLOWED_KEYS_BY_KIND[kinds[0]]}):
            raise ValueError(f"{unexpected[0]} cannot be combined with {kinds[0]}")
        if self.figures and not self.label:
            raise ValueError("a row of figures needs a label")
        if any(row.rows for row in self.rows):
            raise ValueError("a group cannot contain another group")
        return self


_ALLOWED_KEYS_BY_KIND = {
    "variant": ("where", "ensemble", "label", "cite", "venue"),
    "published": ("label", "cite", "venue"),
    "figures": ("source", "label", "cite", "venue"),
    "rows": ("group",),
}
Rows = Annotated[
    list[TableRow], BeforeValidator(as_list, json_schema_input_type=str | list[str | TableRow])
]
TableRow.model_rebuild()


class PaperTable(_StringCoercingModel):
    caption: str | None = None
    rows: Rows = []
    """By default every variant."""
    datasets: Headings = {}
    """Test sets in order, or a mapping from each to its heading. By default all."""
    metrics: Annotated[
        list[MetricName], BeforeValidator(as_list, json_schema_input_type=str | list[str])
    ] = []
    """The metric columns. By default those that papers in the field report."""
    settings: Headings | None = None
    """Settings to show, or a mapping from each to its heading. By default those that are swept."""
    baseline: str | None = None
    """Overrides the suite's baseline."""
    decimals: Annotated[int, Field(ge=0, le=6)] = 2
    spread: bool = True
    """Print the standard deviation over seeds after each mean."""
    numbered: bool = False
    wide: bool | None = None
    """Span both columns of a page. By default, if it would not fit one."""
    notes: bool = True
    """Print notes under the LaTeX table. The report has them in any case."""
    math: bool = False
    """Typeset `$...$` in the caption, labels and headings as math."""


SECTIONS = ("model", "train", "augment", "data", "test")


def _validate_directory_name(name: str) -> str:
    if (
        name.strip(". ") == ""
        or any(character in name for character in "/\\\0")
        or len(name.encode()) > 200
    ):
        raise ValueError("names the report's directory, so it cannot be a path")
    return name


def _to_lowercase_list(value: Any) -> list[Any]:
    return [item.lower() if isinstance(item, str) else item for item in as_list(value)]


_Settings = Annotated[Layer, PlainValidator(parse_layer, json_schema_input_type=dict | None)]
_Swept = Annotated[Layer, PlainValidator(parse_swept_layer, json_schema_input_type=dict | None)]
Protocols = Annotated[
    list[ProtocolName],
    Field(min_length=1),
    BeforeValidator(_to_lowercase_list, json_schema_input_type=ProtocolName | list[str]),
]
ReportKind = Literal["comparison", "ablation", "sensitivity", "robustness", "search", "cost"]
TrackerName = Literal["wandb", "mlflow"]


class _DatasetLocation(SchemaModel):
    name: str
    root: Path | None = None
    """The dataset's directory, relative to this file, or hf://datasets/OWNER/NAME. By default its
    name under --data-root.
    """
    label: str | None = None
    """The name in reports. Required if a suite uses one dataset name twice."""
    settings: _Settings = {}

    @model_validator(mode="before")
    @classmethod
    def _normalize_input(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"name": value}
        root = value.get("root") if isinstance(value, LocatedMapping) else None
        if isinstance(root, str) and not is_hub_root(root):
            return value | {"root": value.locations["root"].resolve_path(root)}
        return value


class DatasetEntry(_DatasetLocation):
    protocol: Protocols = ["full"]
    """COCO's `5k`, `five-fold`, `eccv` and `cxc`, or `full`: the whole test split."""


class SourceEntry(_DatasetLocation):
    weight: Annotated[float, Field(gt=0, le=1000)] = 1.0
    """How many times an epoch uses each of its pairs. A fraction draws a new subset each epoch."""


Datasets = Annotated[
    list[DatasetEntry],
    BeforeValidator(as_list, json_schema_input_type=str | DatasetEntry | list[str | DatasetEntry]),
]
Sources = Annotated[
    list[SourceEntry],
    BeforeValidator(as_list, json_schema_input_type=str | SourceEntry | list[str | SourceEntry]),
]


class Variant(SchemaModel):
    """A named row. Settings may be written directly in it."""

    model: str | None = None
    datasets: Datasets | None = None
    train_on: Sources | None = None
    """Overrides the suite's `train_on`. With `[]`, the variant is trained on each of its datasets."""
    settings: _Settings = {}
    vary: _Swept | None = None
    grid: _Swept | None = None
    seeds: Seeds | None = None
    """Overrides the suite's seeds."""
    trials: (
        Annotated[
            list[str],
            Field(min_length=1),
            BeforeValidator(as_list, json_schema_input_type=str | list[str]),
        ]
        | None
    ) = None
    """Ids of stored trials. They are shown unchanged, even if the code has changed since."""
    imported: str | None = None
    """The name under which `harness score` stored results."""

    @property
    def is_stored(self) -> bool:
        return bool(self.trials or self.imported)

    @model_validator(mode="after")
    def _check_stored_row(self) -> Self:
        set_fields = [name for name in type(self).model_fields if getattr(self, name)]
        if self.is_stored and len(set_fields) > 1:
            raise ValueError(
                f"a row of stored results cannot have both {' and '.join(set_fields[-2:])}"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _gather_settings(cls, value: Any) -> Any:
        if not isinstance(value, LocatedMapping):
            return {} if value is None else value
        fields = {}
        inline = LocatedMapping()
        for key, item in value.items():
            if "." in key or (key in SECTIONS and isinstance(item, LocatedMapping)):
                inline.set_item(key, item, value.locations[key])
            else:
                fields[key] = item
        settings = flatten_settings(fields.get("settings"))
        inline_settings = flatten_settings(inline)
        for key, item in inline_settings.items():
            settings.add_item(key, item, inline_settings.locations[key])
        return fields | {"settings": settings}


class Resources(SchemaModel):
    """The resources of one trial."""

    workers: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The number of ranks. By default one per GPU."""
    gpus: Annotated[Weight, Field(le=4096)] | None = None
    """The total GPUs; a fraction shares one. By default one per rank, if there are any."""
    cpus: Positive | None = None
    """Cores per rank. By default the machine's cores are divided equally."""
    stall_minutes: Annotated[Positive, Field(le=100_000)] = 60
    """A trial that makes no progress for this long logs its stack traces and fails."""

    @property
    def stall_seconds(self) -> float:
        return 60 * self.stall_minutes

    @property
    def rank_count(self) -> int:
        return self.workers or max(1, int(self.gpus or 1))

    @model_validator(mode="after")
    def _check_gpu_count(self) -> Self:
        if self.gpus and self.gpus != self.rank_count and (self.rank_count > 1 or self.gpus > 1):
            raise ValueError(
                f"gpus ({self.gpus:g}) is the total for a trial, and must equal workers "
                f"({self.rank_count}) unless a single worker uses at most one GPU"
            )
        return self


class Search(SchemaModel):
    space: _Settings
    """For each setting, a list of choices or `{low: ..., high: ..., log: true}`."""
    trials: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The maximum number of search trials."""
    minutes: Positive | None = None
    """No new search trial starts after this many minutes."""
    algorithm: Literal["optuna", "random"] = "optuna"
    scheduler: Literal["asha", "none"] = "none"
    """`asha` stops unpromising search trials early."""
    finalists: Count = 3
    """This many of the best settings are retrained in full, on all seeds."""
    seed: Seed = 0

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if not self.space or not (self.trials or self.minutes):
            raise ValueError("needs a space, and trials or minutes as its budget")
        return self


class Suite(SchemaModel):
    """A harness suite."""

    name: Annotated[str, AfterValidator(_validate_directory_name)]
    """The report's title and directory. By default the file's name."""
    extends: str | None = None
    """A suite to start from. `settings` and `resources` merge; other keys replace."""
    plugins: Annotated[
        list[Path], BeforeValidator(as_list, json_schema_input_type=str | list[str])
    ] = []
    """Python files that define models or datasets."""
    model: str | None = None
    datasets: Datasets = []
    train_on: Sources = []
    """Datasets to train on together. The trained model is then only tested on `datasets`."""
    seeds: Seeds = [0]
    """A list, or `{min: 3, max: 10}` for as many as the verdicts need."""
    margin: Positive | None = None
    """A difference whose interval lies within this many points of 0 is negligible."""
    settings: _Settings = {}
    variants: dict[str, Variant] = {}
    baseline: str | None = None
    """The variant that the others are compared with."""
    vary: _Swept = {}
    """Values to try, one setting at a time."""
    grid: _Swept = {}
    """Values to try in every combination."""
    search: Search | None = None
    resources: Resources = Resources()
    test_on: Datasets = []
    """Further datasets that each trained model is evaluated on."""
    ensemble: Annotated[int, Field(ge=2)] | None = None
    """Add rows that average the scores of this many seeds."""
    reports: Annotated[
        list[ReportKind] | None,
        BeforeValidator(_to_lowercase_list, json_schema_input_type=ReportKind | list[ReportKind]),
    ] = None
    """The reports to write. By default they are inferred from the suite's structure."""
    tables: dict[TableName, PaperTable] = {}
    """Tables for a paper, each under the name of its files."""
    trackers: Annotated[
        list[TrackerName],
        BeforeValidator(_to_lowercase_list, json_schema_input_type=TrackerName | list[TrackerName]),
    ] = []
    """Experiment trackers that receive each trial's settings, curves and metrics."""

    def get_sweep_layers(self, variant: str, known_keys: Collection[str]) -> tuple[Layer, Layer]:
        """Return the `grid` and `vary` of `variant`, restricted to `known_keys`."""
        entry = self.variants.get(variant) or Variant()
        grid = self.grid if entry.grid is None else entry.grid
        vary = self.vary if entry.vary is None else entry.vary
        return (
            {key: setting for key, setting in grid.items() if key in known_keys},
            {key: setting for key, setting in vary.items() if key in known_keys},
        )
