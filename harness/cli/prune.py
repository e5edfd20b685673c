from pathlib import Path
from typing import Annotated

import typer

from harness.utils.console import format_count

from . import options as o


def prune(
    suites: Annotated[list[Path], typer.Argument(help="The suites whose weights are kept.")],
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    accept_old: o.AcceptOld = False,
    yes: o.Yes = False,
) -> None:
    """Delete the weights and checkpoints of trials that no given suite uses. Results are kept."""
    from harness.planning.retention import get_required_trial_ids
    from harness.store.maintenance import find_prunable_files, prune_files

    plans = [o.open_plan(suite, assignments, store, data_root, accept_old) for suite in suites]
    required_ids = set()
    for plan in plans:
        plan.require_data()  # without the data, ids are not known for certain
        required_ids |= get_required_trial_ids(plan)
    for suite, plan in zip(suites, plans, strict=True):
        if any(
            search.has_outdated_journal for search in plan.searches
        ):  # their finalists may still be accepted
            required_ids |= get_required_trial_ids(
                o.open_plan(suite, assignments, store, data_root, True)
            )
    prunable = find_prunable_files(plans[0].store, required_ids)
    for record, files in prunable:
        name = f"{record.variant} on {record.dataset}, seed {record.seed}"
        print(f"{record.trial}  {sum(files.values()) / 1e6:9.1f} MB  {name}")
    total_bytes = sum(sum(files.values()) for _, files in prunable)
    total = f"{total_bytes / 1e6:,.1f} MB of {format_count(len(prunable), 'trial')}"
    if not prunable:
        print("Nothing to remove.")
    elif o.confirm_action(yes, f"Remove {total}?"):
        prune_files(plans[0].store, prunable)
        print(f"Removed {total}.")
    else:
        print(f"Nothing was removed. --yes removes {total}.")
