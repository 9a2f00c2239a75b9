"""The metrics of predicted classes: accuracy, kappa, precision, recall and their relatives."""

import numpy as np

from molpath_platform.stats.bootstrap import Estimate, MetricKey, bootstrap_statistics
from molpath_platform.stats.out_of_fold import widen_interval
from molpath_platform.stats.proportions import average_proportions, estimate_proportion
from molpath_platform.stats.roc import BoolArray, IndexArray
from molpath_platform.stats.strata import sum_by_patient


def estimate_call_metrics(
    is_label: BoolArray,
    is_predicted: BoolArray,
    patient_indices: IndexArray,
    *,
    is_out_of_fold: bool,
    resamples: int,
    seed: int,
) -> dict[MetricKey, Estimate]:
    """Compute the overall metrics, and those of each class that has a patient.

    Args:
        is_label: (rows, classes) the one-hot true classes.
        is_predicted: (rows, classes) the one-hot predicted classes.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
        is_out_of_fold: Whether to widen the intervals of the metrics that have a chance level.
        resamples: The number of bootstrap resamples, for kappa and the mean precision and F1.
        seed: The random seed.
    """
    labelled = sum_by_patient(patient_indices, is_label)
    predicted = sum_by_patient(patient_indices, is_predicted)
    correct = sum_by_patient(patient_indices, is_label & is_predicted)
    present_classes = np.flatnonzero(labelled.any(axis=0)).tolist()

    def compute_statistics(weights: np.ndarray) -> dict[MetricKey, np.ndarray]:
        label_counts = weights @ labelled
        predicted_counts = weights @ predicted
        true_positives = weights @ correct
        total = label_counts.sum(axis=1)
        accuracy = true_positives.sum(axis=1) / total
        chance_agreement = (label_counts * predicted_counts).sum(axis=1) / total**2
        precision = np.where(predicted_counts > 0, true_positives / predicted_counts, 0)
        f1 = 2 * true_positives / (label_counts + predicted_counts)
        return {
            ("kappa", None): (accuracy - chance_agreement) / (1 - chance_agreement),
            ("precision", None): precision[:, present_classes].mean(axis=1),
            ("f1", None): f1[:, present_classes].mean(axis=1),
            ("precision_weighted", None): (precision * label_counts).sum(axis=1) / total,
            ("f1_weighted", None): np.nansum(f1 * label_counts, axis=1) / total,
        }

    estimates = bootstrap_statistics(
        compute_statistics, len(labelled), resamples=resamples, seed=seed
    )
    estimates["accuracy", None] = estimate_proportion(correct.sum(axis=1), labelled.sum(axis=1))
    estimates["recall_weighted", None] = estimates["accuracy", None]
    for index in present_classes:
        counts = (labelled[:, index], predicted[:, index], correct[:, index])
        for name, estimate in _estimate_class_metrics(*counts).items():
            estimates[name, index] = estimate
    mean_recall = average_proportions([estimates["recall", index] for index in present_classes])
    if is_out_of_fold:
        mean_recall = widen_interval(mean_recall, 1 / len(present_classes), (0.0, 1.0))
        if ("kappa", None) in estimates:
            estimates["kappa", None] = widen_interval(estimates["kappa", None], 0.0, (-1.0, 1.0))
    return estimates | {("balanced_accuracy", None): mean_recall, ("recall", None): mean_recall}


def estimate_operating_points(
    is_label: BoolArray, is_called: BoolArray, patient_indices: IndexArray
) -> dict[MetricKey, Estimate]:
    """Compute the sensitivity and specificity of each class that has a patient.

    Args:
        is_label: (rows, classes) the one-hot true classes.
        is_called: (rows, classes) true where a row is called positive for a class.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
    """
    estimates: dict[MetricKey, Estimate] = {}
    for name, is_trial in (("sensitivity", is_label), ("specificity", ~is_label)):
        trials = sum_by_patient(patient_indices, is_trial)
        successes = sum_by_patient(patient_indices, is_trial & (is_called == is_label))
        for index in np.flatnonzero(is_label.any(axis=0) & is_trial.any(axis=0)).tolist():
            estimates[name, index] = estimate_proportion(successes[:, index], trials[:, index])
    return estimates


def estimate_set_metrics(
    is_label: BoolArray, is_in_set: BoolArray, patient_indices: IndexArray
) -> dict[MetricKey, Estimate]:
    """Compute the size of prediction sets, and their coverage overall and of each true class.

    Args:
        is_label: (rows, classes) the one-hot true classes.
        is_in_set: (rows, classes) true for the classes in each row's set.
        patient_indices: (rows,) the patient of each row, numbered from 0 without gaps.
    """
    labelled = sum_by_patient(patient_indices, is_label)
    covered = sum_by_patient(patient_indices, is_label & is_in_set)
    row_counts = labelled.sum(axis=1)
    set_sizes = is_in_set.sum(axis=1)
    unsure_counts = np.bincount(patient_indices, set_sizes > 1)
    estimates: dict[MetricKey, Estimate] = {
        ("set_coverage", None): estimate_proportion(covered.sum(axis=1), row_counts),
        ("set_size", None): Estimate(float(set_sizes.mean())),
        ("unsure", None): estimate_proportion(unsure_counts, row_counts),
    }
    for index in np.flatnonzero(labelled.any(axis=0)).tolist():
        estimates["set_coverage", index] = estimate_proportion(
            covered[:, index], labelled[:, index]
        )
    return estimates


def estimate_f1(labelled: np.ndarray, predicted: np.ndarray, correct: np.ndarray) -> Estimate:
    """Compute a class's F1 from its counts of labels, calls and hits, each (patients,)."""
    # F1 is a monotone function of the Jaccard index, which is a proportion.
    jaccard = estimate_proportion(correct, labelled + predicted - correct)
    assert jaccard.low is not None and jaccard.high is not None
    values = (jaccard.value, jaccard.low, jaccard.high)
    return Estimate(*(2 * value / (1 + value) for value in values))


def _estimate_class_metrics(
    labelled: np.ndarray, predicted: np.ndarray, correct: np.ndarray
) -> dict[str, Estimate]:
    """Compute one class's metrics from its counts, each (patients,)."""
    return {
        "precision": estimate_proportion(correct, predicted) if predicted.any() else Estimate(0.0),
        "recall": estimate_proportion(correct, labelled),
        "f1": estimate_f1(labelled, predicted, correct),
    }
