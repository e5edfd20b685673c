"""Significance tests: simultaneous confidence intervals over seeds and test identities."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import floor, log, sqrt

import numpy as np

from .critical_values import compute_critical_value, compute_interim_levels
from .variance import (
    ROUNDING_ERROR,
    Contrast,
    PooledVariance,
    Sample,
    VarianceComponents,
    select_seeded_terms,
)

ALPHA = 0.05
MAX_SEEDS = 200
_AFFORDABLE_SEEDS = 10
_PAIRED_ALPHA_FRACTION = 1 / 50
_MIN_POOLED_SEEDS = 3
"""Two seeds of a noisy row agree too often for the row to be given the other rows' variance."""
_TERM_VARIANCE_FACTOR = 1.15


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    NEGLIGIBLE = "negligible"
    TOO_FEW_SEEDS = "too few seeds"
    WITHIN_NOISE = "within noise"
    ONE_IDENTITY = "unknown: one identity"


@dataclass(frozen=True)
class VerdictRule:
    """A suite's settings for verdicts: the equivalence margin and the interim analyses."""

    margin: float | None = None
    interim_seed_counts: range | None = None
    """The seed counts at which a row may stop."""

    def classify_interval(self, low: float, high: float) -> Verdict | None:
        """Return the verdict for the interval [`low`, `high`], or None if it is inconclusive."""
        if self.margin is not None and -self.margin <= low and high <= self.margin:
            return Verdict.NEGLIGIBLE
        if low > ROUNDING_ERROR:
            return Verdict.BETTER
        return Verdict.WORSE if high < -ROUNDING_ERROR else None


@dataclass(frozen=True)
class DifferenceFamily:
    """The differences on one test set, whose intervals have joint coverage 1 - `alpha`."""

    pool: PooledVariance
    rule: VerdictRule
    alpha: float
    count: int
    correlation: float

    def compute_level(self, seed_count: int) -> float:
        """Return the family's significance level at `seed_count`, allowing for interim analyses."""
        interim_counts = self.rule.interim_seed_counts
        if interim_counts is None:
            return self.alpha
        interim_count = min(max(seed_count, interim_counts[0]), interim_counts[-1])
        return (
            self.count
            * compute_interim_levels(self.alpha / self.count, interim_counts)[interim_count]
        )


@dataclass(frozen=True)
class Difference:
    contrast: Contrast
    family: DifferenceFamily

    @cached_property
    def delta(self) -> float:
        """The contrast of the rows' means over all their seeds, which are the means in a table."""
        return sum(weight * row.mean for weight, row in self.contrast)

    @property
    def seed_count(self) -> int:
        """The smallest seed count of a row that varies with the seed, or 0 without such a row."""
        return min((row.seed_count for _, row in select_seeded_terms(self.contrast)), default=0)

    @property
    def has_fixed_weights(self) -> bool:
        """Whether the interval omits the training noise of some row."""
        return any(row.is_fixed for _, row in self.contrast)

    @property
    def is_testable(self) -> bool:
        return _is_testable(self.contrast)

    @cached_property
    def interval(self) -> tuple[float, float]:
        return self._compute_interval(self.seed_count)

    @property
    def conclusion(self) -> Verdict | None:
        return self.family.rule.classify_interval(*self.interval) if self.is_testable else None

    @property
    def is_significant(self) -> bool:
        return self.conclusion in (Verdict.BETTER, Verdict.WORSE)

    @property
    def verdict(self) -> Verdict:
        if not self.is_testable:
            return Verdict.TOO_FEW_SEEDS if self.seed_count == 1 else Verdict.ONE_IDENTITY
        if self.conclusion:
            return self.conclusion
        if self._is_conclusive_with(max(_AFFORDABLE_SEEDS, 2 * self.seed_count)):
            return Verdict.TOO_FEW_SEEDS
        return Verdict.WITHIN_NOISE

    def estimate_required_seeds(self) -> int | None:
        """Return the seed count at which the measured difference and noise would be conclusive.

        Return None if it exceeds `MAX_SEEDS`.
        """
        counts = range(self.seed_count + 1, MAX_SEEDS + 1)
        if not self._is_conclusive_with(MAX_SEEDS):
            return None
        return counts.start + bisect_left(counts, True, key=self._is_conclusive_with)

    def _is_conclusive_with(self, seed_count: int) -> bool:
        return self.family.rule.classify_interval(*self._compute_interval(seed_count)) is not None

    @cached_property
    def _variance_components(self) -> VarianceComponents:
        return VarianceComponents.from_contrast(self.contrast)

    def _compute_interval(self, seed_count: int) -> tuple[float, float]:
        """Return the confidence interval with at least `seed_count` seeds in each row.

        Each variance component uses the critical value for its own degrees of freedom. Pooling them
        is too liberal when a few seeds happen to agree.
        """
        noise = self._variance_components
        family = self.family
        if not self.seed_count:
            critical = compute_critical_value(family.alpha, noise.identity_count - 1, family.count)
            half_width = critical * sqrt(noise.across_identities)
            return self.delta - half_width, self.delta + half_width
        level = family.compute_level(seed_count)
        seed_component = self._compute_seed_component(level, seed_count)
        if noise.paired is not None:
            paired_critical = compute_critical_value(
                level * _PAIRED_ALPHA_FRACTION / family.count, seed_count - 1
            )
            seed_component = min(seed_component, paired_critical**2 * noise.paired / seed_count)
        critical_squared = (
            compute_critical_value(level, noise.identity_count - 1, family.count) ** 2
        )
        seed_component = max(
            seed_component, critical_squared * noise.interaction * self.seed_count / seed_count
        )
        identity_component = critical_squared * (noise.across_identities - noise.interaction)
        if seed_count > self.seed_count:  # a negative estimate must not narrow a projected interval
            identity_component = max(0, identity_component)
        half_width = sqrt(max(0, seed_component + identity_component))
        return self.delta - half_width, self.delta + half_width

    def _compute_seed_component(self, level: float, seed_count: int) -> float:
        """Return the between-seed component of the squared half-width."""
        family = self.family
        pool = family.pool
        terms = select_seeded_terms(self.contrast)
        rows = {row for _, row in terms}
        counts = np.array([max(seed_count, row.seed_count) for _, row in terms])
        factors = np.array([weight**2 for weight, _ in terms]) / counts
        variances = factors * [row.variance for _, row in terms]
        if counts.min() < _MIN_POOLED_SEEDS or not rows <= pool.members:
            dof = _compute_welch_dof(variances, counts - 1)
            return compute_critical_value(level / family.count, dof) ** 2 * float(variances.sum())
        lower_bound = variances.sum() if rows == pool.members else self._bound_variance(variances)
        variance = max(pool.variance * factors.sum(), lower_bound)
        dof = pool.dof + int(counts.sum()) - sum(row.seed_count for _, row in terms)
        return compute_critical_value(level, dof, family.count, family.correlation) ** 2 * float(
            variance
        )

    def _bound_variance(self, variances: np.ndarray) -> float:
        """Return a lower bound on the pooled variance, from each seeded term's own in `variances`.

        It guards against a noisy row that Bartlett's test missed. The reference is in all of a
        table's differences, so its factor grows with their count. Both factors were chosen by
        simulation, to keep false verdicts below 10% of tables at the least cost in power.
        """
        _, reference = self.contrast[-1]
        reference_variance = 0.0 if reference.is_fixed else variances[-1]
        reference_factor = 1 + log(self.family.count) / 4
        return max(_TERM_VARIANCE_FACTOR * variances.max(), reference_factor * reference_variance)


def _compute_welch_dof(variances: np.ndarray, dofs: np.ndarray) -> float:
    """Return the degrees of freedom of the sum of `variances`, by Satterthwaite's formula.

    The formula is too liberal for a row with two seeds. The smallest of `dofs` is always valid.
    """
    if dofs.min() < _MIN_POOLED_SEEDS - 1 or not variances.any():
        return float(dofs.min())
    return round(float(variances.sum() ** 2 / (variances**2 / dofs).sum()), 2)


@dataclass(frozen=True)
class Hypotheses:
    """The contrasts that a table tests on one test set."""

    rows: Sequence[Sample]
    contrasts: Sequence[Contrast | None]
    is_all_pairs: bool = False
    """Whether the compared rows were selected by their results, so that all pairs count."""

    @property
    def testable_contrasts(self) -> list[Contrast]:
        return [terms for terms in self.contrasts if terms and _is_testable(terms)]

    @property
    def count(self) -> int:
        tested = len(self.testable_contrasts)
        return tested * (tested + 1) // 2 if self.is_all_pairs else tested

    @property
    def correlation(self) -> float:
        """The minimum correlation of differences from one reference, rounded down; otherwise 0."""
        tested = self.testable_contrasts
        references = {terms[-1][1] for terms in tested}
        if (
            self.is_all_pairs
            or len(references) != 1
            or any(len(contrast) != 2 for contrast in tested)
        ):
            return 0.0
        reference = references.pop()
        counts = [row.seed_count for (_, row), _ in tested if not row.is_fixed]
        if reference.is_fixed or not counts:
            return 0.0
        return floor(20 * min(counts) / (min(counts) + reference.seed_count)) / 20


def _is_testable(terms: Contrast) -> bool:
    return all((row.is_fixed or row.seed_count > 1) and len(row.residuals) > 1 for _, row in terms)


def build_families(table: Sequence[Hypotheses], rule: VerdictRule) -> list[DifferenceFamily]:
    """Split a table's `ALPHA` among its test sets, in proportion to their difference counts."""
    total = sum(hypotheses.count for hypotheses in table) or 1
    return [
        DifferenceFamily(
            PooledVariance.from_samples(test_set_hypotheses.rows),
            rule,
            ALPHA * test_set_hypotheses.count / total,
            test_set_hypotheses.count,
            test_set_hypotheses.correlation,
        )
        for test_set_hypotheses in table
    ]


def evaluate_hypotheses(
    table: Sequence[Hypotheses], rule: VerdictRule
) -> list[list[Difference | None]]:
    """Return the differences for each test set's hypotheses, with None for a missing contrast."""
    return [
        [Difference(terms, family) if terms else None for terms in hypotheses.contrasts]
        for hypotheses, family in zip(table, build_families(table, rule), strict=True)
    ]
