"""Verdicts against known values and by simulation. `benchmarks/verdicts.py` runs longer ones."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import (
    GAINS,
    NO_DIFFERENCE,
    Scenario,
    compare_with_first,
    measure_error_rates,
    measure_power,
    measure_savings,
    measure_sequential_error_rate,
)
from harness.reporting.tables.verdicts import format_interval
from harness.stats.critical_values import compute_critical_value, compute_interim_levels
from harness.stats.intervals import Hypotheses, VerdictRule, evaluate_hypotheses
from harness.stats.sequential import allocate_next_seeds
from harness.stats.variance import (
    Measurement,
    Sample,
    compute_bartlett_p_value,
    compute_measurement,
)
from support.results import make_query_results, summarize_queries


def compute_tolerance(rate, table_count):
    """Return two standard errors of `rate` when estimated from `table_count` simulated tables."""
    return 2 * (rate * (1 - rate) / table_count) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_DIFFERENCE)
def test_false_positive_rate_is_bounded_without_true_difference(name):
    max_rate = 0.10 if "times the noise" in name else 0.05
    (rate,) = measure_error_rates(NO_DIFFERENCE[name], 400, ["3 seeds"]).values()
    assert rate <= max_rate + compute_tolerance(max_rate, 400)


@pytest.mark.slow
@pytest.mark.parametrize("noisy_rows", [(0,), (1,), (1, 2, 3)], ids=str)
def test_every_analysis_controls_error_rate_with_noisy_rows(noisy_rows):
    scenario = Scenario(noisy_rows=noisy_rows)
    assert max(measure_error_rates(scenario, 250).values()) <= 0.10 + compute_tolerance(0.10, 250)
    assert measure_sequential_error_rate(scenario, 40) <= 0.10 + compute_tolerance(0.10, 40)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("1 point", 0.6), ("2 points", 0.98)])
def test_true_gain_is_detected_with_sufficient_power(name, least):
    assert measure_power(*GAINS[name], 400) >= least - compute_tolerance(least, 400)


@pytest.mark.slow
def test_sequential_seeds_match_ten_seed_verdicts_with_fewer_trials_and_bounded_errors():
    savings = measure_savings(100)
    assert savings.trial_fraction <= 0.6 and savings.verdict_agreement >= 0.95
    assert measure_sequential_error_rate(Scenario(), 150) <= 0.05 + compute_tolerance(0.05, 150)


def compare_rows(*rows, **rule):
    """Compare each of `rows` with the first, with zero test-set variance."""
    runs = [[Measurement(value, np.zeros(50)) for value in row] for row in rows]
    return compare_with_first(runs, VerdictRule(**rule))


def test_two_rows_without_test_set_noise_get_student_interval():
    first, second = [70.0, 71.5, 70.7, 69.9], [72.6, 71.4, 72.2, 73.0]
    expected = stats.ttest_ind(second, first).confidence_interval()
    assert compare_rows(first, second)[0].interval == pytest.approx(tuple(expected))


def test_rows_with_equal_variance_get_dunnett_intervals():
    rows = [np.roll([-1.0, 0, 1], n) + 3 * n for n in range(3)]
    expected = stats.dunnett(*rows[1:], control=rows[0], rng=0).confidence_interval()
    actual = np.array([difference.interval for difference in compare_rows(*rows)])
    assert pytest.approx(np.array(expected), abs=0.02) == actual.T


UNIT_DEVIATIONS = np.array([-1.0, 0, 1])


def make_samples(*rows):
    return [Sample({n: Measurement(v, np.zeros(50)) for n, v in enumerate(row)}) for row in rows]


def get_half_width(difference):
    return np.diff(difference.interval)[0] / 2


def test_two_test_sets_share_familywise_error_rate():
    first, second = make_samples(UNIT_DEVIATIONS, np.roll(UNIT_DEVIATIONS, 1))
    test_set = Hypotheses([first, second], [[(1, second), (-1, first)]])
    (difference,), _ = evaluate_hypotheses([test_set, test_set], VerdictRule())
    assert get_half_width(difference) == pytest.approx(stats.t.isf(0.05 / 4, 4) * (2 / 3) ** 0.5)


def test_intervals_against_selected_best_row_cover_all_pairs():
    best, *others = rows = make_samples(*(np.roll(UNIT_DEVIATIONS, n) for n in range(3)))
    test_set = Hypotheses(rows, [[(1, row), (-1, best)] for row in others], is_all_pairs=True)
    ((difference, _),) = evaluate_hypotheses([test_set], VerdictRule())
    assert get_half_width(difference) == pytest.approx(
        compute_critical_value(0.05, 6, 3) * (2 / 3) ** 0.5
    )
    assert get_half_width(difference) >= stats.studentized_range.isf(0.05, 3, 6) / 3**0.5  # Tukey's


def test_zero_variance_row_does_not_narrow_other_intervals():
    difference, _ = compare_rows(UNIT_DEVIATIONS, np.roll(UNIT_DEVIATIONS, 1), [5, 5, 5])
    assert get_half_width(difference) == pytest.approx(
        compute_critical_value(0.05, 4, 2, 0.5) * (2 / 3) ** 0.5
    )


def test_noisy_rows_bound_the_pooled_variance_from_below():
    stable = [0.4 * UNIT_DEVIATIONS] * 6
    critical = compute_critical_value(0.05, 16, 7, 0.5)
    noisy_row = compare_rows(stable[0], UNIT_DEVIATIONS, *stable)[0]
    noisy_baseline = compare_rows(UNIT_DEVIATIONS, stable[0], *stable)[0]
    assert get_half_width(noisy_row) == pytest.approx(critical * (1.15 / 3) ** 0.5)
    assert get_half_width(noisy_baseline) == pytest.approx(critical * (1.4865 / 3) ** 0.5, rel=1e-4)


def test_rows_with_unequal_variance_get_bonferroni_corrected_welch_intervals():
    baseline, *others = rows = [
        UNIT_DEVIATIONS,
        2 + 1.5 * np.roll(UNIT_DEVIATIONS, 1),
        *[UNIT_DEVIATIONS] * 4,
        *[9 * UNIT_DEVIATIONS] * 2,
    ]
    expected = stats.ttest_ind(others[0], baseline, equal_var=False).confidence_interval(
        1 - 0.05 / 7
    )
    assert compare_rows(*rows)[0].interval == pytest.approx(tuple(expected), rel=5e-3)


def test_bartlett_p_value_matches_scipy():
    rows = [np.random.default_rng(count).normal(0, count, count) for count in (3, 4, 8)]
    variances = np.array([row.var(ddof=1) for row in rows])
    p_value = compute_bartlett_p_value(variances, np.array([2, 3, 7]))
    assert p_value == pytest.approx(stats.bartlett(*rows).pvalue)


def test_two_seeds_get_no_verdict_from_the_variance_of_other_rows():
    difference = compare_rows([70, 70.4], [73.4, 73], *[[70.1, 70.5]] * 6)[0]
    assert get_half_width(difference) == pytest.approx(stats.t.isf(0.05 / 14, 1) * 0.08**0.5)
    assert (difference.verdict, difference.estimate_required_seeds()) == ("too few seeds", 3)


def test_two_fixed_rows_get_the_paired_interval_over_identities():
    hits = np.random.default_rng(0).random((2, 200)) < [[0.5], [0.7]]
    rows = [[compute_measurement(make_query_results(row), "t2i R@1")] for row in hits]
    (difference,) = compare_with_first(
        rows, VerdictRule(interim_seed_counts=range(3, 11)), fixed_rows=(0, 1)
    )
    first, second = 100 * hits.reshape(2, -1, 2).mean(2)
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert difference.interval == pytest.approx(tuple(expected))


def test_trained_row_against_fixed_row_gets_one_sample_interval():
    fixed, trained = [70.0], [72.6, 71.4, 72.2]
    rows = [[Measurement(value, np.zeros(50)) for value in row] for row in (fixed, trained)]
    (difference,) = compare_with_first(rows, VerdictRule(), fixed_rows=(0,))
    expected = stats.ttest_1samp(np.array(trained) - 70, 0).confidence_interval()
    assert difference.interval == pytest.approx(tuple(expected))


def test_sequential_interval_uses_interim_significance_level():
    interim_seed_counts = range(3, 11)
    (difference,) = compare_rows(
        UNIT_DEVIATIONS, np.roll(UNIT_DEVIATIONS, 1), interim_seed_counts=interim_seed_counts
    )
    level = compute_interim_levels(0.05, interim_seed_counts)[3]
    assert level < 0.01
    assert get_half_width(difference) == pytest.approx(stats.t.isf(level / 2, 4) * (2 / 3) ** 0.5)


def test_critical_values_agree_with_a_simulation():
    random = np.random.default_rng(0)
    largest = abs(random.normal(size=(200_000, 5))).max(1) / np.sqrt(
        random.chisquare(2, 200_000) / 2
    )
    assert np.mean(largest > compute_critical_value(0.05, 2, 5)) == pytest.approx(0.05, abs=0.002)

    walks = random.normal(size=(200_000, 10)).cumsum(1) / np.sqrt(np.arange(1, 11))
    bounds = stats.norm.isf(np.array([*compute_interim_levels(0.05, range(3, 11)).values()]) / 2)
    assert (abs(walks[:, 2:]) > bounds).any(1).mean() == pytest.approx(0.05, abs=0.002)


@pytest.mark.parametrize("collapsed", [[[1, 73, 73.2]], [[1, 73, 73.2], [73, 2, 72.7]]])
def test_collapsed_seeds_do_not_change_verdicts_of_other_rows(collapsed):
    stable_rows = [[73.0, 73.3, 72.7], [75.2, 74.7, 75.0], [72.8, 73.1, 73.4]]
    verdicts = [difference.verdict for difference in compare_rows(*stable_rows, *collapsed)]
    assert verdicts == ["better", *["within noise"] * (1 + len(collapsed))]


def test_collapsed_baseline_seed_gives_no_significant_difference():
    assert not any(
        d.is_significant
        for d in compare_rows([1, 73, 73.2], [73.0, 73.3, 72.7], [73.4, 72.9, 73.1])
    )


def test_highly_correlated_rows_get_paired_interval():
    seed_effects = np.array([60.0, 70, 65, 75, 62, 68])
    assert (
        compare_rows(seed_effects, seed_effects + np.array([1, 1.1, 0.9, 1, 1.05, 0.95]))[0].verdict
        == "better"
    )


def test_verdict_depends_on_gain_and_margin():
    base = [69.7, 70.3, 70.0]

    def get_verdict(gain, **rule):
        return compare_rows(base, np.roll(base, 1) + gain, **rule)[0].verdict

    assert [get_verdict(gain) for gain in (2, -2, 0.5, 0.05)] == [
        "better",
        "worse",
        "too few seeds",
        "within noise",
    ]
    assert [get_verdict(0.05, margin=margin) for margin in (1, 0.5, 0.06)] == [
        "negligible",
        "too few seeds",
        "within noise",
    ]
    assert compare_rows([10], [90])[0].verdict == "too few seeds"


def test_difference_within_test_set_noise_does_not_request_more_seeds():
    first, second = (
        [compute_measurement(make_query_results(value), "t2i R@1")] * 3 for value in (70, 71)
    )
    (difference,) = compare_with_first([first, second], VerdictRule())
    assert (difference.delta, difference.verdict, difference.estimate_required_seeds()) == (
        1,
        "within noise",
        None,
    )


def test_estimated_seed_count_is_minimum_for_significance():
    def compare_with_seed_count(count):
        values = np.cos(np.arange(count) * 2 * np.pi / count)
        values /= values.std(ddof=1)
        return compare_rows(values, 1 - values)[0]

    required_count = compare_with_seed_count(3).estimate_required_seeds()
    assert (
        compare_with_seed_count(required_count).is_significant
        and not compare_with_seed_count(required_count - 1).is_significant
    )


@pytest.mark.parametrize("seed", range(5))
def test_formatted_interval_is_consistent_with_verdict_and_means(seed):
    random = np.random.default_rng(seed)
    for _ in range(40):
        rows = [
            random.normal(random.normal(0, 0.05), 0.02, random.integers(2, 6)) for _ in range(5)
        ]
        for row, difference in zip(rows[1:], compare_rows(*rows, margin=0.06), strict=True):
            low, high = map(float, format_interval(difference).strip("[]").split(","))
            is_within_margin = low >= -0.06 and high <= 0.06
            assert difference.delta == pytest.approx(row.mean() - rows[0].mean())
            assert (difference.verdict == "negligible") == is_within_margin
            assert (difference.verdict == "better") == (low > 0 and not is_within_margin)
            assert (difference.verdict == "worse") == (high < 0 and not is_within_margin)


def test_next_seed_is_allocated_to_row_with_fewer_seeds():
    counts = {"base": 5, "tied": 5, "behind": 3, "full": 10, "settled": 3}
    pairs = [("base", "behind"), ("base", "imported")]
    max_counts = dict.fromkeys(counts, 10)
    assert allocate_next_seeds(pairs[:1], counts, max_counts) == counts | {"behind": 4}
    assert allocate_next_seeds(pairs[1:], counts, max_counts) == counts | {"base": 6}
    assert allocate_next_seeds([("base", "full")], counts, max_counts) == counts | {"base": 6}
    assert allocate_next_seeds([("base", "tied")], counts, max_counts) == counts | {
        "base": 6,
        "tied": 6,
    }


def test_rsum_is_measured_over_both_directions():
    queries = make_query_results(70, 40)
    assert compute_measurement(queries, "rSum").mean == pytest.approx(
        summarize_queries(queries)["rSum"]
    )
