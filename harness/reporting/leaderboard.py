"""The leaderboard: a store's results, ranked among those on the same test set."""

from collections import Counter

from harness.analysis.rows import (
    RowResult,
    SampleCache,
    copy_target_labels,
    format_test_set_title,
    get_main_metric,
    get_table_metrics,
)
from harness.planning.fixed_weights import drop_repeated_imports
from harness.stats.intervals import Difference, Hypotheses, VerdictRule, build_families
from harness.store.formatting import (
    format_settings,
    format_short_settings,
    get_distinguishing_settings,
)
from harness.store.record import Inputs, Record, have_conflict
from harness.store.store import Store

from .document import (
    Figure,
    Report,
    Table,
    drop_empty_columns,
    exclude_from_latex,
    make_number_column,
    make_text_column,
)
from .published import build_published_tables
from .sections.run_details import collect_run_details, collect_warnings
from .tables.columns import (
    MEAN_STD_NOTE,
    NumberFormat,
    build_metric_columns,
    build_notes_columns,
    build_reference_columns,
    build_seeds_column,
)
from .tables.verdicts import FIXED_WEIGHTS_NOTE
from .training_data import describe_training_data, list_origin_footnotes, summarize_training_data


def _drop_superseded(records: list[Record]) -> list[Record]:
    """Drop the unfinished records of seeds that have finished under another code version."""
    finished = {(r.settings, r.data, r.seed) for r in records if r.state == "done"}
    return [r for r in records if r.state == "done" or (r.settings, r.data, r.seed) not in finished]


def _get_row_key(record: Record) -> tuple[object, ...]:
    """Return the key of `record`'s row. An accepted result uses its latest accepted code."""
    version_key = (record.settings, record.code, record.pipeline)
    return (record.data, *(record.accepted[-1].key if record.accepted else version_key))


def _select_seeds(records: list[Record]) -> list[list[Record]]:
    """Split `records` into rows with equal inputs, and keep one result for each seed of a row."""
    rows: list[tuple[Inputs, dict[int, Record]]] = []
    for record in records:
        record_inputs = record.get_latest_inputs()
        row = next((row for row in rows if not have_conflict(row[0], record_inputs)), None)
        if row is None:
            rows.append(row := ({}, {}))
        inputs, by_seed = row
        inputs.update(record_inputs)
        by_seed[record.seed] = max(
            by_seed.get(record.seed, record), record, key=lambda r: r.precedence
        )
    return [list(by_seed.values()) for _, by_seed in rows]


def _drop_replaced_weights(records: list[Record]) -> list[Record]:
    """Drop the evaluations of weights that a later training of the same trial has replaced."""
    trainings: dict[tuple[object, ...], list[Record]] = {}
    for record in (record for record in records if record.weights):
        trainings.setdefault(_get_row_key(record), []).append(record)
    current_weights = {
        r.weights for group in trainings.values() for row in _select_seeds(group) for r in row
    }
    replaced_ids = {
        record.trial
        for record in records
        if record.weights and record.weights not in current_weights
    }
    return [record for record in records if replaced_ids.isdisjoint(record.members)]


def find_latest_measured(rows: list[RowResult]) -> Record:
    """Return the latest measured record, which determines a board's title and metric.

    Imported records come last, because they have no suite.
    """
    records = (record for result in rows for record in result.done)
    return max(records, key=lambda record: (record.kind != "imported", record.finished))


def group_into_boards(records: list[Record]) -> list[list[RowResult]]:
    """Group `records` into boards, each with the rows that have results on one test set."""
    image_digests: dict[str, set[str]] = {}
    for target in (record.target for record in records):
        if target.images:
            image_digests.setdefault(target.annotations, set()).add(target.images)
    by_test_set: dict[tuple[str, ...], dict[tuple[object, ...], list[Record]]] = {}
    records = _drop_replaced_weights(records)
    stored_ids = {record.trial for record in records}
    for record in sorted(
        _drop_superseded([record for record in records if record.retest_of not in stored_ids]),
        key=lambda r: (r.kind == "imported", r.dataset, r.seed, r.trial),
    ):
        target = record.target
        # Scores imported without the images join the board of their annotations, if there is just one.
        candidates = image_digests.get(target.annotations, set())
        images = target.images or (next(iter(candidates)) if len(candidates) == 1 else "")
        board = by_test_set.setdefault(
            (target.annotations, images, target.split, target.protocol), {}
        )
        board.setdefault(_get_row_key(record), []).append(record)
    all_boards = []
    for board in by_test_set.values():
        rows = [RowResult(seeds) for group in board.values() for seeds in _select_seeds(group)]
        if finished := [row for row in rows if row.done]:
            template = find_latest_measured(finished)
            all_boards.append(
                [RowResult(copy_target_labels(row.planned, template)) for row in finished]
            )
    return all_boards


def make_row_names(records: list[Record]) -> list[str]:
    """Return a name for each of `records`, with distinguishing details where variants coincide."""
    names = [record.variant for record in records]
    models = [(record.variant, record.model) for record in records]
    qualifiers = [
        [record.model for record in records],
        [
            format_short_settings(settings)
            for settings in get_distinguishing_settings(records, models)
        ],
        ["ensemble" if record.kind == "ensemble" else "" for record in records],
        [f"on {describe_training_data(record)}" for record in records],
        [f"code {record.version}" for record in records],
        [record.trial[:7] + record.trial.removeprefix(record.base_id) for record in records],
    ]
    details: list[tuple[str, ...]] = [()] * len(records)
    for texts in qualifiers:
        keys = list(zip(names, details, strict=True))
        distinct_counts = Counter(key for key, _ in set(zip(keys, texts, strict=True)))
        details = [
            (*detail, text) if text and distinct_counts[name, detail] > 1 else detail
            for (name, detail), text in zip(keys, texts, strict=True)
        ]
    return [
        f"{name} ({', '.join(detail)})" if detail else name
        for name, detail in zip(names, details, strict=True)
    ]


MAX_GROUPED_ROWS = 30
_SOURCES = {"imported": "imported", "ensemble": "measured, ensemble"}
_GROUPS_NOTE = (
    "Rows with the same group number do not differ significantly from that group's first row "
    "(simultaneous 95% intervals for all pairs, over seeds and test identities). Only the first "
    f"{MAX_GROUPED_ROWS} rows are grouped, and ? marks a row that has too few seeds to test. A row with a "
    "leak, or that lost seeds, has no rank."
)


def build_leaderboard(store: Store, records: list[Record], outdated: set[str]) -> Report:
    """Build the leaderboard of `records`. `outdated` has the ids of trials from older code."""
    all_boards = group_into_boards(drop_repeated_imports(records, store))
    samples = SampleCache(store)
    parts: list[Table | Figure] = []
    for rows in all_boards:
        title = format_test_set_title(find_latest_measured(rows).copy_with(trained_on=None))
        rows.sort(
            key=lambda result: (
                not result.is_rankable,
                -(result.main_score or 0),
                result.first_record.trial,
            )
        )
        parts.append(_build_board_table(rows, title, _assign_groups(rows, samples), outdated))
        parts += build_published_tables(rows[0].first_record.copy_with(trained_on=None), title)
    # A trial that belongs to no row, such as a failed typo, does not make the report incomplete.
    row_trial_ids = {
        record.trial for rows in all_boards for result in rows for record in result.planned
    }
    warning_records = [
        record for record in records if record.trial in row_trial_ids or record.damaged
    ]
    detail_records = [
        record for record in records if record.trial in row_trial_ids or record.state == "failed"
    ]
    return Report(
        "Leaderboard",
        collect_warnings(warning_records),
        parts,
        collect_run_details(detail_records),
        "harness report",
    )


def _assign_groups(rows: list[RowResult], samples: SampleCache) -> list[str]:
    """Label each of the ranked `rows` with a group number.

    A row joins the first group from whose leader it does not differ significantly.
    """
    metric_name = get_main_metric(rows[0].first_record.target)
    grouped = [
        samples.get_sample(result, metric_name)
        for result in rows[:MAX_GROUPED_ROWS]
        if result.is_rankable
    ]
    labels = ["?"] * len(grouped) + [""] * (len(rows) - len(grouped))
    ungrouped = {
        index: row
        for index, row in enumerate(grouped)
        if row and (row.is_fixed or row.seed_count > 1)
    }
    comparable = list(ungrouped.values())
    contrasts = [[(1.0, row), (-1.0, comparable[0])] for row in comparable[1:]]
    (family,) = build_families(
        [Hypotheses(comparable, contrasts, is_all_pairs=True)], VerdictRule()
    )
    group_number = 0
    while ungrouped:
        group_number += 1
        index = min(ungrouped)
        leader = ungrouped.pop(index)
        labels[index] = str(group_number)
        for index, row in list(ungrouped.items()):
            difference = Difference([(1, leader), (-1, row)], family)
            if not difference.is_significant:
                labels[index] = str(group_number) if difference.is_testable else "?"
                del ungrouped[index]
    return labels


def _describe_source(result: RowResult, outdated: set[str]) -> str:
    source = _SOURCES.get(result.first_record.kind, "measured")
    if result.first_record.trial in outdated:
        return f"{source}, older code"
    if any(acceptance.by_user for record in result.done for acceptance in record.accepted):
        return f"{source}, accepted from older code"
    return source


def _build_board_table(
    rows: list[RowResult], title: str, groups: list[str], outdated: set[str]
) -> Table:
    records = [result.first_record for result in rows]
    target = records[0].target
    ranks = [rank if result.is_rankable else None for rank, result in enumerate(rows, 1)]
    models = [record.model for record in records]
    details = [
        make_text_column("Model", models),
        make_text_column(
            "Settings",
            [
                format_settings(settings)
                for settings in get_distinguishing_settings(records, models)
            ],
        ),
        make_text_column("First trial", [record.trial for record in records]),
    ]
    columns = [
        make_number_column("Rank", ranks, "d"),
        make_text_column("Group", groups),
        make_text_column("Method", make_row_names(records)),
        *build_metric_columns(rows, get_table_metrics(target), "", NumberFormat()),
        *build_reference_columns([*rows], records[0], ""),
        *build_notes_columns([*rows], ""),
        build_seeds_column([*rows], ""),
        make_text_column("Trained on", summarize_training_data(records)),
        make_text_column("Source", [_describe_source(result, outdated) for result in rows]),
        *exclude_from_latex(details),
    ]
    heading = f"{title}, fingerprint {target.annotations[:8]}, by {get_main_metric(target)}"
    notes = [MEAN_STD_NOTE, _GROUPS_NOTE]
    if any(result.has_fixed_weights for result in rows):
        notes.append(FIXED_WEIGHTS_NOTE)
    return Table(
        heading,
        drop_empty_columns(columns),
        notes,
        "board",
        notes + list_origin_footnotes(records[:1]),
    )
