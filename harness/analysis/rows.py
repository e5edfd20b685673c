"""A suite's trials as rows, with each row's results on its test sets."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import fsum, sqrt
from statistics import fmean

from harness.fingerprint.matching import MatchKind
from harness.planning.trials import Trial
from harness.stats.variance import Measurement, Sample, compute_measurement
from harness.store.formatting import format_short_settings
from harness.store.record import Record, Target, flatten_metrics, get_metric
from harness.store.store import Store
from harness.suite.rows import Row, StoredRow

_PERSON_SEARCH_METRICS = ["t2i R@1", "t2i R@5", "t2i R@10", "t2i mAP"]
_MATCHING_METRICS = [f"{direction} R@{k}" for direction in ("i2t", "t2i") for k in (1, 5, 10)] + [
    "rSum"
]
_ECCV_METRICS = [
    f"{direction} {name}" for direction in ("i2t", "t2i") for name in ("mAP@R", "R-P", "R@1")
]


def get_table_metrics(target: Target) -> list[str]:
    """Return the metric names that papers report for `target`'s task and protocol."""
    if target.protocol == "eccv":
        return _ECCV_METRICS
    return _PERSON_SEARCH_METRICS if target.people else _MATCHING_METRICS


def get_main_metric(target: Target) -> str:
    if target.protocol == "eccv":
        return "t2i mAP@R"
    return "t2i R@1" if target.people else "rSum"


class SampleCache:
    """A cache that reads each trial's queries once. Rows of the same trials share one sample."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._measurements: dict[tuple[str, str], Measurement] = {}
        self._samples: dict[tuple[str, ...], Sample] = {}

    def get_sample(self, result: RowResult | None, name: str) -> Sample | None:
        """Return the sample of the metric `name`, or None if `result` lacks it or has a leak."""
        if result is None or name not in result.mean or result.has_leak:
            return None
        key = (name, *(record.trial for record in result.done))
        if key not in self._samples:
            by_seed = {record.seed: self._get_measurement(record, name) for record in result.done}
            self._samples[key] = Sample(by_seed, result.has_fixed_weights)
        return self._samples[key]

    def _get_measurement(self, record: Record, name: str) -> Measurement:
        if (record.trial, name) not in self._measurements:
            self._measurements[record.trial, name] = compute_measurement(
                self.store.load_queries(record), name
            )
        return self._measurements[record.trial, name]


@dataclass(frozen=True)
class RowResult:
    planned: list[Record]
    """One record for each seed, finished or not."""
    is_ambiguous: bool = False
    """Whether its dataset was not found, and several stored datasets match."""
    row: Row | StoredRow | None = None

    @cached_property
    def done(self) -> list[Record]:
        """The finished trials. Fixed weights count once, however many seeds evaluated them."""
        finished = [record for record in self.planned if record.state == "done"]
        return finished[:1] if self.has_fixed_weights else finished

    @cached_property
    def has_fixed_weights(self) -> bool:
        """Whether the row is one set of weights, and not a sample of training runs.

        That holds where the plan says so, for a single imported score matrix, and for an
        untrained model whose seeds all gave the same metrics.
        """
        first, *others = self.planned
        if any(record.fixed_weights for record in self.planned):
            return True
        if first.kind == "imported":
            return not others
        if first.config.get("train.epochs") != 0 or not others or not first.metrics:
            return False
        return all(record.metrics.get("test") == first.metrics["test"] for record in others)

    @property
    def is_complete(self) -> bool:
        return len(self.done) == (1 if self.has_fixed_weights else len(self.planned))

    @property
    def first_record(self) -> Record:
        return (self.done or self.planned)[0]

    @cached_property
    def mean(self) -> dict[str, float]:
        """The mean of each test metric that all finished seeds have. Empty if none has finished."""
        seeds = [flatten_metrics(record.metrics["test"]) for record in self.done]
        names = [name for name in seeds[0] if all(name in seed for seed in seeds)] if seeds else []
        return {name: fmean(seed[name] for seed in seeds) for name in names}

    def compute_std(self, name: str) -> float | None:
        """Return the sample standard deviation over seeds, or None with fewer than two."""
        scores = self._get_scores(name)
        if len(scores) < 2:
            return None
        return sqrt(fsum((score - self.mean[name]) ** 2 for score in scores) / (len(scores) - 1))

    def _get_scores(self, name: str) -> list[float]:
        return [get_metric(record.metrics["test"], name) for record in self.done]

    @property
    def main_score(self) -> float | None:
        return self.mean.get(get_main_metric(self.first_record.target))

    @property
    def shares_pretraining(self) -> bool:
        """Whether it has several seeds, which all descend from one run of another variant."""
        return len(self.done) > 1 and isinstance(self.row, Row) and self.row.shares_pretraining

    @property
    def has_leak(self) -> bool:
        return any(record.leaked for record in self.done)

    @property
    def is_rankable(self) -> bool:
        """Whether the row has no leak and all of its seeds. Failed seeds may be its worst."""
        return self.is_complete and not self.has_leak


def copy_target_labels(records: list[Record], template: Record) -> list[Record]:
    """Copy the `people` and `origin` labels of `template`'s target to `records`.

    Results on one test set then show the same metrics, whichever suite produced them.
    """
    labels = {name: getattr(template.target, name) for name in ("people", "origin")}
    return [
        record
        if (record.target.people, record.target.origin)
        == (template.target.people, template.target.origin)
        else record.copy_with(target=record.target.model_copy(update=labels))
        for record in records
    ]


MATCH_NOTES = {MatchKind.OLDER: "older code", MatchKind.ACCEPTED: "accepted from older code"}


def format_test_set_title(record: Record) -> str:
    target = record.target
    title = f"{record.trained_on} to {record.dataset}" if record.trained_on else record.dataset
    properties = (target.origin, target.protocol, f"{target.split} split")
    qualifiers = [
        qualifier for qualifier in properties if qualifier not in ("real", "full", "test split")
    ]
    return f"{title} ({', '.join(qualifiers)})" if qualifiers else title


@dataclass(frozen=True)
class ReportRow:
    """A suite's row, or its ensembles, with a result for each test set."""

    definition: Row | StoredRow
    is_ensemble: bool
    results: dict[str, RowResult]

    @property
    def name(self) -> str:
        return f"{self.definition.name} (ensemble)" if self.is_ensemble else self.definition.name

    @property
    def full_name(self) -> str:
        swept = format_short_settings(self.definition.swept_values)
        return f"{self.name}, {swept}" if swept else self.name

    @property
    def first_record(self) -> Record:
        return next(iter(self.results.values())).first_record

    @property
    def key(self) -> str:
        return json.dumps(
            [self.definition.name, self.definition.grid, self.definition.factor, self.is_ensemble]
        )


@dataclass(frozen=True)
class RowSet:
    """Rows that have the same test sets. A test set is identified by its title."""

    rows: list[ReportRow]
    test_sets: list[str]

    def get_results(self, test_set: str) -> list[RowResult | None]:
        return [row.results.get(test_set) for row in self.rows]

    def get_record(self, test_set: str) -> Record:
        """Return a representative record of `test_set`."""
        return get_representative_record(self.get_results(test_set))

    def get_metric_name(self, test_set: str) -> str:
        return get_main_metric(self.get_record(test_set).target)


def get_representative_record(column: Sequence[RowResult | None]) -> Record:
    """Return a record of `column`, preferably a finished one that was trained on its dataset."""
    results = (result for result in column if result)
    return min(results, key=lambda r: (not r.done, bool(r.first_record.trained_on))).first_record


def get_setting_titles(rows: list[ReportRow]) -> dict[str, str]:
    return {key: title for row in rows for key, title in row.definition.titles.items()}


TrialsByRow = dict[str, list[Trial]]


def group_into_row_sets(trials: list[Trial]) -> list[RowSet]:
    """Group `trials` into row sets. Test sets that have the same rows share a row set."""
    rows: dict[str, ReportRow] = {}
    by_test_set: dict[str, TrialsByRow] = {}
    for trial in trials:
        row = ReportRow(trial.row, trial.record.kind == "ensemble", {})
        rows.setdefault(row.key, row)
        by_row = by_test_set.setdefault(format_test_set_title(trial.record), {})
        by_row.setdefault(row.key, []).append(trial)

    test_sets_by_rows: dict[tuple[str, ...], list[str]] = {}
    for test_set, by_row in _merge_equal_test_sets(by_test_set).items():
        template = next(iter(by_row.values()))[0].record
        for key, seeds in by_row.items():
            records = copy_target_labels([_add_match_note(trial) for trial in seeds], template)
            rows[key].results[test_set] = RowResult(
                records, seeds[0].is_data_ambiguous, seeds[0].row
            )
        test_sets_by_rows.setdefault(tuple(key for key in rows if key in by_row), []).append(
            test_set
        )
    return [
        RowSet([rows[key] for key in keys], titles) for keys, titles in test_sets_by_rows.items()
    ]


def _get_test_set_key(record: Record) -> object:
    """Return the content of `record`'s test set or, while that is missing, its label."""
    target = record.target
    content = (target.annotations, target.images) if target.annotations else record.dataset
    return content, target.split, target.protocol


def _merge_equal_test_sets(columns: dict[str, TrialsByRow]) -> dict[str, TrialsByRow]:
    """Merge the `columns` that have the same test set and no row in common.

    Rows that were trained on different data are then compared. Where there is a choice, a row joins
    those that were trained on the test set's own dataset.
    """
    records = {title: next(iter(column.values()))[0].record for title, column in columns.items()}
    groups: list[list[str]] = []
    for title in sorted(columns, key=lambda title: bool(records[title].trained_on)):
        for group in groups:
            is_equal = _get_test_set_key(records[group[0]]) == _get_test_set_key(records[title])
            if is_equal and all(columns[title].keys().isdisjoint(columns[t]) for t in group):
                group.append(title)
                break
        else:
            groups.append([title])
    merged: dict[str, TrialsByRow] = {}
    for group in sorted(groups, key=lambda group: min(map([*columns].index, group))):
        title = group[0]
        if len(group) > 1:
            label = " / ".join(dict.fromkeys(records[t].dataset for t in group))
            short_title = format_test_set_title(
                records[title].copy_with(dataset=label, trained_on=None)
            )
            is_taken = short_title in merged or short_title in columns.keys() - set(group)
            title = " / ".join(group) if is_taken else short_title
        merged[title] = {key: trials for t in group for key, trials in columns[t].items()}
    return merged


def _add_match_note(trial: Trial) -> Record:
    note = MATCH_NOTES.get(trial.match_kind)
    return trial.record.copy_with(notes=[*trial.record.notes, note]) if note else trial.record
