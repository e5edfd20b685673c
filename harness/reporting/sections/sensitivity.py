"""Sensitivity to a setting, and the values that do not differ significantly from the best."""

from dataclasses import replace
from itertools import combinations

import polars as pl

from harness.analysis.comparisons import Study
from harness.analysis.rows import RowSet, get_setting_titles
from harness.reporting.document import Figure, Table, make_setting_column
from harness.reporting.plots.sweeps import Axis, plot_heat_map, plot_sensitivity_curve
from harness.reporting.tables.results import build_study_tables
from harness.store.formatting import format_setting_value, shorten_paths
from harness.store.record import get_metric


def build_sensitivity_parts(study: Study) -> list[Table | Figure]:
    row_set = study.row_set
    name = row_set.rows[0].name
    titles = get_setting_titles(row_set.rows[:1])
    axes = [
        Axis(
            key,
            titles.get(key, key),
            shorten_paths([r.definition.flat_values[key] for r in row_set.rows]),
        )
        for key in row_set.rows[0].definition.swept_values
    ]
    results_table, *other_tables = build_study_tables(
        study,
        "sensitivity",
        f"Sensitivity of {name} to {' and '.join(axis.title for axis in axes)}",
        [make_setting_column(axis.key, axis.values, axis.title) for axis in axes],
    )
    test_sets = [test_set for test_set in row_set.test_sets if study.references[test_set][0]]
    findings = [
        _describe_plateau(study, test_set, axes) for test_set in test_sets if len(row_set.rows) > 1
    ]
    parts: list[Table | Figure] = [
        replace(results_table, notes=findings + results_table.notes),
        *other_tables,
    ]
    if frames := {
        (title, row_set.get_metric_name(title)): _build_score_frame(row_set, title, axes)
        for title in test_sets
    }:
        parts += [plot_sensitivity_curve(name, axis, frames, len(axes) > 1) for axis in axes]
        parts += [
            plot_heat_map(name, y_axis, x_axis, frames) for y_axis, x_axis in combinations(axes, 2)
        ]
    return parts


def _describe_plateau(study: Study, test_set: str, axes: list[Axis]) -> str:
    """Describe the best value, and the values that do not differ significantly from it."""
    names = [
        ", ".join(map(format_setting_value, row))
        for row in zip(*(a.values for a in axes), strict=True)
    ]
    names = [f"({name})" for name in names] if len(axes) > 1 else names
    best_index = next(
        n for n, row in enumerate(study.row_set.rows) if row is study.references[test_set][0]
    )
    split = (
        "test, as there are no validation scores"
        if test_set in study.chosen_on_test
        else "validation"
    )
    summary = f"On {test_set} the best is {names[best_index]}, chosen on {split}."
    differences = [verdict.difference for verdict in study.verdicts[test_set]]
    if not any(d and d.is_testable for d in differences):
        return summary
    equivalent_names = [
        name
        for index, (name, d) in enumerate(zip(names, differences, strict=True))
        if index == best_index or (d and not d.is_significant)
    ]
    if len(equivalent_names) == 1:
        return f"{summary} Every other value differs significantly from it."
    return f"{summary} Not significantly different from it: {'; '.join(equivalent_names)}."


def _build_score_frame(row_set: RowSet, test_set: str, axes: list[Axis]) -> pl.DataFrame:
    """Return one row for each trial: each setting as text, the seed and the score."""
    metric_name = row_set.get_metric_name(test_set)
    rows = [
        [
            *(format_setting_value(axis.values[index]) for axis in axes),
            record.seed,
            get_metric(record.metrics["test"], metric_name),
        ]
        for index, result in enumerate(row_set.get_results(test_set))
        for record in (result.done if result else [])
    ]
    schema = {axis.key: pl.String for axis in axes} | {"seed": pl.Int64, "score": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row")
