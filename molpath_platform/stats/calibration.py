"""Probability calibration and conformal prediction sets, fitted to held-out predictions."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from molpath_platform.stats.roc import FloatArray, find_youden_point


def fit_temperature(logits: FloatArray, labels: NDArray[np.intp]) -> tuple[float, FloatArray]:
    """Fit temperature scaling with a bias per class, regularised towards the identity.

    Args:
        logits: (patients, classes) held-out logits.
        labels: (patients,) class indices.

    Returns:
        The positive `scale` and the `shift` (classes,) of `scale * logits + shift`.
    """
    patient_count, class_count = logits.shape
    # Platt's label smoothing keeps the scale finite where the classes separate perfectly.
    smoothing = 1 / (np.bincount(labels, minlength=class_count)[labels, None] + 2)
    one_hot = np.eye(class_count, dtype=bool)[labels]
    targets = np.where(one_hot, 1 - smoothing, smoothing / (class_count - 1))

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        scale = np.exp(parameters[0])
        log_probabilities = log_softmax(scale * logits + parameters[1:], axis=1)
        residuals = np.exp(log_probabilities) - targets
        gradient = np.r_[scale * (residuals * logits).sum(), residuals.sum(axis=0)] + 2 * parameters
        objective = parameters @ parameters - (targets * log_probabilities).sum()
        return objective / patient_count, gradient / patient_count

    solution = minimize(compute_objective, np.zeros(class_count + 1), jac=True, method="L-BFGS-B").x
    return float(np.exp(solution[0])), solution[1:]


def compute_conformal_thresholds(
    scores: FloatArray, labels: NDArray[np.intp], coverage: float
) -> list[float]:
    """Compute the minimum probability at which each class enters a prediction set.

    Each threshold comes from the patients of its class alone, so `coverage` holds for each class.

    Args:
        scores: (patients, classes) held-out probabilities.
        labels: (patients,) class indices.
        coverage: The fraction of a class's patients whose set should contain it.

    Returns:
        A threshold for each class. If too few of its patients support `coverage`, it is 0, and
        the class is in every set.
    """
    thresholds = []
    for class_index in range(scores.shape[1]):
        class_scores = np.sort(scores[labels == class_index, class_index])[::-1]
        rank = math.ceil(round((len(class_scores) + 1) * coverage, 9))
        thresholds.append(float(class_scores[rank - 1]) if rank <= len(class_scores) else 0.0)
    return thresholds


def find_class_thresholds(scores: FloatArray, labels: NDArray[np.intp]) -> list[float | None]:
    """Find each class's probability threshold that maximises Youden's J against the others.

    Args:
        scores: (patients, classes) held-out probabilities.
        labels: (patients,) class indices.

    Returns:
        A threshold for each class, or None if `labels` has none or only patients of that class.
        The thresholds of two classes sum to 1, so that they describe one decision.
    """

    def find_threshold(class_index: int) -> float | None:
        is_case = labels == class_index
        if is_case.all() or not is_case.any():
            return None
        threshold = find_youden_point(is_case, scores[:, class_index]).threshold
        # If no threshold beats chance, the prevalence is the optimum for calibrated probabilities.
        return threshold if math.isfinite(threshold) else float(is_case.mean())

    if scores.shape[1] > 2:
        return [find_threshold(class_index) for class_index in range(scores.shape[1])]
    threshold = find_threshold(1)
    return [None if threshold is None else 1 - threshold, threshold]
