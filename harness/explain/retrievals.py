"""Figures of the top images for a caption."""

from dataclasses import dataclass
from statistics import median
from textwrap import fill, shorten
from typing import Any

import numpy as np

from harness.evaluation.ranking import rank_queries
from harness.inference.gallery import Gallery, ImageDirectory
from harness.reporting.document import Figure
from harness.reporting.plots.style import PAGE_WIDTH, create_figure, encode_figure, render_figure

from .ranking import select_queries, sort_by_score

_MATCH_COLOUR = "#009e73"
_QUERY_COUNT = 4
_TOP_K = 10


@dataclass(frozen=True)
class Query:
    caption: int | None = None
    """The index of a caption of the split, which determines the query's image and identity."""
    sentence: str | None = None
    """Text that replaces the caption's text."""

    def get_text(self, gallery: Gallery) -> str:
        return self.sentence or gallery.split.captions[self.caption or 0]


def draw_image(axes: Any, pixels: np.ndarray | None, name: str, is_match: bool = False) -> None:
    """Draw `pixels` on `axes`, or `name` if there are none.

    Only a match has a thick frame, so it can be identified without colour.
    """
    if pixels is None:
        text = fill(name, 6)
        axes.text(0.5, 0.5, text, ha="center", va="center", size=6, transform=axes.transAxes)
    else:
        axes.imshow(pixels)
    axes.set(xticks=[], yticks=[])
    for spine in axes.spines.values():
        if is_match:
            spine.set(visible=True, color=_MATCH_COLOUR, linewidth=2.5)
        else:
            spine.set(visible=pixels is None, color="grey", linewidth=0.5)


def _get_aspect_ratio(gallery: Gallery | ImageDirectory) -> float:
    """Return the median of height / width over the first images of `gallery`."""
    images = map(gallery.load_image, range(min(_TOP_K, len(gallery.paths or [None]))))
    return median(1 if pixels is None else pixels.shape[0] / pixels.shape[1] for pixels in images)


def render_image_results(
    gallery: Gallery | ImageDirectory,
    sentence: str,
    images: np.ndarray,
    scores: np.ndarray,
    file_format: str,
) -> bytes:
    """Render the ranked `images` for `sentence` with their scores, as a file in `file_format`."""
    rows = -(-len(images) // _TOP_K)
    columns = min(len(images), _TOP_K)
    height = min(1.6, 0.9 * PAGE_WIDTH / columns * _get_aspect_ratio(gallery))
    with create_figure(PAGE_WIDTH, rows * (height + 0.25) + 0.45) as figure:
        for subplot_index, image in enumerate(images, 1):
            axes = figure.add_subplot(rows, columns, subplot_index)
            draw_image(axes, gallery.load_image(image), f"image {image}")
            axes.set_xlabel(f"{scores[image]:.3f}")
        figure.suptitle(fill(shorten(sentence, 220), 115))
        return encode_figure(figure, file_format)


def _compute_caption_ranks(gallery: Gallery, captions: np.ndarray) -> np.ndarray:
    split = gallery.split
    query_identities = split.identities[split.caption_images[captions]]
    scores = gallery.compute_score_matrix(captions)
    return rank_queries(scores, query_identities, split.identities)["rank"]


def draw_retrievals(
    galleries: list[Gallery], labels: list[str], queries: list[Query], top_count: int | None
) -> Figure:
    """Draw each model's top images for each of `queries`, as many side by side as fit the page."""
    split = galleries[0].split
    candidates = np.arange(len(split.captions))
    queries = queries or [
        Query(caption)
        for caption in select_queries(galleries, candidates, _QUERY_COUNT, _compute_caption_ranks)
    ]
    top_count = min(top_count or _TOP_K, len(split.identities))
    aspect = _get_aspect_ratio(galleries[0])
    images_per_row = 2 * _TOP_K if aspect > 1.5 else _TOP_K
    row_count = -(-len(galleries) // max(1, images_per_row // top_count))
    column_count = -(-len(galleries) // row_count)
    label_length = 115 // column_count
    label_line_count = max(-(-(len(label) + 26) // label_length) for label in labels)
    image_height = min(1.3, 0.8 * PAGE_WIDTH / (top_count * column_count) * aspect)
    row_height = image_height + 0.13 + 0.12 * label_line_count
    title = f"The top {top_count} images for each query"
    with create_figure(PAGE_WIDTH, len(queries) * (row_count * row_height + 0.4) + 0.15) as figure:
        query_figures = figure.subfigures(len(queries), squeeze=False)[:, 0]
        for query, query_figure in zip(queries, query_figures, strict=True):
            query_figure.suptitle(fill(shorten(query.get_text(galleries[0]), 220), 115))
            subfigures = query_figure.subfigures(
                row_count, column_count, squeeze=False, wspace=0.03 * column_count**2
            ).flat
            for subfigure, gallery, label in zip(subfigures, galleries, labels, strict=False):
                rank = _draw_top_images(subfigure, gallery, query, top_count)
                text = f"{label}: first match at rank {rank}" if rank else label
                subfigure.supxlabel(fill(text, label_length), fontsize=7)
        if any(query.caption is not None for query in queries):
            figure.supxlabel("Matches are framed.", fontsize=7)
        return render_figure(figure, title, "retrievals")


def _draw_top_images(subfigure: Any, gallery: Gallery, query: Query, top_count: int) -> int | None:
    """Draw the `top_count` best images. Return the rank of the first match, if matches are known."""
    split = gallery.split
    scores = gallery.score_images(query.get_text(gallery))
    matches = np.zeros(len(scores), bool)
    if query.caption is not None:
        matches = split.identities == split.identities[split.caption_images[query.caption]]
    order = sort_by_score(scores, matches)
    for axes, image in zip(subfigure.subplots(1, top_count, squeeze=False)[0], order, strict=False):
        draw_image(axes, gallery.load_image(image), f"image {image}", matches[image])
    return int(matches[order].argmax()) + 1 if matches.any() else None
