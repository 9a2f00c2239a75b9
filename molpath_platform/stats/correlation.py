"""Pearson's correlation within folds, with its interval and its test against chance."""

import math

import numpy as np

from molpath_platform.stats.bootstrap import Estimate
from molpath_platform.stats.out_of_fold import estimate_effect
from molpath_platform.stats.roc import FloatArray, IndexArray
from molpath_platform.stats.strata import RowGroups

_MIN_RELATIVE_STD = 1e-12
_MAX_CORRELATION = 1 - 1e-12


def estimate_correlation(
    values: FloatArray,
    predictions: FloatArray,
    patient_indices: IndexArray,
    groups: RowGroups,
    by_site: bool,
) -> Estimate | None:
    """Correlate the deviations from each fold's means, since fold models differ in their offsets.

    If most rows are alone in their fold, the folds are ignored.

    Args:
        values: (rows,) true values.
        predictions: (rows,) predicted values.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        groups: The folds, repeats and sites of the rows.
        by_site: Whether to remove each site's means too.

    Returns:
        The estimate, or None if the values or the predictions are constant in every stratum.
    """
    row_count = len(values)
    strata = groups.build_strata(row_count, by_fold=True, by_site=by_site)
    pooled_strata = groups.build_strata(row_count, by_fold=False, by_site=by_site)
    if _count_paired_rows(pooled_strata) > 2 * _count_paired_rows(strata):
        strata = pooled_strata
    x = _normalize_deviations(values, strata)
    y = _normalize_deviations(predictions, strata)
    if x is None or y is None:
        return None
    correlation = float(np.clip(x @ y, -1, 1))
    influences = np.bincount(patient_indices, x * y - correlation * (x**2 + y**2) / 2)
    free_count = row_count - len(np.unique(strata))
    degrees_of_freedom = free_count * len(influences) / row_count - 2
    if degrees_of_freedom <= 0:
        return Estimate(correlation)
    bounded = float(np.clip(correlation, -_MAX_CORRELATION, _MAX_CORRELATION))
    # On Fisher's scale, the larger of the robust variance and the variance for normal data.
    robust_variance = float(influences @ influences) * _count_paired_rows(strata) / free_count
    variance = max(robust_variance / (1 - bounded**2) ** 2, 1 / degrees_of_freedom)
    effect = estimate_effect(math.atanh(bounded), math.sqrt(variance), groups.is_out_of_fold)
    assert effect.low is not None and effect.high is not None
    return Estimate(correlation, math.tanh(effect.low), math.tanh(effect.high), effect.p)


def _count_paired_rows(strata: IndexArray) -> int:
    sizes = np.bincount(strata)
    return int(sizes[sizes > 1].sum())


def _normalize_deviations(values: FloatArray, strata: IndexArray) -> FloatArray | None:
    """Subtract each stratum's mean and scale to unit length. Return None if nothing varies."""
    deviations = values - np.bincount(strata, values)[strata] / np.bincount(strata)[strata]
    norm = np.linalg.norm(deviations)
    return deviations / norm if norm > _MIN_RELATIVE_STD * np.linalg.norm(values) else None
