"""Plots of a model's explanation maps for one image-caption pair."""

from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np
import torch

from harness.data.loader import to_model_input
from harness.inference.gallery import Gallery
from harness.model.module import Map
from harness.model.spec import Pixels
from harness.reporting.document import Figure
from harness.reporting.plots.style import (
    COLUMN_WIDTH,
    MUTED_COLOUR,
    PAGE_WIDTH,
    PRIMARY_COLOUR,
    create_figure,
    render_figure,
)

from .retrievals import Query, draw_image

_REGION_GRID = Pixels(1, 1)
"""The shape of grid features, which `harness data features` extracts from a square."""


@dataclass(frozen=True)
class PairMaps:
    pixels: np.ndarray | None
    """The original image."""
    input_shape: Pixels
    pieces: list[str]
    words: list[tuple[str, list[int]]]
    """Each word except punctuation, with the indices of its tokens."""
    maps: dict[str, list[Map]]


def find_query_image(gallery: Gallery, query: Query) -> int:
    """Return the image of the caption of `query` or, for a sentence alone, its top-ranked image."""
    if query.sentence and query.caption is None:
        return int(gallery.score_images(query.sentence).argmax())
    return int(gallery.split.caption_images[query.caption or 0])


def explain_pair(gallery: Gallery, query: Query, image: int) -> PairMaps:
    """Return the model's maps for the text of `query` and the split's `image`."""
    retriever = gallery.retriever
    sentence = query.sentence
    reader = retriever.make_reader([sentence]) if sentence else gallery.reader
    row = 0 if sentence else query.caption or 0
    device = retriever.model_scorer.device
    text = reader.text
    with torch.no_grad():
        images = to_model_input(torch.tensor(gallery.read_images(np.array([image])), device=device))
        maps = retriever.model.explain(images, reader.read_texts(np.array([row]), device))
    tokens = text.tokens[row, : text.lengths[row]]
    pieces = [text.pieces[token].removesuffix("</w>").removeprefix("##") for token in tokens]
    indices_by_word: dict[int, list[int]] = {}
    for index in range(1, len(pieces) - 1):
        indices_by_word.setdefault(int(text.words[row, index]), []).append(index)
    words = [
        ("".join(pieces[index] for index in indices), indices)
        for indices in indices_by_word.values()
    ]
    return PairMaps(
        gallery.load_image(image),
        shape if isinstance(shape := retriever.needs.images, Pixels) else _REGION_GRID,
        pieces,
        [word for word in words if word[0].isalnum()] or words,
        maps,
    )


def draw_maps(pair: PairMaps, name: str) -> Figure:
    """Draw the panels of the map `name` of `pair`."""
    maps = pair.maps[name]
    side = 1.3 + 0.11 * len(pair.pieces)
    widths = [1.6 if panel.axes in ("words", "patches") else side for panel in maps]
    width = COLUMN_WIDTH if len(maps) == 1 or sum(widths) <= COLUMN_WIDTH else PAGE_WIDTH
    is_square = all(panel.axes == "words x words" for panel in maps)
    height = width / len(maps) + 0.7 if is_square else side
    with create_figure(width, height) as figure:
        grid = figure.subplots(1, len(maps), squeeze=False, width_ratios=widths)[0]
        for axes, panel in zip(grid, maps, strict=True):
            comparable_maxima = [
                other_panel.values.max()
                for other_panel in maps[1:]
                if other_panel.axes == panel.axes
            ]
            vmax = (
                None if panel is maps[0] or not comparable_maxima else float(max(comparable_maxima))
            )
            _PANEL_RENDERERS[panel.axes](axes, pair, panel.values.float().cpu().numpy(), vmax)
            axes.set_title(fill(panel.title, 18 if panel.axes in ("words", "patches") else 30))
            axes.tick_params(labelsize=min(7, 45 * height / len(pair.words)), length=2, pad=1)
        return render_figure(figure, name, name)


def reshape_to_grid(
    pair: PairMaps, values: np.ndarray
) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """Reshape the per-patch `values` to the patch grid. Return it with its extent in `pair.pixels`.

    A model that crops its input covers only the centre of the image.
    """
    assert pair.pixels is not None
    shape = pair.input_shape
    height, width = pair.pixels.shape[:2]
    x_margin = y_margin = 0.0
    if shape.fit != "stretch":
        scale = min(height / shape.height, width / shape.width)
        x_margin, y_margin = (width - scale * shape.width) / 2, (height - scale * shape.height) / 2
    rows = round((len(values) * shape.height / shape.width) ** 0.5)
    extent = (x_margin - 0.5, width - x_margin - 0.5, height - y_margin - 0.5, y_margin - 0.5)
    return values.reshape(rows, -1), extent


def _average_by_word(pair: PairMaps, values: np.ndarray) -> np.ndarray:
    """Average the per-token rows of `values` over each word."""
    return np.stack([values[token_indices].mean(0) for _, token_indices in pair.words])


def _draw_heatmap(axes: Any, pair: PairMaps, values: np.ndarray, vmax: float | None) -> None:
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=vmax, aspect="auto")
    axes.set_yticks(range(len(pair.words)), [word for word, _ in pair.words])
    axes.figure.colorbar(image, ax=axes, location="bottom", shrink=0.7, aspect=30, pad=0.02)


def _draw_word_word_map(axes: Any, pair: PairMaps, values: np.ndarray, vmax: float | None) -> None:
    _draw_heatmap(axes, pair, _average_by_word(pair, _average_by_word(pair, values).T).T, vmax)
    axes.set_xticks(range(len(pair.words)), [word for word, _ in pair.words], rotation=90)


def _draw_word_region_map(
    axes: Any, pair: PairMaps, values: np.ndarray, vmax: float | None
) -> None:
    _draw_heatmap(axes, pair, _average_by_word(pair, values), vmax)
    axes.set_xlabel("Region")


def _draw_patch_map(axes: Any, pair: PairMaps, values: np.ndarray, vmax: float | None) -> None:
    draw_image(axes, pair.pixels, "")
    axes.autoscale(False)
    grid, extent = reshape_to_grid(pair, values / max(values.max(), 1e-12))
    axes.imshow(
        np.dstack([np.ones((*grid.shape, 3)), 0.85 * (1 - grid)]),
        extent=extent,
        interpolation="nearest",
    )


def _draw_word_map(axes: Any, pair: PairMaps, values: np.ndarray, vmax: float | None) -> None:
    axes.axis("off")
    axes.set_ylim(len(pair.pieces) - 1, 0)
    for index, piece in enumerate(pair.pieces[1:-1], 1):
        style = (
            {"color": PRIMARY_COLOUR, "weight": "bold"}
            if values[index] > values.max() / 2
            else {"color": MUTED_COLOUR}
        )
        axes.text(0.5, index, piece, ha="center", va="center", **style)


_PANEL_RENDERERS = {
    "words x words": _draw_word_word_map,
    "words x patches": _draw_word_region_map,
    "patches": _draw_patch_map,
    "words": _draw_word_map,
}
