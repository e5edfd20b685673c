"""The table of how the trials' time divides into phases."""

from dataclasses import replace
from itertools import compress

from harness.reporting.document import Column, Table, drop_empty_columns, make_number_column
from harness.store.record import Phase, Record, compute_mean_cost

_PHASE_HEADINGS = {
    Phase.STARTUP: "Start-up",
    Phase.COMPILATION: "Checks",
    Phase.DATA_WAIT: "Data",
    Phase.STEPS: "Steps",
    Phase.VALIDATION: "Validation",
    Phase.CHECKPOINTS: "Saving",
    Phase.TEST: "Test",
}
_NOTE = (
    "Means for one training. Checks include compilation, Data is the wait for batches, and Saving "
    "covers checkpoints and weights."
)
_UTILIZATION_NOTE = "MFU is the encoders' FLOPs as a percentage of the GPU's peak in bf16."


def has_phases(record: Record) -> bool:
    """Return whether `record` is of a training whose time was divided into phases."""
    return record.cost is not None and record.cost.pairs_per_second is not None


def build_phase_table(
    title: str, label_columns: list[Column], rows: list[list[Record]]
) -> Table | None:
    """Build a table with the mean times of those `rows` that trained, or None if none did."""
    trainings = [[record for record in row if has_phases(record)] for row in rows]
    if not any(trainings):
        return None
    label_columns = [replace(c, cells=[*compress(c.cells, trainings)]) for c in label_columns]
    trainings = [records for records in trainings if records]

    def build_column(heading: str, name: str, format_spec: str, scale: float = 1) -> Column:
        means = [compute_mean_cost(records, name) for records in trainings]
        return make_number_column(heading, [mean and scale * mean for mean in means], format_spec)

    utilization = drop_empty_columns([build_column("MFU (%)", "flop_utilization", ".1f", 100)])
    columns = [
        *label_columns,
        *(build_column(heading, phase, ".1f") for phase, heading in _PHASE_HEADINGS.items()),
        build_column("Pairs/s", "pairs_per_second", ",.1f"),
        *utilization,
    ]
    notes = [_NOTE, _UTILIZATION_NOTE] if utilization else [_NOTE]
    return Table(title, columns, notes, "phases")
