"""Matching of planned trials to stored results, relabelled with the suite's labels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from harness.fingerprint.ids import assign_trial_id
from harness.fingerprint.matching import (
    MatchKind,
    ResultFinder,
    ResultMatch,
    allocate_id,
    match_evaluation,
    match_training,
)
from harness.fingerprint.missing_data import DataMatch, infer_dataset
from harness.store.record import Record
from harness.store.store import Store
from harness.suite.rows import Row

from .trials import Trial

_LABEL_FIELDS = (
    "variant",
    "model",
    "dataset",
    "trained_on",
    "config",
    "train_on",
    "test_settings",
    "fixed_weights",
)
_TARGET_LABEL_FIELDS = ("name", "origin", "people")


class TrialMatcher:
    def __init__(self, store: Store, accept_old: bool, roots: set[tuple[str, str]]) -> None:
        """`roots` has the class name and the root path of each of the suite's datasets."""
        self.store = store
        self.accept_old = accept_old
        self.roots = roots
        self.finder = ResultFinder(store)
        self.ambiguous_datasets: dict[str, list[str]] = {}
        """For each missing dataset, the roots of the stored datasets that it might be."""
        self._data_matches: dict[str, DataMatch] = {}

    def copy_without_cache(self) -> TrialMatcher:
        return TrialMatcher(self.store, self.accept_old, self.roots)

    def match_trials(self, trials: list[Trial]) -> list[Trial]:
        """Return `trials`, each with its stored result if there is a usable one."""
        trials = [self._infer_missing_data(t) if t.is_data_missing else t for t in trials]
        results = self.finder.get_results([trial.record for trial in trials])
        matches = [self._find_result(trial, results[trial.record.trial]) for trial in trials]
        # The finder reads other trials' records without checking their per-query results.
        other_records = self.store.get_records(
            match.record.trial for match in matches if match and match.record.base_id not in results
        )
        states = {
            r.trial: r.state for rs in (other_records.values(), *results.values()) for r in rs
        }
        matches = [
            match if match and states.get(match.record.trial) == "done" else None
            for match in matches
        ]
        return [
            self._apply_match(t, results[t.record.trial], match)
            for t, match in zip(trials, matches, strict=True)
        ]

    def _find_result(self, trial: Trial, results: list[Record]) -> ResultMatch | None:
        """Search `results`, which have the planned base id, and then the rest of the store."""
        match = _select_result(trial, results)
        if match and match.match_kind is not MatchKind.OLDER and not match.record.duplicate_of:
            return match
        if trial.training:
            return self.finder.find_training(trial.record, trial.training)
        return _select_result(trial, self.finder.find_evaluations(trial.record))

    def _apply_match(self, trial: Trial, results: list[Record], match: ResultMatch | None) -> Trial:
        trial = replace(trial, planned_record=trial.record)
        if match and (match.match_kind is not MatchKind.OLDER or self.accept_old):
            is_same = match.match_kind is MatchKind.SAME  # an evaluation keeps its members' kind
            match_kind = trial.match_kind if is_same else match.match_kind
            return replace(
                trial, record=_relabel_record(match.record, trial), match_kind=match_kind
            )
        trial = trial.with_id(allocate_id(trial.record.trial, results))
        job = trial.job
        if (
            job
            and trial.training
            and (reuse := self.finder.find_reusable_weights(job.record, trial.training))
        ):
            trial = replace(trial, job=replace(job, reused_record=reuse))
            match = None
        unfinished = next((r for r in results if r.trial == trial.record.trial), None)
        record = _relabel_record(unfinished, trial) if unfinished else trial.record
        if failed_ids := [r.trial for r in trial.waits_for if r.state == "failed"]:
            error = f"It needs the trial {failed_ids[0]}, which did not finish."
            record = record.copy_with(state="failed", error=error)
        return replace(trial, record=record, outdated_record=match.record if match else None)

    def _infer_missing_data(self, trial: Trial) -> Trial:
        planned = trial.record
        assert isinstance(trial.row, Row)
        data = trial.row.config.data
        evaluation = (planned.members, planned.settings) if planned.members else None
        key = repr(
            [
                planned.target,
                data,
                planned.train_on,
                bool(planned.config["train.epochs"]),
                evaluation,
            ]
        )
        if key not in self._data_matches:
            other_roots = {root for name, root in self.roots if name == planned.target.name}
            self._data_matches[key] = infer_dataset(
                planned, self.finder.records_newest_first, data, other_roots
            )
        match = self._data_matches[key]
        if match.record is None:
            if match.ambiguous_roots:
                self.ambiguous_datasets[planned.dataset] = match.ambiguous_roots
            return replace(trial, is_data_ambiguous=bool(match.ambiguous_roots))
        return replace(trial, record=assign_trial_id(planned.copy_with(data=match.record.data)))


def _select_result(trial: Trial, candidates: Iterable[Record]) -> ResultMatch | None:
    assert trial.current_code
    matches = (
        match_training(record, trial.record, trial.training)
        if trial.training
        else match_evaluation(record, trial.record, trial.members, trial.current_code)
        for record in candidates
        if record.state == "done"
    )
    return max(filter(None, matches), key=lambda match: match.precedence, default=None)


def _relabel_record(stored: Record, trial: Trial) -> Record:
    """Return `stored` with the labels and the provenance of the planned `trial`."""
    planned = trial.record
    if stored.damaged:
        return planned.copy_with(state="failed", error=stored.error, damaged=True)
    changes: dict[str, Any] = {name: getattr(planned, name) for name in (*_LABEL_FIELDS, "members")}
    if trial.is_data_missing:
        labels = {name: getattr(planned.target, name) for name in _TARGET_LABEL_FIELDS}
        return stored.copy_with(target=stored.target.model_copy(update=labels), **changes)
    changes |= {name: getattr(planned, name) for name in ("target", "saw", "leaked", "unchecked")}
    if planned.unchecked:  # the hashes may have been there when it ran
        changes["leaked"] = max(stored.leaked, planned.leaked)
    return stored.copy_with(model_id=stored.model_id or planned.model_id, **changes)
