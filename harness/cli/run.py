from typing import Annotated

import typer

from harness import api
from harness.api.outputs import FailedTrialsError
from harness.utils.console import print_message

from . import options as o


def run(
    suite: o.Suite,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    reports: o.Reports = o.DEFAULT_REPORTS,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    address: Annotated[
        str | None, typer.Option(help="Join this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    wait_for_nodes: Annotated[
        int, typer.Option(min=0, help="With --address: wait until this many nodes have joined.")
    ] = 0,
    debug: Annotated[
        bool,
        typer.Option("--debug", help="Run without Ray, one trial at a time, so that pdb works."),
    ] = False,
    only: o.Only = None,
    restore_weights: o.RestoreWeights = False,
    accept_old: o.AcceptOld = False,
) -> None:
    """Run what is missing, then write the reports. The same command resumes and extends."""
    try:
        result = api.run(
            suite,
            set=assignments,
            store=store,
            reports=reports,
            data_root=data_root,
            address=address,
            wait_for_nodes=wait_for_nodes,
            debug=debug,
            only=only,
            restore_weights=restore_weights,
            accept_old_code=accept_old,
        )
    except KeyboardInterrupt:
        print_message("Stopped. The same command resumes from the last checkpoints.")
        raise typer.Exit(130) from None
    except FailedTrialsError as error:
        error.result.show()
        print_message(
            "Some trials failed. `harness results` names their logs, and the same command tries them again."
        )
        raise typer.Exit(1) from None
    result.show()
