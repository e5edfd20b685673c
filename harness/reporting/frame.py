"""Conversion of records to a Polars data frame."""

import json
from typing import Any

import polars as pl

from harness.evaluation.metrics import METRIC_LABELS
from harness.store.record import Cost, InferenceCost, Record, flatten_metrics

_STRING_FIELDS = ("trial", "state", "kind", "variant", "model", "dataset", "trained_on", "error")


def build_results_frame(records: list[Record]) -> pl.DataFrame:
    """Return one row for each of `records`.

    Every column's type is declared, because Polars would infer it from the first rows.
    """
    test_metrics = [
        flatten_metrics(r.metrics["test"]) if "test" in r.metrics else {} for r in records
    ]
    columns = [
        pl.Series(name, [getattr(r, name) for r in records], pl.String) for name in _STRING_FIELDS
    ]
    columns += [
        pl.Series(name, [getattr(r, name) for r in records], pl.Int64) for name in ("seed", "epoch")
    ]
    columns += [
        pl.Series(name, [getattr(r.target, name) for r in records], pl.String)
        for name in ("origin", "protocol")
    ]
    columns += [
        pl.Series(name, [test.get(name) for test in test_metrics], pl.Float64)
        for name in METRIC_LABELS
    ]
    columns += [
        pl.Series(name, [getattr(r.cost, name, None) for r in records], pl.Float64)
        for name in Cost.model_fields
    ]
    for name, field_info in InferenceCost.model_fields.items():
        values = [getattr(r.inference, name, None) for r in records]
        dtype = pl.String if field_info.annotation is str else pl.Float64
        columns.append(pl.Series(f"inference.{name}", values, dtype))
    configs = [record.config for record in records]
    keys = sorted(set().union(*configs))
    columns += [_build_setting_series(key, [config.get(key) for config in configs]) for key in keys]
    return pl.DataFrame(columns)


def _build_setting_series(key: str, values: list[Any]) -> pl.Series:
    value_types = set(map(type, values)) - {type(None)}
    for allowed, dtype in (({bool}, pl.Boolean), ({int}, pl.Int64), ({int, float}, pl.Float64)):
        if value_types and value_types <= allowed:
            return pl.Series(key, values, dtype)
    return pl.Series(
        key, [v if v is None or isinstance(v, str) else json.dumps(v) for v in values], pl.String
    )
