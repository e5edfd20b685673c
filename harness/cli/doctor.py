from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.errors import InvalidInputError
from harness.utils.console import print_message

from . import options as o

if TYPE_CHECKING:
    from harness.doctor.check import Check
    from harness.model.benchmark import Benchmark


def doctor(
    speed: Annotated[
        bool,
        typer.Option(
            "--speed",
            help="Also time each model against a reference implementation, and check that they agree.",
        ),
    ] = False,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", help="With --speed: benchmark only this model. Repeatable."),
    ] = None,
    store: o.StoreLocation = o.DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Check whether this machine can run a sweep, and print a remedy for each failure."""
    from harness.doctor.checklists import run_all_checks
    from harness.store.directory import Directory

    if models and not speed:
        raise InvalidInputError("--model chooses what --speed times, so give both.")
    if speed:
        from harness.doctor.speed.compare import load_benchmarks

        selected = load_benchmarks(models or [])
    # With --speed, standard output contains only the Markdown page.
    print_status = print_message if as_json or speed else print
    checks = []
    speed_data: dict[str, Any] = {}
    for check in run_all_checks(Directory.from_location(store)):
        checks.append(check)
        print_status(_format_check(check))
    if speed and all(check.ok for check in checks if check.name in ("driver", "training")):
        page, speed_data = _run_speed_benchmarks(selected, checks, has_all_models=not models)
        if not as_json:
            print(page)
    failed = [check.name for check in checks if not check.ok]
    if as_json:
        check_data = [{"name": c.name, "ok": c.ok, "detail": c.detail} for c in checks]
        o.print_json({"ok": not failed, "checks": check_data} | speed_data)
    print_status(f"Not ready: {'; '.join(failed)}." if failed else "This machine can run a sweep.")
    if failed:
        raise typer.Exit(1)


def _format_check(check: Check) -> str:
    pass_label = "note" if check.is_warning else "ok"
    return f"{pass_label if check.ok else 'FAIL':4}  {check.name:13}  {check.detail}"


def _run_speed_benchmarks(
    selected: list[Benchmark], checks: list[Check], has_all_models: bool
) -> tuple[str, dict[str, Any]]:
    """Run the benchmarks, and return the Markdown page and the JSON data.

    Each comparison's outcome is appended to `checks`.
    """
    from harness.doctor.speed import compare, markdown

    gpu, setup = compare.describe_hardware()
    results = []
    for benchmark in selected:
        for comparison in compare.iter_comparisons(benchmark, gpu):
            results.append(comparison)
            checks.append(markdown.convert_to_check(comparison))
            print_message(_format_check(checks[-1]))
    precision = compare.get_precisions(gpu)[-1]
    # A suite has several models, so a subset of them would underestimate its hours.
    hours = markdown.sum_suite_hours(results, precision) if has_all_models else {}
    speed_data = {
        "setup": setup,
        "speed": [asdict(result) for result in results],
        "suite_hours": hours,
    }
    return markdown.render_page(results, hours, precision, setup), speed_data
