"""Exact intervals for proportions, and intervals for their mean."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from molpath_platform.stats.bootstrap import Estimate

_TAIL_PROBABILITY = 0.025


def estimate_proportion(success_counts: np.ndarray, trial_counts: np.ndarray) -> Estimate:
    """Estimate a proportion, with its Clopper-Pearson interval.

    A patient's trials (slides, or repeats of the cross-validation) are taken to be fully
    correlated, so they do not narrow the interval.

    Args:
        success_counts: (patients,) the numerator of each patient.
        trial_counts: (patients,) the denominators, of which at least one is positive.
    """
    trial_count = float(trial_counts.sum())
    value = float(success_counts.sum()) / trial_count
    effective_count = trial_count**2 / float(trial_counts @ trial_counts)
    successes = value * effective_count
    failures = (1 - value) * effective_count
    low = betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes else 0
    high = betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures else 1
    return Estimate(value, float(low), float(high))


def average_proportions(estimates: Sequence[Estimate]) -> Estimate:
    """Average independent `estimates`, adding the margins of each side in quadrature."""
    values, lows, highs = np.array([(item.value, item.low, item.high) for item in estimates]).T
    value = float(values.mean())
    return Estimate(
        value,
        max(value - math.hypot(*(values - lows)) / len(values), 0.0),
        min(value + math.hypot(*(highs - values)) / len(values), 1.0),
    )
