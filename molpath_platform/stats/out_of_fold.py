"""Tests and intervals for a statistic of out-of-fold predictions.

Two patients in different folds each train the model that scores the other. The part of a score
that is fitted noise therefore links them twice, which doubles its contribution to the variance.
The part that is signal does not. docs/validation.md has the derivation and the simulations.
"""

import math
from collections.abc import Callable

from scipy.optimize import brentq
from scipy.special import ndtr

from molpath_platform.stats.bootstrap import Estimate
from molpath_platform.stats.roc import Z_95

_HALF_NOISE_Z = 6.0
"""The effect, in standard errors, at which half of a score's variance counts as fitted noise."""


def compute_variance_factor(effect_z: float) -> float:
    """Compute the ratio of an out-of-fold statistic's variance to that for independent scores.

    Args:
        effect_z: The hypothesised true value's distance from chance, in standard errors for
            independent scores. It is 0 in a test against chance, whatever was observed.

    Returns:
        2 at chance, decreasing towards 1 for a strong effect.
    """
    return 1 + 1 / (1 + (effect_z / _HALF_NOISE_Z) ** 2)


def find_interval(
    value: float, get_standard_error: Callable[[float], float], bounds: tuple[float, float]
) -> tuple[float, float]:
    """Find the range of true values that a z-test of `value` does not reject at the 5% level.

    Args:
        value: The observed statistic.
        get_standard_error: Maps a hypothesised true value to the statistic's standard error.
        bounds: Finite limits of the interval.
    """

    def compute_excess(hypothesis: float) -> float:
        return abs(value - hypothesis) - Z_95 * get_standard_error(hypothesis)

    def find_limit(bound: float) -> float:
        # The search starts beside `value`, where the standard error is 0 if `value` is a bound.
        start = value + 1e-9 * (bound - value)
        if compute_excess(bound) <= 0:
            return bound
        if compute_excess(start) >= 0:
            return value
        return float(brentq(compute_excess, start, bound))

    return find_limit(bounds[0]), find_limit(bounds[1])


def invert_z_test(
    value: float,
    get_standard_error: Callable[[float], float],
    chance: float,
    bounds: tuple[float, float],
) -> Estimate:
    """Add a p-value against `chance` to the result of `find_interval` with these arguments.

    Both come from one test, so the interval excludes `chance` exactly when p < 0.05.
    """
    p = 2 * float(ndtr(-abs(value - chance) / get_standard_error(chance)))
    return Estimate(value, *find_interval(value, get_standard_error, bounds), p)


def estimate_effect(value: float, standard_error: float, noise_weight: float = 1.0) -> Estimate:
    """Compute the interval and p-value of an asymptotically normal effect that is 0 at chance.

    Args:
        value: The observed effect, such as a log hazard ratio.
        standard_error: Its positive standard error for independent scores.
        noise_weight: The fraction of the correction to apply. It is 1 for out-of-fold scores that
            are tested against their own target, and 0 for independent scores.
    """

    def get_standard_error(hypothesis: float) -> float:
        excess = compute_variance_factor(hypothesis / standard_error) - 1
        return standard_error * math.sqrt(1 + noise_weight * excess)

    max_margin = 2 * Z_95 * standard_error
    return invert_z_test(value, get_standard_error, 0.0, (value - max_margin, value + max_margin))


def widen_interval(estimate: Estimate, chance: float, bounds: tuple[float, float]) -> Estimate:
    """Correct an interval that assumed independent scores, and keep its asymmetry.

    Args:
        estimate: The statistic of out-of-fold scores. Without an interval, it is returned as is.
        chance: The statistic's value without a signal.
        bounds: The range of the statistic.
    """
    if estimate.low is None or estimate.high is None:
        return estimate
    value = estimate.value
    margins = (max(value - estimate.low, 0), max(estimate.high - value, 0))

    def get_standard_error(hypothesis: float) -> float:
        error = margins[hypothesis > value] / Z_95
        return error and error * math.sqrt(compute_variance_factor((hypothesis - chance) / error))

    limits = (max(value - 2 * margins[0], bounds[0]), min(value + 2 * margins[1], bounds[1]))
    return Estimate(value, *find_interval(value, get_standard_error, limits))
