"""Selection of the figures of `harness explain`. An option that none of them uses is an error."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from harness.errors import InvalidInputError
from harness.inference.gallery import Gallery, QueryImage
from harness.reporting.document import Figure
from harness.reporting.leaderboard import make_row_names

from .captions import draw_top_captions
from .maps import PairMaps, draw_maps, explain_pair, find_query_image
from .overlays import draw_word_overlays, has_word_overlays
from .retrievals import Query, draw_retrievals
from .tsne import draw_tsne

_RANKING_FIGURES = ["retrievals", "captions"]


@dataclass(frozen=True)
class FigureOptions:
    figures: list[str]
    queries: list[Query]
    images: list[str]
    """Image files, or indices of the split's images."""
    labels: list[str]
    words: list[str]
    top_count: int | None


def build_queries(captions: list[int], sentences: list[str]) -> list[Query]:
    """Pair caption indices with `sentences`. A single caption is paired with every sentence."""
    if len(captions) == 1 and sentences:
        return [Query(captions[0], sentence) for sentence in sentences]
    if captions and sentences and len(captions) != len(sentences):
        raise InvalidInputError("Give one --caption for each --sentence, or one for all of them.")
    return [Query(caption, sentence) for caption, sentence in zip_longest(captions, sentences)]


def draw_figures(galleries: list[Gallery], options: FigureOptions) -> list[Figure]:
    """Draw the figures of the first of `galleries`, beside the others' where a figure compares models."""
    main_gallery = galleries[0]
    labels = _make_labels(galleries, options.labels)
    for gallery, label in zip(galleries, labels, strict=True):
        if gallery.annotation_digest != main_gallery.annotation_digest:
            raise InvalidInputError(f"{labels[0]} and {label} were not tested on the same data.")
    caption_images: list[QueryImage] = [
        int(
            main_gallery.split.caption_images[main_gallery.validate_index(query.caption, "caption")]
        )
        for query in options.queries
        if query.caption is not None
    ]
    images = [*map(main_gallery.parse_query_image, options.images)]
    needs_maps = not options.figures or set(options.figures) - {*_RANKING_FIGURES, "tsne"}
    map_queries = (options.queries or [Query(0)]) if needs_maps else []
    map_inputs = [(query, find_query_image(main_gallery, query)) for query in map_queries]
    pairs = [explain_pair(main_gallery, query, image) for query, image in map_inputs]
    available = [*_RANKING_FIGURES, *(pairs[0].maps if pairs else ()), "tsne"]
    for name in options.figures:
        if name not in available:
            raise InvalidInputError(
                f"This trial has no figure '{name}'. It has: {', '.join(available)}."
            )
    names = list(dict.fromkeys(options.figures or available))
    overlay_names = [name for name in names if pairs and has_word_overlays(pairs[0], name)]
    _reject_unused_options(names, overlay_names, options, len(galleries))
    compared_pairs = [
        [pair, *(explain_pair(gallery, *inputs) for gallery in galleries[1:] if overlay_names)]
        for pair, inputs in zip(pairs, map_inputs, strict=True)
    ]

    figures = []
    for name in names:
        if name == "retrievals":
            figures.append(draw_retrievals(galleries, labels, options.queries, options.top_count))
        elif name == "captions":
            images = list(dict.fromkeys(images or caption_images))
            figures.append(draw_top_captions(galleries, labels, images, options.top_count))
        elif name == "tsne":
            figures.append(draw_tsne(main_gallery))
        else:
            for number, model_pairs in enumerate(compared_pairs, 1):
                figure = (
                    _compare_overlays(model_pairs, labels, name, options)
                    if name in overlay_names
                    else draw_maps(model_pairs[0], name)
                )
                figures.append(replace(figure, name=f"{name}-{number}") if number > 1 else figure)
    return figures


def _make_labels(galleries: list[Gallery], custom_labels: list[str]) -> list[str]:
    if len(custom_labels) > len(galleries):
        raise InvalidInputError(
            "Give at most one --label for the trial, and one for each --against."
        )
    names = make_row_names([gallery.retriever.record for gallery in galleries])
    return custom_labels + names[len(custom_labels) :]


def _compare_overlays(
    pairs: list[PairMaps], labels: list[str], name: str, options: FigureOptions
) -> Figure:
    """Draw the overlays `name` of the models that have them. If `name` was requested, all must."""
    rows = []
    for label, pair in zip(labels, pairs, strict=True):
        if has_word_overlays(pair, name):
            rows.append((label if labels[1:] or options.labels else "", pair))
        elif options.figures:
            raise InvalidInputError(f"--against: {label} has no figure '{name}'.")
    return draw_word_overlays(rows, name, options.words)


def _reject_unused_options(
    names: list[str], overlay_names: list[str], options: FigureOptions, trial_count: int
) -> None:
    """Raise `InvalidInputError` for an option that none of the figures `names` uses."""
    text_names = [name for name in names if name not in ("captions", "tsne")]
    overlays = "a figure with a heatmap for each word, such as gradcam"
    has_sentence = any(query.sentence for query in options.queries)
    rules = [
        (
            trial_count > 1 or options.labels,
            _RANKING_FIGURES + overlay_names,
            f"--against and --label are for retrievals, captions, or {overlays}",
        ),
        (options.top_count, _RANKING_FIGURES, "--top is for retrievals and captions"),
        (options.images, ["captions"], "--image is for --figure captions"),
        (options.words, overlay_names, f"--word is for {overlays}"),
        (has_sentence, text_names, "--sentence is not used by captions or tsne"),
        (
            options.queries,
            text_names + ([] if options.images else ["captions"]),
            "--caption is not used by tsne, or by captions with --image",
        ),
    ]
    for is_given, accepting_names, message in rules:
        if is_given and set(accepting_names).isdisjoint(names):
            raise InvalidInputError(f"{message}.")
