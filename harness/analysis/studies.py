"""The studies and report kinds of a suite, which are inferred from its structure."""

from dataclasses import replace
from typing import get_args

from harness.planning.plan import Plan
from harness.planning.trials import Trial
from harness.stats.intervals import VerdictRule
from harness.store.formatting import format_short_settings
from harness.store.record import Record
from harness.suite.rows import Row, StoredRow
from harness.suite.schema import PaperTable, ReportKind

from .comparisons import Analysis, Study, compare_with_baseline, compare_with_best
from .rows import ReportRow, RowSet, SampleCache, get_main_metric, group_into_row_sets


def create_analysis(plan: Plan) -> Analysis:
    return Analysis(
        SampleCache(plan.store),
        VerdictRule(plan.expansion.suite.margin, plan.expansion.interim_seed_counts),
    )


def get_report_kinds(plan: Plan) -> list[ReportKind]:
    """Return the report kinds that the suite requests, or else those that its structure implies."""
    requested = plan.expansion.suite.reports
    if not requested:
        return _infer_report_kinds(plan)
    kinds = list(dict.fromkeys(requested))
    if "comparison" in kinds and "cost" in kinds:  # a comparison includes the cost tables
        kinds.remove("cost")
    is_degraded = any(trial.row.degradation_values for trial in plan.trials)
    if "sensitivity" in kinds and "robustness" not in kinds and is_degraded:
        kinds.append("robustness")
    return kinds


def _infer_report_kinds(plan: Plan) -> list[ReportKind]:
    if plan.searches:
        return ["comparison", "search"]
    kinds = {_get_row_kind(trial.row) for trial in plan.trials}
    if kinds - {"comparison"}:
        return [kind for kind in get_args(ReportKind) if kind in kinds]
    rows = plan.expansion.rows
    has_stored_rows = any(variant.is_stored for variant in plan.expansion.suite.variants.values())
    has_one_model = len({row.model for row in rows}) == 1 and not has_stored_rows
    return [
        "ablation" if has_one_model and len({row.variant for row in rows}) > 1 else "comparison"
    ]


def _get_row_kind(row: Row | StoredRow) -> ReportKind:
    if row.degradation_values:
        return "robustness"
    return "sensitivity" if row.swept_values else "comparison"


def build_row_sets(plan: Plan) -> list[RowSet]:
    return group_into_row_sets([trial for trial in plan.trials if trial.is_in_tables])


def list_report_rows(plan: Plan) -> list[ReportRow]:
    """Return the rows of all of `plan`'s row sets, in the suite's order."""
    rows = {row.key: row for row_set in build_row_sets(plan) for row in row_set.rows}
    variants = plan.expansion.variant_names
    return sorted(rows.values(), key=lambda row: variants.index(row.definition.variant))


def build_baseline_studies(plan: Plan, analysis: Analysis, baseline: str | None) -> list[Study]:
    first_finalist = f"{baseline} #1" if plan.searches else baseline
    return [
        compare_with_baseline(row_set, analysis, first_finalist) for row_set in build_row_sets(plan)
    ]


def build_studies(plan: Plan, analysis: Analysis) -> dict[ReportKind, list[Study]]:
    """Return the studies for each of the suite's report kinds."""
    studies: dict[ReportKind, list[Study]] = {}
    trials = [trial for trial in plan.trials if trial.is_in_tables]
    baseline = plan.expansion.suite.baseline
    for kind in get_report_kinds(plan):
        if kind == "sensitivity":
            studies[kind] = [
                compare_with_best(row_set, analysis) for row_set in group_swept_rows(trials)
            ]
        elif kind == "robustness":
            degraded = group_degraded_rows(trials)
            studies[kind] = [
                compare_at_same_level(row_set, analysis, baseline) for row_set in degraded
            ]
        elif kind in ("comparison", "ablation"):
            studies[kind] = build_baseline_studies(plan, analysis, baseline)
        else:
            studies[kind] = []
    return studies


def get_degradation_key(row: ReportRow) -> str:
    """Return the key of the degradation setting that `row`'s table varies."""
    return next(iter(row.definition.degradation_values))


def get_degradation_level(row: ReportRow) -> object:
    return row.definition.degradation_values[get_degradation_key(row)]


def get_series_name(row: ReportRow) -> str:
    """Return the name of `row`'s series: its variant and its other swept settings."""
    other_settings = {
        key: value
        for key, value in row.definition.swept_values.items()
        if key != get_degradation_key(row)
    }
    return f"{row.name}, {format_short_settings(other_settings)}" if other_settings else row.name


def group_degraded_rows(trials: list[Trial]) -> list[RowSet]:
    """Return the row sets of each swept degradation setting, with rows ordered by level."""
    by_key: dict[str, list[Trial]] = {}
    for trial in trials:
        if key := next(iter(trial.row.degradation_values), None):
            by_key.setdefault(key, []).append(_remove_degradation_note(trial, key))
    degraded_sets = [
        row_set for members in by_key.values() for row_set in group_into_row_sets(members)
    ]
    for row_set in degraded_sets:
        levels = list(dict.fromkeys(map(get_degradation_level, row_set.rows)))
        row_set.rows[:] = [
            row for level in levels for row in row_set.rows if get_degradation_level(row) == level
        ]
    return degraded_sets


def _remove_degradation_note(trial: Trial, key: str) -> Trial:
    """Remove the note on the degradation `key`, which the table's headings already state."""
    assert isinstance(trial.row, Row)
    degradation_note = trial.row.config.data.degradations().get(key)
    notes = [note for note in trial.record.notes if note != degradation_note]
    return replace(trial, record=trial.record.copy_with(notes=notes))


def compare_at_same_level(row_set: RowSet, analysis: Analysis, baseline: str | None) -> Study:
    """Compare each row with `baseline` at the same degradation level.

    If there is only one series, compare each row with the series' first level.
    """
    rows = row_set.rows
    has_several_series = len(set(map(get_series_name, rows))) > 1
    has_variants = len({row.definition.name for row in rows}) > 1

    def find_reference(row: ReportRow) -> ReportRow:
        peers = (
            [peer for peer in rows if get_degradation_level(peer) == get_degradation_level(row)]
            if has_several_series
            else rows
        )
        baseline_rows = [peer for peer in peers if peer.definition.name == baseline] or peers
        key = (row.definition.swept_values, row.is_ensemble)
        matches = [
            peer
            for peer in baseline_rows
            if (peer.definition.swept_values, peer.is_ensemble) == key
        ]
        return matches[0] if matches and has_variants else baseline_rows[0]

    references: list[ReportRow | None] = [find_reference(row) for row in rows]
    return Study(row_set, analysis, "baseline", dict.fromkeys(row_set.test_sets, references))


def group_swept_rows(trials: list[Trial]) -> list[RowSet]:
    """Return the row sets of each variant and varied setting, crossed with the grid."""
    groups: dict[object, list[Trial]] = {}
    for trial in trials:
        keys = tuple(trial.row.swept_values)
        if keys and not trial.row.degradation_values:
            group_key = trial.row.name, trial.record.kind == "ensemble", keys
            groups.setdefault(group_key, []).append(trial)
    return [row_set for members in groups.values() for row_set in group_into_row_sets(members)]


def get_tested_metric(table: PaperTable, record: Record) -> str:
    """Return the metric to test: the main one, or the table's first if it omits that."""
    main_metric = get_main_metric(record.target)
    return table.metrics[0] if table.metrics and main_metric not in table.metrics else main_metric


def build_table_studies(plan: Plan, analysis: Analysis, table: PaperTable) -> list[Study]:
    """Return the studies that supply `table`'s verdicts.

    They cover all of the suite's rows, so that omitting rows from a table changes no verdict.
    """
    if table.baseline:
        studies = build_baseline_studies(plan, analysis, table.baseline)
    else:
        studies = [study for group in build_studies(plan, analysis).values() for study in group]
    return [
        replace(
            study,
            metric_names={
                test_set: get_tested_metric(table, study.row_set.get_record(test_set))
                for test_set in study.row_set.test_sets
            },
        )
        for study in studies
    ]
