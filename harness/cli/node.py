from typing import Annotated

import typer


def node(
    context: typer.Context,
    network: Annotated[
        bool, typer.Option("--network", help="Listen on the network, not only on loopback.")
    ] = False,
) -> None:
    """Run a Ray node until it is stopped. Other options go to `ray start`: --head, --address, ..."""
    from harness.sweep.ray.start import run_node

    raise typer.Exit(run_node(context.args, loopback=not network))
