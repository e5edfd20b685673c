from pathlib import Path
from typing import Annotated

import typer

from harness.errors import InvalidInputError

from . import options as o


def explain(
    trial: o.Trial,
    figures: Annotated[
        list[str] | None,
        typer.Option(
            "--figure",
            help="retrievals, captions, gradcam, attention, tokens, regions or tsne. By default all available.",
        ),
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            help="Another trial to show beside it, in retrievals, captions and gradcam. Repeatable."
        ),
    ] = None,
    captions: Annotated[
        list[int] | None,
        typer.Option("--caption", help="Use the split's caption with this index. Repeatable."),
    ] = None,
    sentences: Annotated[
        list[str] | None,
        typer.Option(
            "--sentence",
            help="Use this sentence. With --caption, it replaces that caption's text. Repeatable.",
        ),
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--image",
            help="For captions: an image file, or the split's image with this index. Repeatable.",
        ),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=20,
            help="The number of results for a query; by default 10 images and 5 captions.",
        ),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            "--label",
            help="The trial's label in the figures. Repeat for each --against.",
        ),
    ] = None,
    words: Annotated[
        list[str] | None,
        typer.Option("--word", help="Draw the map of this word or phrase only. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The output directory; by default explain/TRIAL under --reports."),
    ] = None,
    split: o.Split = "test",
    root: o.Root = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    reports: o.Reports = o.DEFAULT_REPORTS,
    plugins: o.Plugins = None,
) -> None:
    """Draw the papers' qualitative figures for a trained model."""
    if out and reports != o.DEFAULT_REPORTS:
        raise InvalidInputError("Choose one of --out and --reports.")
    from harness.api import load
    from harness.explain.figures import FigureOptions, build_queries, draw_figures
    from harness.inference.gallery import Gallery

    queries = build_queries(captions or [], sentences or [])
    galleries = [
        Gallery(load(name, store, plugins or []), split, root) for name in (trial, *(against or []))
    ]
    rendered = draw_figures(
        galleries,
        FigureOptions(figures or [], queries, images or [], labels or [], words or [], top),
    )
    output_directory = out or reports / "explain" / galleries[0].retriever.tested_record.trial
    output_directory.mkdir(parents=True, exist_ok=True)
    for figure in rendered:
        (output_directory / f"{figure.name}.png").write_bytes(figure.png)
        (output_directory / f"{figure.name}.pdf").write_bytes(figure.pdf)
        print(output_directory / f"{figure.name}.png")
