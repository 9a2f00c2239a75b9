"""Classification, regression and survival metrics, with intervals and tests against chance."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from molpath_platform.stats import call_metrics, decision_metrics
from molpath_platform.stats.bootstrap import Estimate, MetricKey, bootstrap_statistics
from molpath_platform.stats.concordance import CHANCE, compute_concordance
from molpath_platform.stats.correlation import estimate_correlation
from molpath_platform.stats.out_of_fold import widen_interval
from molpath_platform.stats.pairs import count_survival_pairs
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray
from molpath_platform.stats.score_metrics import bootstrap_aucs, estimate_score_metrics
from molpath_platform.stats.strata import NO_GROUPS, RowGroups, sum_by_patient

CHANCE_LEVELS = {"auc": CHANCE, "c_index": CHANCE, "pearson_r": 0.0}
"""For each metric that is tested against chance, its value without a signal."""


def compute_classification_metrics(
    labels: IndexArray,
    predictions: IndexArray,
    scores: FloatArray,
    patient_indices: IndexArray,
    *,
    resamples: int,
    thresholds: FloatArray | None = None,
    is_in_set: BoolArray | None = None,
    groups: RowGroups = NO_GROUPS,
    seed: int = 0,
    includes_decision_metrics: bool = False,
) -> dict[MetricKey, Estimate]:
    """Compute overall and per-class metrics. Macro averages cover the classes in `labels`.

    Args:
        labels: (rows,) true class indices.
        predictions: (rows,) predicted class indices.
        scores: (rows, classes) probabilities.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        resamples: The number of bootstrap resamples of patients, for the few metrics whose
            intervals need them.
        thresholds: (rows, classes) the threshold of each class. If given, sensitivity and
            specificity are added. For two classes, they describe `predictions`.
        is_in_set: (rows, classes) the prediction sets. If given, their metrics are added.
        groups: The folds, repeats and sites of the rows.
        seed: The random seed.
        includes_decision_metrics: Whether to add the average precision, the calibration and, with
            `thresholds`, the predictive values.
    """
    class_count = scores.shape[1]
    is_label = np.eye(class_count, dtype=bool)[labels]
    is_predicted = np.eye(class_count, dtype=bool)[predictions]
    estimates = estimate_score_metrics(is_label, scores, patient_indices, groups, thresholds)
    if resamples and not groups.is_out_of_fold:
        bootstrapped = bootstrap_aucs(is_label, scores, patient_indices, resamples, seed)
        for key, estimate in bootstrapped.items():
            estimates[key] = replace(estimates[key], low=estimate.low, high=estimate.high)
    estimates |= call_metrics.estimate_call_metrics(
        is_label,
        is_predicted,
        patient_indices,
        is_out_of_fold=groups.is_out_of_fold,
        resamples=resamples,
        seed=seed,
    )
    if thresholds is not None:
        is_called = is_predicted if class_count == 2 else scores >= thresholds
        estimates |= call_metrics.estimate_operating_points(is_label, is_called, patient_indices)
        if includes_decision_metrics:
            estimates |= decision_metrics.estimate_predictive_values(
                is_label, is_called, patient_indices
            )
    if includes_decision_metrics:
        estimates |= decision_metrics.estimate_probability_metrics(
            is_label, scores, patient_indices, groups
        )
    if is_in_set is not None:
        estimates |= call_metrics.estimate_set_metrics(is_label, is_in_set, patient_indices)
    return estimates


def compute_regression_metrics(
    values: FloatArray,
    predictions: FloatArray,
    patient_indices: IndexArray,
    *,
    resamples: int,
    groups: RowGroups = NO_GROUPS,
    seed: int = 0,
) -> dict[MetricKey, Estimate]:
    """Compute the MAE, the RMSE, R² and Pearson's r.

    Args:
        values: (rows,) true values.
        predictions: (rows,) predicted values.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        resamples: The number of bootstrap resamples of patients, for all but Pearson's r.
        groups: The folds, repeats and sites of the rows.
        seed: The random seed.
    """
    centred = values - values.mean()
    errors = predictions - values
    terms = np.column_stack([np.ones(len(values)), centred, centred**2, np.abs(errors), errors**2])
    patient_terms = sum_by_patient(patient_indices, terms)

    def compute_statistics(weights: np.ndarray) -> dict[MetricKey, np.ndarray]:
        totals = (weights @ patient_terms).T
        mean, mean_square, mean_absolute_error, mean_squared_error = totals[1:] / totals[0]
        return {
            ("mae", None): mean_absolute_error,
            ("rmse", None): np.sqrt(mean_squared_error),
            ("r2", None): 1 - mean_squared_error / (mean_square - mean**2),
        }

    estimates = bootstrap_statistics(
        compute_statistics, len(patient_terms), resamples=resamples, seed=seed
    )
    if groups.is_out_of_fold and ("r2", None) in estimates:
        estimates["r2", None] = widen_interval(estimates["r2", None], 0.0, (-math.inf, 1.0))
    for name, by_site in groups.list_scopes("pearson_r"):
        if estimate := estimate_correlation(values, predictions, patient_indices, groups, by_site):
            estimates[name, None] = estimate
    return estimates


def compute_survival_metrics(
    time: FloatArray,
    event: BoolArray,
    risk: FloatArray,
    patient_indices: IndexArray,
    *,
    groups: RowGroups = NO_GROUPS,
) -> dict[MetricKey, Estimate]:
    """Compute Harrell's C.

    Args:
        time: (rows,) follow-up times.
        event: (rows,) true for an event, false for censoring.
        risk: (rows,) predicted risk, higher for an earlier event.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        groups: The folds, repeats and sites of the rows.
    """
    estimates: dict[MetricKey, Estimate] = {}
    for name, by_site in groups.list_scopes("c_index"):
        concordance = compute_concordance(
            partial(count_survival_pairs, time, event),
            risk,
            patient_indices,
            groups,
            by_site=by_site,
        )
        if concordance:
            estimates[name, None] = concordance.estimate(groups.is_out_of_fold)
    return estimates
