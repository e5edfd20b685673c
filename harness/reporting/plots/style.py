"""Figure sizes, styles and file formats that all plots share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import TYPE_CHECKING, Any

from harness.reporting.document import Figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas

COLUMN_WIDTH = 3.25
PAGE_WIDTH = 6.75
"""The widths of a column and of a page in a two-column paper, in inches."""
PRIMARY_COLOUR = "#1f5fa8"
MUTED_COLOUR = "#6f747d"
FIGURE_FORMATS: dict[str, Any] = {
    "png": {"Software": None},
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
    "svg": {"Date": None},
    "jpg": None,
    "jpeg": None,
}
"""For each file format, the metadata overrides that make the output reproducible."""

_STYLE: Any = {
    "text.parse_math": False,  # a `$` in a name is text
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.title_fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "harness",
}
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv<>PX*"


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Canvas]:
    """Yield a figure of `width` x `height` inches, ignoring the user's Matplotlib configuration."""
    from matplotlib import style
    from matplotlib.figure import Figure as Canvas

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        yield Canvas((width, height), dpi=250, layout="constrained")


def encode_figure(figure: Canvas, file_format: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=file_format, metadata=FIGURE_FORMATS[file_format])
    return file.getvalue()


def render_figure(figure: Canvas, title: str, name: str) -> Figure:
    """Render `figure` as PNG and PDF."""
    png = encode_figure(figure, "png")
    figure.set_layout_engine("none")  # the layout is done, and is the slowest step
    return Figure(title, png, encode_figure(figure, "pdf"), name, figure.get_figwidth())


def iter_line_styles() -> Iterator[dict[str, Any]]:
    """Yield line styles that also differ in marker and dashes, for greyscale printing."""
    for colour, dashes, marker in zip(cycle(_COLOURS), cycle(_DASHES), cycle(_MARKERS)):
        yield {"color": colour, "linestyle": dashes, "marker": marker}


def truncate_label(text: str, max_length: int = 32) -> str:
    """Truncate `text` to `max_length` in the middle, since names often differ only at the end."""
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    )


def format_metric_label(metric_name: str) -> str:
    label = metric_name.replace("t2i", "Text-to-image").replace("i2t", "Image-to-text")
    return label if metric_name == "rSum" else f"{label} (%)"
