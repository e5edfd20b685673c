"""Assembly of a suite's report."""

from collections.abc import Callable

from harness.analysis.comparisons import Study
from harness.analysis.studies import build_row_sets, build_studies, create_analysis
from harness.fingerprint.matching import MatchKind
from harness.planning.plan import Plan
from harness.suite.schema import ReportKind

from .document import Figure, Report, Table
from .sections.ablation import build_ablation_parts
from .sections.comparison import build_comparison_parts, build_cost_tables
from .sections.learning_curves import plot_learning_curves
from .sections.paper_tables import build_paper_tables
from .sections.robustness import build_robustness_parts
from .sections.run_details import collect_run_details, collect_warnings
from .sections.search import build_search_parts
from .sections.sensitivity import build_sensitivity_parts

_PART_BUILDERS: dict[ReportKind, Callable[[Study], list[Table | Figure]]] = {
    "comparison": build_comparison_parts,
    "ablation": build_ablation_parts,
    "sensitivity": build_sensitivity_parts,
    "robustness": build_robustness_parts,
}


def build_suite_report(plan: Plan, command: str) -> Report:
    suite = plan.expansion.suite
    analysis = create_analysis(plan)
    parts: list[Table | Figure] = [*build_paper_tables(plan, analysis)]
    for kind, studies in build_studies(plan, analysis).items():
        parts += [part for study in studies for part in _PART_BUILDERS[kind](study)]
        if kind == "search":
            parts += [part for search in plan.searches for part in build_search_parts(search)]
        elif kind == "cost":
            parts += [
                table for row_set in build_row_sets(plan) for table in build_cost_tables(row_set)
            ]
    parts += plot_learning_curves(plan.trials, plan.store)

    records = [trial.record for trial in plan.get_unique_trials() if not trial.is_result_missing]
    warning_messages = collect_warnings(records)
    sections = collect_run_details(records)
    if outdated_count := sum(trial.is_outdated for trial in plan.get_unique_trials()):
        warning_messages.append(
            f"Older code: {outdated_count:,} of these trials ran before the model or the harness changed."
        )
    if accepted_count := sum(
        trial.match_kind is MatchKind.ACCEPTED for trial in plan.get_unique_trials()
    ):
        warning_messages.append(
            f"Accepted: {accepted_count:,} of these trials ran under older code, and were accepted as "
            "they are with `harness accept`."
        )
    warning_messages += [
        f"Missing from the row {trial.row.variant}: {trial.record.error}"
        for trial in plan.trials
        if trial.is_result_missing
    ]
    warning_messages += plan.get_ambiguity_warnings()
    for search in plan.searches:
        name = f"{search.row.variant} on {search.row.data.label}"
        if not search.is_finished:
            warning_messages.append(f"Incomplete: the search for {name} has not finished.")
        if failed := [
            f"A search trial for {name}, {attempt.point}: {attempt.error}"
            for attempt in search.journal.search_trials
            if attempt.error
        ]:
            sections["Failed"] = sections.get("Failed", []) + failed
    return Report(suite.name, warning_messages, parts, sections, command)
