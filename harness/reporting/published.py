"""Published results. They are shown only next to results on the official test split."""

import csv
import json
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from harness.analysis.rows import get_main_metric, get_table_metrics
from harness.data.dataset import get_degradation_settings
from harness.evaluation.metrics import METRIC_LABELS
from harness.registry import Registry
from harness.store.record import Record
from harness.suite.config import resolve_config
from harness.suite.layers import LocatedValue
from harness.suite.yaml_document import SourceLocation

from .document import (
    Table,
    drop_empty_columns,
    exclude_from_latex,
    make_number_column,
    make_text_column,
)

_NON_RECIPE_KEYS = {"train.precision", "train.select_by", "train.best_test_epoch"}
_BENCHMARK_ALIASES = {"f30k-precomp": "flickr30k", "coco-precomp": "coco"}
_STRING_FIELDS = (
    *("method", "source", "benchmark", "protocol", "condition"),
    *("year", "backbone", "extra_data", "family"),
)


@dataclass(frozen=True)
class PublishedResult:
    method: str
    source: str
    metrics: dict[str, float]
    caveat: str = ""
    """Caveats on how the result was obtained."""
    benchmark: str = ""
    protocol: str = "full"
    condition: str = ""
    """The training condition if it is not the benchmark's usual one: `trained on cuhk-pedes`."""
    year: str = ""
    backbone: str = ""
    extra_data: str = ""
    is_listed: bool = True
    """Whether it is a method, as opposed to a row of an ablation or a sweep."""
    family: str = ""
    settings: dict[str, Any] = field(default_factory=dict)


@cache
def load_published_results() -> list[PublishedResult]:
    rows = csv.DictReader(
        files(__package__).joinpath("published.csv").read_text("utf-8").splitlines()
    )
    return [
        PublishedResult(
            **{name: row[name] for name in _STRING_FIELDS},
            caveat=row["known"],
            is_listed=row["listed"] == "yes",
            settings=json.loads(row["settings"] or "{}"),
            metrics={name: float(row[name]) for name in METRIC_LABELS if row.get(name)},
        )
        for row in rows
    ]


def find_comparable_results(record: Record) -> list[PublishedResult]:
    """Return the published results on `record`'s test set and protocol.

    For a model trained on another dataset, return those that were trained on that dataset too.
    """
    target = record.target
    if not target.benchmark:
        return []
    condition = ""
    if record.trained_on:
        training_benchmarks = [str(split.benchmark) for split in record.training_splits]
        condition = f"trained on {' and '.join(training_benchmarks)}"
    key = _BENCHMARK_ALIASES.get(target.benchmark, target.benchmark), target.protocol, condition
    return [p for p in load_published_results() if (p.benchmark, p.protocol, p.condition) == key]


def find_published_counterpart(record: Record) -> PublishedResult | None:
    """Return the published result with `record`'s model, backbone, recipe and training data."""
    training_benchmarks = [split.benchmark for split in record.training_splits]
    if record.kind == "ensemble" or training_benchmarks != [record.target.benchmark]:
        return None
    if _has_nonstandard_setup(record):
        return None
    matches = (
        entry
        for entry in find_comparable_results(record)
        if entry.family == record.family and _matches_paper_settings(record, entry)
    )
    return next(matches, None)


def _has_nonstandard_setup(record: Record) -> bool:
    return bool(
        get_degradation_settings(record.config)
        or record.config.get("data.extra_captions")
        or any(key.startswith("test.") for key in record.config)
        or any(split.weight != 1 for split in record.training_splits)
    )


def _matches_paper_settings(record: Record, entry: PublishedResult) -> bool:
    """Return whether `record` has the settings of `entry`: the model's defaults and its overrides."""
    if record.target.name not in Registry().datasets:  # a plug-in dataset
        return False
    expected = _resolve_paper_settings(entry.family, record.target.name, json.dumps(entry.settings))
    return all(record.config.get(key, value) == value for key, value in expected.items())


@cache
def _resolve_paper_settings(family: str, dataset: str, settings_json: str) -> dict[str, Any]:
    registry = Registry()
    location = SourceLocation("published.csv", Path.cwd())
    overrides = {
        key: LocatedValue(value, location) for key, value in json.loads(settings_json).items()
    }
    config = resolve_config(registry.models[family], registry.datasets[dataset], overrides)
    groups = {"model": config.model, "train": config.train, "augment": config.augment}
    return {
        f"{section}.{name}": config.flat_values[f"{section}.{name}"]
        for section, group in groups.items()
        for name in set(group.names()) - group.idle()
        if f"{section}.{name}" not in _NON_RECIPE_KEYS
    } | {key: value for key, value in json.loads(settings_json).items() if isinstance(value, bool)}


def build_published_tables(record: Record, title: str) -> list[Table]:
    """Build the table of published results on `record`'s test set, best first."""
    main_metric = get_main_metric(record.target)
    entries = [entry for entry in find_comparable_results(record) if entry.is_listed]
    entries.sort(key=lambda e: (-e.metrics.get(main_metric, 0), -e.metrics.get("t2i R@1", 0)))
    if not entries:
        return []
    metric_names = get_table_metrics(record.target)
    columns = [
        make_text_column("Method", [entry.method for entry in entries]),
        *(make_number_column(m, [e.metrics.get(m) for e in entries], ".2f") for m in metric_names),
        make_text_column("Year", [entry.year for entry in entries]),
        make_text_column("Backbone", [entry.backbone for entry in entries]),
        make_text_column("Extra data", [entry.extra_data for entry in entries]),
        *exclude_from_latex([make_text_column("Source", [entry.source for entry in entries])]),
    ]
    notes = [
        "Published figures, model-transcribed and not measured here. "
        "An empty cell means that the value is not available.",
        *format_protocol_notes(entries),
    ]
    return [Table(f"Published on {title}", drop_empty_columns(columns), notes, "published")]


def format_protocol_notes(entries: list[PublishedResult]) -> list[str]:
    methods: dict[str, dict[str, None]] = {}
    for entry in entries:
        if entry.caveat:
            methods.setdefault(f"({entry.source}): {entry.caveat}", {})[entry.method] = None
    return [f"{', '.join(names)} {caveat}" for caveat, names in methods.items()]
