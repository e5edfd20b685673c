"""Rows that refer to stored results: pinned trials and imported scores."""

from collections import Counter

from harness.errors import InvalidInputError, format_list, suggest_name
from harness.store.formatting import format_setting_value, shorten_config_paths
from harness.store.record import PINNED_NOTE, Record, Target, have_conflict
from harness.suite.expand import Expansion
from harness.suite.rows import StoredRow
from harness.suite.schema import Variant

from .fixed_weights import drop_repeated_imports
from .pinning import DataUsage
from .trials import Trial, TrialFactory

LabelledTarget = tuple[str, Target]
"""A test set, with the suite's label for it."""
_PLACEHOLDER_FIELDS = ("kind", "variant", "model", "dataset", "trained_on", "target")


def plan_stored_rows(
    expansion: Expansion, factory: TrialFactory, planned: list[Trial]
) -> list[Trial]:
    """Return the trials of the suite's variants that refer to stored results."""
    variants = {name: v for name, v in expansion.suite.variants.items() if v.is_stored}
    if not variants:
        return []
    columns = [(t.record.dataset, t.record.target) for t in planned if t.record.target.annotations]
    for choice in expansion.stored_result_datasets:
        for protocol in choice.protocols:
            pin = factory.pinner.pin_dataset(
                expansion.get_test_dataset(choice), choice.root, DataUsage(protocol=protocol)
            )
            columns += [(choice.label, pin.target)] if pin.data else []
    trials = []
    columns = list(dict.fromkeys(columns))
    for name, variant in variants.items():
        try:
            records, missing = _load_variant_records(variant, factory, columns)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{expansion.loaded.get_location('variants', name)}: {error}"
            ) from error
        records += _create_placeholders(missing, records, columns)
        row = StoredRow(name, records[0].config)
        note = "imported" if variant.imported else PINNED_NOTE
        trials += [
            Trial(record.copy_with(variant=name, notes=[*record.notes, note]), row, None)
            for record in records
        ]
    return trials


def _load_variant_records(
    variant: Variant, factory: TrialFactory, columns: list[LabelledTarget]
) -> tuple[list[Record], dict[str, str]]:
    """Return the stored results of `variant`, and a message for each name that the store lacks."""
    missing = {}
    if variant.imported:
        imported = [record for record in factory.store.list_records() if record.kind == "imported"]
        records = [record for record in imported if record.variant == variant.imported]
        if not records:
            suggestion = suggest_name(variant.imported, {record.variant for record in imported})
            message = f"no scores were imported as {variant.imported}. {suggestion}"
            return [], {variant.imported: message}
        records = [record for record in records if not columns or _find_column(record, columns)]
        if not records:
            raise InvalidInputError(
                f"{variant.imported} was imported for none of this suite's test sets."
            )
    else:
        stored_ids = factory.store.list_ids()
        records = []
        for prefix in variant.trials or []:
            if any(trial_id.startswith(prefix) for trial_id in stored_ids):
                records.append(factory.store.find_record(prefix))
            else:
                missing[prefix] = (
                    f"No trial {prefix} is in the store. If it was deleted, remove it from `trials`."
                )
    records = drop_repeated_imports(records, factory.store)
    records = sorted((_relabel_record(record, columns) for record in records), key=lambda r: r.seed)
    cells: dict[object, list[Record]] = {}
    for record in records:
        cell = _get_cell_key(record)
        for existing in cells.setdefault(cell, []):
            _require_same_experiment(existing, record)
            if existing.seed == record.seed:
                raise InvalidInputError(
                    f"{existing.trial} and {record.trial} are both seed {record.seed} of one row."
                )
        cells[cell].append(record)
    return records, missing


def _get_cell_key(record: Record) -> tuple[object, ...]:
    return record.dataset, record.trained_on, record.target.protocol, record.kind == "ensemble"


def _create_placeholders(
    missing: dict[str, str], records: list[Record], columns: list[LabelledTarget]
) -> list[Record]:
    """Return a new record for each of `missing`, with its message as `error`, so that reports show a gap.

    Its test set is unknown. It is taken to be the one on which the row has the fewest `records`.
    """
    dataset, target = (
        columns[0] if columns else ("unknown", Target(name="", root="", origin="real"))
    )
    default = Record(trial="", variant="", model="", dataset=dataset, target=target)
    placeholders: list[Record] = []
    for name, message in missing.items():
        counts = Counter(map(_get_cell_key, records + placeholders))
        sibling = min(records, key=lambda record: counts[_get_cell_key(record)], default=default)
        labels = {key: getattr(sibling, key) for key in _PLACEHOLDER_FIELDS}
        placeholders.append(Record(trial=name, error=message, **labels))
    return placeholders


def _require_same_experiment(first: Record, second: Record) -> None:
    """Raise `InvalidInputError` unless `first` and `second` differ only in their seeds."""
    first_keys, second_keys = (
        {(record.settings, record.code, record.pipeline), *(a.key for a in record.accepted)}
        for record in (first, second)
    )
    # The data key of imported scores depends on whether the images were present.
    is_same_data = first.data == second.data or first.kind == second.kind == "imported"
    first_inputs, second_inputs = first.get_latest_inputs(), second.get_latest_inputs()
    if is_same_data and first_keys & second_keys and not have_conflict(first_inputs, second_inputs):
        return
    first_values, second_values = (
        {"model": record.variant if record.kind == "imported" else record.family}
        | config
        | record.get_latest_inputs()
        | {"code version": record.version, "data fingerprint": record.data[:8]}
        for record, config in zip(
            (first, second), shorten_config_paths([first, second]), strict=True
        )
    )
    differences = [
        f"{key}: {format_setting_value(first_values.get(key))} and {format_setting_value(second_values.get(key))}"
        for key in first_values | second_values
        if first_values.get(key) != second_values.get(key)
    ]
    raise InvalidInputError(
        f"{first.trial} and {second.trial} have different configurations, so they cannot be "
        "averaged as seeds of one row. Give each a variant of its own. They differ in:"
        + format_list(differences or ["the content of their starting weights or of another file"])
    )


def _find_column(record: Record, columns: list[LabelledTarget]) -> LabelledTarget | None:
    stored_target = record.target
    for label, target in columns:
        has_same_queries = (stored_target.annotations, stored_target.split) == (
            target.annotations,
            target.split,
        )
        if (
            has_same_queries
            and stored_target.protocol == target.protocol
            and stored_target.images in (None, target.images)
        ):
            return label, target
    return None


def _relabel_record(record: Record, columns: list[LabelledTarget]) -> Record:
    """Give `record` the label of its column, or a distinct label if only the name matches a column."""
    if column := _find_column(record, columns):
        return record.copy_with(dataset=column[0], target=column[1])
    if any(label == record.dataset for label, _ in columns):
        return record.copy_with(dataset=f"{record.dataset} {record.target.annotations[:8]}")
    return record
