"""Robustness of each variant to degraded training data. No degradation level is ranked best."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from harness.analysis.comparisons import Study
from harness.analysis.rows import ReportRow, RowResult, get_setting_titles
from harness.analysis.studies import get_degradation_key, get_degradation_level, get_series_name
from harness.reporting.document import (
    Column,
    Figure,
    Mark,
    Table,
    drop_empty_columns,
    exclude_from_latex,
    make_text_column,
)
from harness.reporting.plots.sweeps import Axis, SeriesByName, plot_robustness
from harness.reporting.tables.columns import (
    NumberFormat,
    build_metric_columns,
    list_paper_flags,
    list_row_flags,
)
from harness.reporting.tables.results import build_study_tables
from harness.reporting.tables.verdicts import build_verdict_marks
from harness.reporting.training_data import list_origin_footnotes
from harness.store.formatting import shorten_paths
from harness.store.record import Metrics, Record


class EpochChoice(StrEnum):
    BEST = "best"
    LAST = "last"
    BEST_ON_TEST = "best on test"


_MEAN_STD_NOTE = "Mean ± sample standard deviation over seeds, in percent; t2i is text to image."
_EPOCH_LEGENDS = {
    EpochChoice.BEST: "Best: the epoch that validation chose.",
    EpochChoice.LAST: "Last: the last epoch.",
    EpochChoice.BEST_ON_TEST: "Best on test: the epoch that the test split chose, which is optimistic.",
}


def _get_epoch_metrics(epoch: EpochChoice, record: Record) -> Metrics | None:
    metrics = record.metrics
    epochs = record.config.get("train.epochs")
    if epoch is EpochChoice.BEST:
        return metrics["test"] if "val" in metrics or not epochs else None
    if epoch is EpochChoice.BEST_ON_TEST:
        return metrics.get("best_test_epoch")
    if "val" not in metrics or record.epoch == epochs:
        return metrics["test"]
    return metrics.get("last_epoch")


def _get_epoch_result(epoch: EpochChoice, result: RowResult | None) -> RowResult | None:
    """Return `result` with the test metrics at `epoch`, or None if a finished seed lacks them."""
    if result is None:
        return None
    records = []
    for record in result.planned:
        if record.state != "done":
            records.append(record)
        elif metrics := _get_epoch_metrics(epoch, record):
            records.append(record.copy_with(metrics={"test": metrics}))
        else:
            return None
    return replace(result, planned=records)


def _format_levels(rows: list[ReportRow]) -> list[str]:
    def format_level(level: Any) -> str:
        if isinstance(level, float):
            return f"{100 * level:g}%"
        if get_degradation_key(rows[0]) == "data.sample_count":
            return f"{level:,}" if level else "all"
        return level or "none"

    return [*map(format_level, shorten_paths([get_degradation_level(row) for row in rows]))]


@dataclass(frozen=True)
class _Summary:
    """The main metric on one test set, for each series and degradation level."""

    study: Study
    test_set: str
    axis: Axis

    def get_results(self, epoch: EpochChoice) -> dict[tuple[str, str], RowResult | None]:
        row_set = self.study.row_set
        results = [
            _get_epoch_result(epoch, result) for result in row_set.get_results(self.test_set)
        ]
        return dict(zip(self.coordinates, results, strict=True))

    @cached_property
    def coordinates(self) -> list[tuple[str, str]]:
        """The series name and level of each row."""
        rows = self.study.row_set.rows
        return list(zip(map(get_series_name, rows), _format_levels(rows), strict=True))

    @property
    def series_names(self) -> list[str]:
        return list(dict.fromkeys(line for line, _ in self.coordinates))

    @cached_property
    def epochs(self) -> list[EpochChoice]:
        available = [
            epoch
            for epoch in EpochChoice
            if any(result and result.done for result in self.get_results(epoch).values())
        ]
        return available or [EpochChoice.BEST]

    def build_table(self) -> Table:
        levels = dict.fromkeys(level for _, level in self.coordinates)
        epochs = self.epochs
        columns = [make_text_column("Method", self.series_names)]
        columns += [self._build_column(level, epoch) for level in levels for epoch in epochs]
        columns += exclude_from_latex(
            drop_empty_columns([make_text_column("Notes", self._format_notes())])
        )
        metric_name = self.study.get_metric_name(self.test_set)
        title = f"Robustness on {self.test_set}: {metric_name} by {self.axis.title.lower()}"
        legend = " ".join(_EPOCH_LEGENDS[epoch] for epoch in epochs)
        notes = [f"{_MEAN_STD_NOTE} A column's highest is in bold.", legend]
        footnotes = [
            f"{_MEAN_STD_NOTE} A column's highest is in bold, its second underlined.",
            legend,
            *list_origin_footnotes([self.study.row_set.get_record(self.test_set)]),
        ]
        return Table(title, columns, notes, "robustness", footnotes)

    def _build_column(self, level: str, epoch: EpochChoice) -> Column:
        results = self.get_results(epoch)
        entries = [results.get((line, level)) for line in self.series_names]
        (column,) = build_metric_columns(
            entries, [self.study.get_metric_name(self.test_set)], "", NumberFormat()
        )
        cells = column.cells
        if epoch is self.epochs[0]:  # the verdicts apply to this epoch
            cells = [
                replace(cell, marks=self._build_marks(line, level))
                for cell, line in zip(cells, self.series_names, strict=True)
            ]
        headings = (level, epoch.capitalize())
        return replace(column, name=f"{level} {epoch}", cells=cells, latex_headings=headings)

    def _build_marks(self, line: str, level: str) -> tuple[Mark, ...]:
        if (line, level) not in self.coordinates:
            return ()
        index = self.coordinates.index((line, level))
        row_set = self.study.row_set
        verdict = self.study.verdicts[self.test_set][index]
        assert verdict.reference
        reference = (
            get_series_name(verdict.reference)
            if self.series_names[1:]
            else f"at {self.coordinates[0][1]}"
        )
        row_flags = list_paper_flags(row_set.get_results(self.test_set)[index])
        return (*build_verdict_marks(verdict, reference), *map(Mark, row_flags))

    def _format_notes(self) -> list[str]:
        levels: dict[str, dict[str, list[str]]] = {line: {} for line in self.series_names}
        column = self.study.row_set.get_results(self.test_set)
        for (line, level), result in zip(self.coordinates, column, strict=True):
            for flag in list_row_flags(result):
                levels[line].setdefault(flag, []).append(level)
        return [
            "; ".join(
                f"{flag} at {', '.join(flagged_levels)}" for flag, flagged_levels in by_flag.items()
            )
            for by_flag in levels.values()
        ]

    def build_figure(self) -> Figure:
        panels: dict[str, SeriesByName] = {}
        for epoch in self.epochs:
            lines: SeriesByName = {line: [] for line in self.series_names}
            results = self.get_results(epoch).items()
            for ((line, _), result), value in zip(results, self.axis.values, strict=True):
                if result and result.done:
                    lines[line].append((value, result))
            panels[f"{epoch} epoch".capitalize()] = lines
        return plot_robustness(
            self.test_set, self.study.get_metric_name(self.test_set), self.axis, panels
        )


def build_robustness_parts(study: Study) -> list[Table | Figure]:
    row_set = study.row_set
    rows = row_set.rows
    key = get_degradation_key(rows[0])
    title = get_setting_titles(rows[:1])[key]
    names = _format_levels(rows)
    values = [
        100 * level if isinstance(level := get_degradation_level(row), float) else name
        for row, name in zip(rows, names, strict=True)
    ]
    parts: list[Table | Figure] = []
    for test_set in row_set.test_sets:
        summary = _Summary(study, test_set, Axis(key, title, values))
        parts.append(summary.build_table())
        if any(result and result.done for result in row_set.get_results(test_set)):
            parts.append(summary.build_figure())
    labels = [
        make_text_column(title, names),
        make_text_column("Method", [*map(get_series_name, rows)]),
    ]
    return parts + build_study_tables(
        study, "robustness-metrics", f"Results by {title.lower()}", labels
    )
