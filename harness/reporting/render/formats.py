"""Rendering as Markdown, LaTeX, CSV and HTML. User-supplied text is escaped in each format."""

from base64 import b64encode
from functools import cache, partial

import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined
from tabulate import tabulate

from harness.reporting.document import Table
from harness.reporting.inline_math import split_math

from .html import MAX_UNWRAPPED_CHARACTERS, escape_html, split_wide_table
from .latex import escape_latex

_MARKDOWN_ESCAPES = str.maketrans(
    {c: f"\\{c}" for c in "\\`*_|~$"} | {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
)


def escape_markdown(text: str, has_math: bool = False) -> str:
    """Escape `text`. With `has_math`, its formulas get GitHub's syntax, which is code elsewhere."""
    return "".join(
        "$`{}`$".format(span.replace(r"\|", r"\Vert ").replace("|", r"\vert "))
        if is_formula
        else span.translate(_MARKDOWN_ESCAPES).replace("](", "]\\(")
        for span, is_formula in split_math(text, has_math)
    )


def format_markdown_table(table: Table) -> str:
    escape = partial(escape_markdown, has_math=table.has_math)
    rows = [
        [f"**{escape(c.text)}**" if c.is_bold else escape(c.text) for c in row]
        for row in table.rows
    ]
    alignments = ["right" if column.is_numeric else "left" for column in table.columns]
    headers = [escape(header) for header in table.headers]
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=alignments)


def format_csv(frame: pl.DataFrame, header: bool = True) -> str:
    """Format `frame` as CSV.

    A leading apostrophe stops a spreadsheet from evaluating a cell such as `=1+1`.
    """
    text = pl.col(pl.String)
    is_formula = text.str.contains(r"^[=+\-@\t\r]") & ~text.str.contains(
        r"^[+-]?\d+(\.\d*)?(e[+-]?\d+)?$"
    )
    escaped = pl.when(is_formula).then(text.str.replace("^", "'")).when(text != "").then(text)
    return frame.with_columns(escaped.name.keep()).write_csv(include_header=header)


def format_csv_table(table: Table) -> str:
    """Format `table` as CSV. Headers are written as a row, since they may repeat or need escaping."""
    rows = [table.headers, *([cell.text for cell in row] for row in table.rows)]
    schema = dict.fromkeys(map(str, range(len(table.columns))), pl.String)
    return format_csv(pl.DataFrame(rows, schema, orient="row"), header=False)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=lambda name: ".html" in (name or ""),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "md": escape_markdown,
        "md_table": format_markdown_table,
        "tex": escape_latex,
        "html": escape_html,
        "split_wide": split_wide_table,
        "base64": lambda content: b64encode(content).decode(),
    }
    environment.tests["long"] = lambda text: len(text) > MAX_UNWRAPPED_CHARACTERS
    environment.tests["table"] = lambda part: isinstance(part, Table)
    return environment


def render_template(template: str, **values: object) -> str:
    return _get_environment().get_template(f"{template}.jinja").render(values)
