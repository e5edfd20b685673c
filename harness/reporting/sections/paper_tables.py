"""The tables that a suite lays out under `tables`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from harness.analysis.comparisons import Analysis, RowVerdict, Study
from harness.analysis.rows import (
    ReportRow,
    format_test_set_title,
    get_setting_titles,
    get_table_metrics,
)
from harness.analysis.studies import (
    build_row_sets,
    build_table_studies,
    get_tested_metric,
    list_report_rows,
)
from harness.errors import InvalidInputError, suggest_name
from harness.planning.plan import Plan
from harness.reporting.document import (
    Cell,
    Column,
    Mark,
    Sign,
    Table,
    drop_empty_columns,
    exclude_from_latex,
    make_number_column,
    make_setting_column,
    make_text_column,
)
from harness.reporting.inline_math import validate_math
from harness.reporting.published import (
    PublishedResult,
    find_comparable_results,
    format_protocol_notes,
    load_published_results,
)
from harness.reporting.tables.columns import NumberFormat
from harness.reporting.tables.results import ColumnGroup, ResultTable
from harness.store.formatting import format_settings
from harness.store.record import Record
from harness.suite.schema import PaperTable, PublishedFigures, TableRow


@dataclass(frozen=True, eq=False)
class LayoutRow:
    """A table row: a row of the suite, or published results by test set."""

    label: str
    citation_keys: tuple[str, ...]
    venue: str
    row: ReportRow | None = None
    published_results: dict[str, PublishedResult] = field(default_factory=dict)
    group: str = ""
    section_heading: str | None = None
    """The heading of the section that starts at this row, or None if none starts here."""


def _resolve_name(name: str, names: Iterable[str], kind: str) -> str:
    """Return the element of `names` that matches `name`, ignoring case if none matches exactly.

    The keys of a suite's mappings are read in lower case. `kind` is used in the error message.
    """
    candidates = list(names)
    matches = [candidate for candidate in candidates if candidate == name] or [
        candidate for candidate in candidates if candidate.lower() == name.lower()
    ]
    if not matches:
        raise InvalidInputError(f"no {kind} {name}. {suggest_name(name, set(candidates))}")
    return matches[0]


class TableLayout:
    def __init__(self, plan: Plan, table: PaperTable) -> None:
        self.variants = plan.expansion.variant_names
        self.is_complete = all(search.get_finalists() for search in plan.searches)
        """Whether all rows are known. A search's rows are unknown until it finishes."""
        row_sets = build_row_sets(plan)
        self.rows = list_report_rows(plan)
        self.records: dict[str, Record] = {
            title: s.get_record(title) for s in row_sets for title in s.test_sets
        }
        self.published_methods: dict[str, None] = {}
        if table.baseline and table.baseline not in self.variants:
            raise InvalidInputError(
                f"no variant {table.baseline}. {suggest_name(table.baseline, self.variants)}"
            )

        self.test_sets: dict[str, str] = {}
        """The heading of each test set, by its title."""
        for name, heading in table.datasets.items():
            self.test_sets |= {
                test_set: self._format_heading(test_set, name, heading)
                for test_set in self._find_test_sets(name)
            }
        if not table.datasets:
            self.test_sets = {test_set: test_set for test_set in self.records}
        if table.rows:
            self.lines = list(self._iter_lines(table.rows))
        else:
            tested_rows = (
                row for row in self.rows if not self.test_sets.keys().isdisjoint(row.results)
            )
            self.lines = [LayoutRow(row.name, (), "", row) for row in tested_rows]
        measured = [line.row for line in self.lines if line.row]
        if measured and not table.datasets:
            self.test_sets = {
                title: title
                for title in self.test_sets
                if any(title in row.results for row in measured)
            }

        self.settings: dict[str, str | None] = {
            k: None for row in measured for k in row.definition.swept_values
        }
        if table.settings is not None and self.is_complete:
            keys = {key for row in self.rows for key in row.definition.flat_values}
            self.settings = {
                _resolve_name(k, keys, "setting"): setting_heading
                for k, setting_heading in table.settings.items()
            }
        if table.math:
            texts = [text for line in self.lines for text in (line.label, line.venue, line.group)]
            headings = [*self.test_sets.values(), *self.settings.values()]
            for text in filter(None, [table.caption, *headings, *texts]):
                validate_math(text)

    def _find_test_sets(self, name: str) -> list[str]:
        """Return the test set with the title `name`, or all test sets of the dataset `name`."""
        if not self.is_complete:
            return []
        names = {
            test_set: {
                name
                for row in self.rows
                if (result := row.results.get(test_set))
                for name in (
                    result.first_record.dataset,
                    format_test_set_title(result.first_record),
                )
            }
            for test_set in self.records
        }
        resolved = _resolve_name(
            name, [*self.records, *sorted(set().union(*names.values()))], "dataset"
        )
        if resolved in self.records:
            return [resolved]
        return [test_set for test_set in self.records if resolved in names[test_set]]

    def _format_heading(self, test_set: str, name: str, heading: str | None) -> str:
        """Return the heading of `test_set`. A custom `heading` still shows the data's origin."""
        record = self.records[test_set]
        if heading is None:
            return test_set
        if name.lower() != test_set.lower():
            return format_test_set_title(record.copy_with(dataset=heading))
        origin = record.target.origin
        return heading if origin == "real" else f"{heading} ({origin})"

    def _iter_lines(self, rows: list[TableRow]) -> Iterator[LayoutRow]:
        follows_group = False
        for row in rows:
            lines = [line for spec in row.rows or [row] for line in self._expand_row(spec)]
            lines = [replace(line, group=row.group or "") for line in lines]
            if lines and (row.rows or follows_group):
                lines[0] = replace(lines[0], section_heading=row.group or "")
            follows_group = bool(row.rows)
            yield from lines

    def _expand_row(self, spec: TableRow) -> list[LayoutRow]:
        line = LayoutRow(spec.label or "", tuple(spec.cite), spec.venue or "")
        if spec.variant:
            rows = self._find_variant_rows(spec.variant, spec)
            return [replace(line, label=line.label or row.name, row=row) for row in rows]
        if spec.figures:
            return [
                replace(
                    line,
                    published_results=self._build_inline_results(
                        spec.figures, line.label, spec.source
                    ),
                )
            ]
        method = _resolve_name(
            spec.published or "", (p.method for p in load_published_results()), "published method"
        )
        self.published_methods[method] = None
        return [
            replace(
                line,
                label=line.label or method,
                published_results=self._find_bundled_results(method),
            )
        ]

    def _find_variant_rows(self, name: str, spec: TableRow) -> list[ReportRow]:
        variant = _resolve_name(name, self.variants, "variant")
        rows = [
            row
            for row in self.rows
            if (row.definition.variant, row.is_ensemble) == (variant, spec.ensemble)
            and all(
                row.definition.flat_values.get(key) == value for key, value in spec.where.items()
            )
        ]
        if not rows and self.is_complete:
            kind = "ensemble" if spec.ensemble else "row"
            where = f" with {format_settings(spec.where)}" if spec.where else ""
            raise InvalidInputError(f"{variant} has no {kind}{where}.")
        return rows

    def _build_inline_results(
        self, figures: PublishedFigures, label: str, source: str | None
    ) -> dict[str, PublishedResult]:
        entries: dict[str, PublishedResult] = {}
        for name, values in figures.items():
            test_sets = self._find_test_sets(name)
            if len(test_sets) > 1:
                raise InvalidInputError(
                    f"the figures of {label} need one of: {', '.join(test_sets)}."
                )
            metrics = {
                metric_name: value for metric_name, value in values.items() if value is not None
            }
            entries |= {
                test_set: PublishedResult(label, source or "", metrics) for test_set in test_sets
            }
        return entries

    def _find_bundled_results(self, method: str) -> dict[str, PublishedResult]:
        entries = {
            test_set: next(
                (p for p in find_comparable_results(self.records[test_set]) if p.method == method),
                None,
            )
            for test_set in self.test_sets
        }
        return {test_set: entry for test_set, entry in entries.items() if entry}

    def iter_published_notes(self) -> Iterator[tuple[str, bool]]:
        """Yield notes on the `published` rows' empty cells and training data.

        Each comes with whether a reader of the paper needs it.
        """
        if not self.published_methods:
            return
        records = {self.test_sets[title]: self.records[title] for title in self.test_sets}
        if unofficial := [heading for heading, r in records.items() if not r.target.benchmark]:
            test_sets = ", ".join(unofficial)
            reason = "it is not the official test split"
            yield f"Published figures are left out on {test_sets}: {reason}.", True
        for heading, record in records.items():
            if heading in unofficial:
                continue
            available = {entry.method for entry in find_comparable_results(record)}
            found = [method for method in self.published_methods if method in available]
            missing = [method for method in self.published_methods if method not in available]
            condition = f" for training on {record.trained_on}" if record.trained_on else ""
            if condition and not all(split.benchmark for split in record.training_splits):
                condition += ", which is not an official training split"
            if found and condition:
                yield (
                    f"{heading}: the published figures of {', '.join(found)} are{condition}.",
                    True,
                )
            if missing:
                names = ", ".join(missing)
                note = f"{heading}: no published figures of {names} are available{condition}."
                yield note, bool(condition)


_PUBLISHED_MARK = Mark("published figures, not measured here", Sign.PUBLISHED)


def check_tables(plan: Plan) -> None:
    """Validate the suite's `tables`, so that errors are raised before training."""
    for name in plan.expansion.suite.tables:
        _resolve_layout(plan, name)


def _resolve_layout(plan: Plan, name: str) -> TableLayout:
    try:
        return TableLayout(plan, plan.expansion.suite.tables[name])
    except InvalidInputError as error:
        location = plan.expansion.loaded.get_location("tables", name)
        raise InvalidInputError(f"{location}: the table {name}: {error}") from error


def build_paper_tables(plan: Plan, analysis: Analysis) -> list[Table]:
    return [
        table
        for name, spec in plan.expansion.suite.tables.items()
        if (layout := _resolve_layout(plan, name)).lines and layout.test_sets
        for table in _TableBuilder(
            name, spec, layout, build_table_studies(plan, analysis, spec)
        ).build_tables()
    ]


@dataclass(frozen=True)
class _TableBuilder:
    name: str
    spec: PaperTable
    layout: TableLayout
    studies: list[Study]

    def build_tables(self) -> list[Table]:
        spec = self.spec
        lines = self.layout.lines
        results, *verdict_tables = self._build_result_table(lines).build_tables()
        if verdict_tables:  # published rows have no verdicts
            measured_lines = [line for line in lines if line.row]
            differences = self._build_result_table(measured_lines).build_tables()[1:]
            verdict_tables = [
                replace(table, is_latex_only=verdict_tables[0].is_latex_only)
                for table in differences
            ]
        published_entries = [entry for line in lines for entry in line.published_results.values()]
        notes = results.notes + format_protocol_notes(published_entries)
        footnotes = [*(results.footnotes or [])]
        for note, is_for_paper in self.layout.iter_published_notes():
            notes.append(note)
            footnotes += [note] if is_for_paper else []
        sections = {
            index: line.section_heading
            for index, line in enumerate(lines)
            if line.section_heading is not None
        }
        if not all(line.row for line in lines):  # last, so that the numbers stay on screen
            sources = make_text_column("Source", [_describe_source(line) for line in lines])
            results = replace(results, columns=results.columns + exclude_from_latex([sources]))
        results = replace(
            results,
            notes=list(dict.fromkeys(notes)),
            footnotes=footnotes,
            sections=sections,
            is_wide=spec.wide,
        )
        return [
            replace(table, has_latex_notes=spec.notes, has_math=spec.math)
            for table in (results, *verdict_tables)
        ]

    def _build_result_table(self, lines: list[LayoutRow]) -> ResultTable:
        spec = self.spec
        return ResultTable(
            self.name,
            self.name,
            self._build_label_columns(lines),
            [self._build_column_group(test_set, lines) for test_set in self.layout.test_sets],
            self.studies[0].role if self.studies else "baseline",
            spec.caption,
            NumberFormat(spec.decimals, spec.spread),
            {
                line.row.key: line.label
                for line in lines
                if line.row and not line.row.definition.swept_values
            },
        )

    def _build_column_group(self, test_set: str, lines: list[LayoutRow]) -> ColumnGroup:
        record = self.layout.records[test_set]
        no_verdict = RowVerdict(get_tested_metric(self.spec, record))
        by_row: dict[str, RowVerdict] = {}
        for study in (study for study in self.studies if test_set in study.row_set.test_sets):
            for row, verdict in zip(study.row_set.rows, study.verdicts[test_set], strict=True):
                by_row.setdefault(row.key, verdict)
        return ColumnGroup(
            self.layout.test_sets[test_set],
            record,
            [
                line.row.results.get(test_set) if line.row else line.published_results.get(test_set)
                for line in lines
            ],
            [by_row.get(line.row.key, no_verdict) if line.row else no_verdict for line in lines],
            self.spec.metrics or get_table_metrics(record.target),
        )

    def _build_label_columns(self, lines: list[LayoutRow]) -> list[Column]:
        labels = exclude_from_latex(
            drop_empty_columns([make_text_column("Group", [line.group for line in lines])])
        )
        if self.spec.numbered:
            indices = [self.layout.lines.index(line) for line in lines]
            labels.append(make_number_column("No.", indices, "d"))
        methods = [
            Cell(
                line.label,
                marks=() if line.row else (_PUBLISHED_MARK,),
                citation_keys=line.citation_keys,
            )
            for line in lines
        ]
        labels.append(Column("Method", methods))
        labels += drop_empty_columns([make_text_column("Venue", [line.venue for line in lines])])
        titles = get_setting_titles([line.row for line in lines if line.row])
        for key, heading in self.layout.settings.items():
            values = [
                line.row.definition.flat_values.get(key, "") if line.row else "" for line in lines
            ]
            labels.append(make_setting_column(heading or titles.get(key, key), values))
        return labels


def _describe_source(line: LayoutRow) -> str:
    if line.row:
        imported = any(
            result.first_record.kind == "imported" for result in line.row.results.values()
        )
        return "imported" if imported else "measured"
    quoted: list[PublishedResult] = list(line.published_results.values())
    sources = "; ".join(dict.fromkeys(entry.source for entry in quoted if entry.source))
    return f"published: {sources}" if sources else "published"
