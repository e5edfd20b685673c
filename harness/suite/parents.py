"""Resolution of `train.init_from: VARIANT` into edges between a suite's rows."""

from dataclasses import replace

from harness.errors import InvalidInputError

from .layers import LocatedValue
from .rows import Row
from .schema import Suite

_KEY = "train.init_from"


def link_parents(rows: list[Row], suite: Suite) -> list[Row]:
    """Return `rows`, each with the row or the stored trials that it starts from.

    Raise `InvalidInputError` for a cycle, or unless each of a row's seeds has exactly one parent.
    """
    marked_rows = [_mark_variant_name(row, suite) for row in rows]
    linked: dict[Row, Row] = {}

    def link(row: Row, descendants: list[Row]) -> Row:
        setting = row.settings.get(_KEY)
        if row in linked or not (setting and setting.is_variant_name):
            return linked.get(row, row)
        if row in descendants:
            names = [r.variant for r in (*descendants[descendants.index(row) :], row)]
            raise InvalidInputError(
                f"{setting.location}: {_KEY} forms a cycle: {' -> '.join(names)}. Set it only in "
                "the variants that start from another."
            )
        variant = suite.variants[setting.value]
        if variant.imported:
            raise _create_error(setting, "imported scores have no weights")
        if variant.trials:
            linked[row] = replace(row, stored_parents=tuple(variant.trials))
        elif suite.search:
            raise _create_error(
                setting,
                "a search would tune it too. Train it in another suite, and list its `trials`",
            )
        else:
            parent = link(_select_parent(row, setting, marked_rows), [*descendants, row])
            _require_seeds(row, parent, setting)
            linked[row] = replace(row, parent=parent)
        return linked[row]

    return [link(row, []) for row in marked_rows]


def _mark_variant_name(row: Row, suite: Suite) -> Row:
    setting = row.settings.get(_KEY)
    if setting is None or str(setting.value) not in suite.variants:
        return row
    marked = LocatedValue(str(setting.value), setting.location, is_variant_name=True)
    return replace(row, settings=row.settings | {_KEY: marked})


def _create_error(setting: LocatedValue, problem: str) -> InvalidInputError:
    return InvalidInputError(
        f"{setting.location}: {_KEY} is the variant {setting.value}, but {problem}."
    )


def _get_training_values(row: Row) -> dict[str, object]:
    return {key: value for key, value in row.swept_values.items() if not key.startswith("test.")}


def _select_parent(row: Row, setting: LocatedValue, rows: list[Row]) -> Row:
    """Return the variant's only row, or else the one with the dataset and the values of `row`."""
    candidates = [candidate for candidate in rows if candidate.variant == setting.value]
    labels = [*dict.fromkeys(candidate.data.label for candidate in candidates)]
    if len(labels) > 1:
        candidates = [c for c in candidates if c.data.label == row.data.label]
        if not candidates:
            raise _create_error(
                setting,
                f"that is trained on each of {', '.join(labels)}, and {row.variant} on "
                f"{row.data.label}. Give it one dataset, or `train_on`",
            )
    if any(_get_training_values(c) != _get_training_values(candidates[0]) for c in candidates):
        keys = ", ".join(dict.fromkeys(key for c in candidates for key in _get_training_values(c)))
        values = _get_training_values(row)
        candidates = [
            candidate
            for candidate in candidates
            if all(
                k in values and values[k] == v for k, v in _get_training_values(candidate).items()
            )
        ]
        if not candidates:
            raise _create_error(
                setting,
                f"that is swept over {keys}. Sweep {row.variant} over the same values, or give each "
                "value a variant of its own",
            )
    return candidates[0]


def _require_seeds(row: Row, parent: Row, setting: LocatedValue) -> None:
    missing_seeds = [seed for seed in row.seeds if seed not in parent.seeds]
    if missing_seeds and len(parent.seeds) > 1:
        raise _create_error(
            setting,
            f"that has no seed {missing_seeds[0]}. Give it every seed of {row.variant}, or only one",
        )
