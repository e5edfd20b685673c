"""Error rates and power of verdicts on simulated tables: `python -m benchmarks.verdicts [TABLES]`.

The test set has CUHK-PEDES's size and is resampled for each table. A query is a hit if the sum of
its identity effect, its query effect, the run's level and the run's noise on it is positive.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import hadamard
from scipy.special import ndtri
from tabulate import tabulate

from harness.stats.intervals import (
    Difference,
    Hypotheses,
    Verdict,
    VerdictRule,
    evaluate_hypotheses,
)
from harness.stats.sequential import allocate_next_seeds
from harness.stats.variance import Measurement, Sample

IDENTITY_COUNT = 1000
QUERIES_PER_IDENTITY = 6
RECALL = 73.0
SEED_STD = 0.35
"""The standard deviation of a run's R@1 between seeds, in points."""
MIN_SEEDS = 3
MAX_SEEDS = 10
ALL_ROWS = tuple(range(8))

_IDENTITY_VARIANCE_FRACTION = 0.4
_QUERY_NOISE = 0.2
_QUERY_VARIANCE = 0.061
"""The variance of R@1 due to `_QUERY_NOISE`: half of the total. The run's level adds the rest."""

Measurements = list[list[Measurement]]
"""Measurements indexed by row, then by seed. The first row is the baseline."""


@dataclass(frozen=True)
class Scenario:
    gains: tuple[float, ...] = (0,) * 8
    correlated_row_count: int = 1
    """The number of adjacent rows that share 90% of their noise."""
    noisy_rows: tuple[int, ...] = ()
    noise_factor: float = 5
    """The standard deviation of `noisy_rows`, as a multiple of the others'."""
    fixed_rows: tuple[int, ...] = ()
    """Fixed weights, evaluated once. Over all possible test sets they have exactly their gain."""
    has_checkpoints: bool = False
    """Whether each of `fixed_rows` is one training run, whose level depends on its seed."""
    collapsed_row: int | None = None
    """The index of a row whose first seed has an R@1 of 1%."""
    row_effect: float = 0.0
    """The standard deviation of the row-by-identity interaction."""

    def simulate_measurements(self, rng: np.random.Generator, seed_count: int) -> Measurements:
        row_count = len(self.gains)
        query_effects = np.sqrt(1 - _IDENTITY_VARIANCE_FRACTION) * _sample_normal(
            rng, QUERIES_PER_IDENTITY, IDENTITY_COUNT
        )
        query_effects += np.sqrt(_IDENTITY_VARIANCE_FRACTION) * _sample_normal(rng, IDENTITY_COUNT)
        query_effects = query_effects.astype(np.float32) + self.row_effect * _sample_normal(
            rng, row_count, 1, 1, IDENTITY_COUNT
        )

        stds = np.full((row_count, 1), SEED_STD)
        stds[list(self.noisy_rows)] *= self.noise_factor
        run_effects = np.sqrt(stds**2 - _QUERY_VARIANCE) * self._sample_noise(rng, seed_count)
        if not self.has_checkpoints:
            run_effects[list(self.fixed_rows)] = 0
        recalls = RECALL + np.array(self.gains)[:, None] + run_effects
        if self.collapsed_row is not None:
            recalls[self.collapsed_row, 0] = 1
        levels = ndtri(recalls / 100) * np.sqrt(1 + _QUERY_NOISE**2 + self.row_effect**2)

        scores = query_effects + _QUERY_NOISE * self._sample_noise(
            rng, seed_count, QUERIES_PER_IDENTITY, IDENTITY_COUNT
        )
        hits = scores > -levels[:, :, None, None].astype(np.float32)
        by_identity = hits.sum(axis=2, dtype=np.int8) * (100 / QUERIES_PER_IDENTITY)
        means = by_identity.mean(axis=2)
        residuals = (by_identity - means[:, :, None]) / IDENTITY_COUNT
        counts = [1 if row in self.fixed_rows else seed_count for row in range(row_count)]
        return [
            [Measurement(means[row, seed], residuals[row, seed]) for seed in range(count)]
            for row, count in enumerate(counts)
        ]

    def _sample_noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        independent = _sample_normal(rng, len(self.gains), *shape)
        if self.correlated_row_count == 1:
            return independent
        shared = _sample_normal(rng, len(self.gains) // self.correlated_row_count, *shape)
        return 0.1**0.5 * independent + 0.9**0.5 * shared.repeat(self.correlated_row_count, axis=0)


def _sample_normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def make_samples(measurements: Measurements, fixed_rows: Collection[int] = ()) -> list[Sample]:
    return [Sample(dict(enumerate(row)), n in fixed_rows) for n, row in enumerate(measurements)]


def compare_with_first(
    measurements: Measurements, rule: VerdictRule, fixed_rows: Collection[int] = ()
) -> list[Difference]:
    baseline, *others = rows = make_samples(measurements, fixed_rows)
    (differences,) = evaluate_hypotheses(
        [Hypotheses(rows, [[(1, row), (-1, baseline)] for row in others])], rule
    )
    return [difference for difference in differences if difference]


def compute_effects(rows: list[Sample]) -> list[Difference]:
    """Return the 3 main effects and 4 interactions of 8 `rows`, as a full factorial."""
    contrasts = [list(zip(signs / 4, rows, strict=True)) for signs in hadamard(8)[1:]]
    (differences,) = evaluate_hypotheses([Hypotheses(rows, contrasts)], VerdictRule())
    return [difference for difference in differences if difference]


def compare_with_best(rows: list[Sample]) -> list[Difference]:
    """Return each row's difference from the best of `rows`, as a leaderboard does."""
    best, *others = sorted(rows, key=lambda row: -row.mean)
    contrasts = [[(1.0, row), (-1.0, best)] for row in others]
    (differences,) = evaluate_hypotheses(
        [Hypotheses(rows, contrasts, is_all_pairs=True)], VerdictRule()
    )
    return [difference for difference in differences if difference]


def simulate_adaptive_seeds(
    measurements: Measurements, fixed_rows: Collection[int] = ()
) -> tuple[list[Difference], int]:
    """Return the differences under `seeds: {min: 3, max: 10}`, and the number of trials used."""
    rule = VerdictRule(interim_seed_counts=range(MIN_SEEDS, MAX_SEEDS + 1))
    counts = {n: min(MIN_SEEDS, len(row)) for n, row in enumerate(measurements)}
    max_counts = {n: len(row) for n, row in enumerate(measurements)}
    while True:
        finished = [row[: counts[n]] for n, row in enumerate(measurements)]
        differences = compare_with_first(finished, rule, fixed_rows)
        inconclusive_pairs = [
            (0, row) for row, difference in enumerate(differences, 1) if not difference.conclusion
        ]
        next_counts = allocate_next_seeds(inconclusive_pairs, counts, max_counts)
        if next_counts == counts:
            return differences, sum(counts.values())
        counts = next_counts


ANALYSES: dict[str, Callable[[Measurements, Collection[int]], list[Difference]]] = {
    "3 seeds": lambda runs, fixed: compare_with_first(runs, VerdictRule(), fixed),
    "2 seeds": lambda runs, fixed: compare_with_first(
        [row[:2] for row in runs], VerdictRule(), fixed
    ),
    "effects": lambda runs, fixed: compute_effects(make_samples(runs, fixed)),
    "leaderboard": lambda runs, fixed: compare_with_best(make_samples(runs, fixed)),
    "one pair": lambda runs, fixed: compare_with_first(runs[:2], VerdictRule(), fixed),
}
"""The analyses of a table with three seeds. `one pair` is `harness compare` of its first rows."""


def measure_error_rates(
    scenario: Scenario, table_count: int, analyses: Collection[str] = ANALYSES
) -> dict[str, float]:
    """Return, for each of `analyses`, the fraction of `tables` in which it gives a verdict."""
    rng = np.random.default_rng(0)
    errors: Counter[str] = Counter()
    for _ in range(table_count):
        measurements = scenario.simulate_measurements(rng, MIN_SEEDS)
        for name in analyses:
            differences = ANALYSES[name](measurements, scenario.fixed_rows)
            errors[name] += any(difference.is_significant for difference in differences)
    return {name: errors[name] / table_count for name in analyses}


def measure_sequential_error_rate(scenario: Scenario, table_count: int) -> float:
    """Return the fraction of `tables` with a verdict under `seeds: {min: 3, max: 10}`."""
    rng = np.random.default_rng(0)
    errors = 0
    for _ in range(table_count):
        differences, _ = simulate_adaptive_seeds(
            scenario.simulate_measurements(rng, MAX_SEEDS), scenario.fixed_rows
        )
        errors += any(difference.is_significant for difference in differences)
    return errors / table_count


def measure_power(gain: float, scenario: Scenario, table_count: int) -> float:
    """Return the fraction of tables that detect `gain` in one row, when no other row has a gain."""
    rng = np.random.default_rng(0)
    scenario = replace(scenario, gains=(0, gain, *scenario.gains[2:]))
    differences = (
        compare_with_first(
            scenario.simulate_measurements(rng, MIN_SEEDS), VerdictRule(), scenario.fixed_rows
        )[0]
        for _ in range(table_count)
    )
    return sum(difference.conclusion is Verdict.BETTER for difference in differences) / table_count


@dataclass(frozen=True)
class Savings:
    """Adaptive seed counts relative to ten fixed seeds. Each field is a fraction."""

    trial_fraction: float
    verdict_agreement: float
    table_agreement: float


def measure_savings(table_count: int) -> Savings:
    rng = np.random.default_rng(0)
    scenario = Scenario(gains=(0, 0, 0.5, 1, 1.5, 2, 2.5, 3))
    trial_fractions = []
    agreements = []
    for _ in range(table_count):
        measurements = scenario.simulate_measurements(rng, MAX_SEEDS)
        adaptive, trial_count = simulate_adaptive_seeds(measurements)
        fixed = compare_with_first(measurements, VerdictRule())
        trial_fractions.append(trial_count / (MAX_SEEDS * len(measurements)))
        agreements.append(
            [a.conclusion is b.conclusion for a, b in zip(adaptive, fixed, strict=True)]
        )
    return Savings(
        float(np.mean(trial_fractions)),
        float(np.mean(agreements)),
        float(np.all(agreements, axis=1).mean()),
    )


NO_DIFFERENCE = {
    "all rows alike": Scenario(),
    "pairs of rows share 90% of their noise": Scenario(correlated_row_count=2),
    "all rows share 90% of their noise": Scenario(correlated_row_count=8),
    "each row finds other people easy": Scenario(row_effect=0.2),
    "one seed of one row collapses": Scenario(collapsed_row=4),
    **{
        f"five times the noise in {count} of the other rows": Scenario(
            noisy_rows=tuple(range(1, 1 + count))
        )
        for count in range(1, 8)
    },
    "five times the noise in the baseline": Scenario(noisy_rows=(0,)),
    "five times the noise in the baseline and 3 other rows": Scenario(noisy_rows=(0, 2, 3, 4)),
    "three times the noise in the baseline": Scenario(noisy_rows=(0,), noise_factor=3),
    "the baseline has fixed weights": Scenario(fixed_rows=(0,)),
    "fixed baseline, and five times the noise in 2 rows": Scenario(
        fixed_rows=(0,), noisy_rows=(1, 2)
    ),
    "all rows have fixed weights": Scenario(fixed_rows=ALL_ROWS),
}
CHECKPOINTS = Scenario(fixed_rows=ALL_ROWS, has_checkpoints=True)
"""Checkpoints of one method do differ, so their verdicts are true of the weights alone."""
GAINS = {
    "1 point": (1, Scenario()),
    "2 points": (2, Scenario()),
    "1 point, while a seed of another row collapses": (1, Scenario(collapsed_row=4)),
    "1 point, while another row has five times the noise": (1, Scenario(noisy_rows=(4,))),
    "2 points, while another row has five times the noise": (2, Scenario(noisy_rows=(4,))),
    "1 point, against a baseline with fixed weights": (1, Scenario(fixed_rows=(0,))),
    "1 point, where each row finds other people easy": (1, Scenario(row_effect=0.2)),
}


def main(table_count: int) -> None:
    def print_rates(rows: list[list[object]], *headers: str) -> None:
        print(tabulate(rows, headers, "pipe", floatfmt=".1%"), end="\n\n", flush=True)

    sequential_table_count = table_count // 8
    power_table_count = 2 * table_count
    print(
        f"{table_count:,} tables for each error rate, {sequential_table_count:,} with seeds as "
        f"needed, {power_table_count:,} for each gain.\n"
    )
    print_rates(
        [[name, measure_power(*case, power_table_count)] for name, case in GAINS.items()],
        "True gain",
        "Found",
    )
    error_rates: list[list[object]] = [
        [
            name,
            *measure_error_rates(scenario, table_count).values(),
            measure_sequential_error_rate(scenario, sequential_table_count),
        ]
        for name, scenario in (NO_DIFFERENCE | {"checkpoints of one method": CHECKPOINTS}).items()
    ]
    print_rates(error_rates, "Tables with a verdict", *ANALYSES, "3 to 10 seeds")
    savings = measure_savings(sequential_table_count)
    print_rates(
        [[savings.trial_fraction, savings.verdict_agreement, savings.table_agreement]],
        "Trials, of ten fixed seeds'",
        "Verdicts the same",
        "Tables wholly the same",
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
