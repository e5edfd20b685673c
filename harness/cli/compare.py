from pathlib import Path
from typing import Annotated

import typer

from . import options as o

RowName = Annotated[str, typer.Argument(help="A row's name, or a trial's id or a prefix of it.")]


def compare(
    a: RowName,
    b: RowName,
    suite: Annotated[
        Path | None, typer.Option(help="Take the rows from this suite, not from the leaderboard.")
    ] = None,
    assignments: o.Assignments = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    data_root: o.DataRoot = o.DEFAULT_DATA_ROOT,
    accept_old: o.AcceptOld = False,
    as_json: o.Json = False,
) -> None:
    """Show how two rows or trials differ in settings, code and results, as B minus A."""
    from harness.reporting.render.terminal import print_lines, print_report
    from harness.reporting.row_diff import RowDiff, find_rows

    result_store = o.open_existing_store(store)
    plan = o.open_plan(suite, assignments, store, data_root, accept_old) if suite else None
    if plan is None:
        o.check_suite_only_options(assignments, data_root, accept_old)
    first, second = find_rows([a, b], result_store, plan)
    row_diff = RowDiff(first, second, result_store, plan)
    if as_json:
        o.print_json(row_diff.to_json())
        return
    code_summary, diff = row_diff.diff_code()
    settings_lines = [] if row_diff.diff_settings() else ["The settings are the same."]
    print_lines([*settings_lines, code_summary, *diff, ""])
    print_report(row_diff.build_report())
