"""The metrics of class probabilities: the AUC in its several forms, and the Brier score."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from molpath_platform.stats.bootstrap import Estimate, MetricKey, bootstrap_statistics
from molpath_platform.stats.concordance import (
    Concordance,
    average_concordances,
    compute_concordance,
    summarize_pairs,
)
from molpath_platform.stats.out_of_fold import find_interval
from molpath_platform.stats.pairs import count_roc_pairs
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray, compute_weighted_auc
from molpath_platform.stats.strata import RowGroups, sum_by_patient

# In smaller folds, too many of the micro AUC's pairs would be two classes of one patient.
_MIN_FOLD_SIZE_FOR_MICRO_AUC = 10
MIN_CLASS_SIZE_FOR_BOOTSTRAP = 100
"""With fewer patients in a class, the percentile interval of an AUC is too narrow."""


def estimate_score_metrics(
    is_label: BoolArray,
    scores: FloatArray,
    patient_indices: IndexArray,
    groups: RowGroups,
    thresholds: FloatArray | None,
) -> dict[MetricKey, Estimate]:
    """Compute the AUC of each class and their mean, the micro AUC and the Brier score.

    Args:
        is_label: (rows, classes) the one-hot true classes.
        scores: (rows, classes) probabilities.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        groups: The folds, repeats and sites of the rows.
        thresholds: (rows, classes) the threshold of each class in the row's model, or None.
    """
    estimates: dict[MetricKey, Estimate] = {}
    variance_factor = 1.0
    for name, by_site in groups.list_scopes("auc"):
        aucs = _compute_aucs(is_label, scores, patient_indices, groups, thresholds, by_site)
        for class_index, concordance in aucs.items():
            estimates[name, class_index] = concordance.estimate(groups.is_out_of_fold)
        if aucs and not by_site:
            estimates["auc_micro", None] = _estimate_micro_auc(
                is_label, scores, patient_indices, groups
            )
            if groups.is_out_of_fold:
                variance_factor = aucs[None].get_variance_factor(aucs[None].value)
    estimates["brier", None] = _estimate_brier(is_label, scores, patient_indices, variance_factor)
    return estimates


def bootstrap_aucs(
    is_label: BoolArray, scores: FloatArray, patient_indices: IndexArray, resamples: int, seed: int
) -> dict[MetricKey, Estimate]:
    """Compute percentile intervals of the AUCs of independent scores, as R's pROC does.

    Args:
        is_label: (rows, classes) the one-hot true classes.
        scores: (rows, classes) probabilities.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        resamples: The number of bootstrap resamples of patients.
        seed: The random seed.

    Returns:
        The estimates that have an interval. There are none if a class is too small.
    """
    class_sizes = np.count_nonzero(sum_by_patient(patient_indices, is_label), axis=0)
    if class_sizes.min() < MIN_CLASS_SIZE_FOR_BOOTSTRAP:
        return {}

    def compute_statistics(weights: np.ndarray) -> dict[MetricKey, np.ndarray]:
        row_weights = weights.astype(np.float32)[:, patient_indices]
        aucs: dict[MetricKey, np.ndarray] = {
            ("auc", index): compute_weighted_auc(is_label[:, index], scores[:, index], row_weights)
            for index in range(len(class_sizes))
        }
        return aucs | {("auc", None): np.mean(list(aucs.values()), axis=0)}

    patient_count = int(patient_indices.max()) + 1
    estimates = bootstrap_statistics(
        compute_statistics, patient_count, resamples=resamples, seed=seed
    )
    return {key: estimate for key, estimate in estimates.items() if estimate.low is not None}


def _compute_aucs(
    is_label: BoolArray,
    scores: FloatArray,
    patient_indices: IndexArray,
    groups: RowGroups,
    thresholds: FloatArray | None,
    by_site: bool,
) -> dict[int | None, Concordance]:
    """Return the AUCs that are defined by class index, and their mean under the key None."""
    aucs: dict[int | None, Concordance] = {}
    is_binary = scores.shape[1] == 2
    for index in [1] if is_binary else range(scores.shape[1]):
        concordance = compute_concordance(
            partial(count_roc_pairs, is_label[:, index]),
            scores[:, index],
            patient_indices,
            groups,
            by_site=by_site,
            thresholds=None if thresholds is None else thresholds[:, index],
        )
        if concordance:
            aucs[index] = concordance
    if not aucs:
        return {}
    if is_binary:
        return dict.fromkeys((None, 0, 1), aucs[1])
    return {None: average_concordances(list(aucs.values()))} | aucs


def _estimate_micro_auc(
    is_label: BoolArray, scores: FloatArray, patient_indices: IndexArray, groups: RowGroups
) -> Estimate:
    row_count, class_count = scores.shape
    strata = groups.build_strata(row_count, by_fold=True, by_site=False)
    if row_count < _MIN_FOLD_SIZE_FOR_MICRO_AUC * np.count_nonzero(np.bincount(strata)):
        strata = groups.build_strata(row_count, by_fold=False, by_site=False)
    counts = count_roc_pairs(is_label.ravel(), scores.ravel(), strata.repeat(class_count))
    concordance = summarize_pairs(counts, patient_indices.repeat(class_count))
    assert concordance is not None
    # Without a signal, the micro AUC is that of predicting the class fractions for everyone.
    fractions = is_label.mean(axis=0)
    (chance,) = compute_weighted_auc(
        np.arange(2 * class_count) < class_count,
        np.r_[fractions, fractions],
        np.r_[fractions, 1 - fractions][None],
    )
    return replace(concordance.estimate(groups.is_out_of_fold, float(chance)), p=None)


def _estimate_brier(
    is_label: BoolArray, scores: FloatArray, patient_indices: IndexArray, variance_factor: float
) -> Estimate:
    """Estimate the Brier score, with a score interval that lets the prevalence vary.

    `variance_factor` applies to the covariance of residuals and scores, which is the part of the
    squared error that fitted noise affects.
    """
    # The two classes of a binary target have the same error, which counts once.
    max_value = 1 if scores.shape[1] == 2 else 2
    errors = ((scores - is_label) ** 2).sum(axis=1) * max_value / 2
    value = float(errors.mean())
    variance = _compute_variance_of_mean(errors, patient_indices)
    if variance < 1e-24:
        return Estimate(value)
    if variance_factor > 1:
        products = (is_label - scores) * (scores - scores.mean(axis=0))
        noise = _compute_variance_of_mean(max_value * products.sum(axis=1), patient_indices)
        variance += (variance_factor - 1) * min(noise, variance)
    unit_variance = variance / (value * (max_value - value))

    def get_standard_error(hypothesis: float) -> float:
        return math.sqrt(unit_variance * hypothesis * (max_value - hypothesis))

    return Estimate(value, *find_interval(value, get_standard_error, (0.0, max_value)))


def _compute_variance_of_mean(values: FloatArray, patient_indices: IndexArray) -> float:
    residuals = np.bincount(patient_indices, values - values.mean())
    return float(residuals @ residuals) / len(values) ** 2
