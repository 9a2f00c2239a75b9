"""The mean of the ROC curves of several strata, on a fixed grid."""

import numpy as np

from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray

FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)


def compute_mean_roc_curve(
    is_case: BoolArray, scores: FloatArray, strata: IndexArray, weights: FloatArray | None = None
) -> FloatArray | None:
    """Return the sensitivity at each of `FALSE_POSITIVE_RATES`, or None if there are no pairs.

    Each stratum counts by its number of pairs, so the area approximates the AUC within strata.

    Args:
        is_case: (samples,) true for a case, false for a control.
        scores: (samples,) higher for a case.
        strata: (samples,) the stratum indices.
        weights: (samples,) the weights, by default 1.
    """
    weights = np.ones(len(scores)) if weights is None else weights
    total = np.zeros(len(FALSE_POSITIVE_RATES))
    total_pair_count = 0.0
    for stratum in np.unique(strata):
        indices = np.flatnonzero(strata == stratum)
        ranks = np.unique(-scores[indices], return_inverse=True)[1]
        cases = np.r_[0, np.bincount(ranks, weights[indices] * is_case[indices]).cumsum()]
        controls = np.r_[0, np.bincount(ranks, weights[indices] * ~is_case[indices]).cumsum()]
        if pair_count := cases[-1] * controls[-1]:
            curve = np.interp(FALSE_POSITIVE_RATES, controls / controls[-1], cases / cases[-1])
            total += pair_count * curve
            total_pair_count += pair_count
    return total / total_pair_count if total_pair_count else None
