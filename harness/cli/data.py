from pathlib import Path
from typing import Annotated

import typer

from . import options as o

app = typer.Typer(no_args_is_help=True, help="Check a dataset, or make region features from it.")


@app.command()
def check(
    dataset: o.Dataset,
    root: o.Root = None,
    assignments: o.Assignments = None,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    plugins: o.Plugins = None,
    as_json: o.Json = False,
) -> None:
    """Count a dataset's splits and report its problems. Exits with 2 if an image is unusable."""
    from harness.data.validation import check_dataset
    from harness.reporting.document import Table, make_number_column, make_text_column
    from harness.reporting.render.terminal import print_table

    source = o.open_dataset(dataset, root, data_root, assignments, plugins)
    summary = check_dataset(source, source.split_names)
    if as_json:
        o.print_json(
            {
                "splits": summary.splits,
                "warnings": summary.warnings + summary.faults,
                "faults": summary.faults,
            }
        )
    else:
        columns = [make_text_column("Split", list(summary.splits))]
        for noun in ("images", "captions", "identities"):
            columns.append(
                make_number_column(noun.title(), [s[noun] for s in summary.splits.values()], ",d")
            )
        print_table(Table(source.dataset.name, columns, summary.warnings or ["No warnings."]))
    summary.raise_for_faults(source.dataset.name)


@app.command()
def features(
    dataset: o.Dataset,
    out: Annotated[
        Path, typer.Option(help="The output directory. Suites read it as `grid-features`.")
    ],
    root: o.Root = None,
    backbone: Annotated[str, typer.Option(help="A pretrained timm CNN.")] = "resnet50.a1_in1k",
    size: Annotated[
        int,
        typer.Option(
            min=32, max=2048, help="The side length, in pixels, that images are resized to."
        ),
    ] = 224,
    assignments: o.Assignments = None,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    plugins: o.Plugins = None,
) -> None:
    """Extract 36 x 2048 grid features from raw images, for models that read regions."""
    source = o.open_dataset(dataset, root, data_root, assignments, plugins)
    from harness.data.features import extract_grid_features
    from harness.utils.memory import retain_freed_memory

    with retain_freed_memory():
        extract_grid_features(source, out, backbone, size)
    print(f"Wrote {out}. In a suite: datasets: [{{name: grid-features, root: {out.absolute()}}}]")
