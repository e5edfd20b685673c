from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.errors import InvalidInputError

from . import options as o

if TYPE_CHECKING:
    from harness.planning.plan import Plan
    from harness.store.record import Record
    from harness.store.store import Store


def results(
    suite: o.OptionalSuite = None,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    accept_old: o.AcceptOld = False,
    as_json: o.Json = False,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV, with every metric and setting.")
    ] = False,
) -> None:
    """List the stored trials: what is done, what is running, and why a trial failed."""
    from harness.store.store import Store

    if as_json and as_csv:
        raise InvalidInputError("Choose one of --json and --csv.")
    result_store = Store(store)
    plan = o.open_plan(suite, assignments, store, data_root, accept_old) if suite else None
    if plan:
        records = [
            trial.record for trial in plan.get_labelled_trials() if trial.record.state != "new"
        ]
    else:
        o.check_suite_only_options(assignments, data_root, accept_old)
        records = sorted(
            result_store.list_records(), key=lambda r: (r.dataset, r.variant, r.settings, r.seed)
        )
    if as_csv:
        from harness.reporting.render.write import format_trials_csv

        print(format_trials_csv(records), end="")
    elif as_json:
        o.print_json(_describe_trials(records, result_store, plan))
    else:
        _print_tables(records, result_store, plan)


def _describe_trials(
    records: list[Record], store: Store, plan: Plan | None
) -> list[dict[str, Any]]:
    """Return the JSON description of each of `records`, which are the started trials of `plan`."""
    if plan:
        from harness.api.plan_summary import describe_trials

        return [trial for trial in describe_trials(plan) if trial["state"] != "new"]
    from harness.planning.outdated import find_outdated_trials
    from harness.reporting.tables.trials import describe_trial

    outdated_ids = find_outdated_trials(records, store)
    return [describe_trial(record, store, record.trial in outdated_ids) for record in records]


def _print_tables(records: list[Record], store: Store, plan: Plan | None) -> None:
    from harness.reporting.render.terminal import print_table
    from harness.reporting.tables.trials import (
        build_running_table,
        build_time_table,
        build_trials_table,
    )
    from harness.store.formatting import get_distinguishing_settings

    trials = _describe_trials(records, store, plan)
    search_trials = _describe_running_search_trials(store, plan)
    if not (trials or search_trials):
        print(f"No trials in {store.root.uri}.")
        return
    if plan:
        settings = [trial["swept"] for trial in trials]
    else:
        settings = get_distinguishing_settings(
            records, [(r.variant, r.model, r.dataset) for r in records]
        )
    if trials:
        print_table(build_trials_table(f"Trials in {store.root.uri}", trials, settings))
    if times := build_time_table(records, settings):
        print_table(times)
    if running := build_running_table(trials + search_trials):
        print_table(running)


def _describe_running_search_trials(store: Store, plan: Plan | None) -> list[dict[str, Any]]:
    """Describe the running search trials, which are listed although they are not results."""
    from harness.reporting.tables.trials import describe_trial
    from harness.store.store import SEARCH_COLLECTION

    if plan:
        started = (attempt for search in plan.searches for attempt in search.journal.search_trials)
        ids = [attempt.trial for attempt in started if attempt.state == "running" and attempt.trial]
    else:
        ids = store.list_ids(SEARCH_COLLECTION)
    partial_records = (
        record
        for record in store.get_records(ids, SEARCH_COLLECTION).values()
        if record.state == "partial"
    )
    search_trials = (
        describe_trial(r.copy_with(variant=f"{r.variant} (try)"), store, False)
        for r in partial_records
    )
    return [description for description in search_trials if description["progress"]]
