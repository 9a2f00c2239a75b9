"""Tests of whether a metric is the same in several disjoint groups of patients.

Out-of-fold scores need no correction here. Their extra variance comes from the fitted models,
which all groups share, so it cancels in the differences between the groups.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from molpath_platform.stats.concordance import Concordance
from molpath_platform.stats.pairs import PairCounts, count_survival_pairs
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray

_PERMUTATION_COUNT = 2000
_MAX_VALUES_PER_BATCH = 1_000_000


def compare_estimates(values: FloatArray, variances: FloatArray) -> float:
    """Return the p-value of Cochran's Q for independent normal `values` with these `variances`."""
    deviations = values - np.average(values, weights=1 / variances)
    return float(chdtrc(len(values) - 1, (deviations**2 / variances).sum()))


def count_pairs_for_test(
    time: FloatArray, event: BoolArray, risk: FloatArray, strata: IndexArray
) -> PairCounts:
    """Apply `count_survival_pairs`, for a C-index that `compare_concordances` can take.

    The prior variance of a continuous outcome shrinks as the observed value departs from chance.
    That would inflate the weight of a small group that is extreme by chance, so it is disabled.
    """
    return replace(count_survival_pairs(time, event, risk, strata), is_continuous=False)


def compare_concordances(concordances: Sequence[Concordance]) -> float:
    """Return the p-value of equal AUCs or C-indices.

    Each variance is taken at the common value. With its own value, a small group that scores near 1
    by chance would get a large weight.
    """
    values = np.array([concordance.value for concordance in concordances])
    if not np.ptp(values):
        return 1.0
    unit_variances = np.array([concordance.unit_variance for concordance in concordances])
    common_value = np.average(values, weights=1 / unit_variances)
    return compare_estimates(values, unit_variances * common_value * (1 - common_value))


def compare_means(values: FloatArray, group_indices: IndexArray, seed: int) -> float:
    """Return the permutation p-value of equal means, which holds for rare errors too.

    Args:
        values: (patients,) a value of each patient, such as whether their call is right.
        group_indices: (patients,) the group of each, numbered from 0 without gaps.
        seed: The random seed.
    """
    sizes = np.bincount(group_indices)
    starts = sizes.cumsum() - sizes
    deviations = (values - values.mean())[np.argsort(group_indices, kind="stable")]

    def compute_statistics(rows: FloatArray) -> FloatArray:
        return (np.add.reduceat(rows, starts, axis=1) ** 2 / sizes).sum(axis=1)

    (observed,) = compute_statistics(deviations[None])
    rng = np.random.default_rng(seed)
    batch_size = max(1, _MAX_VALUES_PER_BATCH // len(values))
    extreme_count = 0
    for start in range(0, _PERMUTATION_COUNT, batch_size):
        rows = np.tile(deviations, (min(batch_size, _PERMUTATION_COUNT - start), 1))
        statistics = compute_statistics(rng.permuted(rows, axis=1))
        extreme_count += int((statistics >= observed * (1 - 1e-9)).sum())
    return (1 + extreme_count) / (1 + _PERMUTATION_COUNT)
