"""Rendering of comparisons as Markdown, in the format of the manual's performance page."""

from collections import Counter

from tabulate import tabulate

from harness.doctor.check import Check

from .compare import Comparison
from .timing import Timing


def convert_to_check(comparison: Comparison) -> Check:
    name = f"{comparison.work}, {comparison.precision}"
    if comparison.problem:
        remedy = "To keep trials off a GPU's fast path, pass `--set train.capture=false`."
        return Check(name, False, f"{comparison.problem.strip()}\n{remedy}")
    agreement = f"; the same {comparison.compared}" if comparison.compared else ""
    return Check(
        name,
        True,
        f"{_format_timing(comparison.fast)}, plain {_format_timing(comparison.plain)}{agreement}.",
    )


def sum_suite_hours(comparisons: list[Comparison], precision: str) -> dict[str, float]:
    hours: Counter[str] = Counter()
    for comparison in comparisons:
        if comparison.precision == precision:
            hours.update(comparison.suite_hours)
    return dict(sorted(hours.items()))


def render_page(
    comparisons: list[Comparison], hours: dict[str, float], precision: str, hardware: str
) -> str:
    headers = ["Work", "Precision", "Level", "Harness", "Plain", "Ratio", "First", "Checkpoint"]
    headers += ["Peak GiB", "Plain GiB", "Agree"]
    parts = [
        f"Measured on {hardware}.",
        _render_table([_format_row(comparison) for comparison in comparisons], headers, 3),
    ]
    if hours:
        rows = [[f"`{suite}`", f"{value:,.1f}"] for suite, value in hours.items()]
        parts.append(_render_table(rows, ["Suite", f"Hours of training in {precision}"], 1))
    return "\n\n".join(parts)


def _render_table(rows: list[list[str]], headers: list[str], text_column_count: int) -> str:
    alignments = ["left" if index < text_column_count else "right" for index in range(len(headers))]
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=alignments)


def _format_row(comparison: Comparison) -> list[str]:
    fast = comparison.fast
    reference = comparison.plain
    agreement = "yes" if comparison.compared else ""
    return [
        comparison.work,
        comparison.precision,
        (fast and fast.level) or "",
        _format_timing(fast),
        _format_timing(reference),
        f"{reference.seconds / fast.seconds:.1f}" if fast and reference else "",
        _format_seconds(fast.first_seconds if fast else None),
        _format_seconds(fast.checkpoint_seconds if fast else None),
        *(f"{timing.peak_bytes / 2**30:.1f}" if timing else "" for timing in (fast, reference)),
        "NO" if comparison.problem else agreement,
    ]


def _format_timing(timing: Timing | None) -> str:
    return _format_seconds(timing.seconds) if timing else "failed"


def _format_seconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
