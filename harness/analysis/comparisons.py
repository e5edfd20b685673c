"""Studies: a row set in which each row is compared with a reference row."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import mean

from harness.stats.intervals import Difference, Hypotheses, VerdictRule, evaluate_hypotheses
from harness.stats.variance import Contrast
from harness.store.record import flatten_metrics

from .rows import ReportRow, RowResult, RowSet, SampleCache, get_main_metric

RowContrast = list[tuple[float, RowResult | None]]
"""A weighted sum of rows."""


@dataclass(frozen=True)
class Analysis:
    samples: SampleCache
    rule: VerdictRule

    def build_hypotheses(
        self,
        rows: list[RowResult | None],
        contrasts: list[RowContrast],
        metric_name: str,
        is_all_pairs: bool = False,
    ) -> Hypotheses:
        """Build the hypotheses for `contrasts`.

        All `rows` contribute to the between-seed variance, including those that are in no contrast.
        """
        row_samples = (self.samples.get_sample(result, metric_name) for result in rows)
        samples = list(dict.fromkeys(sample for sample in row_samples if sample))
        return Hypotheses(
            samples,
            [self._build_contrast(row_contrast, metric_name) for row_contrast in contrasts],
            is_all_pairs,
        )

    def _build_contrast(self, row_contrast: RowContrast, metric_name: str) -> Contrast | None:
        """Return the contrast, or None unless all rows have leak-free results on the same queries."""
        terms = [
            (w, sample)
            for w, result in row_contrast
            if (sample := self.samples.get_sample(result, metric_name))
        ]
        queries = {
            r.target.annotations for _, result in row_contrast if result for r in result.done
        }
        return terms if terms and len(terms) == len(row_contrast) and len(queries) == 1 else None


@dataclass(frozen=True)
class RowVerdict:
    """The comparison of one row with its reference on one test set."""

    metric_name: str
    reference: ReportRow | None = None
    difference: Difference | None = None
    placeholder: str = ""
    """The text to show if there is no verdict."""


@dataclass(frozen=True)
class Study:
    row_set: RowSet
    analysis: Analysis
    role: str
    """The name for a reference row in reports, such as "baseline"."""
    references: dict[str, list[ReportRow | None]]
    chosen_on_test: set[str] = field(default_factory=set)
    """The test sets whose reference had to be selected on the test split."""
    metric_names: dict[str, str] = field(default_factory=dict)
    """The tested metric by test set, where it is not the main metric."""

    def get_metric_name(self, test_set: str) -> str:
        return self.metric_names.get(test_set) or self.row_set.get_metric_name(test_set)

    def get_result_pairs(self, test_set: str) -> list[tuple[RowResult | None, RowResult | None]]:
        references = [
            row.results.get(test_set) if row else None for row in self.references[test_set]
        ]
        return list(zip(self.row_set.get_results(test_set), references, strict=True))

    @cached_property
    def verdicts(self) -> dict[str, list[RowVerdict]]:
        test_sets = self.row_set.test_sets
        test_set_differences = evaluate_hypotheses(
            [self._build_hypotheses(test_set) for test_set in test_sets], self.analysis.rule
        )
        return {
            test_set: [
                RowVerdict(
                    self.get_metric_name(test_set),
                    reference,
                    difference,
                    self._get_placeholder(*pair),
                )
                for reference, difference, pair in zip(
                    self.references[test_set],
                    differences,
                    self.get_result_pairs(test_set),
                    strict=True,
                )
            ]
            for test_set, differences in zip(test_sets, test_set_differences, strict=True)
        }

    def _build_hypotheses(self, test_set: str) -> Hypotheses:
        contrasts: list[RowContrast] = [
            [] if _shares_trials(result, reference) else [(1, result), (-1, reference)]
            for result, reference in self.get_result_pairs(test_set)
        ]
        rows = self.row_set.get_results(test_set) if any(contrasts) else []
        return self.analysis.build_hypotheses(
            rows, contrasts, self.get_metric_name(test_set), test_set in self.chosen_on_test
        )

    def _get_placeholder(self, result: RowResult | None, reference: RowResult | None) -> str:
        if not _shares_trials(result, reference):
            return ""
        return self.role if result is reference else f"the {self.role}'s own trials"


def _shares_trials(result: RowResult | None, other: RowResult | None) -> bool:
    """Return whether the two results have a trial in common."""
    if not (result and other):
        return False
    return not {r.trial for r in result.planned}.isdisjoint(r.trial for r in other.planned)


def compare_with_baseline(row_set: RowSet, analysis: Analysis, baseline: str | None) -> Study:
    """Compare each row with the row of `baseline` that has the same swept values.

    The default baseline is the first row.
    """
    baseline_rows = [
        row for row in row_set.rows if row.definition.name == baseline
    ] or row_set.rows[:1]

    def find_reference(row: ReportRow) -> ReportRow:
        key = row.definition.grid, row.definition.factor, row.is_ensemble
        return next(
            (
                peer
                for peer in baseline_rows
                if (peer.definition.grid, peer.definition.factor, peer.is_ensemble) == key
            ),
            baseline_rows[0],
        )

    references: list[ReportRow | None] = [find_reference(row) for row in row_set.rows]
    return Study(row_set, analysis, "baseline", dict.fromkeys(row_set.test_sets, references))


def compare_with_best(row_set: RowSet, analysis: Analysis) -> Study:
    """Compare each row with the best, selected on validation if every row has such scores."""
    references: dict[str, list[ReportRow | None]] = {}
    chosen_on_test = set()
    for test_set in row_set.test_sets:
        done = [
            row for row in row_set.rows if test_set in row.results and row.results[test_set].done
        ]
        done = [row for row in done if row.results[test_set].is_rankable] or done
        scores = [_compute_validation_score(row.results[test_set]) for row in done]
        if None in scores:
            chosen_on_test.add(test_set)
            scores = [row.results[test_set].main_score for row in done]
        best = done[scores.index(max(score or 0 for score in scores))] if done else None
        references[test_set] = [best] * len(row_set.rows)
    return Study(row_set, analysis, "chosen best", references, chosen_on_test)


def _compute_validation_score(result: RowResult) -> float | None:
    name = get_main_metric(result.first_record.target)
    seed_metrics = [flatten_metrics(r.metrics["val"]) for r in result.done if "val" in r.metrics]
    values = [metrics[name] for metrics in seed_metrics if name in metrics]
    return mean(values) if values else None
