"""The functions that take a suite: `harness.run`, `harness.plan` and `harness.report`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import InvalidInputError, format_list
from harness.utils.console import print_message

from .inputs import (
    DEFAULT_DATA_ROOT,
    DEFAULT_REPORTS,
    DEFAULT_STORE,
    Overrides,
    PathLike,
    SuiteSource,
    check_suite_only_options,
    format_assignments,
    format_command_line,
    open_existing_store,
    open_plan,
)
from .outputs import FailedTrialsError, PlanResult, ReportResult

if TYPE_CHECKING:
    from harness.planning.plan import Plan


def run(
    suite: SuiteSource,
    *,
    set: Overrides = None,
    store: PathLike = DEFAULT_STORE,
    reports: PathLike = DEFAULT_REPORTS,
    data_root: PathLike = DEFAULT_DATA_ROOT,
    address: str | None = None,
    wait_for_nodes: int = 0,
    debug: bool = False,
    only: str | Sequence[str] | None = None,
    restore_weights: bool = False,
    accept_old_code: bool = False,
) -> ReportResult:
    """Run the missing trials of `suite`, write its report, and return it.

    `suite` is a YAML file or a dict. The keyword arguments are the options of `harness run`, and
    `set` may be a dict such as `{"train.lr": 1e-4}`.

    Raise `InvalidInputError` for invalid input, and `FailedTrialsError` after writing the report
    if a trial failed. The same call retries failed trials and resumes interrupted ones.
    """
    from harness.sweep.ray.cluster import ClusterAddress, ClusterConnection
    from harness.sweep.run import run_plan

    if wait_for_nodes and not address:
        raise InvalidInputError("--wait-for-nodes waits for a cluster, so name one with --address.")
    if debug and address:
        raise InvalidInputError(
            "--debug runs without Ray, so it cannot be combined with --address."
        )
    variants = [only] if isinstance(only, str) else list(only or ())
    assignments = format_assignments(set)
    connection = ClusterConnection(ClusterAddress(address, wait_for_nodes)) if address else None
    with connection or nullcontext():
        suite_plan = open_plan(
            suite, assignments, store, data_root, accept_old_code, may_download=True
        )
        Path(reports).mkdir(parents=True, exist_ok=True)  # fail now, not after the sweep
        _get_report_directory(suite_plan, reports, assignments)
        suite_plan, causes = run_plan(suite_plan, connection, debug, variants, restore_weights)
    failures = _describe_failures(suite_plan.select_variants(variants), causes)
    result = _write_suite_report(suite_plan, suite, assignments, reports, data_root)
    if failures:
        raise FailedTrialsError(
            f"Some trials failed. The same call runs them again:{format_list(failures)}", result
        )
    return result


def plan(
    suite: SuiteSource,
    *,
    set: Overrides = None,
    store: PathLike = DEFAULT_STORE,
    data_root: PathLike = DEFAULT_DATA_ROOT,
    accept_old_code: bool = False,
) -> PlanResult:
    """Check `suite` and return its trials with their states. Nothing is trained or stored.

    `suite` is a YAML file or a dict. The keyword arguments are the options of `harness plan`.
    """
    suite_plan = open_plan(suite, format_assignments(set), store, data_root, accept_old_code)
    suite_plan.require_stored_results()
    for message in suite_plan.missing_data_messages:
        print_message(message)
    return PlanResult(suite_plan)


def report(
    suite: SuiteSource | None = None,
    *,
    set: Overrides = None,
    store: PathLike = DEFAULT_STORE,
    reports: PathLike = DEFAULT_REPORTS,
    data_root: PathLike = DEFAULT_DATA_ROOT,
    accept_old_code: bool = False,
) -> ReportResult:
    """Write the report of `suite` from stored results, and return it.

    `suite` is a YAML file, a dict, or None for the leaderboard of the whole store. The keyword
    arguments are the options of `harness report`.
    """
    result_store = open_existing_store(store)
    assignments = format_assignments(set)
    if suite is not None:
        suite_plan = open_plan(suite, assignments, store, data_root, accept_old_code)
        return _write_suite_report(suite_plan, suite, assignments, reports, data_root)
    from harness.fingerprint.code.reloading import unload_edited_code
    from harness.planning.outdated import find_outdated_trials
    from harness.reporting.leaderboard import build_leaderboard
    from harness.reporting.render.write import write_report

    check_suite_only_options(assignments, data_root, accept_old_code)
    unload_edited_code()
    records = result_store.list_records()
    content = build_leaderboard(result_store, records, find_outdated_trials(records, result_store))
    path = write_report(content, records, Path(reports, "leaderboard"), False)
    return ReportResult(content, records, path)


def _describe_failures(suite_plan: Plan, causes: dict[str, str]) -> list[str]:
    """Return a line for each unfinished trial and failed search of `suite_plan`.

    `causes` has the sweep's errors by trial id. One that the store lacks is also printed, because
    the report cannot show it.
    """
    from harness.store.store import LOG_FILE

    lines = []
    for record in (trial.record for trial in suite_plan.get_pending_trials()):
        if record.error:
            log = suite_plan.store.get_directory(record).get_path(LOG_FILE)
            label = f"{record.variant} on {record.dataset}, seed {record.seed}"
            lines.append(f"{label}: {record.error} Log: {log}")
        else:
            cause = causes.get(record.trial, "it was interrupted")
            lines.append(f"{record.trial} did not finish: {cause}")
            print_message(lines[-1])
    return lines + [
        f"The search for {search.row.variant} on {search.row.data.label} has no finalist."
        for search in suite_plan.searches
        if not search.get_finalists()
    ]


def _get_report_directory(suite_plan: Plan, reports: PathLike, assignments: list[str]) -> Path:
    """Return the report directory of `suite_plan`. Raise if writing would overwrite a user's files."""
    from harness.reporting.render.destination import choose_report_directory

    suite = suite_plan.expansion.suite
    return choose_report_directory(Path(reports), suite.name, assignments, suite.tables)


def _write_suite_report(
    suite_plan: Plan,
    suite: SuiteSource,
    assignments: list[str],
    reports: PathLike,
    data_root: PathLike,
) -> ReportResult:
    from harness.reporting.render.write import write_report
    from harness.reporting.suite_report import build_suite_report

    content = build_suite_report(suite_plan, format_command_line(suite, assignments, data_root))
    records = [trial.record for trial in suite_plan.get_labelled_trials()]
    directory = _get_report_directory(suite_plan, reports, assignments)
    return ReportResult(
        content, records, write_report(content, records, directory, bool(assignments))
    )
