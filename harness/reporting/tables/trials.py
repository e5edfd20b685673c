"""Formatting of trials for the `plan` and `results` commands."""

from typing import Any

from harness.reporting.document import (
    Table,
    drop_empty_columns,
    make_number_column,
    make_text_column,
)
from harness.reporting.tables.phases import build_phase_table, has_phases
from harness.store.formatting import format_settings, format_short_settings, shorten_paths_in_text
from harness.store.locks import is_locked
from harness.store.record import Record, get_metric
from harness.store.status import Status
from harness.store.store import LOG_FILE, Store


def describe_trial(record: Record, store: Store, is_outdated: bool) -> dict[str, Any]:
    """Return the JSON description of `record`, with its progress and log path."""
    directory = store.get_directory(record)
    is_partial = record.state == "partial"
    is_running = is_partial and is_locked(directory)
    status = Status.read(directory) if is_running else None
    return record.model_dump(mode="json", exclude={"format", "loading_notes"}) | {
        "running": is_running,
        "progress": status.model_dump(mode="json") if status else None,
        "epochs_done": len(store.load_curve(record)) if is_partial else None,
        "log": None
        if record.state == "new" or record.kind == "imported"
        else directory.get_path(LOG_FILE),
        "outdated": is_outdated,
        "accepted": not is_outdated and any(acceptance.by_user for acceptance in record.accepted),
    }


def _format_state(trial: dict[str, Any]) -> str:
    if trial["state"] == "partial":
        label = "running" if trial["running"] else "partial"
        return f"{label}, {trial['epochs_done']}/{trial['config'].get('train.epochs')} epochs"
    if trial["damaged"]:
        return "damaged"
    if trial["outdated"] or trial.get("older"):
        return f"{trial['state']}, older code" if trial["outdated"] else "has older result"
    return "done, accepted" if trial["accepted"] else trial["state"]


def build_running_table(trials: list[dict[str, Any]]) -> Table | None:
    running = [trial for trial in trials if trial["progress"]]
    if not running:
        return None
    statuses = [Status.model_validate(trial["progress"]) for trial in running]
    texts = [status.format_columns() for status in statuses]
    swept = [t.get("swept") or s.swept for t, s in zip(running, statuses, strict=True)]
    columns = [
        *(
            make_text_column(k.title(), [t[k] for t in running])
            for k in ("trial", "variant", "dataset")
        ),
        make_text_column("Swept", [format_short_settings(values) for values in swept]),
        make_number_column("Seed", [trial["seed"] for trial in running], "d"),
        *(make_text_column(heading, [values[heading] for values in texts]) for heading in texts[0]),
    ]
    return Table("Running", drop_empty_columns(columns))


def build_time_table(records: list[Record], settings: list[dict[str, Any]]) -> Table | None:
    """Build the table of phases, with a row for the `records` that differ only in their seeds."""
    rows: dict[tuple[str, ...], list[Record]] = {}
    for record, values in zip(records, settings, strict=True):
        if has_phases(record):
            swept = shorten_paths_in_text(format_settings(values))
            rows.setdefault((record.variant, record.model, record.dataset, swept), []).append(
                record
            )
    label_columns = [
        make_text_column(heading, [labels[index] for labels in rows])
        for index, heading in enumerate(("Variant", "Model", "Dataset", "Swept"))
    ]
    return build_phase_table(
        "Seconds of training", drop_empty_columns(label_columns), [*rows.values()]
    )


def build_trials_table(
    title: str, trials: list[dict[str, Any]], settings: list[dict[str, Any]]
) -> Table:
    """Build the table of `trials`. `settings` distinguishes the trials of one variant."""

    def get_test_scores(name: str) -> list[float | None]:
        return [
            get_metric(t["metrics"]["test"], name) if "test" in t["metrics"] else None
            for t in trials
        ]

    def format_notes(trial: dict[str, Any]) -> str:
        kind = [] if trial["kind"] == "trained" else [trial["kind"]]
        target = [
            v
            for v in (trial["target"]["origin"], trial["target"]["protocol"])
            if v not in ("real", "full")
        ]
        leak = ["leak"] if trial["leaked"] else []
        return "; ".join(kind + target + leak + [note.partition(":")[0] for note in trial["notes"]])

    columns = [
        *(
            make_text_column(key.title(), [t[key] for t in trials])
            for key in ("trial", "variant", "model", "dataset")
        ),
        make_text_column(
            "Swept", [shorten_paths_in_text(format_settings(values)) for values in settings]
        ),
        make_number_column("Seed", [trial["seed"] for trial in trials], "d"),
        make_text_column("State", [_format_state(trial) for trial in trials]),
        *(
            make_number_column(name, get_test_scores(name), ".2f")
            for name in ("t2i R@1", "t2i mAP", "rSum")
        ),
        make_text_column("Notes", [format_notes(trial) for trial in trials]),
    ]
    failures = [
        f"{t['trial']} failed: {t['error']} Log: {t['log']}"
        for t in trials
        if t["state"] == "failed"
    ]
    return Table(title, drop_empty_columns(columns), failures)
