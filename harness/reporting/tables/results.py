"""A table of results, and the table of intervals and verdicts behind its marks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.analysis.comparisons import RowVerdict, Study
from harness.analysis.rows import RowResult, get_representative_record, get_table_metrics
from harness.reporting.document import Column, Mark, Table, exclude_from_latex, make_text_column
from harness.reporting.published import find_published_counterpart, format_protocol_notes
from harness.reporting.training_data import list_origin_footnotes, summarize_training_data
from harness.store.record import Record
from harness.utils.console import format_count

from .columns import (
    MEAN_STD_NOTE,
    NumberFormat,
    RowEntry,
    build_metric_columns,
    build_notes_columns,
    build_reference_columns,
    build_seeds_column,
    define_row_flags,
    list_paper_flags,
    select_measured,
)
from .verdicts import (
    ONE_SEED_NOTE,
    build_difference_columns,
    build_verdict_marks,
    build_verdict_notes,
)


@dataclass(frozen=True)
class ColumnGroup:
    """A table's columns on one test set."""

    title: str
    record: Record
    entries: Sequence[RowEntry]
    verdicts: list[RowVerdict]
    metric_names: list[str]

    @property
    def rows(self) -> list[RowResult | None]:
        return select_measured(self.entries)


@dataclass(frozen=True)
class ResultTable:
    name: str
    title: str
    labels: list[Column]
    groups: list[ColumnGroup]
    role: str
    caption: str | None = None
    style: NumberFormat = field(default_factory=NumberFormat)
    names: dict[str, str] = field(default_factory=dict)
    """The display name of each row in this table, by row key."""

    def build_tables(self) -> list[Table]:
        """Build the results table and, if there are verdicts, the table of differences.

        With one test set, the verdicts are columns of the results table, except in LaTeX.
        """
        verdicts = [verdict for group in self.groups for verdict in group.verdicts]
        verdict_columns = [
            column for group in self.groups for column in _build_verdict_columns(group)
        ]
        caveats = build_verdict_notes(verdicts)
        reference = self._get_reference_name(verdicts)
        test_sets = ", ".join(group.title for group in self.groups)
        columns = self.labels + [
            c for group in self.groups for c in self._build_columns(group, reference)
        ]
        rows = [result for group in self.groups for result in group.rows if result]
        sources = format_protocol_notes(
            [entry for result in rows if (entry := find_published_counterpart(result.first_record))]
        )
        has_one_seed = any(len(r.done) == 1 and not r.has_fixed_weights for r in rows)
        if has_one_seed and ONE_SEED_NOTE not in caveats:
            caveats.append(ONE_SEED_NOTE)

        transfer_notes = [note for group in self.groups if (note := self._describe_transfer(group))]
        data_footnotes = transfer_notes + list_origin_footnotes(g.record for g in self.groups)
        is_combined = len(self.groups) == 1 or not verdict_columns
        results = Table(
            self.caption or f"{self.title} on {test_sets}",
            columns + exclude_from_latex(verdict_columns) if is_combined else columns,
            [
                self._format_std_note(),
                *transfer_notes,
                *(caveats if is_combined else []),
                *define_row_flags(rows),
                *sources,
            ],
            self.name,
            [self._format_footnote(rows, columns), *data_footnotes],
        )
        if not verdict_columns:
            return [results]
        differences = Table(
            f"{(self.caption or self.title).removesuffix('.')}: differences from {reference} on {test_sets}",
            self.labels + verdict_columns,
            caveats,
            f"{self.name}-verdicts",
            caveats + data_footnotes,
            is_latex_only=is_combined,
        )
        return [results, differences]

    def _describe_transfer(self, group: ColumnGroup) -> str | None:
        """Name the training data that all measured rows of `group` share, if it is not the test set's."""
        record = next((result.first_record for result in group.rows if result), None)
        if not (record and record.trained_on) or _describe_training_sets(group.rows):
            return None
        subject = f"{group.title}: the" if self.groups[1:] else "The"
        return (
            f"{subject} measured rows were trained on {record.trained_on} "
            f"and tested on {record.dataset}."
        )

    def _get_reference_name(self, verdicts: list[RowVerdict]) -> str:
        rows = {
            verdict.reference.key: verdict.reference for verdict in verdicts if verdict.reference
        }
        if len(rows) != 1 or self.role != "baseline":
            return f"the {self.role}"
        ((key, row),) = rows.items()
        return self.names.get(key, row.full_name)

    def _build_columns(self, group: ColumnGroup, reference: str) -> list[Column]:
        rows = group.rows
        title = group.title
        metrics = build_metric_columns(group.entries, group.metric_names, title, self.style)
        origins = _describe_training_sets(rows)
        row_flags = [list_paper_flags(result) for result in rows]
        for labels, origin in zip(row_flags, origins or [""] * len(rows), strict=True):
            if origin:
                labels.append(f"trained on: {origin}")
        for column in metrics:
            for index, verdict in enumerate(group.verdicts):
                marks = (
                    build_verdict_marks(verdict, reference)
                    if verdict.metric_name == column.name
                    else ()
                )
                if column is metrics[0]:
                    marks += tuple(Mark(text) for text in row_flags[index])
                if marks:
                    column.cells[index] = replace(column.cells[index], marks=marks)

        columns = (
            exclude_from_latex([make_text_column("Trained on", origins, title)]) if origins else []
        )
        columns += metrics
        if len({len(result.done) for result in rows if result}) > 1:
            columns.append(build_seeds_column(rows, title))
        return (
            columns
            + build_reference_columns(rows, group.record, title)
            + exclude_from_latex(build_notes_columns(rows, title))
        )

    def _format_std_note(self) -> str:
        return (
            MEAN_STD_NOTE
            if self.style.has_std
            else MEAN_STD_NOTE.replace(" ± sample standard deviation", "")
        )

    def _format_footnote(self, rows: list[RowResult], columns: list[Column]) -> str:
        counts = sorted(
            {len(result.done) for result in rows if result.done and not result.has_fixed_weights}
        )
        is_text_to_image = not any(
            m.startswith(("i2t", "rSum")) for group in self.groups for m in group.metric_names
        )
        parts = ["Text to image, in percent" if is_text_to_image else "In percent"]
        if counts == [1]:
            parts.append("one seed")
        elif counts:
            seeds = format_count(counts[-1], "seed")
            seeds = f"{counts[0]} to {seeds}" if len(counts) > 1 else seeds
            parts.append(
                f"mean{' ± standard deviation' if self.style.has_std else ''} over {seeds}"
            )
        cells = [cell for column in columns for cell in column.cells]
        if any(cell.is_underlined for cell in cells):
            parts.append("best in bold, second underlined")
        elif any(cell.is_bold for cell in cells):
            parts.append("best in bold")
        return "; ".join(parts) + "."


def _build_verdict_columns(group: ColumnGroup) -> list[Column]:
    if len(group.entries) < 2 and not group.verdicts[0].difference:
        return []
    return build_difference_columns(
        f"Δ {group.verdicts[0].metric_name}", group.verdicts, group.title
    )


def _describe_training_sets(rows: list[RowResult | None]) -> list[str]:
    """Describe each row's training data, or return [] if the group's title implies it."""
    records = [
        result.first_record for result in rows if result and result.done and result.first_record.saw
    ]
    stages = {tuple((s.images, s.weight) for s in record.training_splits) for record in records}
    labels = {record.trained_on or record.dataset for record in records}
    captions = {s.annotations for record in records for s in record.training_splits} - {""}
    has_one_stage = len(stages) < 2 and all(len(stage) == 1 for stage in stages)
    has_one_title = len({result.first_record.trained_on for result in rows if result}) < 2
    if has_one_stage and has_one_title and (len(labels) < 2 or len(captions) < 2):
        return []
    return summarize_training_data([r.first_record if r and r.done else None for r in rows])


def build_study_tables(study: Study, name: str, title: str, labels: list[Column]) -> list[Table]:
    groups = []
    for test_set, verdicts in study.verdicts.items():
        rows = study.row_set.get_results(test_set)
        record = get_representative_record(rows)
        groups.append(
            ColumnGroup(test_set, record, rows, verdicts, get_table_metrics(record.target))
        )
    return ResultTable(name, title, labels, groups, study.role).build_tables()
