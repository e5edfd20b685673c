"""Tables and plots of a hyperparameter search, from validation scores only."""

from collections import Counter

import numpy as np

from harness.planning.search import Domain, PlannedSearch, Range
from harness.reporting.document import (
    Figure,
    Table,
    make_number_column,
    make_setting_column,
    make_text_column,
)
from harness.reporting.plots.differences import plot_search_progress
from harness.store.journal import SearchTrial

_MAX_LISTED_TRIALS = 10
_STATE_LABELS = {"complete": "ran to the end", "stopped": "stopped early"}
_MIN_TRIALS_FOR_IMPORTANCE = 8


def build_search_parts(search: PlannedSearch) -> list[Table | Figure]:
    search_trials = search.journal.search_trials
    title = f"{search.row.variant} on {search.row.data.label}"
    scored = [
        trial for trial in search_trials if trial.state in ("complete", "stopped") and trial.scores
    ]
    if not scored:
        return []
    best = search.journal.rank_trials()[:_MAX_LISTED_TRIALS]
    score_label = f"Validation {search.first_row.config.train.select_by}"
    titles = search.first_row.titles
    columns = [
        make_number_column("Rank", list(range(1, len(best) + 1)), "d"),
        *(
            make_setting_column(key, [trial.point[key] for trial in best], titles.get(key))
            for key in search.space
        ),
        make_number_column(score_label, [trial.score for trial in best], ".2f"),
        make_number_column("Epochs", [len(trial.scores) for trial in best], "d"),
        make_text_column("Ended", [_STATE_LABELS[trial.state] for trial in best]),
    ]
    states = Counter(trial.state for trial in search_trials)
    state_summary = ", ".join(
        f"{n} {_STATE_LABELS.get(state, state)}" for state, n in sorted(states.items())
    )
    notes = [
        f"{len(search_trials)} search trials on one seed: {state_summary}. "
        "These scores chose the finalists and are optimistic; they are not results."
    ]
    parts: list[Table | Figure] = [
        Table(f"Best settings for {title}", columns, notes, "search"),
        plot_search_progress(title, score_label, scored),
    ]
    if len(scored) >= _MIN_TRIALS_FOR_IMPORTANCE and len(search.space) > 1:
        parts.append(_build_importance_table(search, scored, title))
    return parts


def _get_coordinate(domain: Domain, value: float) -> float:
    return value if isinstance(domain, Range) else domain.index(value)


def _build_importance_table(
    search: PlannedSearch, search_trials: list[SearchTrial], title: str
) -> Table:
    """Build the table of each setting's importance, estimated by a random forest."""
    from sklearn.ensemble import RandomForestRegressor

    points = [
        [_get_coordinate(domain, p.point[key]) for key, domain in search.space.items()]
        for p in search_trials
    ]
    # Ranks, because the forest treats values that differ by less than 1e-7 as equal.
    ranks = np.stack(
        [np.unique(column, return_inverse=True)[1] for column in np.array(points).T], 1
    )
    forest = RandomForestRegressor(random_state=0).fit(
        ranks, [trial.score for trial in search_trials]
    )
    importances = sorted(
        zip(100 * forest.feature_importances_, search.space, strict=True), reverse=True
    )
    columns = [
        make_text_column("Setting", [key for _, key in importances]),
        make_number_column(
            "Share of the variation (%)", [importance for importance, _ in importances], ".0f"
        ),
    ]
    note = (
        "Approximate: from a random forest fitted to the best validation score of "
        f"{len(search_trials)} search trials."
    )
    return Table(f"Which settings matter for {title}", columns, [note], "importance")
