"""Thresholds that reach a sensitivity or a specificity on new patients, from order statistics.

A new patient's score is equally likely to take each rank among those of n patients of their class.
It is therefore below the k-th lowest of them with probability k / (n + 1), whatever the scores'
distribution. The sample's own quantile ignores the + 1, and misses the rate on average.

Where even the lowest score is too high, the threshold assumes that the scores' logits are normal.
"""

import math

import numpy as np
import scipy  # It loads `scipy.stats` on first use, which most runs save.
from scipy.special import expit, logit

from molpath_platform.stats.roc import FloatArray

_ROUNDING_DIGITS = 9
_MIN_PROBABILITY = 1e-15


def find_threshold_rank(patient_count: int, rate: float, confidence: float | None) -> int:
    """Find the largest k for which the k-th lowest score is exceeded at `rate`, or 0 if none is.

    Args:
        patient_count: The number of scores.
        rate: The required fraction of new scores at or above the threshold.
        confidence: The probability of reaching `rate`. None reaches it on average.
    """
    if confidence is None:
        return math.floor(round((patient_count + 1) * (1 - rate), _ROUNDING_DIGITS))
    tail_probabilities = scipy.stats.binom.sf(np.arange(patient_count), patient_count, 1 - rate)
    return int((tail_probabilities.round(_ROUNDING_DIGITS) >= confidence).sum())


def count_required_patients(rate: float, confidence: float | None) -> int:
    """Return the smallest `patient_count` for which `find_threshold_rank` is positive."""
    count = rate / (1 - rate) if confidence is None else math.log(1 - confidence, rate)
    return max(math.ceil(round(count, _ROUNDING_DIGITS)), 1)


def find_sensitivity_threshold(
    case_scores: FloatArray, rate: float, confidence: float | None
) -> float:
    """Find the highest threshold that new cases reach at `rate`.

    Args:
        case_scores: The probabilities of at least two cases. If they are fewer than
            `count_required_patients`, the threshold is extrapolated below the lowest.
        rate: The required sensitivity.
        confidence: As in `find_threshold_rank`.
    """
    if rank := find_threshold_rank(len(case_scores), rate, confidence):
        return float(np.sort(case_scores)[rank - 1])
    bound = _compute_normal_bound(_compute_logits(case_scores), rate, confidence)
    return float(min(case_scores.min(), expit(bound)))


def find_specificity_threshold(
    control_scores: FloatArray, rate: float, confidence: float | None
) -> float:
    """Find the lowest threshold that new controls stay below at `rate`, even if scores are tied.

    The arguments mirror those of `find_sensitivity_threshold`.
    """
    if rank := find_threshold_rank(len(control_scores), rate, confidence):
        highest_negative = np.sort(control_scores)[-rank]
    else:
        bound = -_compute_normal_bound(-_compute_logits(control_scores), rate, confidence)
        highest_negative = max(control_scores.max(), expit(bound))
    return math.nextafter(highest_negative, math.inf)


def _compute_logits(scores: FloatArray) -> FloatArray:
    return logit(scores.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


def _compute_normal_bound(values: FloatArray, rate: float, confidence: float | None) -> float:
    """Return the lower prediction bound of normal `values`, or their tolerance bound."""
    count = len(values)
    if confidence is None:
        factor = scipy.stats.t.ppf(rate, count - 1) * math.sqrt(1 + 1 / count)
    else:
        noncentrality = scipy.stats.norm.ppf(rate) * math.sqrt(count)
        factor = scipy.stats.nct.ppf(confidence, count - 1, noncentrality) / math.sqrt(count)
    return float(values.mean() - factor * values.std(ddof=1))
