"""Critical values for multiple comparisons and for interim analyses."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtr, ndtr, stdtrit

_BIN_EDGES = np.linspace(0, 8, 401)
_WANG_TSIATIS_DELTA = 0.25


def _find_root(excess: Callable[[float], float], low: float, high: float) -> float:
    """Return the root of the decreasing function `excess`, clamped to [`low`, `high`]."""
    if excess(low) <= 0:
        return low
    if excess(high) >= 0:
        return high
    return float(brentq(excess, low, high, xtol=1e-8))


@cache
def _compute_max_normal_histogram(count: int, correlation: float) -> np.ndarray:
    """Return the probability of each bin for the maximum |z| of `count` equicorrelated normals."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(48)
    common = np.sqrt(correlation) * nodes
    independent_std = np.sqrt(1 - correlation)
    edges = _BIN_EDGES[:, None]
    inside = ndtr((edges - common) / independent_std) - ndtr((-edges - common) / independent_std)
    return np.diff(inside**count @ weights / weights.sum())


@cache
def compute_critical_value(
    alpha: float, dof: float, count: int = 1, correlation: float = 0.0
) -> float:
    """Return the value that the maximum |t| of `count` tests exceeds with probability `alpha`.

    With `correlation` 1/2 it is Dunnett's value, and with 0 the studentized maximum modulus.
    """
    if count == 1:
        return float(stdtrit(dof, 1 - alpha / 2))
    probabilities = _compute_max_normal_histogram(count, correlation)
    bin_centres = (_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2

    def compute_excess(log_value: float) -> float:
        return (
            float(probabilities @ chdtr(dof, dof * (bin_centres / np.exp(log_value)) ** 2)) - alpha
        )

    return float(np.exp(_find_root(compute_excess, 0.0, np.log(1e8))))


@cache
def compute_interim_levels(alpha: float, seed_counts: range) -> dict[int, float]:
    """Return the significance level at each of `seed_counts`, for an overall level of `alpha`.

    The boundary is Wang and Tsiatis's, which is stricter at early analyses than at the last.
    """
    counts = np.array(seed_counts)
    shape = (counts / counts[-1]) ** (_WANG_TSIATIS_DELTA - 0.5)

    def compute_excess(scale: float) -> float:
        return (
            _compute_crossing_probability(scale * shape * np.sqrt(counts), seed_counts[0]) - alpha
        )

    boundary = _find_root(compute_excess, 1.0, 8.0) * shape
    return dict(zip(seed_counts, (2 * ndtr(-boundary)).tolist(), strict=True))


def _compute_crossing_probability(bounds: np.ndarray, first_step_count: int) -> float:
    """Return the probability that a Gaussian random walk ever leaves ±`bounds`.

    `bounds[0]` applies after `first_step_count` steps, and each further bound one step later.
    """
    nodes, weights = np.polynomial.legendre.leggauss(96)
    positions = np.zeros(1)
    probabilities = np.ones(1)
    step_std = first_step_count**0.5
    crossing_probability = 0.0
    for bound in bounds:
        crossing_probability += 2 * probabilities @ ndtr((positions - bound) / step_std)
        steps = (bound * nodes[:, None] - positions) / step_std
        density = np.exp(-(steps**2) / 2) @ probabilities / (step_std * np.sqrt(2 * np.pi))
        positions = bound * nodes
        probabilities = bound * weights * density
        step_std = 1.0
    return crossing_probability
