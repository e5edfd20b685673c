"""The layout of tables on the HTML page, where every verdict is visible without scrolling."""

import io
from base64 import b64encode
from dataclasses import replace
from functools import cache
from itertools import groupby, takewhile

from markupsafe import Markup, escape
from rich.cells import cell_len

from harness.reporting.document import Column, Table
from harness.reporting.inline_math import split_math
from harness.reporting.plots.style import create_figure

MAX_UNWRAPPED_CHARACTERS = 20
"""A longer text cell may wrap, down to this width."""
_PAGE_PIXELS = 1200
"""The width that a window of 1,280 pixels leaves for a table."""
_CHARACTER_PIXELS = 7.6
"""The mean width of a table's characters in DejaVu Sans, which is wider than other system fonts."""
_PADDING_PIXELS = 13
_FORMULA_POINTS = 10


def _estimate_pixels(column: Column) -> float:
    width = max((cell_len(cell.text) for cell in column.cells), default=0)
    if not column.is_numeric:
        width = min(width, MAX_UNWRAPPED_CHARACTERS)
    return _PADDING_PIXELS + _CHARACTER_PIXELS * max([width, *map(cell_len, column.name.split())])


def split_wide_table(table: Table) -> list[Table]:
    """Split a `table` with verdicts into tables that fit the page and repeat its label columns.

    A test set's results stay together, and so do its differences.
    """
    if not any(column.is_difference for column in table.columns):
        return [table]
    labels = [*takewhile(lambda column: not column.group, table.columns)]
    pages = [labels]
    for _, run in groupby(table.columns[len(labels) :], lambda c: (c.group, c.is_difference)):
        block = [*run]
        is_too_wide = sum(map(_estimate_pixels, pages[-1] + block)) > _PAGE_PIXELS
        if is_too_wide and block[0].group and pages[-1] is not labels:
            pages.append(labels)
        pages[-1] = pages[-1] + block
    return [replace(table, columns=columns) for columns in pages]


@cache
def _format_formula(formula: str) -> Markup:
    """Return `formula` as an image, or as its source if Matplotlib cannot parse it."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.mathtext import MathTextParser

    source = f"${formula}$"
    file = io.BytesIO()
    with create_figure(1, 1) as figure:
        font = FontProperties(size=_FORMULA_POINTS)
        try:
            width, height, depth, *_ = MathTextParser("path").parse(source, 72, font)
        except ValueError:  # such as a macro that the paper defines
            return escape(source)
        if width <= 0 or height <= 0:
            return escape(source)
        figure.set_size_inches(width / 72, height / 72)
        figure.text(0, depth / height, source, fontproperties=font, parse_math=True)
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
    style = f"height: {height / _FORMULA_POINTS:.2f}em; vertical-align: {-depth / _FORMULA_POINTS:.2f}em"
    return Markup('<img alt="{}" style="{}" src="data:image/svg+xml;base64,{}">').format(
        source, style, b64encode(file.getvalue()).decode()
    )


def escape_html(text: str, has_math: bool) -> Markup:
    """Escape `text`. With `has_math`, its formulas are typeset."""
    return Markup().join(
        _format_formula(span) if is_formula else span
        for span, is_formula in split_math(text, has_math)
    )
