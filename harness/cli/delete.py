from typing import Annotated

import typer

from harness.utils.console import format_count

from . import options as o


def delete(
    trials: Annotated[list[str], typer.Argument(help="Trial ids, or a prefix of each.")],
    store: o.StoreLocation = o.DEFAULT_STORE,
    yes: o.Yes = False,
) -> None:
    """Remove trials with their results, weights, logs and curves, unless others depend on them."""
    from harness.store import maintenance
    from harness.store.store import Store

    result_store = Store(store)
    records = list(
        {record.trial: record for record in map(result_store.find_record, trials)}.values()
    )
    maintenance.require_no_dependents(result_store, records)
    for record in records:
        name = f"{record.variant} on {record.dataset}, seed {record.seed}"
        print(f"{record.trial}  {record.state:7}  {name}")
    total = format_count(len(records), "trial")
    if o.confirm_action(yes, f"Delete {total} permanently?"):
        maintenance.require_no_dependents(result_store, records)  # a sweep may have begun meanwhile
        maintenance.delete_trials(result_store, records)
        print(f"Deleted {total}.")
    else:
        print(f"Nothing was deleted. --yes deletes {total}.")
