"""CPU time of 1,000 bootstrap resamples of a four-class study's metrics."""

from functools import partial

import numpy as np
from scipy.special import softmax
from sklearn import metrics

from benchmarks.common import BenchmarkContext, TableRows, measure_min_time
from molpath_platform.stats.metrics import compute_classification_metrics

_RESAMPLE_COUNT = 1000


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table for three cohort sizes."""
    yield ["Patients", "MolPath (s)", "scikit-learn loop (s)", "Ratio", "Target"]
    rng = np.random.default_rng(0)
    for patient_count in (100, 856, 8560):
        labels = np.arange(patient_count) % 4
        scores = softmax(np.eye(4)[labels] + rng.normal(size=(patient_count, 4)), axis=1)
        molpath_s = measure_min_time(partial(_bootstrap_with_molpath, labels, scores))
        reference_s = measure_min_time(
            partial(_bootstrap_with_sklearn, labels, scores, rng), repeat_count=1
        )
        yield [
            f"{patient_count:,}",
            f"{molpath_s:.3f}",
            f"{reference_s:.1f}",
            f"{reference_s / molpath_s:.0f}x",
            "10x",
        ]


def _bootstrap_with_molpath(labels: np.ndarray, scores: np.ndarray) -> None:
    patient_indices = np.arange(len(labels))
    compute_classification_metrics(
        labels, scores.argmax(axis=1), scores, patient_indices, resamples=_RESAMPLE_COUNT
    )


def _bootstrap_with_sklearn(
    labels: np.ndarray, scores: np.ndarray, rng: np.random.Generator
) -> None:
    for _ in range(_RESAMPLE_COUNT):
        indices = rng.integers(len(labels), size=len(labels))
        sampled_labels = labels[indices]
        sampled_scores = scores[indices]
        predictions = sampled_scores.argmax(axis=1)
        metrics.cohen_kappa_score(sampled_labels, predictions)
        metrics.precision_recall_fscore_support(sampled_labels, predictions, zero_division=0)
        metrics.roc_auc_score(sampled_labels, sampled_scores, multi_class="ovr", average=None)
        metrics.roc_auc_score(sampled_labels, sampled_scores, multi_class="ovr", average="micro")
