"""ROC curves and their areas, as R's pROC defines them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.intp]

Z_95 = float(ndtri(0.975))


@dataclass(frozen=True)
class TestResult:
    """The result of a hypothesis test. The field names are also table columns."""

    statistic: float
    p: float


class OperatingPoint(NamedTuple):
    """One point of a ROC curve."""

    threshold: float
    sensitivity: float
    specificity: float


def compute_weighted_auc(is_case: BoolArray, scores: FloatArray, weights: np.ndarray) -> FloatArray:
    """Compute the AUC under each of many weightings, with one sort.

    Args:
        is_case: (samples,) true for a case, false for a control.
        scores: (samples,) higher for a case.
        weights: (resamples, samples).

    Returns:
        (resamples,) areas, which are NaN where the cases or the controls have no weight.
    """
    control_indices = np.flatnonzero(~is_case)
    control_indices = control_indices[np.argsort(scores[control_indices])]
    cumulative_weights = np.zeros((len(weights), len(control_indices) + 1), weights.dtype)
    np.cumsum(weights[:, control_indices], axis=1, out=cumulative_weights[:, 1:])
    control_scores = scores[control_indices]
    case_scores = scores[is_case]
    # A control with a lower score counts twice, and a tied control once.
    control_weights = (
        cumulative_weights[:, control_scores.searchsorted(case_scores)]
        + cumulative_weights[:, control_scores.searchsorted(case_scores, "right")]
    )
    case_weights = weights[:, is_case]
    concordant = np.einsum("ij,ij->i", control_weights, case_weights, dtype=np.float64)
    case_totals = case_weights.sum(axis=1, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        return concordant / (2 * case_totals * cumulative_weights[:, -1])


def compute_auc(is_case: BoolArray, scores: FloatArray) -> float:
    """Compute the area under the ROC curve, which is NaN without both cases and controls.

    Args:
        is_case: (samples,) true for a case, false for a control.
        scores: (samples,) higher for a case.
    """
    return float(compute_weighted_auc(is_case, scores, np.ones((1, len(scores))))[0])


def compute_roc_curve(
    is_case: BoolArray, scores: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute the thresholds (midway between adjacent scores), sensitivities and specificities.

    Args:
        is_case: (samples,) true for a case, false for a control.
        scores: (samples,) higher for a case.
    """
    unique_scores = np.unique(scores)
    thresholds: FloatArray = np.r_[-np.inf, (unique_scores[1:] + unique_scores[:-1]) / 2, np.inf]
    case_scores = np.sort(scores[is_case])
    control_scores = np.sort(scores[~is_case])
    sensitivity = 1 - case_scores.searchsorted(thresholds) / len(case_scores)
    specificity = control_scores.searchsorted(thresholds) / len(control_scores)
    return thresholds, sensitivity, specificity


def find_youden_point(is_case: BoolArray, scores: FloatArray) -> OperatingPoint:
    """Find the lowest threshold that maximises sensitivity plus specificity.

    Args:
        is_case: (samples,) true for a case, false for a control.
        scores: (samples,) higher for a case.
    """
    thresholds, sensitivity, specificity = compute_roc_curve(is_case, scores)
    index = np.argmax(np.round(sensitivity + specificity, 12))
    return OperatingPoint(
        float(thresholds[index]), float(sensitivity[index]), float(specificity[index])
    )
