"""The comparison of models with each other and with published figures, and of their costs."""

from statistics import median

import numpy as np

from harness.analysis.comparisons import Study
from harness.analysis.rows import RowResult, RowSet
from harness.reporting.document import (
    Cell,
    Column,
    Figure,
    Table,
    drop_empty_columns,
    make_number_column,
    make_text_column,
)
from harness.reporting.published import build_published_tables
from harness.reporting.tables.columns import build_label_columns
from harness.reporting.tables.phases import build_phase_table
from harness.reporting.tables.results import build_study_tables
from harness.store.record import InferenceCost, compute_mean_cost


def build_comparison_parts(study: Study) -> list[Table | Figure]:
    """Build the results, cost and published tables of a comparison."""
    row_set = study.row_set
    parts: list[Table | Figure] = [
        *build_study_tables(study, "comparison", "Comparison", build_label_columns(row_set)),
        *build_cost_tables(row_set),
    ]
    for test_set in row_set.test_sets:
        parts += build_published_tables(row_set.get_record(test_set), test_set)
    return parts


_TRAINING_NOTE = (
    "Means for one trial, validation and testing included. Without a GPU, memory is the whole "
    "process's."
)
_INFERENCE_NOTE = (
    "Parameters at test are those that encoding and scoring read. FLOPs count a multiplication "
    "and an addition as two, so halve them for multiply-accumulates. Embedding is the number of "
    "values stored per image. A query is one caption, encoded and ranked against the encoded gallery."
)


def build_cost_tables(row_set: RowSet) -> list[Table]:
    by_dataset: dict[tuple[str | None, str], str] = {}
    for test_set in row_set.test_sets:  # the protocol does not affect the cost
        record = row_set.get_record(test_set)
        by_dataset.setdefault((record.trained_on, record.dataset), test_set)
    inference = (_build_inference_table(row_set, test_set) for test_set in by_dataset.values())
    phases = (_build_phase_table(row_set, test_set) for test_set in by_dataset.values())
    return [_build_training_table(row_set), *filter(None, [*phases, *inference])]


def _build_phase_table(row_set: RowSet, test_set: str) -> Table | None:
    rows = [result.done if result else [] for result in row_set.get_results(test_set)]
    return build_phase_table(
        f"Seconds of training on {test_set}", build_label_columns(row_set), rows
    )


def _build_training_table(row_set: RowSet) -> Table:
    def build_column(test_set: str, name: str, key: str, unit: float, format_spec: str) -> Column:
        means = [
            compute_mean_cost(result.done, key) if result else None
            for result in row_set.get_results(test_set)
        ]
        values = [None if mean is None else mean / unit for mean in means]
        return make_number_column(name, values, format_spec, test_set)

    columns = build_label_columns(row_set)
    for test_set in row_set.test_sets:
        columns += [
            build_column(test_set, "Parameters (M)", "parameters", 1e6, ".3f"),
            build_column(test_set, "GPU-hours", "gpu_hours", 1, ".2f"),
            build_column(test_set, "Minutes", "seconds", 60, ".1f"),
            build_column(test_set, "Peak memory (GiB)", "peak_memory_bytes", 2**30, ".2f"),
        ]
    notes = [_TRAINING_NOTE]
    if any(result.first_record.members for row in row_set.rows for result in row.results.values()):
        notes.append("A further test of stored weights has its own minutes, and their GPU-hours.")
    return Table(f"Cost on {', '.join(row_set.test_sets)}", columns, notes, "cost")


def _summarize_inference(result: RowResult | None) -> InferenceCost | None:
    """Return the inference cost of `result`, with the median query time over seeds.

    Seeds differ only in their timings. Timings from other hardware than the first seed's are
    excluded.
    """
    measurements = (
        [record.inference for record in result.done if record.inference] if result else []
    )
    if not measurements:
        return None
    times = [
        inference.query_seconds
        for inference in measurements
        if inference.hardware == measurements[0].hardware
    ]
    return measurements[0].model_copy(update={"query_seconds": median(times)})


def _get_trained_parameter_count(result: RowResult | None) -> int | None:
    costs = [record.cost for record in result.done if record.cost] if result else []
    return next((c.trained_parameters for c in costs if c.trained_parameters is not None), None)


def _build_scaled_column(
    heading: tuple[str, str], values: list[float | None], unit: float
) -> Column:
    """Build a column of `values` divided by `unit`, with at least three significant digits.

    One table may contain both a tiny model and a large one.
    """

    def format_cell(value: float) -> Cell:
        decimals = max(0, 2 - int(np.floor(np.log10(value)))) if value else 0
        return Cell(f"{value:.{decimals}f}", value)

    cells = [Cell() if value is None else format_cell(value / unit) for value in values]
    return Column(f"{heading[0]} {heading[1].lower()}", cells, latex_headings=heading)


def _build_inference_table(row_set: RowSet, test_set: str) -> Table | None:
    results = row_set.get_results(test_set)
    rows = [_summarize_inference(result) for result in results]
    measured = [row for row in rows if row]
    if not measured:
        return None

    def get_values(name: str) -> list[float | None]:
        return [getattr(row, name) if row else None for row in rows]

    trained_counts: list[float | None] = [
        _get_trained_parameter_count(result) for result in results
    ]
    milliseconds = [
        None if seconds is None else 1000 * seconds for seconds in get_values("query_seconds")
    ]
    rerank_flops = [flops or None for flops in get_values("rerank_flops")]
    columns = [
        *build_label_columns(row_set),
        _build_scaled_column(("Parameters (M)", "Trained"), trained_counts, 1e6),
        _build_scaled_column(("Parameters (M)", "At test"), get_values("parameters"), 1e6),
        _build_scaled_column(("GFLOPs", "An image"), get_values("image_flops"), 1e9),
        _build_scaled_column(("GFLOPs", "A caption"), get_values("caption_flops"), 1e9),
        *drop_empty_columns([_build_scaled_column(("GFLOPs", "Re-ranking"), rerank_flops, 1e9)]),
        make_number_column("Embedding", get_values("image_embedding"), "d"),
        make_number_column("Query (ms)", milliseconds, ".2f"),
    ]
    token_counts = sorted({row.caption_tokens for row in measured})
    length = f"{token_counts[0]} to {token_counts[-1]}" if token_counts[1:] else token_counts[0]
    setup = (
        f"The caption has the median length, {length} tokens, and the gallery "
        f"{measured[0].gallery:,} images."
    )
    if len({row.hardware for row in measured}) == 1:
        setup += f" Timed on {measured[0].hardware}."
    else:
        columns += drop_empty_columns(
            [make_text_column("Timed on", [r.hardware if r else "" for r in rows])]
        )
    return Table(f"Cost of inference on {test_set}", columns, [_INFERENCE_NOTE, setup], "inference")
