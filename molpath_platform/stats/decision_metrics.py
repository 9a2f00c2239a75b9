"""The metrics that a clinical decision needs: predictive values, calibration and net benefit."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from molpath_platform.stats.bootstrap import Estimate, MetricKey
from molpath_platform.stats.call_metrics import estimate_f1
from molpath_platform.stats.out_of_fold import estimate_effect, widen_interval
from molpath_platform.stats.proportions import average_proportions, estimate_proportion
from molpath_platform.stats.roc import Z_95, BoolArray, FloatArray, IndexArray
from molpath_platform.stats.strata import RowGroups, sum_by_patient

DECISION_THRESHOLDS = np.arange(1, 100) / 100
_MIN_PROBABILITY = 1e-12
_MAX_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-8
_MIN_LOGIT_RANGE = 1e-6


class DecisionCurve(NamedTuple):
    """The net benefit at each of `DECISION_THRESHOLDS`. The field names are table columns."""

    net_benefit: FloatArray
    ci_low: FloatArray
    ci_high: FloatArray
    treat_all: FloatArray


def estimate_predictive_values(
    is_label: BoolArray, is_called: BoolArray, patient_indices: IndexArray
) -> dict[MetricKey, Estimate]:
    """Compute the PPV, NPV, accuracy and F1 of each class that has a patient, against the rest.

    Args:
        is_label: (rows, classes) the one-hot true classes.
        is_called: (rows, classes) true where a row is called positive for a class.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.

    Returns:
        The estimates. A PPV needs a positive call, and an NPV a negative one.
    """
    labelled = sum_by_patient(patient_indices, is_label)
    called = sum_by_patient(patient_indices, is_called)
    true_positives = sum_by_patient(patient_indices, is_label & is_called)
    row_counts = labelled.sum(axis=1)
    estimates: dict[MetricKey, Estimate] = {}
    for index in np.flatnonzero(labelled.any(axis=0)).tolist():
        hits = true_positives[:, index]
        negative_calls = row_counts - called[:, index]
        true_negatives = negative_calls - labelled[:, index] + hits
        if called[:, index].any():
            estimates["ppv", index] = estimate_proportion(hits, called[:, index])
        if negative_calls.any():
            estimates["npv", index] = estimate_proportion(true_negatives, negative_calls)
        estimates["accuracy_at_threshold", index] = estimate_proportion(
            hits + true_negatives, row_counts
        )
        estimates["f1_at_threshold", index] = estimate_f1(
            labelled[:, index], called[:, index], hits
        )
    return estimates


def estimate_probability_metrics(
    is_label: BoolArray, scores: FloatArray, patient_indices: IndexArray, groups: RowGroups
) -> dict[MetricKey, Estimate]:
    """Compute the average precision and the calibration of each class against the rest.

    Args:
        is_label: (rows, classes) the one-hot true classes.
        scores: (rows, classes) probabilities.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        groups: The folds and repeats of the rows.
    """
    estimates: dict[MetricKey, Estimate] = {}
    precisions = []
    for index in np.flatnonzero(is_label.any(axis=0) & ~is_label.all(axis=0)).tolist():
        arguments = (is_label[:, index], scores[:, index], patient_indices, groups)
        precisions.append(estimate_average_precision(*arguments))
        estimates["average_precision", index] = precisions[-1]
        for name, estimate in _estimate_calibration(*arguments).items():
            estimates[name, index] = estimate
    if precisions:
        estimates["average_precision", None] = average_proportions(precisions)
    if scores.shape[1] == 2 and ("calibration_slope", 1) in estimates:
        estimates["calibration_slope", None] = estimates["calibration_slope", 1]
    return estimates


def compute_precision_recall(
    is_case: BoolArray, scores: FloatArray, thresholds: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute the precision and recall of calling `scores` from each of `thresholds`.

    Args:
        is_case: (rows,) true for a case.
        scores: (rows,) higher for a case.
        thresholds: Values of at most the highest score.
    """
    true_positives = _count_at_least(scores[is_case], thresholds)
    return true_positives / _count_at_least(scores, thresholds), true_positives / is_case.sum()


def estimate_average_precision(
    is_case: BoolArray, scores: FloatArray, patient_indices: IndexArray, groups: RowGroups
) -> Estimate:
    """Compute the area under the precision-recall curve without interpolation, over all repeats.

    It is the mean over the cases of the precision at their score, and its interval is that of a
    proportion of the cases. `estimate_probability_metrics` describes the arguments.
    """
    repeats = groups.build_strata(len(scores), by_fold=False, by_site=False)
    precisions = np.zeros(len(scores))
    for repeat in np.unique(repeats[is_case]):
        is_in_repeat = repeats == repeat
        precisions[is_in_repeat & is_case], _ = compute_precision_recall(
            is_case[is_in_repeat], scores[is_in_repeat], scores[is_in_repeat & is_case]
        )
    estimate = estimate_proportion(
        np.bincount(patient_indices, precisions), np.bincount(patient_indices, is_case)
    )
    if groups.is_out_of_fold:
        return widen_interval(estimate, float(is_case.mean()), (0.0, 1.0))
    return estimate


def compute_decision_curve(
    is_case: BoolArray, scores: FloatArray, patient_count: int
) -> DecisionCurve:
    """Compute the net benefit of treating the rows whose score reaches each threshold.

    The interval combines Wilson's intervals of the fractions of true and of false positives, so
    it has a width even where nobody is treated.

    Args:
        is_case: (rows,) true for a case.
        scores: (rows,) probabilities of being a case.
        patient_count: The number of distinct patients among the rows.
    """
    odds = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    true_fraction = _count_at_least(scores[is_case], DECISION_THRESHOLDS) / len(scores)
    false_fraction = _count_at_least(scores[~is_case], DECISION_THRESHOLDS) / len(scores)
    true_below, true_above = _compute_wilson_margins(true_fraction, patient_count)
    false_below, false_above = odds * _compute_wilson_margins(false_fraction, patient_count)
    # The two fractions are cells of one multinomial, so they are negatively correlated.
    complements = np.maximum((1 - true_fraction) * (1 - false_fraction), _MIN_PROBABILITY)
    correlation = np.sqrt(true_fraction * false_fraction / complements)

    def combine_margins(first: FloatArray, second: FloatArray) -> FloatArray:
        return np.sqrt(first**2 + second**2 + 2 * correlation * first * second)

    net_benefit = true_fraction - odds * false_fraction
    return DecisionCurve(
        net_benefit,
        net_benefit - combine_margins(true_below, false_above),
        net_benefit + combine_margins(true_above, false_below),
        is_case.mean() - odds * (1 - is_case.mean()),
    )


def _count_at_least(scores: FloatArray, thresholds: FloatArray) -> IndexArray:
    return len(scores) - np.sort(scores).searchsorted(thresholds)


def _compute_wilson_margins(fractions: FloatArray, count: int) -> FloatArray:
    """Return the distances, (2, fractions), to the lower and the upper bounds."""
    weight = Z_95**2 / count
    offset = weight * (0.5 - fractions) / (1 + weight)
    half_width = np.sqrt(weight * fractions * (1 - fractions) + weight**2 / 4) / (1 + weight)
    return np.array([half_width - offset, half_width + offset])


def _estimate_calibration(
    is_case: BoolArray, scores: FloatArray, patient_indices: IndexArray, groups: RowGroups
) -> dict[str, Estimate]:
    """Fit the logistic slope on the scores' logits, and the intercept at a slope of 1."""
    logits = logit(scores.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    ones = np.ones((len(scores), 1))
    estimates = {}
    if fit := _fit_logistic(is_case, ones, logits, patient_indices):
        estimates["calibration_intercept"] = replace(estimate_effect(*fit, noise_weight=0), p=None)
    cases, controls = logits[is_case], logits[~is_case]
    # If the scores separate the classes, or are constant, the slope has no finite estimate.
    if min(cases.max() - controls.min(), controls.max() - cases.min()) < _MIN_LOGIT_RANGE:
        return estimates
    design = np.column_stack([ones, logits - logits.mean()])
    if fit := _fit_logistic(is_case, design, np.zeros(len(scores)), patient_indices):
        slope = estimate_effect(*fit, noise_weight=groups.is_out_of_fold)
        estimates["calibration_slope"] = replace(slope, p=None)
    return estimates


def _fit_logistic(
    is_case: BoolArray, design: FloatArray, offsets: FloatArray, patient_indices: IndexArray
) -> tuple[float, float] | None:
    """Return the last coefficient and its standard error, or None without convergence.

    The first column of `design` is constant. The variance is the larger of the model's, in which
    a patient counts once, and the robust one.
    """
    coefficients = np.zeros(design.shape[1])
    coefficients[0] = logit(is_case.mean()) - np.median(offsets)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = expit(offsets + design @ coefficients)
        variances = np.maximum(probabilities * (1 - probabilities), _MIN_PROBABILITY)
        covariance = np.linalg.inv((design.T * variances) @ design)
        gradients = design * (is_case - probabilities)[:, None]
        step = covariance @ gradients.sum(axis=0)
        step_size = math.sqrt(np.mean((design @ step) ** 2))
        # A full step can overshoot where the probabilities are extreme.
        coefficients += step / max(step_size, 1)
        if step_size < _NEWTON_TOLERANCE:
            influences = np.bincount(patient_indices, gradients @ covariance[-1])
            model_variance = covariance[-1, -1] * len(design) / len(influences)
            return float(coefficients[-1]), math.sqrt(max(model_variance, influences @ influences))
    return None
