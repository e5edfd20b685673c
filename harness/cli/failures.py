from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.errors import InvalidInputError
from harness.utils.console import print_message

from . import options as o

if TYPE_CHECKING:
    import numpy as np

    from harness.store.record import Record


def failures(
    trial: o.Trial,
    against: Annotated[
        str | None, typer.Option(help="A second trial on the same test set, to compare with.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many of the worst captions to show.")] = 20,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV, with every caption, the worst first.")
    ] = False,
    as_json: o.Json = False,
    root: o.Root = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A data.* setting to read the dataset with."
        ),
    ] = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    plugins: o.Plugins = None,
) -> None:
    """List the captions that a trial ranked worst, and its recall by their length."""
    from harness.analysis.rows import format_test_set_title
    from harness.planning.tested_split import TestedSplit
    from harness.registry import Registry
    from harness.reporting.failures import FailureAnalysis, Ranking
    from harness.reporting.render.terminal import print_table

    if as_json and as_csv:
        raise InvalidInputError("Choose one of --json and --csv.")
    result_store = o.open_existing_store(store)
    records = [
        result_store.find_finished_record(name) for name in (trial, against) if name is not None
    ]
    record = records[0]
    _require_same_queries(record, records[-1])
    tested_split = TestedSplit.from_record(record, Registry(plugins or []), root, assignments or [])
    captions = tested_split.get_query_captions()

    rankings = []
    for ranked_record in records:
        queries = result_store.load_queries(ranked_record)
        top_images = queries.get("t2i.first")
        if top_images is None:
            top_images = _recompute_top_images(ranked_record, store, root, plugins or [])
        rankings.append(Ranking(ranked_record.trial, queries, top_images))
    names = " against ".join(f"{r.variant}, seed {r.seed} ({r.trial})" for r in records)
    title = f"{names} on {format_test_set_title(record)}"
    analysis = FailureAnalysis(
        title, tested_split.split, captions, tested_split.get_image_names(), *rankings
    )
    if as_json:
        o.print_json(analysis.to_json())
    elif as_csv:
        print(analysis.to_csv(), end="")
    else:
        print_table(analysis.build_worst_table(top))
        print()
        print_table(analysis.build_lengths_table())


def _require_same_queries(first_record: Record, second_record: Record) -> None:
    targets = [record.target for record in (first_record, second_record)]
    images = {target.images for target in targets if target.images}
    if len({(t.annotations, t.split, t.protocol) for t in targets}) > 1 or len(images) > 1:
        descriptions = [f"{t.name} ({t.split}, {t.protocol}, {t.annotations[:8]})" for t in targets]
        raise InvalidInputError(
            f"--against needs the same test set and protocol. {first_record.trial} was tested on "
            f"{descriptions[0]}, and {second_record.trial} on {descriptions[1]}"
            + (", with other images." if descriptions[0] == descriptions[1] else ".")
        )


def _recompute_top_images(
    record: Record, store: str, root: Path | None, plugins: list[Path]
) -> np.ndarray | None:
    """Recompute each query's top-ranked image, which release 0.2.0 did not store.

    Print a message and return None if the model or its data cannot be loaded.
    """
    message = f"{record.trial} is from a release that did not store the top-ranked images"
    if record.kind != "trained":
        print_message(f"{message}.")
        return None
    from harness.api import load
    from harness.inference.gallery import Gallery, retrieve_top_images

    try:
        return retrieve_top_images(
            Gallery(load(record.trial, store, plugins), record.target.split, root)
        )
    except InvalidInputError as error:
        print_message(f"{message}, and they cannot be recomputed: {error}")
        return None
