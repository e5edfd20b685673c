"""The format-independent data model of a report."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import groupby
from typing import Any

from harness.store.formatting import format_setting_value, shorten_paths


class Sign(StrEnum):
    """The conventional symbols for marking a cell. Any other mark gets a letter."""

    BETTER = "▲"
    WORSE = "▼"
    PUBLISHED = "†"


@dataclass(frozen=True)
class Mark:
    """A footnote mark in LaTeX. The other formats show the same information in a column."""

    meaning: str
    sign: Sign | None = None


@dataclass(frozen=True)
class Cell:
    text: str = ""
    value: float | None = None
    """The numeric sort key."""
    is_bold: bool = False
    is_underlined: bool = False
    marks: tuple[Mark, ...] = ()
    citation_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[Cell]
    group: str = ""
    latex_headings: tuple[str, ...] | None = None
    """Its LaTeX headings below the group's, if they differ from `name`."""
    is_screen_only: bool = False
    """Whether it is omitted from LaTeX."""
    is_metric: bool = False
    is_difference: bool = False
    """Whether it is a verdict, or the difference, interval or seed count beside one."""

    @property
    def is_numeric(self) -> bool:
        return any(cell.value is not None for cell in self.cells)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    notes: list[str] = field(default_factory=list)
    name: str = "table"
    """The stem of its file names."""
    footnotes: list[str] | None = None
    """The replacement for `notes` in LaTeX: only what a reader of the paper needs."""
    sections: dict[int, str] = field(default_factory=dict)
    """By row index, the heading (possibly empty) of a section that starts there in LaTeX."""
    is_wide: bool | None = None
    is_latex_only: bool = False
    """Whether only LaTeX has this table. Other formats show its columns in another table."""
    has_latex_notes: bool = True
    """If false, LaTeX omits the footnotes, the legend and the marks that have no `Sign`."""
    has_math: bool = False
    """Whether `$...$` in its text is a formula."""

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    @property
    def group_spans(self) -> list[tuple[str, int]]:
        return compute_spans([column.group for column in self.columns])

    @property
    def groups(self) -> list[tuple[str, int]]:
        """The group headings with their spans, or an empty list with fewer than two groups."""
        spans = self.group_spans
        return spans if len({name for name, _ in spans} - {""}) > 1 else []

    @property
    def headers(self) -> list[str]:
        """The column headings for formats that have a single header row."""
        has_groups = bool(self.groups)
        return [f"{c.group}: {c.name}" if has_groups and c.group else c.name for c in self.columns]


@dataclass(frozen=True)
class Figure:
    title: str
    png: bytes
    pdf: bytes
    name: str
    width_inches: float


@dataclass(frozen=True)
class Report:
    title: str
    warnings: list[str]
    parts: list[Table | Figure]
    run_details: dict[str, list[str]]
    """The lines that describe what was run and how, by section heading."""
    command: str


def compute_spans[T](headings: list[T]) -> list[tuple[T, int]]:
    """Run-length encode `headings`."""
    return [(heading, len(list(run))) for heading, run in groupby(headings)]


def exclude_from_latex(columns: list[Column]) -> list[Column]:
    """Return copies of `columns` that are omitted from LaTeX."""
    return [replace(column, is_screen_only=True) for column in columns]


def drop_empty_columns(columns: list[Column]) -> list[Column]:
    """Return the `columns` that have text in at least one cell."""
    return [column for column in columns if any(cell.text for cell in column.cells)]


def make_text_column(name: str, texts: list[str], group: str = "") -> Column:
    return Column(name, [Cell(" ".join(text.split())) for text in texts], group)


def make_number_column(name: str, values: list[Any], format_spec: str, group: str = "") -> Column:
    return Column(
        name, [Cell() if v is None else Cell(format(v, format_spec), v) for v in values], group
    )


def make_setting_column(name: str, values: list[Any], title: str | None = None) -> Column:
    """Build a column of setting `values`, with ticks for booleans. "" means that a row lacks it."""
    if all(isinstance(value, bool) or value == "" for value in values):
        cells = [Cell("✓" if value else "") for value in values]
    else:
        cells = [
            Cell(
                "none" if value is None else format_setting_value(value),
                value if type(value) in (int, float) else None,
            )
            for value in shorten_paths(values)
        ]
    return Column(name, cells, latex_headings=(title or name,))
