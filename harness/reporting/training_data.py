"""Descriptions of the data that a model was trained on, and of a test set's origin."""

from collections.abc import Callable, Iterable, Sequence

from harness.store.record import Record, SplitProvenance
from harness.utils.console import format_count

_ORIGIN_FOOTNOTES = {
    "generated": "Generated data: the numbers on {} say nothing about a real benchmark.",
    "grid features": "Grid features: the numbers on {} cannot be compared with results on "
    "bottom-up features.",
}


def list_origin_footnotes(records: Iterable[Record]) -> list[str]:
    """Return a paper's notes on those test sets of `records` that are not real benchmarks."""
    datasets = dict.fromkeys((record.target.origin, record.dataset) for record in records)
    return [
        text.format(", ".join(names))
        for origin, text in _ORIGIN_FOOTNOTES.items()
        if (names := [name for name_origin, name in datasets if name_origin == origin])
    ]


def format_fingerprint(split: SplitProvenance) -> str:
    return "-".join(filter(None, (split.images[:6], split.annotations[:4])))


def _describe_split(split: SplitProvenance, has_size: bool, has_fingerprint: bool) -> str:
    weight = "" if split.weight == 1 else f" × {split.weight:g}"
    if not (split.images and has_size):
        return split.dataset + weight
    fingerprint = f", {format_fingerprint(split)}" if has_fingerprint else ""
    return f"{split.dataset} ({format_count(split.pairs, 'pair')}{weight}{fingerprint})"


def _describe_stages(record: Record, describe_split: Callable[[SplitProvenance], str]) -> str:
    if record.kind == "imported":
        return "not known"
    if record.saw is None:
        return f"{record.trained_on or record.dataset} ({record.data[:6]})"
    text = "".join(
        (" + " if split.joins_previous else ", after ") + describe_split(split)
        for split in record.saw
        if split.split != "val"
    )
    return text.removeprefix(", after ") or "not trained"


def describe_training_data(record: Record) -> str:
    """Describe the training data of `record`, with each dataset's size and fingerprint."""
    return _describe_stages(record, lambda split: _describe_split(split, True, True))


def summarize_training_data(records: Sequence[Record | None]) -> list[str]:
    """Name the training data of each of `records`, or return "" for None.

    A dataset gets its size, and then its fingerprint, only if its name is ambiguous without it.
    """
    versions: dict[str, set[tuple[int, str]]] = {}
    for split in (s for record in records if record for s in record.training_splits):
        versions.setdefault(split.dataset, set()).add((split.pairs, format_fingerprint(split)))

    def describe_split(split: SplitProvenance) -> str:
        sizes = [size for size, _ in versions.get(split.dataset, ())]
        return _describe_split(split, len(sizes) > 1, sizes.count(split.pairs) > 1)

    return [_describe_stages(record, describe_split) if record else "" for record in records]
