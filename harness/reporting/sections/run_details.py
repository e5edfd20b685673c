"""A report's warnings and run details: data, epoch selection, and failed or missing trials."""

from collections import Counter
from collections.abc import Iterable, Iterator

from harness.analysis.rows import format_test_set_title
from harness.reporting.training_data import format_fingerprint
from harness.store.record import Record, get_wait_fraction
from harness.utils.console import format_count

_MAX_LINES = 50
_MAX_LISTED_SEEDS = 20
_ORIGIN_WARNINGS = {
    "generated": "Generated data ({}): synthetic people. These numbers show that the code runs "
    "and learns. They say nothing about any real benchmark.",
    "grid features": "Grid features ({}): extracted by a plain CNN. These numbers cannot be "
    "compared with results on bottom-up features.",
}


def _deduplicate(lines: Iterable[str]) -> list[str]:
    """Return the distinct `lines`, truncated to `_MAX_LINES`."""
    unique_lines = list(dict.fromkeys(lines))
    if len(unique_lines) > _MAX_LINES:
        return [*unique_lines[:_MAX_LINES], f"And {len(unique_lines) - _MAX_LINES:,} more."]
    return unique_lines


def _describe_trial(record: Record) -> str:
    return (
        f"{record.variant} on {format_test_set_title(record)}, seed {record.seed} ({record.trial})"
    )


def _iter_notes(records: list[Record]) -> Iterator[str]:
    """Yield the notes of `records`. A note that all rows of a dataset share appears once."""
    rows: dict[str, set[str]] = {}
    variants_by_note: dict[tuple[str, str], dict[str, None]] = {}
    for record in records:
        rows.setdefault(record.dataset, set()).add(record.variant)
        for note in record.notes:
            variants_by_note.setdefault((record.dataset, note), {})[record.variant] = None
    for (dataset, note), variants in variants_by_note.items():
        subject = "Every row" if 1 < len(variants) == len(rows[dataset]) else ", ".join(variants)
        yield f"{subject} on {dataset}: {note}."


def collect_warnings(records: list[Record]) -> list[str]:
    """Return the warnings about generated data, leaks, and damaged or unfinished `records`."""
    messages = [
        text.format(", ".join(names))
        for origin, text in _ORIGIN_WARNINGS.items()
        if (names := _deduplicate(r.dataset for r in records if r.target.origin == origin))
    ]
    if leaking := _deduplicate(
        f"{r.variant} on {format_test_set_title(r)}" for r in records if r.leaked
    ):
        messages.append(
            f"Leak: the weights of {'; '.join(leaking)} were trained or chosen on test images, "
            "or on other images of the test identities. "
            "Such rows are not ranked, and get no verdict."
        )
    if damaged := _deduplicate(record.trial for record in records if record.damaged):
        messages.append(f"Damaged: {', '.join(damaged)}.")
    if unfinished_count := sum(record.state != "done" for record in records):
        messages.append(
            f"Incomplete: {unfinished_count:,} of {format_count(len(records), 'trial')} failed or have not finished."
        )
    return messages


def _format_seeds(records: list[Record]) -> str:
    seeds = sorted({record.seed for record in records})
    text = ", ".join(map(str, seeds[:_MAX_LISTED_SEEDS])) or "none"
    return f"{text} and more" if len(seeds) > _MAX_LISTED_SEEDS else text


def _describe_test_data(record: Record) -> str:
    target = record.target
    size = "of the official size, " if target.benchmark else ""
    fingerprint = f"{target.annotations[:8]}-{(target.images or 'unknown')[:8]}"
    return (
        f"{format_test_set_title(record)}: {target.split} split, {size}fingerprint {fingerprint}."
    )


def _describe_environment(records: list[Record]) -> list[str]:
    """Return one line with every value that each environment entry has among `records`."""
    values_by_name: dict[str, dict[str, None]] = {}
    for record in records:
        for name, value in record.environment.items():
            values_by_name.setdefault(name, {})[value] = None
    entries = [f"{name} {' or '.join(values)}" for name, values in values_by_name.items()]
    return [f"Ran with {', '.join(entries)}."] if entries else []


def collect_run_details(records: list[Record]) -> dict[str, list[str]]:
    """Return the lines that describe what was run, by section heading."""
    done = [record for record in records if record.state == "done"]
    measured = [record for record in done if record.kind != "imported"]
    sections = {
        "What was run": [
            f"{format_count(len(done), 'finished trial')}; seeds {_format_seeds(measured)}. "
            "Every trial's settings and metrics are in trials.csv.",
            *_deduplicate(f"{r.model}: code version {r.version}." for r in measured),
            *_describe_environment(measured),
        ],
        "Data": [
            *_deduplicate(map(_describe_test_data, done)),
            *_deduplicate(
                f"{split.dataset}: train split, {format_count(split.pairs, 'pair')}, "
                f"fingerprint {format_fingerprint(split)}."
                for r in done
                for split in r.training_splits
                if split.images
            ),
            *_deduplicate(f"{name}: commit {c}." for r in done for name, c in r.revisions.items()),
        ],
        "Waited for data": _deduplicate(
            f"{_describe_trial(r)}: {fraction:.0%} of its time. "
            "More resources.cpus, or a faster disk, would shorten it."
            for r in done
            if r.cost
            and (fraction := get_wait_fraction(r.cost.data_wait_seconds or 0, r.cost.seconds))
        ),
        "How epochs were chosen": [
            f"{format_count(count, 'trial')}: {rule}."
            for rule, count in sorted(Counter(r.selection for r in done).items())
        ],
        "Notes": _deduplicate(_iter_notes(done)),
        "Trained again": _deduplicate(
            f"{_describe_trial(r)} replaces {r.supersedes}, whose weights were lost and were not reproduced."
            for r in done
            if r.supersedes
        ),
        "Failed": _deduplicate(
            f"{_describe_trial(r)}: {r.error}" for r in records if r.state == "failed"
        ),
        "Missing": _deduplicate(
            f"{_describe_trial(r)}: {r.state}" for r in records if r.state in ("new", "partial")
        ),
    }
    return {heading: lines for heading, lines in sections.items() if lines}
