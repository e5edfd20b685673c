"""A search for one variant on one dataset: its space, its journal and its finalists."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from harness.errors import InvalidInputError
from harness.fingerprint.journal_names import JournalName, SearchDefinition
from harness.fingerprint.matching import MatchKind, ResultMatch, match_training
from harness.store.directory import Directory
from harness.store.journal import Journal
from harness.store.record import SEARCH_TRIAL_KIND, generate_result_ids
from harness.store.store import SEARCH_COLLECTION
from harness.suite.config import get_setting_keys
from harness.suite.layers import LocatedValue
from harness.suite.rows import Row
from harness.suite.schema import Search
from harness.train.job import Job

from .trials import Trial, TrialFactory


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool


Domain = Range | list[Any]


class PlannedSearch:
    def __init__(self, row: Row, spec: Search, factory: TrialFactory, accept_old: bool) -> None:
        self.row = row
        self.spec = spec
        self.factory = factory
        self.store = factory.store
        names = get_setting_keys(row.model, row.data.dataset_class)
        self.space = {
            k: self._parse_domain(k, setting) for k, setting in spec.space.items() if k in names
        }
        lowest_values = {
            k: domain.low if isinstance(domain, Range) else domain[0]
            for k, domain in self.space.items()
        }
        self.first_row = self.create_row(lowest_values)
        self.first_trial = self.create_trial(lowest_values)
        self.matched_trials: list[tuple[ResultMatch, Trial]] = []
        """The finished search trials in the journal, each with the trial as it is planned now."""
        self.has_outdated_journal = False
        self.directory = self._find_journal_directory(accept_old)
        self.journal = Journal.read(self.directory)

    def create_row(self, values: dict[str, Any]) -> Row:
        swept = {
            key: LocatedValue(value, self.spec.space[key].location) for key, value in values.items()
        }
        return self.row.with_swept_values(swept)

    def create_trial(self, values: dict[str, Any]) -> Trial:
        return self.factory.create_training_trial(
            self.create_row(values), self.spec.seed, SEARCH_TRIAL_KIND
        )

    def create_job(self, values: dict[str, Any]) -> Job:
        """Return the job of the search trial at `values`, under an id that no outdated result has."""
        trial = self.create_trial(values)

        def is_available(trial_id: str) -> bool:
            stored = self.store.get_records([trial_id], SEARCH_COLLECTION).get(trial_id)
            if stored is None or stored.state != "done":
                return True
            assert trial.training
            match = match_training(stored, trial.record, trial.training)
            return match is not None and match.match_kind is not MatchKind.OLDER

        job = trial.with_id(next(filter(is_available, generate_result_ids(trial.record.trial)))).job
        assert job
        return self.factory.attach_side_files(job)

    def create_placeholder_jobs(self) -> list[Job]:
        """Return jobs that represent the finalists in the checks that precede the search."""
        trials = [
            self.factory.create_training_trial(self.first_row, seed)
            for seed in self.row.initial_seeds
        ]
        return [trial.job for trial in trials if trial.job] * self.spec.finalists

    @property
    def is_budget_exhausted(self) -> bool:
        spec = self.spec
        journal = self.journal
        is_out_of_time = spec.minutes is not None and journal.seconds >= 60 * spec.minutes
        return is_out_of_time or (
            spec.trials is not None and len(journal.search_trials) >= spec.trials
        )

    @property
    def is_finished(self) -> bool:
        return self.is_budget_exhausted and all(
            trial.state != "running" for trial in self.journal.search_trials
        )

    def get_finalists(self) -> list[Row]:
        best = self.journal.rank_trials()[: self.spec.finalists] if self.is_finished else []
        return [
            replace(self.create_row(trial.point), finalist_rank=rank)
            for rank, trial in enumerate(best, 1)
        ]

    def get_candidates(self) -> list[Row]:
        """Return the rows that may become finalists while the search is unfinished."""
        return (
            []
            if self.is_finished
            else [self.create_row(trial.point) for trial in self.journal.rank_trials()]
        )

    def _parse_domain(self, key: str, setting: LocatedValue) -> Domain:
        value = setting.value
        if key.startswith("data."):
            raise InvalidInputError(
                f"{setting.location}: scores on different data cannot be compared, "
                f"so {key} cannot be searched."
            )
        if key.startswith("test."):
            raise InvalidInputError(
                f"{setting.location}: {key} needs no training, so put it under `vary:`."
            )
        if isinstance(value, list) and value:
            return [self.create_row({key: choice}).flat_values[key] for choice in value]
        if isinstance(value, dict) and {"low", "high"} <= set(value) <= {"low", "high", "log"}:
            low, high = (
                self.create_row({key: value[end]}).flat_values[key] for end in ("low", "high")
            )
            log = value.get("log", False)
            is_numeric = {type(low), type(high)} <= {int, float} and isinstance(log, bool)
            if is_numeric and low < high and (low > 0 or not log):
                return Range(low, high, log, isinstance(low, int))
        raise InvalidInputError(
            f"{setting.location}: {key} needs a list of choices, or {{low: A, high: B}} with A below B. "
            "`log: true` needs A above 0."
        )

    def _find_journal_directory(self, accept_old: bool) -> Directory:
        """Return the directory of this search's journal, which may be stored under another name."""
        spec = self.spec
        searches = self.store.root / "searches"
        assert self.first_trial.training
        definition = SearchDefinition(
            repr(sorted(self.space.items())), spec.algorithm, spec.scheduler, spec.seed
        )
        journal_name = JournalName(
            self.first_trial.record, self.first_trial.training.settings, definition
        )
        stored_names = searches.list_names()
        # A search that is repeated after one of its inputs has changed gets a numbered journal.
        exact_names = [name for name in stored_names if name.partition("+")[0] == str(journal_name)]
        outdated = None
        for name in dict.fromkeys(
            exact_names
            + journal_name.find_candidates(stored_names, self.first_trial.is_data_missing)
        ):
            matches = self._match_journal(Journal.read(searches / name))
            if any(match.match_kind is MatchKind.OLDER for match, _ in matches):
                outdated = outdated or (name, matches)
            elif matches or name in exact_names:
                self.matched_trials = matches
                return searches / name
        if outdated and accept_old:
            name, self.matched_trials = outdated
            return searches / name
        self.has_outdated_journal = outdated is not None
        names = (
            f"{journal_name}+{number}" if number > 1 else str(journal_name) for number in count(1)
        )
        return searches / next(name for name in names if name not in stored_names)

    def _match_journal(self, journal: Journal) -> list[tuple[ResultMatch, Trial]]:
        """Match the finished trials in `journal` to this search. Return [] unless all of them match."""
        records = self.store.get_records(
            (entry.trial for entry in journal.search_trials if entry.trial), SEARCH_COLLECTION
        )
        matches = []
        for entry in journal.search_trials:
            stored = records.get(entry.trial)
            if stored and stored.state == "done":
                planned = self.create_trial(entry.point)
                assert planned.training
                match = match_training(stored, planned.record, planned.training)
                if match is None:
                    return []
                matches.append((match, planned))
        return matches
