"""Ablation tables: the contribution of each component."""

from itertools import combinations
from math import prod

from harness.analysis.comparisons import RowContrast, RowVerdict, Study
from harness.analysis.rows import ReportRow, get_setting_titles
from harness.reporting.document import (
    Column,
    Figure,
    Table,
    make_number_column,
    make_setting_column,
    make_text_column,
)
from harness.reporting.plots.differences import plot_differences
from harness.reporting.tables.results import build_study_tables
from harness.reporting.tables.verdicts import build_difference_columns, build_verdict_notes
from harness.reporting.training_data import list_origin_footnotes
from harness.stats.intervals import evaluate_hypotheses
from harness.suite.rows import Row

_HEADINGS = {"train.init_from": "Starts from"}


def _are_related(first: ReportRow, second: ReportRow) -> bool:
    """Return whether the rows have the same model family, or one's model extends the other's."""
    if isinstance(first.definition, Row) and isinstance(second.definition, Row):
        a, b = first.definition.model.family(), second.definition.model.family()
        return issubclass(a, b) or issubclass(b, a)
    return first.first_record.family == second.first_record.family


def _get_enabled_switches(row: ReportRow) -> set[str]:
    values = row.definition.flat_values
    return {key for key, value in values.items() if key.startswith("model.") and value is True}


def _find_components(rows: list[ReportRow]) -> dict[str, str]:
    """Return the heading of each setting that differs between `rows` and is a component.

    A component is a setting that a variant gives, or a switch in which related models differ. A
    model that lacks a switch counts as having it off.
    """
    definitions = [row.definition for row in rows if isinstance(row.definition, Row)]
    keys = {key for d in definitions for key in (*d.variant_keys, *d.swept_values)}
    rows_by_variant = {row.definition.variant: row for row in rows}
    for first, second in combinations(rows_by_variant.values(), 2):
        if _are_related(first, second):
            keys |= _get_enabled_switches(first) ^ _get_enabled_switches(second)
    configs = [row.definition.flat_values for row in rows]
    titles = _HEADINGS | get_setting_titles(rows)
    return {
        key: titles.get(key) or key.removeprefix("model.")
        for key in dict.fromkeys(key for config in configs for key in config)
        if key in keys and len({repr(config.get(key, False)) for config in configs}) > 1
    }


def _get_model_names(rows: list[ReportRow]) -> list[str]:
    return [row.first_record.model for row in rows]


def _build_label_columns(rows: list[ReportRow], components: dict[str, str]) -> list[Column]:
    labels = [
        make_number_column("No.", list(range(len(rows))), "d"),
        make_text_column("Method", [row.name for row in rows]),
    ]
    if len(set(_get_model_names(rows))) > 1:
        labels.append(make_text_column("Model", _get_model_names(rows)))
    for key, title in components.items():
        values = [row.definition.flat_values.get(key) for row in rows]
        labels.append(make_setting_column(title, ["" if v is None else v for v in values]))
    return labels


def build_ablation_parts(study: Study) -> list[Table | Figure]:
    """Build the ablation table, its difference plot and the table of factorial effects."""
    rows = study.row_set.rows
    components = _find_components(rows)
    panels = {
        (test_set, study.get_metric_name(test_set)): differences
        for test_set, verdicts in study.verdicts.items()
        if any(differences := [verdict.difference for verdict in verdicts])
    }
    plots = [plot_differences([row.full_name for row in rows], panels)] if panels else []
    tables = build_study_tables(
        study, "ablation", "Ablation", _build_label_columns(rows, components)
    )
    return [*tables, *plots, *_build_effects_tables(study, components)]


def _build_effects_tables(study: Study, components: dict[str, str]) -> list[Table]:
    """Build the table of main effects and interactions.

    Return no table unless the rows are a full factorial of one model: every combination of two or
    more boolean `components`, exactly once.
    """
    row_set = study.row_set
    analysis = study.analysis
    rows = [row for row in row_set.rows if not row.is_ensemble]
    levels = [tuple(row.definition.flat_values.get(key) for key in components) for row in rows]
    component_count = len(components)
    are_boolean = all(isinstance(level, bool) for row in levels for level in row)
    is_full_factorial = are_boolean and len(rows) == len(set(levels)) == 2**component_count
    if component_count < 2 or not is_full_factorial or len(set(_get_model_names(rows))) > 1:
        return []
    subsets = [
        s
        for size in range(1, component_count + 1)
        for s in combinations(range(component_count), size)
    ]

    def build_contrast(subset: tuple[int, ...], test_set: str) -> RowContrast:
        signs = [prod(1 if level[i] else -1 for i in subset) for level in levels]
        pairs = zip(signs, rows, strict=True)
        return [
            (sign / 2 ** (component_count - len(subset)), row.results[test_set])
            for sign, row in pairs
        ]

    hypotheses = [
        analysis.build_hypotheses(
            row_set.get_results(test_set_name),
            [build_contrast(s, test_set_name) for s in subsets],
            row_set.get_metric_name(test_set_name),
        )
        for test_set_name in row_set.test_sets
    ]
    titles = list(components.values())
    columns = [
        make_text_column("Effect", [" × ".join(titles[i] for i in subset) for subset in subsets]),
        make_text_column(
            "Kind", ["main" if len(subset) == 1 else "interaction" for subset in subsets]
        ),
    ]
    all_verdicts = []
    for test_set, differences in zip(
        row_set.test_sets, evaluate_hypotheses(hypotheses, analysis.rule), strict=True
    ):
        metric_name = row_set.get_metric_name(test_set)
        verdicts = [
            RowVerdict(metric_name, None, difference, "missing") for difference in differences
        ]
        columns += build_difference_columns(f"Δ {metric_name}", verdicts, test_set)
        all_verdicts += verdicts
    notes = [
        "A main effect is the mean with a component minus the mean without it. An interaction is "
        "how much more one component adds when the other is present: above 0 is synergy.",
        *build_verdict_notes(all_verdicts),
    ]
    return [
        Table(
            f"Effects of the components on {', '.join(row_set.test_sets)}",
            columns,
            notes,
            "effects",
            notes + list_origin_footnotes(map(row_set.get_record, row_set.test_sets)),
        )
    ]
