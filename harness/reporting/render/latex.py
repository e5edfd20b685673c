"""LaTeX rendering of tables. User-supplied text is escaped."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from string import ascii_lowercase

from harness.reporting.document import Cell, Column, Mark, Sign, Table, compute_spans
from harness.reporting.inline_math import split_math
from harness.utils.hashing import compute_digest

_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_LATEX_ESCAPES = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "…": r"\ldots{}",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        "→": r"$\rightarrow$",
        "∞": r"$\infty$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "−": "$-$",
        '"': "{''}",
        "✓": r"$\checkmark$",
    }
    | {
        letter: f"$\\{name.title() if letter.isupper() else name}$"
        for letter, name in _GREEK.items()
    }
)
_MATH_ESCAPES = {
    character: f"{{{code.strip('$')}}}"
    for character, code in _LATEX_ESCAPES.items()
    if isinstance(code, str) and code.startswith("$")
}
_SIGNS = {
    Sign.BETTER: r"\blacktriangle",
    Sign.WORSE: r"\blacktriangledown",
    Sign.PUBLISHED: r"\dagger",
}
_MAX_FLOAT_ROWS = 35
_MAX_COLUMN_CHARACTERS = 60


_Escape = Callable[[str], str]


def escape_latex(text: str, has_math: bool = False) -> str:
    """Escape `text`. With `has_math`, its formulas are kept."""
    return "".join(
        f"${span.translate(_MATH_ESCAPES)}$"
        if is_formula
        else re.sub("-(?=-)", "-{}", span.translate(_LATEX_ESCAPES))
        for span, is_formula in split_math(text, has_math)
    )


def _format_label(report_name: str, table_name: str) -> str:
    """Return a label that differs for each `report_name`, even after characters are replaced."""
    prefix = re.sub(r"[^A-Za-z0-9_.+=-]+", "-", report_name)
    if prefix != report_name:
        prefix += f"-{compute_digest(report_name)[:6]}"
    return f"tab:{prefix}:{table_name}"


@dataclass(frozen=True)
class LatexTable:
    """The input of the table template. Every string is already LaTeX."""

    label: str
    caption: str
    alignment: str
    head: list[str]
    body: list[str]
    notes: list[str]
    is_wide: bool
    is_long: bool


def build_latex_table(table: Table, report_name: str) -> LatexTable:
    """Convert `table` to LaTeX. `report_name` makes its label unique among a paper's tables."""
    escape = partial(escape_latex, has_math=table.has_math)
    columns = [column for column in table.columns if not column.is_screen_only]
    marks = [mark for column in columns for cell in column.cells for mark in cell.marks]
    signs = _assign_signs([mark for mark in marks if mark.sign or table.has_latex_notes])
    notes = table.notes if table.footnotes is None else table.footnotes
    legend = [f"$^{{{sign}}}${escape(mark.meaning)}." for mark, sign in signs.items()]
    width = sum(_estimate_width(column, table.has_math) for column in columns)
    return LatexTable(
        _format_label(report_name, table.name),
        escape(table.title.removesuffix(".") + "."),
        "".join(map(_get_alignment, columns)),
        _format_header(columns, bool(table.groups), escape),
        _format_body(columns, table.sections, signs, escape),
        [*map(escape, notes), *legend] if table.has_latex_notes else [],
        width > _MAX_COLUMN_CHARACTERS if table.is_wide is None else table.is_wide,
        len(columns[0].cells) > _MAX_FLOAT_ROWS,
    )


def _assign_signs(marks: list[Mark]) -> dict[Mark, str]:
    """Assign a superscript to each of `marks`: its sign, or else the next letter."""
    letters = (ascii_lowercase[n] if n < len(ascii_lowercase) else str(n) for n in count())
    return {
        mark: _SIGNS[mark.sign] if mark.sign else rf"\mathrm{{{next(letters)}}}"
        for mark in dict.fromkeys(marks)
    }


def _estimate_width(column: Column, has_math: bool) -> int:
    """Return the width of `column` in characters, including the gap to the next."""
    heading = (column.latex_headings or (column.name,))[-1]
    texts = [heading, *(cell.text.replace(" ± ", "") for cell in column.cells)]
    if has_math:  # a command typically prints one symbol
        texts = [re.sub(r"[$^_{}]|(?<=\\)[A-Za-z]+", "", text) for text in texts]
    return 2 + max(map(len, texts))


def _get_alignment(column: Column) -> str:
    if column.is_metric or all(cell.text in ("✓", "") for cell in column.cells):
        return "c"
    return "r" if column.is_numeric else "l"


def _format_header(columns: list[Column], has_groups: bool, escape: _Escape) -> list[str]:
    """Return the header rows: test sets and directions where needed, then column names."""
    groups = [(column.group if has_groups else "",) for column in columns]
    headings = [column.latex_headings or (column.name,) for column in columns]
    directions = [
        (*group, heading[0] if heading[1:] else "")
        for group, heading in zip(groups, headings, strict=True)
    ]
    lines = []
    for level in (groups, directions):
        cells = []
        rules = ""
        first_column = 1
        for (*_, name), span in compute_spans([*level]):
            cells.append(rf"\multicolumn{{{span}}}{{c}}{{{escape(name)}}}")
            if name:
                rules += rf"\cmidrule(lr){{{first_column}-{first_column + span - 1}}}"
            first_column += span
        if rules:
            lines += [_format_row(cells), rules]
    return [*lines, _format_row([escape(heading[-1]) for heading in headings])]


def _format_body(
    columns: list[Column], sections: dict[int, str], signs: dict[Mark, str], escape: _Escape
) -> list[str]:
    cells = [
        [
            _format_cell(cell, signs, escape) or ("--" if column.is_metric else "")
            for cell in column.cells
        ]
        for column in columns
    ]
    lines = []
    for index, row in enumerate(zip(*cells, strict=True)):
        if index and index in sections:
            lines.append(r"\midrule")
        if heading := escape(sections.get(index, "")):
            lines.append(
                _format_row([rf"\multicolumn{{{len(columns)}}}{{l}}{{\textit{{{heading}}}}}"])
            )
        lines.append(_format_row(list(row)))
    return lines


def _format_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_cell(cell: Cell, signs: dict[Mark, str], escape: _Escape) -> str:
    if cell.value is None:
        text = escape(cell.text)
        std = ""
    else:
        mean, _, std = cell.text.partition(" ± ")
        text = re.sub(r"(?<!e)-", "$-$", escape_latex(mean))
    if cell.is_bold:
        text = rf"\textbf{{{text}}}"
    if cell.is_underlined:
        text = rf"\underline{{{text}}}"
    if std:
        text += rf"{{\scriptsize$\pm${std}}}"
    if cell_signs := [signs[mark] for mark in cell.marks if mark in signs]:
        superscript = f"$^{{{','.join(cell_signs)}}}$"
        text += (
            rf"\rlap{{{superscript}}}"
            if cell.value is not None and len(cell_signs) == 1
            else superscript
        )
    return text + rf"~\cite{{{','.join(cell.citation_keys)}}}" if cell.citation_keys else text
