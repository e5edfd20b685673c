"""Adaptive seed counts: rows get more seeds while their verdicts are inconclusive."""

from collections.abc import Iterator

from harness.planning.plan import Plan
from harness.stats.sequential import allocate_next_seeds
from harness.suite.rows import Row

from .comparisons import Analysis
from .rows import RowResult
from .studies import build_studies, build_table_studies, create_analysis


def add_needed_seeds(plan: Plan) -> Plan:
    """Return `plan` with the seed counts that its stored results call for.

    The rounds are replayed from the first, as far as the store has their results. The seeds
    therefore do not depend on interruptions of the sweep, or on other stored trials.
    """
    analysis = create_analysis(plan)
    plan = plan.with_seed_counts({})
    rows = (trial.row for trial in plan.reserve_trials if isinstance(trial.row, Row))
    max_counts = {row.key: len(row.seeds) for row in rows}
    while plan.reserve_trials and all(
        trial.record.state == "failed" for trial in plan.get_pending_trials()
    ):
        counts = plan.get_seed_counts()
        next_counts = allocate_next_seeds(
            _iter_inconclusive_pairs(plan, analysis), counts, max_counts
        )
        if next_counts == counts:
            break
        plan = plan.with_seed_counts(next_counts)
    return plan


def _iter_inconclusive_pairs(plan: Plan, analysis: Analysis) -> Iterator[tuple[str, str]]:
    """Yield the keys of the row pairs whose difference is inconclusive.

    Unrankable rows are skipped, because more seeds do not make up for a failed one.
    """
    studies = [study for group in build_studies(plan, analysis).values() for study in group]
    for table in plan.expansion.suite.tables.values():
        studies += build_table_studies(plan, analysis, table)
    for study in studies:
        for test_set, verdicts in study.verdicts.items():
            for (result, reference), verdict in zip(
                study.get_result_pairs(test_set), verdicts, strict=True
            ):
                is_inconclusive = verdict.difference and not verdict.difference.conclusion
                if (
                    is_inconclusive
                    and result
                    and reference
                    and result.is_rankable
                    and reference.is_rankable
                ):
                    yield _get_row_key(result), _get_row_key(reference)


def _get_row_key(result: RowResult) -> str:
    """Return the row's key, or "" if it cannot get more seeds or has fixed weights."""
    return result.row.key if isinstance(result.row, Row) and not result.has_fixed_weights else ""
