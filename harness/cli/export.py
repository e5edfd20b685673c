from pathlib import Path
from typing import Annotated, Literal

import typer

from harness.errors import format_list

from . import options as o


def export(
    trial: o.Trial,
    out: Annotated[Path, typer.Option(help="A new or empty directory.")],
    export_format: Annotated[
        Literal["harness", "open_clip", "transformers"],
        typer.Option("--format", help="The whole model, or its towers for that library."),
    ] = "harness",
    store: o.StoreLocation = o.DEFAULT_STORE,
    plugins: o.Plugins = None,
) -> None:
    """Export a model for use elsewhere, with the harness, open_clip or transformers."""
    from harness.inference.export import export_trial
    from harness.inference.library_export import export_towers
    from harness.registry import Registry
    from harness.store.store import Store

    result_store = Store(store)
    arguments = result_store.find_finished_record(trial), result_store, Registry(plugins or []), out
    if export_format == "harness":
        excluded = [f"{path}: {reason}" for path, reason in export_trial(*arguments).items()]
        messages = [f"Not copied:{format_list(excluded)}"] if excluded else []
    else:
        difference, limitations = export_towers(*arguments, export_format)
        messages = [
            f"On generated inputs, {export_format} gives the trial's global scores to {difference:.0e}."
        ]
        if limitations:
            messages.append(f"Differences from the trial:{format_list(limitations)}")
    print(f"Written to {out}:")
    for file in sorted(filter(Path.is_file, out.rglob("*"))):
        print(f"  {file.relative_to(out)} ({file.stat().st_size:,} bytes)")
    print(*messages, out / "README.md", sep="\n")
