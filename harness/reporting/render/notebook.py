"""Rendering of tables and figures as an HTML fragment, for a notebook's output cell."""

from base64 import b64encode
from collections.abc import Sequence

from harness.reporting.document import Figure, Table

from .formats import render_template

_MAX_ROWS = 100


def format_notebook_html(
    parts: Sequence[Table | Figure], warnings: list[str], lines: list[str]
) -> str:
    """Return the HTML of `warnings`, `parts` and `lines`. It has no script, and no global style."""
    return render_template(
        "notebook.html",
        tables=[part for part in parts if isinstance(part, Table) and not part.is_latex_only],
        figures=[
            (part, b64encode(part.png).decode()) for part in parts if isinstance(part, Figure)
        ],
        warnings=warnings,
        lines=lines,
        max_rows=_MAX_ROWS,
    )
