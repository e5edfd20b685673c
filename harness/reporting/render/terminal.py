"""Terminal output of tables and reports."""

import sys
from collections.abc import Iterator
from textwrap import fill

from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.text import Text
from tabulate import tabulate

from harness.reporting.document import Cell, Column, Report, Table

_UNPRINTABLE = dict.fromkeys([*range(32), *range(127, 160)], " ")
_UNLIMITED_WIDTH = 10_000
_GAP = 2
_MAX_UNWRAPPED_HEADING = 9
_BOLD = Style(bold=True)


def _make_text(text: str, style: str = "") -> Text:
    return Text(text.translate(_UNPRINTABLE), style)


def _create_console() -> Console:
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(width=width, highlight=False, force_jupyter=False)


def _compute_width(column: Column, row_count: int) -> int:
    """Return the minimum width of `column`. Headings may wrap between words; cells never wrap."""
    word_widths = [cell_len(word) + _GAP for word in column.name.split()]
    word_widths.append(min(cell_len(column.name), _MAX_UNWRAPPED_HEADING) + _GAP)
    cell_widths = [cell_len(cell.text.translate(_UNPRINTABLE)) for cell in column.cells[:row_count]]
    return max(word_widths + cell_widths)


def _paginate_columns(table: Table, row_count: int, max_width: int) -> Iterator[list[Column]]:
    """Split the columns by test set and at `max_width`, repeating the row names on each page."""
    name_columns = [c for c in table.columns[:3] if c.name in ("Method", "Trial")] or table.columns[
        :1
    ]
    widths = {id(column): _GAP + _compute_width(column, row_count) for column in table.columns}
    page: list[Column] = []
    for column in table.columns:
        groups = {c.group for c in [*page, column]} - {""}
        is_too_wide = sum(widths[id(c)] for c in [*page, column]) > max_width
        if len(page) > len(name_columns) and (len(groups) > 1 or is_too_wide):
            yield page
            page = list(name_columns)
        page.append(column)
    yield page


def _format_page(page: list[Column], row_count: int, is_terminal: bool) -> str:
    """Format `page` with tabulate, because rich takes a millisecond per row."""

    def format_heading(column: Column) -> str:
        name = column.name.translate(_UNPRINTABLE)
        max_width = max(1, _compute_width(column, row_count) - _GAP)
        return fill(name, max_width, break_on_hyphens=False) if is_terminal else name

    def format_cell(cell: Cell) -> str:
        printable = cell.text.translate(_UNPRINTABLE)
        return _BOLD.render(printable) if cell.is_bold and is_terminal else printable

    cells = list(zip(*(map(format_cell, column.cells[:row_count]) for column in page), strict=True))
    alignments = ["right" if column.is_numeric else "left" for column in page] if cells else None
    headings = [format_heading(column) for column in page]
    return tabulate(cells, headings, disable_numparse=True, colalign=alignments)


def print_table(table: Table, max_rows: int | None = None) -> None:
    console = _create_console()
    total = len(table.rows)
    row_count = min(total, max_rows or total)
    console.print(_make_text(table.title, "bold"))
    for page in _paginate_columns(table, row_count, console.width):
        if table.groups and page[-1].group:
            console.print(_make_text(page[-1].group, "italic"))
        print(_format_page(page, row_count, console.is_terminal), end="\n\n")
    if row_count < total:
        console.print(_make_text(f"And {total - row_count:,} more rows.", "dim"))
    for note in table.notes:
        console.print(_make_text(note, "dim"))


def print_lines(lines: list[str]) -> None:
    for line in lines:
        print(line.expandtabs().translate(_UNPRINTABLE))


def print_report(report: Report) -> None:
    console = _create_console()
    for part in report.parts:
        if isinstance(part, Table) and not part.is_latex_only:
            print_table(part, max_rows=40)
            console.print()
    for line in report.run_details.get("Failed", []):
        console.print(_make_text(f"Failed: {line}", "red"))
    for warning in report.warnings:
        console.print(_make_text(warning, "yellow"))
