"""Matching of planned trials to stored results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from harness.model.spec import Needs
from harness.store.legacy import get_member_weights, has_version_of_member, is_legacy
from harness.store.record import Inputs, Record, generate_result_ids
from harness.store.store import Store

from .code.inputs import InputSnapshot
from .code.version import ClassCode
from .ids import SplitFingerprints, shares_training_data
from .legacy import LegacyVersions, has_other_token_ids
from .settings import EffectiveSettings


class MatchKind(Enum):
    """How a stored result relates to a planned trial."""

    SAME = "same"
    """The result has the planned base id."""
    EQUAL = "equal"
    """The same code and settings under another id, as after renaming the model."""
    ACCEPTED = "accepted"
    OLDER = "older"
    """The code, or an input that the code uses, has changed since."""


class CurrentCode:
    """A model's code and the state of its inputs, against which stored results are verified."""

    def __init__(self, code: ClassCode, store: Store) -> None:
        self.code = code
        self.snapshot = InputSnapshot(code.root)
        self.legacy = LegacyVersions(code, self.snapshot, store.sources)

    def get_portable_code(self) -> ClassCode:
        """Return the code with the project's files that were verified so far, for the workers."""
        files = self.snapshot.files
        return self.code.add_side_files({p: files[p] for p in files if not p.startswith("/")})

    def get_inputs(self, stored: Record) -> Inputs:
        """Return the inputs that the run of `stored` used."""
        return self.legacy.get_inputs(stored) if is_legacy(stored) else stored.inputs

    def iter_current_runs(self, stored: Record) -> Iterator[tuple[str, int, bool, Inputs]]:
        """Yield the run and each acceptance of `stored` whose code and inputs are the current ones.

        Each is given as its settings key, pipeline version, `by_user` and inputs.
        """
        run_inputs = None if is_legacy(stored) else stored.inputs
        candidates = [(stored.settings, stored.code, stored.pipeline, False, run_inputs)]
        candidates += [
            (*acceptance.key, acceptance.by_user, acceptance.inputs)
            for acceptance in stored.accepted
        ]
        for settings, version, pipeline, by_user, inputs in candidates:
            if inputs is None:
                inputs = self.legacy.resolve_version(stored, version)
            elif version != self.code.version:
                continue
            if inputs is not None and not self.snapshot.get_changed_keys(inputs):
                yield settings, pipeline, by_user, inputs


@dataclass(frozen=True)
class TrainingInputs:
    """The settings, code and data of a planned training, beyond the hashes in its record."""

    settings: EffectiveSettings
    current_code: CurrentCode
    splits: SplitFingerprints | None
    """None while the data is missing."""
    needs: Needs


@dataclass(frozen=True)
class ResultMatch:
    record: Record
    match_kind: MatchKind
    inputs: Inputs = field(default_factory=dict)
    """The verified inputs. Empty for an older result."""

    @property
    def precedence(self) -> tuple[object, ...]:
        is_done, merge_rank, finished = self.record.precedence
        is_current = self.match_kind is not MatchKind.OLDER
        return is_done, is_current, merge_rank, self.match_kind is MatchKind.SAME, finished


def match_training(stored: Record, planned: Record, training: TrainingInputs) -> ResultMatch | None:
    """Compare settings, code and inputs. Return None if `stored` is another experiment."""
    keys = training.settings.get_compatible_keys(stored)
    is_verifiable = not has_other_token_ids(stored, training.needs)
    verified = training.current_code.iter_current_runs(stored) if is_verifiable else ()
    for settings, pipeline, by_user, inputs in verified:
        is_renamed = not by_user and settings in keys
        if pipeline == planned.pipeline and (settings == planned.settings or is_renamed):
            match_kind = MatchKind.SAME if stored.base_id == planned.base_id else MatchKind.EQUAL
            return ResultMatch(stored, MatchKind.ACCEPTED if by_user else match_kind, inputs)
    if stored.family != planned.family and stored.code != planned.code:
        return None
    keys |= training.settings.get_former_keys(stored)
    was_accepted = any(acceptance.settings == planned.settings for acceptance in stored.accepted)
    return ResultMatch(stored, MatchKind.OLDER) if stored.settings in keys or was_accepted else None


def match_evaluation(
    stored: Record, planned: Record, members: Sequence[Record], current_code: CurrentCode
) -> ResultMatch | None:
    """Compare weights, code and inputs. Return None if `stored` evaluated other weights.

    Accepting `members` does not accept their evaluations.
    """
    if get_member_weights(stored, members) != planned.member_weights:
        return None
    is_current = any(current_code.iter_current_runs(stored))
    if has_version_of_member(stored, members[0]):
        is_current = any(
            not by_user for _, _, by_user, _ in current_code.iter_current_runs(members[0])
        )
    is_current = is_current and stored.pipeline == planned.pipeline
    return ResultMatch(stored, MatchKind.SAME if is_current else MatchKind.OLDER)


class ResultFinder:
    """Finds stored results. It scans the store once, and only if a base id has no current result."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def _ids_by_base_id(self) -> dict[str, list[str]]:
        ids = defaultdict(list)
        for trial_id in self.store.list_ids():
            ids[trial_id.partition("-")[0]].append(trial_id)
        return ids

    def get_results(self, planned: Sequence[Record]) -> dict[str, list[Record]]:
        """Return the stored records under the base id of each of `planned`."""
        results: dict[str, list[Record]] = {record.base_id: [] for record in planned}
        ids = [trial_id for base_id in results for trial_id in self._ids_by_base_id[base_id]]
        for record in self.store.get_records(ids).values():
            results[record.base_id].append(record)
        return results

    @cached_property
    def records_newest_first(self) -> list[Record]:
        finished = (
            record
            for record in self.store.list_records(verify_results=False)
            if record.finished or record.metrics
        )
        return sorted(finished, key=lambda record: record.finished, reverse=True)

    @cached_property
    def _groups_by_kind_and_seed(self) -> dict[tuple[str, int], list[list[Record]]]:
        """The records, grouped by family, code and setting names, so each group shares candidate keys."""
        groups: dict[tuple[object, ...], list[Record]] = defaultdict(list)
        for record in self.records_newest_first:
            groups[
                record.kind, record.seed, record.family, record.code, record.format, *record.config
            ].append(record)
        groups_by_key: dict[tuple[str, int], list[list[Record]]] = defaultdict(list)
        for records in groups.values():
            groups_by_key[records[0].kind, records[0].seed].append(records)
        return groups_by_key

    def _iter_matches(self, planned: Record, training: TrainingInputs) -> Iterator[ResultMatch]:
        settings = training.settings
        for records in self._groups_by_kind_and_seed.get((planned.kind, planned.seed), []):
            first_record = records[0]
            removed_keys = first_record.config.keys() - planned.config.keys()
            keys = (
                None
                if removed_keys
                else settings.get_compatible_keys(first_record)
                | settings.get_former_keys(first_record)
            )
            for record in records:
                is_candidate = keys is None or record.settings in keys or record.accepted
                if is_candidate and (match := match_training(record, planned, training)):
                    yield match

    def find_training(self, planned: Record, training: TrainingInputs) -> ResultMatch | None:
        """Return the best finished result of the same experiment on the same data."""
        matches = [
            match
            for match in self._iter_matches(planned, training)
            if match.record.data == planned.data and match.record.state == "done"
        ]
        matches.sort(key=lambda match: match.precedence, reverse=True)
        if not matches or (
            matches[0].match_kind is MatchKind.OLDER
            and _differ_in_removed_settings(matches, planned)
        ):
            return None
        return matches[0]

    def find_evaluations(self, planned: Record) -> list[Record]:
        """Return the finished results of the same evaluation, by any code and of any weights."""
        return [
            record
            for records in self._groups_by_kind_and_seed.get((planned.kind, planned.seed), [])
            for record in records
            if (record.settings, record.data) == (planned.settings, planned.data)
            and (record.member_seeds, record.state) == (planned.member_seeds, "done")
        ]

    def find_reusable_weights(self, planned: Record, training: TrainingInputs) -> Record | None:
        """Return a trial that has the planned model's weights but was tested on different data."""
        if training.splits is None or planned.config.get("train.best_test_epoch"):
            return None
        candidates = sorted(
            self._iter_matches(planned, training), key=lambda match: match.precedence
        )
        for candidate in reversed(candidates):
            record = candidate.record
            if (
                candidate.match_kind is not MatchKind.OLDER
                and shares_training_data(record, training.splits)
                and self.store.check_weights(record) is None
            ):
                return record.copy_with(inputs=candidate.inputs)
        return None


def allocate_id(base_id: str, results: Sequence[Record]) -> str:
    """Return the id of an unfinished one of `results`, or else the first unused id."""
    states = {record.trial: record.state for record in results}
    unfinished = (trial_id for trial_id, state in states.items() if state != "done")
    unused = (trial_id for trial_id in generate_result_ids(base_id) if trial_id not in states)
    return next(unfinished, None) or next(unused)


def _differ_in_removed_settings(matches: list[ResultMatch], planned: Record) -> bool:
    """Return whether `matches` disagree on a removed setting, whose current value is then unknown."""
    removed = [
        {k: v for k, v in match.record.config.items() if k not in planned.config}
        for match in matches
    ]
    return any(
        settings.get(key, value) != value
        for settings in removed
        for key, value in removed[0].items()
    )
