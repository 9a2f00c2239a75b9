"""The test and interval of a model's gain over a model that is nested in it.

Without a true gain, the two models converge, and so the standard error of their difference shrinks
with the difference itself. A z-test with the observed standard error then has half the z that it
should. The test here takes its z from the conditional association instead. docs/added_value.md has
the derivation and the simulations.
"""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from molpath_platform.stats.bootstrap import Estimate
from molpath_platform.stats.out_of_fold import compute_variance_factor
from molpath_platform.stats.roc import Z_95, FloatArray, IndexArray
from molpath_platform.stats.strata import NO_GROUPS, RowGroups

# With smaller folds, as in leave-one-out validation, their offsets would absorb the whole score.
_MIN_MEAN_FOLD_SIZE = 5
_MIN_DEGREES_OF_FREEDOM = 5


def compute_association_z(
    residuals: FloatArray,
    scores: FloatArray,
    covariates: FloatArray,
    patient_indices: IndexArray,
    groups: RowGroups = NO_GROUPS,
) -> float:
    """Compute the score test of whether `scores` predict an outcome, given `covariates`.

    Both sides are projected off the covariates and the folds, and the variance is robust. So the
    test holds if either the outcome's model or a linear model of the scores is right.

    Args:
        residuals: (patients, outputs) the residuals of the outcome's regression on `covariates`.
        scores: (rows, outputs) held-out scores on a linear scale.
        covariates: (patients, columns) the design matrix.
        patient_indices: (rows,) the patient of each row. Each repeat has every patient once.
        groups: The folds and repeats of the models that gave `scores`.

    Returns:
        A standard normal statistic that is positive for scores in the right direction, or 0 if
        the covariates leave too few degrees of freedom.
    """
    patient_count = len(residuals)
    stds = covariates.std(axis=0)
    standardised = (covariates - covariates.mean(axis=0)) / np.where(stds > 1e-12, stds, np.inf)
    repeats = groups.build_strata(len(scores), by_fold=False, by_site=False)
    folds = groups.build_strata(len(scores), by_fold=True, by_site=False)
    products = np.zeros(patient_count)
    free_count = patient_count
    for repeat in np.unique(repeats):
        rows = np.flatnonzero(repeats == repeat)
        patients = patient_indices[rows]
        offsets = folds[rows, None] == np.unique(folds[rows])
        if len(rows) < _MIN_MEAN_FOLD_SIZE * offsets.shape[1]:
            offsets = np.ones((len(rows), 1), bool)
        basis = np.column_stack([standardised[patients], offsets])
        sides = np.hstack([residuals[patients], scores[rows]])
        coefficients, _, rank, _ = np.linalg.lstsq(basis, sides, rcond=1e-8)
        outcome_side, score_side = np.hsplit(sides - basis @ coefficients, 2)
        products[patients] += (outcome_side * score_side).sum(axis=1)
        free_count = min(free_count, patient_count - int(rank))
    if free_count < _MIN_DEGREES_OF_FREEDOM or not products.any():
        return 0.0
    variance = products @ products * patient_count / free_count
    if groups.is_out_of_fold:
        variance *= compute_variance_factor(0.0)
    return float(products.sum() / math.sqrt(variance))


def estimate_gain(
    gain: float, standard_error: float, association_z: float, is_out_of_fold: bool
) -> Estimate:
    """Compute the interval and p-value of `gain`. The interval excludes 0 exactly when p < 0.05.

    Args:
        gain: The metric of the larger model, less that of the nested one.
        standard_error: Its positive standard error for independent scores.
        association_z: The result of `compute_association_z` for the larger model's further input.
        is_out_of_fold: Whether the models were cross-validated.
    """
    factor = compute_variance_factor(gain / standard_error) if is_out_of_fold else 1.0
    margin = Z_95 * standard_error * math.sqrt(factor)
    if gain <= 0:
        return Estimate(gain, gain - margin, gain + margin, _compute_p(Z_95 * gain / margin))
    # The standard error under the null hypothesis is at least half of the observed one.
    z = min(max(association_z, 0.0), 2 * gain / standard_error)
    if z <= Z_95:
        null_margin = Z_95 * gain / z if z else math.inf
        low = min(gain - min(margin, null_margin), 0.0)
        return Estimate(gain, low, gain + margin, _compute_p(z))
    null_margin = Z_95 * gain / z

    def compute_excess(hypothesis: float) -> float:
        # A gain is quadratic in the effect, so its standard error is linear in the gain's root.
        weight = math.sqrt(hypothesis / gain)
        return gain - hypothesis - (1 - weight) * null_margin - weight * margin

    return Estimate(gain, float(brentq(compute_excess, 0, gain)), gain + margin, _compute_p(z))


def _compute_p(z: float) -> float:
    return 2 * float(ndtr(-abs(z)))
