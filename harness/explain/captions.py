"""Figures of the top captions for an image (CDGCN's Figure 7)."""

from dataclasses import dataclass
from textwrap import wrap
from typing import Any

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from harness.evaluation.ranking import rank_queries
from harness.inference.gallery import Gallery, QueryImage
from harness.reporting.document import Figure
from harness.reporting.plots.style import (
    PAGE_WIDTH,
    create_figure,
    encode_figure,
    render_figure,
    truncate_label,
)

from .ranking import select_queries, sort_by_score
from .retrievals import draw_image

_DEFAULT_TOP_COUNT = 5
_QUERY_COUNT = 2
_MAX_MODELS_PER_ROW = 3
_MAX_CAPTION_CHARACTERS = 400
_FONT_POINTS = 6.5
# In inches:
_DIGIT_WIDTH = 0.055
_LINE_HEIGHT = 0.115
_MAX_IMAGE_WIDTH = 1.2
_MAX_IMAGE_HEIGHT = 1.6
_MARGIN = 0.08

_MATCH_STYLE = {"color": "black"}
_MISMATCH_STYLE = {"color": "#c62828"}
_MISSED_STYLE = {"color": "#00785a", "style": "italic"}
_LEGEND = "✓ matches the image; ✗ (red) does not; in green italics, matches that rank lower"


@dataclass(frozen=True)
class _Entry:
    prefix: str
    caption: str
    style: dict[str, str]


@dataclass(frozen=True)
class _Panel:
    """One model's captions for one image."""

    label: str
    entries: list[_Entry]


def _rank_captions(gallery: Gallery, image: QueryImage, top_count: int) -> list[_Entry]:
    """Return the `top_count` best captions for `image`, then a missed match for each mismatch."""
    split = gallery.split
    scores = gallery.score_captions(gallery.encode_query_image(image))
    matches = np.zeros(len(scores), bool)
    if isinstance(image, int):
        matches = split.identities[split.caption_images] == split.identities[image]
    order = sort_by_score(scores, matches)
    missed_positions = top_count + np.flatnonzero(matches[order[top_count:]])

    def create_entry(position: int) -> _Entry:
        caption = int(order[position])
        if not isinstance(image, int):
            sign, style = "", _MATCH_STYLE
        elif matches[caption]:
            sign, style = "✓", _MATCH_STYLE if position < top_count else _MISSED_STYLE
        else:
            sign, style = "✗", _MISMATCH_STYLE
        return _Entry(f"{position + 1}. {sign}", split.captions[caption], style)

    mismatch_count = np.count_nonzero(~matches[order[:top_count]])
    positions = [*range(min(top_count, len(order))), *missed_positions[:mismatch_count]]
    return [*map(create_entry, positions)]


def _compute_image_ranks(gallery: Gallery, images: np.ndarray) -> np.ndarray:
    split = gallery.split
    scores = gallery.compute_caption_scores(gallery.get_image_features(images)).T
    caption_identities = split.identities[split.caption_images]
    return rank_queries(scores, split.identities[images], caption_identities)["rank"]


def draw_top_captions(
    galleries: list[Gallery], labels: list[str], images: list[QueryImage], top_count: int | None
) -> Figure:
    """Draw each of `images` beside each model's top captions for it."""
    candidates = np.unique(galleries[0].split.caption_images)
    images = images or [*select_queries(galleries, candidates, _QUERY_COUNT, _compute_image_ranks)]
    top_count = top_count or _DEFAULT_TOP_COUNT
    rows = [
        (
            galleries[0].load_query_image(image),
            f"image {image}",
            [
                _Panel(label, _rank_captions(gallery, image, top_count))
                for gallery, label in zip(galleries, labels, strict=True)
            ],
        )
        for image in images
    ]
    legend = _LEGEND if any(isinstance(image, int) for image in images) else ""
    with create_figure(PAGE_WIDTH, 1) as figure:
        _draw_rows(figure, rows, legend)
        return render_figure(figure, f"The top {top_count} captions for each image", "captions")


def render_caption_results(
    pixels: np.ndarray | None, name: str, captions: list[str], scores: np.ndarray, file_format: str
) -> bytes:
    """Render a query image beside its ranked `captions` and their `scores`, in `file_format`."""
    entries = [
        _Entry(f"{rank}.", f"{caption} ({score:.3f})", _MATCH_STYLE)
        for rank, (caption, score) in enumerate(zip(captions, scores, strict=True), 1)
    ]
    with create_figure(PAGE_WIDTH, 1) as figure:
        _draw_rows(figure, [(pixels, name, [_Panel("", entries)])], "")
        return encode_figure(figure, file_format)


def _draw_rows(
    figure: Any, rows: list[tuple[np.ndarray | None, str, list[_Panel]]], legend: str
) -> None:
    """Draw each image of `rows` with its panels, and set the height of `figure` to fit the text.

    Positions are in inches from the top left corner.
    """
    figure.set_layout_engine("none")
    page = figure.add_axes((0, 0, 1, 1))
    page.axis("off")
    aspects = [1 if pixels is None else pixels.shape[0] / pixels.shape[1] for pixels, *_ in rows]
    image_width = min(_MAX_IMAGE_WIDTH, _MAX_IMAGE_HEIGHT / min(aspects))
    left = image_width + 2 * _MARGIN
    top = _MARGIN
    for (pixels, name, panels), aspect in zip(rows, aspects, strict=True):
        row_count = -(-len(panels) // _MAX_MODELS_PER_ROW)
        column_count = -(-len(panels) // row_count)
        width = (PAGE_WIDTH - left) / column_count
        bottom = top
        for start in range(0, len(panels), column_count):
            bottom = _MARGIN + max(
                _draw_panel(page, panel, left + column * width, bottom, width - _MARGIN)
                for column, panel in enumerate(panels[start : start + column_count])
            )
        height = min(_MAX_IMAGE_HEIGHT, image_width * aspect)
        bottom = max(bottom, top + height + _MARGIN)
        axes = page.inset_axes((_MARGIN, top, image_width, height), transform=page.transData)
        draw_image(axes, pixels, name)
        page.axhline(bottom, color="lightgrey", linewidth=0.5)
        top = bottom + _MARGIN
    if legend:
        page.text(PAGE_WIDTH / 2, top, legend, ha="center", va="top", size=_FONT_POINTS)
        top += _LINE_HEIGHT + _MARGIN
    page.set(xlim=(0, PAGE_WIDTH), ylim=(top, 0))
    figure.set_figheight(top)


def _draw_panel(page: Any, panel: _Panel, left: float, top: float, width: float) -> float:
    """Draw `panel` on the axes `page` from (`left`, `top`), and return its bottom."""

    def draw_lines(x: float, lines: list[str], **style: str) -> float:
        for index, line in enumerate(lines, 1):
            page.text(x, top + (index - 0.2) * _LINE_HEIGHT, line, size=_FONT_POINTS, **style)
        return top + (len(lines) + 0.25) * _LINE_HEIGHT

    top = draw_lines(left, _wrap_to_width(panel.label, 0.85 * width), weight="bold")
    indent = _DIGIT_WIDTH * max(len(entry.prefix) for entry in panel.entries)
    for entry in panel.entries:
        draw_lines(left + indent - _DIGIT_WIDTH / 2, [entry.prefix], ha="right", **entry.style)
        top = draw_lines(
            left + indent, _wrap_to_width(entry.caption, width - indent), **entry.style
        )
    return top


def _wrap_to_width(text: str, width: float) -> list[str]:
    """Wrap `text` into lines of about `width` inches, from the mean width of its characters."""
    text = truncate_label(text, _MAX_CAPTION_CHARACTERS)
    font = FontProperties(size=_FONT_POINTS)
    points, *_ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    return wrap(text, max(1, int(0.95 * len(text) * 72 * width / max(points, 1))))
