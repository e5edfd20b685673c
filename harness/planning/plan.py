"""The plan of a suite: every trial, with its state in a store."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from harness.errors import InvalidInputError, suggest_name
from harness.store.record import average_metrics
from harness.store.store import Store
from harness.suite.expand import Expansion, expand_suite
from harness.suite.loader import LoadedSuite
from harness.suite.rows import Row, StoredRow

from .matching import TrialMatcher
from .retests import add_retests
from .search import PlannedSearch
from .stored_rows import plan_stored_rows
from .trials import Trial, TrialFactory


@dataclass(frozen=True)
class Plan:
    expansion: Expansion
    factory: TrialFactory
    matcher: TrialMatcher
    trials: list[Trial]
    searches: list[PlannedSearch]
    reserve_trials: list[Trial]
    """The trials of additional seeds, which a row gets only while its verdict is undecided."""

    @property
    def store(self) -> Store:
        return self.factory.store

    @property
    def missing_data_messages(self) -> list[str]:
        """A message for each dataset that was not found."""
        return list(self.factory.pinner.missing_data_messages)

    @cached_property
    def _unique_trials(self) -> list[Trial]:
        trials_by_id: dict[str, Trial] = {}
        for trial in self.trials:
            existing = trials_by_id.setdefault(trial.record.trial, trial)
            if trial.job and not existing.job:  # a pinned row names it too
                trials_by_id[trial.record.trial] = trial
        for trial in self.trials:  # `--only` and adaptive seeds may have left out an ancestor
            ancestor = trial.parent
            while ancestor and ancestor.record.trial not in trials_by_id:
                trials_by_id[ancestor.record.trial] = ancestor
                ancestor = ancestor.parent
        return list(trials_by_id.values())

    def get_unique_trials(self) -> list[Trial]:
        """Return one trial per id: rows that are the same experiment are trained once."""
        return self._unique_trials

    def get_labelled_trials(self) -> list[Trial]:
        """Return one trial per combination of id, variant and dataset label."""
        trials_by_key: dict[tuple[str, str, str], Trial] = {}
        for trial in self.trials:
            key = (trial.record.trial, trial.record.variant, trial.record.dataset)
            if trial.is_in_tables or key not in trials_by_key:
                trials_by_key[key] = trial
        return list(trials_by_key.values())

    def get_pending_trials(self) -> list[Trial]:
        return [trial for trial in self.get_unique_trials() if trial.record.state != "done"]

    def get_representative_trials(self) -> list[Trial]:
        """Return `trials` with their ancestors, and each search's first trial in place of finalists."""
        first_trials = [search.first_trial for search in self.searches]
        return self.trials + self.get_unique_trials() + first_trials

    def require_stored_results(self) -> None:
        """Raise `InvalidInputError` if the store lacks a result that a variant names."""
        for trial in self.trials:
            if trial.is_result_missing:
                location = self.expansion.loaded.get_location("variants", trial.row.variant)
                raise InvalidInputError(f"{location}: {trial.record.error}")

    def require_data(self) -> None:
        self.require_stored_results()
        if any(trial.is_data_missing for trial in self.get_representative_trials()):
            raise InvalidInputError("\n".join(self.missing_data_messages))

    def get_ambiguity_warnings(self) -> list[str]:
        return [
            f"{label} was not found, and it is unclear whether it is the stored "
            f"{' or '.join('/'.join(Path(root).parts[-2:]) for root in roots)}. "
            "Its cells are left empty."
            for label, roots in self.matcher.ambiguous_datasets.items()
        ]

    def select_variants(self, variants: list[str]) -> Plan:
        """Return the plan restricted to `variants`, or all of it if `variants` is empty."""
        if not variants:
            return self
        known_names = self.expansion.variant_names
        for name in variants:
            if name not in known_names:
                raise InvalidInputError(
                    f"--only: no variant {name}. {suggest_name(name, known_names)}"
                )
        trials = [trial for trial in self.trials if trial.row.variant in variants]
        searches = [search for search in self.searches if search.row.variant in variants]
        reserve_trials = [trial for trial in self.reserve_trials if trial.row.variant in variants]
        return replace(self, trials=trials, searches=searches, reserve_trials=reserve_trials)

    def reload_results(self) -> Plan:
        """Return the plan with the store's current results. Code and data are not read again."""
        self.factory.weights_resolver.clear_cache()
        plan = _build_plan(self.expansion, self.factory, self.matcher.copy_without_cache())
        return plan.with_seed_counts(self.get_seed_counts())

    def get_seed_counts(self) -> dict[str, int]:
        """Return the number of seeds, by `Row.key`, of each row that has a seed range."""
        counts: dict[str, int] = {}
        for trial in self.trials:
            if isinstance(row := trial.row, Row) and row.min_seed_count:
                counts[row.key] = max(counts.get(row.key, 0), trial.record.seed + 1)
        return counts

    def with_seed_counts(self, counts: dict[str, int]) -> Plan:
        """Return the plan with `counts` seeds per row. A row that is not in `counts` has its minimum."""
        all_trials = self.trials + self.reserve_trials
        row_indices: dict[Row | StoredRow, int] = {}
        for trial in all_trials:
            row_indices.setdefault(trial.row, len(row_indices))
        all_trials.sort(key=lambda trial: row_indices[trial.row])
        trials = [trial for trial in all_trials if _is_within_seed_count(trial, counts)]
        reserve_trials = [trial for trial in all_trials if not _is_within_seed_count(trial, counts)]
        return replace(self, trials=trials, reserve_trials=reserve_trials)

    def plan_training(self, rows: list[Row]) -> list[Trial]:
        return _plan_training(rows, self.factory, self.matcher)


def make_plan(
    loaded: LoadedSuite,
    store: Store,
    data_root: Path,
    accept_old: bool = False,
    may_download: bool = False,
) -> Plan:
    """Plan `loaded`. Without `may_download`, a dataset that is only on the hub counts as missing."""
    expansion = expand_suite(loaded, data_root)
    factory = TrialFactory(store, expansion, may_download)
    choices = [choice for row in expansion.rows for choice in row.datasets] + expansion.test_on
    roots = {(choice.dataset_class.name, str(choice.root)) for choice in choices}
    plan = _build_plan(expansion, factory, TrialMatcher(store, accept_old, roots))
    return plan.with_seed_counts({})


def _is_within_seed_count(trial: Trial, counts: dict[str, int]) -> bool:
    row = trial.row
    record = trial.record
    if not isinstance(row, Row) or not row.min_seed_count:
        return True
    return max(record.member_seeds or [record.seed]) < counts.get(row.key, row.min_seed_count)


def _plan_training(rows: list[Row], factory: TrialFactory, matcher: TrialMatcher) -> list[Trial]:
    """Return the trials that train `rows`. A parent is matched first: its weights are in the id."""
    trials_by_row: dict[Row | StoredRow, list[Trial]] = {}
    while ready_rows := [
        row
        for row in rows
        if row not in trials_by_row and (row.parent is None or row.parent in trials_by_row)
    ]:
        trials = []
        for row in ready_rows:
            parents = {t.record.seed: t for t in trials_by_row[row.parent]} if row.parent else {}
            for seed in row.seeds:
                parent = parents.get(seed) or next(iter(parents.values()), None)
                trials.append(factory.create_training_trial(row, seed, parent=parent))
                if trials[-1].record.fixed_weights:
                    break
        for trial in matcher.match_trials(trials):
            trials_by_row.setdefault(trial.row, []).append(trial)
    return [trial for row in rows for trial in trials_by_row[row]]


def _build_plan(expansion: Expansion, factory: TrialFactory, matcher: TrialMatcher) -> Plan:
    if spec := expansion.suite.search:
        searches = [PlannedSearch(row, spec, factory, matcher.accept_old) for row in expansion.rows]
        rows = [row for search in searches for row in search.get_finalists()]
    else:
        searches = []
        rows = expansion.rows
    trained = _plan_training(rows, factory, matcher)
    trials = [
        trial
        for _, seed_trials in groupby(trained, lambda trial: trial.row)
        for trial in _iter_evaluations(list(seed_trials), expansion, factory)
    ]
    models = {trial.record.trial: trial for trial in trained}
    derived = iter(matcher.match_trials([trial for trial in trials if trial.record.members]))
    trials = [
        _inherit_validation_metrics(next(derived), models) if t.record.members else t
        for t in trials
    ]
    trials = add_retests(trials, expansion.suite, matcher)
    trials += plan_stored_rows(expansion, factory, trials)
    order = {name: index for index, name in enumerate(expansion.variant_names)}
    trials.sort(key=lambda trial: order[trial.row.variant])
    return Plan(expansion, factory, matcher, trials, searches, [])


def _iter_evaluations(
    seed_trials: list[Trial], expansion: Expansion, factory: TrialFactory
) -> Iterator[Trial]:
    """Yield one row's trained models and every further evaluation of them that the suite requests."""
    row = seed_trials[0].row
    ensemble_size = expansion.suite.ensemble
    assert isinstance(row, Row)
    groups = [[trial] for trial in seed_trials]
    if ensemble_size:  # no seed is used twice, so that ensembles are independent of each other
        groups += [
            seed_trials[start : start + ensemble_size]
            for start in range(0, len(seed_trials) - ensemble_size + 1, ensemble_size)
        ]
    requested = {
        (trial.record.trial, trial.record.dataset): trial
        for choice, dataset in factory.get_test_sets(row)
        for protocol in choice.protocols
        for group in groups
        for trial in [factory.create_evaluation_trial(group, choice, dataset, protocol)]
    }
    yield from (
        replace(t, is_in_tables=False)
        for t in seed_trials
        if (t.record.trial, t.record.dataset) not in requested
    )
    yield from requested.values()


def _inherit_validation_metrics(trial: Trial, models: dict[str, Trial]) -> Trial:
    """Give an evaluation without validation metrics the mean of those of its members in `models`.

    An evaluation computes its own only under `test.*` settings.
    """
    record = trial.record
    members = [models[member].record for member in record.members if member in models]
    validation_metrics = [member.metrics["val"] for member in members if "val" in member.metrics]
    if (
        record.state != "done"
        or "val" in record.metrics
        or len(validation_metrics) < len(record.members)
    ):
        return trial
    return replace(
        trial,
        record=record.copy_with(
            metrics=record.metrics | {"val": average_metrics(validation_metrics)}
        ),
    )
