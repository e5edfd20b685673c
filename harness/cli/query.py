from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.errors import InvalidInputError

from . import options as o

if TYPE_CHECKING:
    import numpy as np

    from harness.inference.gallery import Gallery, ImageDirectory


def query(
    trial: Annotated[
        str, typer.Argument(help="A finished trial's id, a prefix of it, or an export directory.")
    ],
    sentence: Annotated[
        str | None, typer.Argument(help="Find the images for this sentence.")
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(
            help="Find the captions for an image file, or for the split's image with this index."
        ),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(help="Search this directory of image files, not the dataset.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, max=1000, help="The number of results to list.")] = 10,
    out: Annotated[
        Path | None, typer.Option(help="Also draw them in this file: PNG, PDF, SVG or JPEG.")
    ] = None,
    split: o.Split = "test",
    root: o.Root = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    plugins: o.Plugins = None,
    as_json: o.Json = False,
) -> None:
    """Retrieve with a trained model, from the dataset that it was tested on or from a directory of images."""
    if (sentence is None) == (image is None):
        raise InvalidInputError("Give either a sentence or --image.")
    if images and (image or root or split != "test"):
        raise InvalidInputError(
            "--images is searched with a sentence, so it takes no --image, --root or --split."
        )
    from harness.reporting.plots.style import FIGURE_FORMATS

    if out and _get_file_format(out) not in FIGURE_FORMATS:
        raise InvalidInputError(
            f"--out {out}: the name should end in one of .{', .'.join(FIGURE_FORMATS)}."
        )
    from harness.api import load
    from harness.inference.gallery import Gallery, ImageDirectory

    retriever = load(trial, store, plugins or [])
    if not (images or root or Path(retriever.tested_record.target.root).is_absolute()):
        raise InvalidInputError(
            "An exported model has no data. Name some with --images, or with --root."
        )
    if image is not None:
        _find_captions(Gallery(retriever, split, root), image, top, as_json, out)
    else:
        gallery = ImageDirectory(retriever, images) if images else Gallery(retriever, split, root)
        _find_images(gallery, sentence or "", top, as_json, out)


def _find_images(
    gallery: Gallery | ImageDirectory, sentence: str, top: int, as_json: bool, out: Path | None
) -> None:
    scores = gallery.score_images(sentence)
    top_indices = (-scores).argsort(kind="stable")[:top]
    _print_ranking(
        top_indices, scores, "image", [gallery.get_image_name(i) for i in top_indices], as_json
    )
    if out:
        from harness.explain.retrievals import render_image_results

        _write_figure(
            out, render_image_results(gallery, sentence, top_indices, scores, _get_file_format(out))
        )


def _find_captions(gallery: Gallery, image: str, top: int, as_json: bool, out: Path | None) -> None:
    query_image = gallery.parse_query_image(image)
    scores = gallery.score_captions(gallery.encode_query_image(query_image))
    top_indices = (-scores).argsort(kind="stable")[:top]
    captions = [gallery.split.captions[i] for i in top_indices]
    _print_ranking(top_indices, scores, "caption", captions, as_json)
    if out:
        from harness.explain.captions import render_caption_results

        pixels = gallery.load_query_image(query_image)
        content = render_caption_results(
            pixels, f"image {image}", captions, scores[top_indices], _get_file_format(out)
        )
        _write_figure(out, content)


def _print_ranking(
    top_indices: np.ndarray, scores: np.ndarray, item_key: str, names: list[str], as_json: bool
) -> None:
    entries = list(zip(top_indices.tolist(), scores[top_indices].tolist(), names, strict=True))
    lines = [f"{rank:2}. {score:7.4f}  {name}" for rank, (_, score, name) in enumerate(entries, 1)]
    if as_json:
        o.print_json(
            [{"index": index, "score": score, item_key: name} for index, score, name in entries]
        )
    else:
        print("\n".join(lines))


def _get_file_format(out: Path) -> str:
    return out.suffix[1:].lower()


def _write_figure(out: Path, content: bytes) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(content)
