from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.api.scoring import ProtocolOption, score_split
from harness.errors import InvalidInputError

from . import options as o

if TYPE_CHECKING:
    from harness.store.record import Metrics


def score(
    dataset: o.Dataset,
    root: o.Root = None,
    scores: Annotated[
        Path | None,
        typer.Option(
            help="A matrix in a .npy, .npz, .pt or .safetensors file: rows captions, columns "
            "images, in annotation order. Larger means more similar."
        ),
    ] = None,
    text_embeddings: Annotated[
        Path | None, typer.Option(help="A matrix with a row for each caption.")
    ] = None,
    image_embeddings: Annotated[
        Path | None, typer.Option(help="A matrix with a row for each image.")
    ] = None,
    split: o.Split = "test",
    protocol: Annotated[
        ProtocolOption, typer.Option(help="All but the first are COCO's.")
    ] = "full",
    name: Annotated[
        str | None, typer.Option(help="Store the result under this name, for the leaderboard.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Which of the named method's runs this is.")] = 0,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    plugins: o.Plugins = None,
    as_json: o.Json = False,
) -> None:
    """Evaluate scores or embeddings that were made elsewhere. Needs the annotations only."""
    from harness.data.validation import format_split_counts
    from harness.evaluation.imported import load_embedding_scorer, load_matrix_scorer

    source = o.open_dataset(dataset, root, data_root, assignments, plugins)
    pairing = source.get_pairing(split)
    if scores and not (text_embeddings or image_embeddings):
        create_scorer = partial(load_matrix_scorer, scores, pairing)
    elif text_embeddings and image_embeddings and not scores:
        create_scorer = partial(load_embedding_scorer, text_embeddings, image_embeddings, pairing)
    else:
        raise InvalidInputError(
            "Give either --scores, or both --text-embeddings and --image-embeddings."
        )
    metrics = score_split(source, split, protocol, create_scorer, name, seed, store)
    if as_json:
        o.print_json(metrics)
    else:
        subject = f"{source.dataset.name}, {split} split ({source.dataset.origin})"
        title = f"{subject}, {protocol} protocol: {format_split_counts(pairing.get_counts())}"
        _print_metrics(title, metrics)


def _print_metrics(title: str, metrics: Metrics) -> None:
    from harness.evaluation.metrics import METRICS
    from harness.reporting.document import Table, make_number_column, make_text_column
    from harness.reporting.render.terminal import print_table
    from harness.store.record import DIRECTIONS

    columns = [make_text_column("Direction", ["text to image", "image to text"])]
    columns += [
        make_number_column(m, [metrics[direction][m] for direction in DIRECTIONS], ".2f")
        for m in METRICS
    ]
    print_table(Table(title, columns, [f"rSum {metrics['rSum']:.2f}"]))
