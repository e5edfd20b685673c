"""The differences between two rows or trials in settings, code and results."""

from dataclasses import dataclass, replace
from typing import Any

from harness.analysis.comparisons import Analysis, Study
from harness.analysis.rows import (
    ReportRow,
    RowResult,
    SampleCache,
    format_test_set_title,
    get_main_metric,
)
from harness.analysis.studies import build_row_sets, create_analysis, list_report_rows
from harness.errors import InvalidInputError, format_list, suggest_name
from harness.fingerprint.code.archive import diff_files, diff_inputs
from harness.planning.fixed_weights import drop_repeated_imports
from harness.planning.plan import Plan
from harness.stats.intervals import Difference, VerdictRule, evaluate_hypotheses
from harness.store.formatting import format_setting_value, shorten_config_paths
from harness.store.record import Record
from harness.store.store import Store
from harness.suite.rows import StoredRow
from harness.utils.console import format_count

from .document import Column, Report, Table, make_number_column, make_text_column
from .leaderboard import group_into_boards, make_row_names
from .sections.run_details import collect_warnings
from .tables.columns import (
    NumberFormat,
    build_metric_columns,
    list_row_flags,
)
from .tables.verdicts import format_interval, format_verdict, list_caveats
from .training_data import describe_training_data


def find_rows(names: list[str], store: Store, plan: Plan | None) -> list[ReportRow]:
    """Resolve `names` to rows of `plan`, or of the leaderboard if `plan` is None.

    A name that matches no row is treated as a trial id. Only finished results are kept.
    """
    candidates = list_report_rows(plan) if plan else _list_stored_rows(store)
    return [_find_row(name, candidates, store) for name in names]


def _create_stored_row(name: str, results: list[RowResult]) -> ReportRow:
    by_trial = {result.first_record.trial: result for result in results}
    return ReportRow(StoredRow(name, results[0].first_record.config), False, by_trial)


def _find_row(name: str, candidates: list[ReportRow], store: Store) -> ReportRow:
    matches = [candidate for candidate in candidates if candidate.full_name == name]
    matches = matches or [row for row in candidates if row.first_record.variant == name]
    if len(matches) > 1:
        names = sorted(candidate.full_name for candidate in matches)
        raise InvalidInputError(
            f"Several rows are called {name}. Name one, or a trial:{format_list(names)}"
        )
    if matches:
        finished = {title: result for title, result in matches[0].results.items() if result.done}
        if not finished:
            raise InvalidInputError(f"{name} has no finished trial.")
        return replace(matches[0], results=finished)
    if not any(name and trial.startswith(name) for trial in store.list_ids()):
        raise InvalidInputError(
            f"No row or trial {name}. {suggest_name(name, {row.full_name for row in candidates})}"
        )
    record = store.find_finished_record(name)
    trial_name = f"{record.variant}, seed {record.seed} ({record.trial[:7]})"
    return _create_stored_row(trial_name, [RowResult([record])])


def _list_stored_rows(store: Store) -> list[ReportRow]:
    """Return the leaderboard's rows. A name that appears on several boards is one row."""
    results_by_name: dict[str, list[RowResult]] = {}
    for rows in group_into_boards(drop_repeated_imports(store.list_records(), store)):
        records: list[Record] = [result.first_record for result in rows]
        for name, result in zip(make_row_names(records), rows, strict=True):
            results_by_name.setdefault(name, []).append(result)
    return [_create_stored_row(name, results) for name, results in results_by_name.items()]


@dataclass(frozen=True)
class SharedTestSet:
    """The results of both compared rows on one test set."""

    first: RowResult
    second: RowResult
    difference: Difference | None
    is_simultaneous: bool

    @property
    def title(self) -> str:
        return format_test_set_title(self.first.first_record)

    @property
    def metric_name(self) -> str:
        return get_main_metric(self.first.first_record.target)

    def compute_delta(self, metric_name: str) -> float:
        return self.second.mean[metric_name] - self.first.mean[metric_name]


class RowDiff:
    def __init__(
        self, first: ReportRow, second: ReportRow, store: Store, plan: Plan | None
    ) -> None:
        self.first = first
        self.second = second
        self.store = store
        self.plan = plan
        self.analysis = (
            create_analysis(plan) if plan else Analysis(SampleCache(store), VerdictRule())
        )
        self.shared_test_sets = [
            self._compare_results(test_set, a, b)
            for test_set, a in first.results.items()
            for b in second.results.values()
            if _is_same_test_set(a, b)
        ]
        self.records = first.first_record, second.first_record
        if self.shared_test_sets:
            self.records = (
                self.shared_test_sets[0].first.first_record,
                self.shared_test_sets[0].second.first_record,
            )

    def _compare_results(self, test_set: str, first: RowResult, second: RowResult) -> SharedTestSet:
        """Test `second` against `first`.

        For rows of a suite, the interval is the one that its table has with `first` as the
        baseline.
        """
        rows = (self.first, self.second)
        for row_set in build_row_sets(self.plan) if self.plan else []:
            index_by_key = {row.key: index for index, row in enumerate(row_set.rows)}
            indices = [index_by_key[row.key] for row in rows if row.key in index_by_key]
            if len(indices) == 2 and test_set in row_set.test_sets:
                reference = row_set.rows[indices[0]]
                study = Study(
                    row_set,
                    self.analysis,
                    "",
                    {title: [reference] * len(index_by_key) for title in row_set.test_sets},
                )
                return SharedTestSet(
                    first, second, study.verdicts[test_set][indices[1]].difference, True
                )
        metric_name = get_main_metric(first.first_record.target)
        hypotheses = self.analysis.build_hypotheses(
            [first, second], [[(1, second), (-1, first)]], metric_name
        )
        return SharedTestSet(
            first, second, evaluate_hypotheses([hypotheses], self.analysis.rule)[0][0], False
        )

    def diff_settings(self) -> dict[str, list[Any]]:
        """Return both values of each setting that differs, with None where a row lacks it."""
        a, b = (
            {"model": record.model, "trained on": describe_training_data(record)} | config
            for record, config in zip(self.records, shorten_config_paths(self.records), strict=True)
        )
        return {key: [a.get(key), b.get(key)] for key in a | b if a.get(key) != b.get(key)}

    def diff_code(self) -> tuple[str, list[str]]:
        """Return a one-sentence summary of the code difference, and the diff's lines if any."""
        a, b = self.records
        if not (a.code and b.code):
            return "Imported scores have no code.", []
        changed_inputs = [*diff_inputs(a.inputs, b.inputs)]
        if a.version == b.version and not changed_inputs:
            return f"The code is the same: version {a.version}.", []
        versions = f"The code differs: {a.family} {a.version} and {b.family} {b.version}."
        if a.code == b.code and not changed_inputs:
            return f"{versions} The model's code is the same; the harness's differs.", []
        sources = self.store.sources
        before = sources.read_files(a.code, a.inputs)
        after = sources.read_files(b.code, b.inputs)
        if not (before and after):
            return f"{versions} The store has not kept the source of both.", []
        if a.family != b.family and sources.get_main_path(a.code) != sources.get_main_path(b.code):
            return (
                f"{versions} They are different models; both are under sources/ in the store.",
                [],
            )
        return versions, [*diff_files(before, after, ("a", "b")), *changed_inputs]

    def to_json(self) -> dict[str, Any]:
        return {
            "a": _serialize_row(self.first),
            "b": _serialize_row(self.second),
            "settings": {key: {"a": a, "b": b} for key, (a, b) in self.diff_settings().items()},
            "code": {
                "a": self.records[0].version if self.records[0].code else None,
                "b": self.records[1].version if self.records[1].code else None,
                "diff": "\n".join(self.diff_code()[1]),
            },
            "results": [_serialize_test_set(shared) for shared in self.shared_test_sets],
        }

    def build_report(self) -> Report:
        names = self.first.full_name, self.second.full_name
        settings = self.diff_settings()
        columns = [make_text_column("Setting", list(settings))]
        for side, name in enumerate(names):
            values = [pair[side] for pair in settings.values()]
            columns.append(
                make_text_column(
                    name, ["" if v is None else format_setting_value(v) for v in values]
                )
            )
        tables = [Table("Settings that differ", columns)] if settings else []
        tables += [_build_results_table(shared, names) for shared in self.shared_test_sets]
        warning_messages = collect_warnings(
            [r for s in (self.first, self.second) for x in s.results.values() for r in x.planned]
        )
        if not self.shared_test_sets:
            warning_messages.append(
                "They have no test set in common, so their results are not compared."
            )
        return Report(" and ".join(names), warning_messages, [*tables], {}, "")


def _is_same_test_set(first: RowResult, second: RowResult) -> bool:
    a = first.first_record.target
    b = second.first_record.target
    same_images = a.images == b.images or None in (a.images, b.images)
    return same_images and (a.annotations, a.split, a.protocol) == (
        b.annotations,
        b.split,
        b.protocol,
    )


def _serialize_row(side: ReportRow) -> dict[str, Any]:
    return {
        "name": side.full_name,
        "trials": [r.trial for result in side.results.values() for r in result.done],
    }


def _list_shared_metrics(shared: SharedTestSet) -> list[str]:
    return [name for name in shared.first.mean if name in shared.second.mean]


def _serialize_test_set(shared: SharedTestSet) -> dict[str, Any]:
    difference = shared.difference
    return {
        "dataset": shared.title,
        "metrics": {
            name: {
                "a": shared.first.mean[name],
                "b": shared.second.mean[name],
                "delta": shared.compute_delta(name),
            }
            for name in _list_shared_metrics(shared)
        },
        "measure": shared.metric_name,
        "interval": difference.interval if difference and difference.is_testable else None,
        "verdict": difference.verdict if difference else None,
        "fixed_weights": {
            "a": shared.first.has_fixed_weights,
            "b": shared.second.has_fixed_weights,
        },
    }


def _format_run_count(result: RowResult) -> str:
    return format_count(len(result.done), "evaluation" if result.has_fixed_weights else "seed")


def _build_results_table(shared: SharedTestSet, names: tuple[str, str]) -> Table:
    sides = shared.first, shared.second
    metric_names = _list_shared_metrics(shared)
    by_metric = build_metric_columns(sides, metric_names, "", NumberFormat())
    columns = [
        make_text_column("Metric", metric_names),
        *(Column(name, [c.cells[side] for c in by_metric]) for side, name in enumerate(names)),
        make_number_column("Δ", [shared.compute_delta(name) for name in metric_names], "+z.2f"),
    ]
    notes = [
        f"{name}: {'; '.join([_format_run_count(result), *list_row_flags(result)])}."
        for name, result in zip(names, sides, strict=True)
    ]
    if difference := shared.difference:
        interval = f" {format_interval(difference)}" if difference.is_testable else ""
        notes.append(
            f"{names[1]} minus {names[0]} in {shared.metric_name}: {difference.delta:+z.2f}{interval}, "
            f"{format_verdict(difference)}."
        )
        if difference.is_testable:
            notes.append(
                "The 95% interval holds for all of the suite's rows at once."
                if shared.is_simultaneous
                else "The 95% interval is for this pair alone. --suite allows for its other rows."
            )
        notes += list_caveats([difference])
    return Table(f"Results on {shared.title}", columns, notes)
