"""Options that several commands share, and helpers that open a store, a plan or a dataset."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.api.inputs import DEFAULT_DATA_ROOT as DEFAULT_DATA_ROOT
from harness.api.inputs import DEFAULT_REPORTS as DEFAULT_REPORTS
from harness.api.inputs import DEFAULT_STORE as DEFAULT_STORE
from harness.api.inputs import check_suite_only_options as check_suite_only_options
from harness.api.inputs import open_dataset as open_dataset
from harness.api.inputs import open_existing_store as open_existing_store
from harness.api.inputs import open_plan as open_plan

Suite = Annotated[Path, typer.Argument(help="A suite's YAML file.")]
OptionalSuite = Annotated[
    Path | None, typer.Argument(help="A suite's YAML file; without one, the whole store.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a setting or a key of the suite. Repeatable."
    ),
]
StoreLocation = Annotated[
    str, typer.Option("--store", help="The store: a directory or an s3:// address.")
]
Reports = Annotated[Path, typer.Option("--reports", help="Where reports are written.")]
DataRoot = Annotated[
    Path, typer.Option("--data-root", help="The parent directory of the datasets' directories.")
]
AcceptOld = Annotated[
    bool,
    typer.Option(
        "--accept-old-code", help="Use results from before the model was edited, labelled as such."
    ),
]
Only = Annotated[
    list[str] | None, typer.Option("--only", help="Run only this variant. Repeatable.")
]
RestoreWeights = Annotated[
    bool, typer.Option("--restore-weights", help="Retrain the trials whose weights were pruned.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", help="A Python file with your own models or datasets."),
]
Dataset = Annotated[str, typer.Argument(help="A dataset's name; see `harness list`.")]
Root = Annotated[Path | None, typer.Option("--root", help="The dataset's directory.")]
Split = Annotated[str, typer.Option("--split", help="train, val or test.")]
Trial = Annotated[str, typer.Argument(help="A finished trial's id, or a prefix of it.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def confirm_action(yes: bool, question: str) -> bool:
    """Return True if `yes` is set, or if the user confirms `question` on a terminal."""
    return yes or (sys.stdin.isatty() and typer.confirm(question))
