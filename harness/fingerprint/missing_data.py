"""Inference of which stored dataset a suite refers to, when its files are unavailable for hashing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from harness.settings import Settings
from harness.store.record import Record


@dataclass(frozen=True)
class DataMatch:
    record: Record | None
    """The latest result on the matching dataset, or None if there is no unique match."""
    ambiguous_roots: list[str]
    """The roots of the stored datasets that are possible matches, if none is certain."""


def _get_reversed_components(root: str) -> list[str]:
    return [part.lower().replace("_", "-") for part in reversed(PurePath(root).parts)]


def _count_common_suffix(first: str, second: str) -> int:
    """Return the number of trailing path components that `first` and `second` have in common."""
    pairs = zip(_get_reversed_components(first), _get_reversed_components(second), strict=False)
    return next(
        (n for n, (a, b) in enumerate(pairs) if a != b), len(_get_reversed_components(first))
    )


def _describe_sources(record: Record) -> list[object]:
    """Return what identifies the `train_on` datasets of `record` on any machine."""
    return [
        (source.name, _get_reversed_components(source.root)[:1], source.weight, source.settings)
        for source in record.train_on
    ]


def _is_compatible(stored: Record, planned: Record, options: Mapping[str, object]) -> bool:
    """Return whether `stored` may have used the data of `planned`.

    `options` maps each setting that affects the data to its value for records that predate it.
    """
    return (
        (stored.target.name, stored.members) == (planned.target.name, planned.members)
        and stored.kind == planned.kind
        and _describe_sources(stored) == _describe_sources(planned)
        and (not planned.members or stored.settings == planned.settings)
        and bool(stored.config.get("train.epochs")) == bool(planned.config["train.epochs"])
        and all(
            stored.config.get(key, default) == planned.config[key]
            for key, default in options.items()
        )
    )


def infer_dataset(
    planned: Record, newest_first: list[Record], dataset: Settings, other_roots: set[str]
) -> DataMatch:
    """Find the data last used at the planned root, or else at the root with the longest common suffix.

    `other_roots` are the roots of all the suite's datasets of this class.
    """
    values = dataset.model_dump(mode="json") | dataset.values_before()
    options = {
        f"data.{name}": default for name, default in values.items() if name not in dataset.idle()
    }
    root = planned.target.root
    latest_by_root: dict[str, Record] = {}
    for record in newest_first:
        if record.state == "done" and _is_compatible(record, planned, options):
            latest_by_root.setdefault(record.target.root, record)
    if root in latest_by_root:
        return DataMatch(latest_by_root[root], [])
    # A file name such as pairs.csv is ambiguous, so a table must match two path components.
    min_suffix_length = 2 if planned.target.name == "table" else 1
    suffix_lengths = {
        stored_root: _count_common_suffix(root, stored_root)
        for stored_root in latest_by_root
        if all(
            _count_common_suffix(root, stored_root) >= _count_common_suffix(other_root, stored_root)
            for other_root in other_roots
        )
    }
    max_length = max(suffix_lengths.values(), default=0)
    best_roots = [
        stored_root
        for stored_root, length in suffix_lengths.items()
        if length == max_length and length
    ]
    competing_roots = [
        o
        for o in other_roots - {root}
        for p in best_roots
        if _count_common_suffix(o, p) == max_length
    ]
    if (
        max_length >= min_suffix_length
        and not competing_roots
        and len({latest_by_root[stored_root].data for stored_root in best_roots}) == 1
    ):
        return DataMatch(latest_by_root[best_roots[0]], [])
    return DataMatch(None, best_roots)
