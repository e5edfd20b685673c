"""Variance estimates from a table's runs.

A metric is measured on a sample of seeds and a sample of test identities. Queries of one identity
are correlated, so the sampling unit is the identity and not the query.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_high

import numpy as np
from scipy.special import chdtrc

from harness.evaluation.metrics import RECALL_CUTOFFS, QueryResults, get_query_values
from harness.store.record import DIRECTIONS

_BARTLETT_LEVEL = 0.02
_OUTLIER_VARIANCE_RATIO = 100
ROUNDING_ERROR = 1e-9
"""The tolerance in percentage points below which a value is treated as zero."""


@dataclass(frozen=True)
class Measurement:
    """One trial's metric, and each identity's contribution to the deviation from that mean."""

    mean: float
    residuals: np.ndarray


def compute_measurement(queries: QueryResults, name: str) -> Measurement:
    """Compute the metric `name` and its per-identity residuals from one trial's `queries`."""
    terms = (
        [(direction, k) for direction in DIRECTIONS for k in RECALL_CUTOFFS]
        if name == "rSum"
        else [name.split()]
    )
    identities = np.union1d(queries["t2i.identity"], queries["i2t.identity"])
    mean = 0.0
    residuals = np.zeros(identities[-1] + 1)
    for direction, metric in terms:
        values = get_query_values(queries, direction, metric)
        mean += values.mean()
        deviations = (values - values.mean()) / len(values)
        residuals += np.bincount(queries[f"{direction}.identity"], deviations, len(residuals))
    return Measurement(float(mean), residuals[identities])


class Sample:
    """One row's runs, by their seeds. With `is_fixed` it has one run, which no seed affects."""

    def __init__(self, by_seed: dict[int, Measurement], is_fixed: bool = False) -> None:
        self.by_seed = by_seed
        self.is_fixed = is_fixed
        self.seed_count = len(by_seed)
        means = np.array([trial.mean for trial in by_seed.values()])
        self.mean = float(means.mean())
        self.variance = float(means.var(ddof=1)) if self.seed_count > 1 else 0.0
        self.residuals: np.ndarray = np.mean(
            [trial.residuals for trial in by_seed.values()], axis=0
        )


Contrast = list[tuple[float, Sample]]
"""A weighted sum of rows, such as one row minus another."""


def select_seeded_terms(terms: Contrast) -> Contrast:
    """Return the terms whose rows vary with the seed."""
    return [(weight, row) for weight, row in terms if not row.is_fixed]


@dataclass(frozen=True)
class PooledVariance:
    """The rows that share one estimate of the variance between seeds."""

    members: frozenset[Sample]
    variance: float
    dof: int

    @classmethod
    def from_samples(cls, rows: Iterable[Sample]) -> PooledVariance:
        """Pool the rows' variances. The pool is empty if Bartlett's test finds them unequal.

        Removing only the rows that look noisy would leave an equally noisy row, whose few seeds
        happen to agree, with the variance of the stable ones. So a row is removed only if its
        variance is 0, or is far beyond the median, as after a collapsed seed.
        """
        members = [row for row in rows if row.variance > ROUNDING_ERROR**2]
        median = median_high([row.variance for row in members] or [0.0])
        members = [row for row in members if row.variance <= _OUTLIER_VARIANCE_RATIO * median]
        variances = np.array([row.variance for row in members])
        dofs = np.array([row.seed_count - 1 for row in members])
        if not members or compute_bartlett_p_value(variances, dofs) < _BARTLETT_LEVEL:
            return cls(frozenset(), 0.0, 0)
        return cls(frozenset(members), float(np.average(variances, weights=dofs)), int(dofs.sum()))


def compute_bartlett_p_value(variances: np.ndarray, dofs: np.ndarray) -> float:
    """Test whether sample `variances`, with `dofs` degrees of freedom, estimate one variance.

    `scipy.stats.bartlett` gives the same value, but importing it would slow down every report.
    """
    if len(variances) < 2:
        return 1.0
    statistic = dofs @ np.log(np.average(variances, weights=dofs) / variances)
    correction = 1 + ((1 / dofs).sum() - 1 / dofs.sum()) / (3 * (len(dofs) - 1))
    return float(chdtrc(len(dofs) - 1, max(0, statistic) / correction))


@dataclass(frozen=True)
class VarianceComponents:
    """The variances of a contrast that do not come from the pool."""

    identity_count: int
    across_identities: float
    """The contrast's variance over test sets, given these runs."""
    interaction: float
    """The seed-by-identity part of that variance. The between-seed variance includes it too."""
    paired: float | None
    """The variance of the per-seed contrast, or None unless all rows have the same seeds."""

    @classmethod
    def from_contrast(cls, terms: Contrast) -> VarianceComponents:
        residuals = np.sum([weight * row.residuals for weight, row in terms], axis=0)
        bias_correction = len(residuals) / (len(residuals) - 1)
        seed_effects: dict[int, np.ndarray] = {}
        values: dict[int, float] = {}
        seeded_terms = select_seeded_terms(terms)
        for weight, row in seeded_terms:
            scale = weight / np.sqrt(row.seed_count * (row.seed_count - 1))
            for seed, trial in row.by_seed.items():
                seed_effects[seed] = seed_effects.get(seed, 0) + scale * (
                    trial.residuals - row.residuals
                )
                values[seed] = values.get(seed, 0) + weight * trial.mean
        has_same_seeds = bool(values) and all(
            row.seed_count == len(values) for _, row in seeded_terms
        )
        return cls(
            len(residuals),
            bias_correction * float(residuals @ residuals),
            bias_correction * sum(float(effect @ effect) for effect in seed_effects.values()),
            float(np.var(list(values.values()), ddof=1)) if has_same_seeds else None,
        )
