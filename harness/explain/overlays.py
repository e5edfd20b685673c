"""Heatmaps of words over an image, with a row for each model (DEAAN's Figure 6)."""

import re
from textwrap import fill

from harness.errors import InvalidInputError
from harness.reporting.document import Figure
from harness.reporting.plots.style import COLUMN_WIDTH, PAGE_WIDTH, create_figure, render_figure

from .maps import PairMaps, reshape_to_grid
from .retrievals import draw_image

_MAX_COLUMNS = 12

_Phrase = tuple[str, int]
"""One or more consecutive words, and the index of their occurrence in the caption."""


def has_word_overlays(pair: PairMaps, name: str) -> bool:
    return (
        name in pair.maps
        and pair.maps[name][0].axes == "words x patches"
        and pair.pixels is not None
    )


def _find_occurrences(pair: PairMaps, text: str) -> list[list[int]]:
    """Return the token indices of each run of words that spells `text`.

    Spaces and punctuation are ignored, since tokenizers divide a word such as "t-shirt" differently.
    """
    expected = re.sub(r"[\W_]", "", text.lower()) or text
    if occurrences := [indices for word, indices in pair.words if word.lower() == text.lower()]:
        return occurrences
    for start in range(len(pair.words)):
        spelled, tokens = "", []
        for word, indices in pair.words[start:]:
            spelled += word.lower()
            tokens += indices
            if spelled == expected:
                occurrences.append([*tokens])
    return occurrences


def _select_phrases(pair: PairMaps, texts: list[str]) -> list[_Phrase]:
    """Return each occurrence of `texts` in the caption's order. By default, return every word."""
    words = [word for word, _ in pair.words]
    occurrences = {text: _find_occurrences(pair, text) for text in texts or words}
    if missing := [text for text, tokens in occurrences.items() if not tokens]:
        raise InvalidInputError(
            f"The caption has no word '{missing[0]}'. It reads: {' '.join(words)}"
        )
    phrases = [(text, index) for text in occurrences for index in range(len(occurrences[text]))]
    return sorted(phrases, key=lambda phrase: occurrences[phrase[0]][phrase[1]])


def draw_word_overlays(rows: list[tuple[str, PairMaps]], name: str, texts: list[str]) -> Figure:
    """Draw the map `name` of each word or phrase in `texts`, for each labelled model in `rows`."""
    main_pair = rows[0][1]
    phrases = _select_phrases(main_pair, texts)
    title = main_pair.maps[name][0].title
    assert main_pair.pixels is not None
    aspect = main_pair.pixels.shape[0] / main_pair.pixels.shape[1]
    max_columns = _MAX_COLUMNS if aspect > 1.5 else _MAX_COLUMNS // 2
    block_count = -(-len(phrases) // (max_columns - 1))
    block_size = -(-len(phrases) // block_count)
    width = COLUMN_WIDTH if block_size < max_columns // 2 else PAGE_WIDTH
    cell_width = min(0.85 * width / (block_size + 1), 1.8 / aspect)
    cell_height = cell_width * aspect
    block_height = len(rows) * (cell_height + 0.05) + 0.3
    with create_figure(width, block_count * block_height + 0.4) as figure:
        grid = figure.subplots(block_count * len(rows), block_size + 1, squeeze=False)
        for row_index, (first_axes, *row_axes) in enumerate(grid):
            block, model = divmod(row_index, len(rows))
            label, pair = rows[model]
            draw_image(first_axes, pair.pixels, "")
            first_axes.set_ylabel(fill(label, max(8, int(14 * cell_height))), size=7)
            values = pair.maps[name][0].values.float().cpu().numpy()
            block_phrases = phrases[block * block_size : (block + 1) * block_size]
            for axes in row_axes[len(block_phrases) :]:
                axes.axis("off")
            for axes, (text, index) in zip(row_axes, block_phrases, strict=False):
                if model == 0:
                    axes.set_title(fill(text, int(18 * cell_width), break_long_words=False), size=7)
                occurrences = _find_occurrences(pair, text)
                if index >= len(occurrences):  # this model truncates the caption earlier
                    draw_image(axes, None, "not read")
                    continue
                draw_image(axes, pair.pixels, "")
                heatmap, extent = reshape_to_grid(pair, values[occurrences[index]].mean(0))
                axes.autoscale(False)
                axes.imshow(
                    heatmap,
                    extent=extent,
                    cmap="inferno",
                    alpha=0.65,
                    vmin=0,
                    interpolation="bilinear",
                )
        figure.suptitle(fill(f"{title}; brighter is more, within each panel", int(16 * width)))
        return render_figure(figure, title, name)
