"""The columns that several kinds of table share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from harness.analysis.rows import (
    MATCH_NOTES,
    RowResult,
    RowSet,
    get_main_metric,
    get_setting_titles,
)
from harness.data.dataset import get_degradation_settings
from harness.reporting.document import (
    Cell,
    Column,
    drop_empty_columns,
    exclude_from_latex,
    make_number_column,
    make_setting_column,
    make_text_column,
)
from harness.reporting.published import PublishedResult, find_published_counterpart
from harness.store.record import (
    COLLAPSED_NOTE,
    NO_GRADIENT_NOTE,
    PINNED_NOTE,
    TRUNCATED_CAPTIONS_NOTE,
    Record,
    get_metric,
)

from .verdicts import FIXED_WEIGHTS_FLAG

_COLLAPSED_FLAG = COLLAPSED_NOTE.partition(":")[0]
_SHARED_PRETRAINING_FLAG = "one pretraining run"
_AUTHOR_FLAGS = {*MATCH_NOTES.values(), PINNED_NOTE, NO_GRADIENT_NOTE}
_FLAG_DEFINITIONS = {
    _COLLAPSED_FLAG: "Collapsed: with these seeds, the model came to give nearly the same score to "
    "all pairs. They are included in the mean.",
    _SHARED_PRETRAINING_FLAG: "One pretraining run: all seeds of the row start from the same "
    "weights, so its standard deviation and intervals leave out pretraining noise.",
}


def list_leak_flags(records: list[Record]) -> list[str]:
    """Return the flags for test data that leaked into `records`, or that could not be checked."""
    leaked_count = max((record.leaked for record in records), default=0)
    flags = (
        [f"leak: trained or chosen on {leaked_count:,} of the test images or their identities"]
        if leaked_count
        else []
    )
    unchecked = dict.fromkeys(name for record in records for name in record.unchecked)
    return flags + [f"leak status unknown: no image hashes of {name}" for name in unchecked]


RowEntry = RowResult | PublishedResult | None
"""A row's measured or published result on one test set."""

MEAN_STD_NOTE = (
    "Mean ± sample standard deviation over seeds, in percent; t2i is text to image. "
    "The best is in bold."
)
_DIRECTION_TITLES = {"t2i": "Text to image", "i2t": "Image to text"}


@dataclass(frozen=True)
class NumberFormat:
    decimals: int = 2
    has_std: bool = True


def select_measured(entries: Sequence[RowEntry]) -> list[RowResult | None]:
    """Return `entries` with None for each that is not a measured result."""
    return [entry if isinstance(entry, RowResult) else None for entry in entries]


def _format_metric_cell(entry: RowEntry, name: str, style: NumberFormat) -> Cell:
    format_spec = f".{style.decimals}f"
    if isinstance(entry, PublishedResult):
        value = entry.metrics.get(name)
        return Cell() if value is None else Cell(format(value, format_spec), value)
    if entry is None or entry.is_ambiguous:
        return Cell()
    if name not in entry.mean:
        return Cell("failed" if any(r.state == "failed" for r in entry.planned) else "missing")
    text = format(entry.mean[name], format_spec)
    if style.has_std and (std := entry.compute_std(name)) is not None:
        text += f" ± {std:{format_spec}}"
    return Cell(text, entry.mean[name])


def _highlight_best(cells: list[Cell], entries: Sequence[RowEntry], decimals: int) -> list[Cell]:
    """Highlight the best cells within each group of rows with the same training degradation.

    Rows with different noise rates are not ranked against each other.
    """
    groups: dict[str, list[int]] = {}
    for index, result in enumerate(select_measured(entries)):
        swept = result.row.swept_values if result and result.row else {}
        groups.setdefault(repr(get_degradation_settings(swept)), []).append(index)
    ranked: dict[int, Cell] = {}
    for indices in groups.values():
        group_cells = _highlight_group(
            [cells[i] for i in indices], [entries[i] for i in indices], decimals
        )
        ranked.update(zip(indices, group_cells, strict=True))
    return [ranked[index] for index in range(len(cells))]


def _highlight_group(cells: list[Cell], entries: Sequence[RowEntry], decimals: int) -> list[Cell]:
    """Make the best cell bold and, among three or more, underline the second best.

    Values are rounded to `decimals` first, so that cells that print alike are highlighted alike.
    """
    values = [
        None
        if cell.value is None or (result and not result.is_rankable)
        else round(cell.value, decimals)
        for cell, result in zip(cells, select_measured(entries), strict=True)
    ]
    value_count = sum(cell.value is not None for cell in cells)
    distinct_values = sorted({value for value in values if value is not None}, reverse=True)
    best = distinct_values[:1] if value_count > 1 else []
    second = distinct_values[1:2] if value_count > 2 else []
    return [
        replace(cell, is_bold=value in best, is_underlined=value in second)
        for cell, value in zip(cells, values, strict=True)
    ]


def _get_latex_headings(name: str, metric_names: list[str]) -> tuple[str, ...]:
    """Return the LaTeX headings of the metric `name`, with its direction if both are shown."""
    direction, _, short_name = name.rpartition(" ")
    if direction and any(metric_name.startswith("i2t") for metric_name in metric_names):
        return _DIRECTION_TITLES[direction], short_name
    return (short_name,)


def build_metric_columns(
    entries: Sequence[RowEntry], metric_names: list[str], group: str, style: NumberFormat
) -> list[Column]:
    return [
        Column(
            name,
            _highlight_best(
                [_format_metric_cell(entry, name, style) for entry in entries],
                entries,
                style.decimals,
            ),
            group,
            _get_latex_headings(name, metric_names),
            is_metric=True,
        )
        for name in metric_names
    ]


def build_seeds_column(rows: list[RowResult | None], group: str) -> Column:
    counts = [len(result.done) if result and result.done else None for result in rows]
    return make_number_column("Seeds", counts, "d", group)


def build_reference_columns(
    rows: list[RowResult | None], record: Record, group: str
) -> list[Column]:
    """Build the columns of the first stage, the best test epoch and the published result."""
    main_metric = get_main_metric(record.target)

    def build_mean_column(key: str, title: str) -> Column:
        row_scores = [
            [get_metric(r.metrics[key], main_metric) for r in done if key in r.metrics]
            for done in (result.done if result else [] for result in rows)
        ]
        means = [mean(scores) if scores else None for scores in row_scores]
        return make_number_column(f"{main_metric}, {title}", means, ".2f", group)

    entries = [
        find_published_counterpart(result.first_record) if result else None for result in rows
    ]
    published_scores = [entry.metrics.get(main_metric) if entry else None for entry in entries]
    deltas = [
        result.main_score - score
        if result and result.main_score is not None and score is not None
        else None
        for result, score in zip(rows, published_scores, strict=True)
    ]
    published_columns = [
        make_number_column(f"Published {main_metric}", published_scores, ".2f", group),
        make_number_column("Measured minus published", deltas, "+.2f", group),
    ]
    first_stage = exclude_from_latex([build_mean_column("first_stage", "first stage")])
    optimistic = build_mean_column("best_test_epoch", "best test epoch (optimistic)")
    return drop_empty_columns([*first_stage, optimistic]) + (
        exclude_from_latex(published_columns) if any(entries) else []
    )


def list_row_flags(result: RowResult | None) -> list[str]:
    """Return short notes on `result`.

    Notes about the data are omitted: they apply to every row, and are listed below the table.
    """
    if result is None:
        return []
    notes = (note.partition(":")[0] for record in result.done for note in record.notes)
    labels = [
        *dict.fromkeys(note for note in notes if not note.startswith(TRUNCATED_CAPTIONS_NOTE))
    ]
    if seeds := sorted(record.seed for record in result.done if COLLAPSED_NOTE in record.notes):
        seed_list = ", ".join(map(str, seeds))
        labels[labels.index(_COLLAPSED_FLAG)] += f" (seed{'s' * (len(seeds) > 1)} {seed_list})"
    if result.shares_pretraining:
        labels.append(_SHARED_PRETRAINING_FLAG)
    if result.done and result.has_fixed_weights:
        labels.append(FIXED_WEIGHTS_FLAG)
    if result.done and not result.is_complete:
        labels.append(f"only {len(result.done)} of {len(result.planned)} seeds")
    return list_leak_flags(result.done) + labels


def list_paper_flags(result: RowResult | None) -> list[str]:
    """Return the flags of `result` that a reader of a paper needs.

    Those about code versions, the store and the loading of weights are only for its authors.
    """
    loading_flags = {
        note.partition(":")[0]
        for record in (result.done if result else [])
        for note in record.loading_notes
    }
    return [
        flag
        for flag in list_row_flags(result)
        if flag not in _AUTHOR_FLAGS | loading_flags and "starting weights" not in flag
    ]


def define_row_flags(rows: Iterable[RowResult | None]) -> list[str]:
    """Return the definition of each flag of `rows` that needs one."""
    flags = [flag for result in rows for flag in list_row_flags(result)]
    return [
        definition
        for name, definition in _FLAG_DEFINITIONS.items()
        if any(flag.startswith(name) for flag in flags)
    ]


def build_notes_columns(rows: list[RowResult | None], group: str) -> list[Column]:
    return drop_empty_columns(
        [make_text_column("Notes", ["; ".join(list_row_flags(result)) for result in rows], group)]
    )


def build_label_columns(row_set: RowSet) -> list[Column]:
    """Build the columns of the rows' names and of the swept settings."""
    keys = dict.fromkeys(key for row in row_set.rows for key in row.definition.swept_values)
    configs = [row.definition.flat_values for row in row_set.rows]
    titles = get_setting_titles(row_set.rows) if keys else {}
    return [
        make_text_column("Method", [row.name for row in row_set.rows]),
        *(
            make_setting_column(k, [config.get(k, "") for config in configs], titles.get(k))
            for k in keys
        ),
    ]
