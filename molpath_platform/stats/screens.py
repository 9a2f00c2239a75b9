"""Univariate Cox and logistic models of many markers, fitted together by Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import expit

from molpath_platform.stats.folds import draw_stratified_sample
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform.stats.roc import (
    Z_95,
    BoolArray,
    FloatArray,
    IndexArray,
    compute_auc,
    find_youden_point,
)

_MAX_ITERATIONS = 40
_MAX_STEP = 1.0
_STEP_TOLERANCE = 1e-7
_INTERCEPT_ITERATIONS = 3
_MAX_SELECTED_MARKERS = 3
_SELECTION_FDR = 0.05
_TRAINING_FRACTION = 0.6


@dataclass(frozen=True)
class ScreenResult:
    """Hazard or odds ratios (markers,), per standard deviation of each marker.

    Every field is NaN for a marker that is constant or has an infinite ratio.
    """

    ratio: FloatArray
    ci_low: FloatArray
    ci_high: FloatArray
    p: FloatArray
    q: FloatArray

    def to_rows(self, ratio_column: str) -> list[dict[str, float]]:
        """Convert to one table row per marker, with `biomarker` numbered from 1.

        Args:
            ratio_column: The column name for `ratio`.
        """
        columns = (ratio_column, "ci_low", "ci_high", "p", "q")
        matrix = np.column_stack([self.ratio, self.ci_low, self.ci_high, self.p, self.q])
        return [
            dict(zip(columns, values, strict=True), biomarker=biomarker)
            for biomarker, values in enumerate(matrix.tolist(), 1)
        ]


def run_cox_screen(
    time: FloatArray, event: BoolArray, markers: FloatArray, strata: IndexArray | None = None
) -> ScreenResult:
    """Fit a univariate Cox model to each marker.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        markers: (patients, markers).
        strata: (patients,) the stratum indices, or None for one stratum.
    """
    risk_sets = RiskSets.from_outcomes(time, event, strata)
    x = _standardise_markers(markers)
    event_sums = x[event].sum(axis=0)

    def compute_derivatives(beta: FloatArray) -> tuple[FloatArray, FloatArray]:
        hazard = np.exp(x * beta - (x * beta).max(axis=0))
        hazard_sums = risk_sets.sum_per_event(hazard)
        mean = risk_sets.sum_per_event(hazard * x) / hazard_sums
        mean_square = risk_sets.sum_per_event(hazard * (x * x)) / hazard_sums
        return event_sums - mean.sum(axis=0), (mean_square - mean**2).sum(axis=0)

    return _solve_by_newton(compute_derivatives, x.shape[1])


def run_logistic_screen(is_case: BoolArray, markers: FloatArray) -> ScreenResult:
    """Fit a univariate logistic model to each marker.

    Args:
        is_case: (patients,) the outcome.
        markers: (patients, markers).
    """
    x = _standardise_markers(markers)
    intercept = np.zeros(markers.shape[1])

    def compute_derivatives(beta: FloatArray) -> tuple[FloatArray, FloatArray]:
        # Refit the intercept, so that the derivatives are those of the slope's profile likelihood.
        for _ in range(_INTERCEPT_ITERATIONS):
            probability = expit(intercept + x * beta)
            residuals = is_case[:, None] - probability
            weights = probability * (1 - probability)
            intercept[:] += (residuals.sum(axis=0) / weights.sum(axis=0)).clip(-2, 2)
        centred = x - (weights * x).sum(axis=0) / weights.sum(axis=0)
        return (residuals * centred).sum(axis=0), (weights * centred**2).sum(axis=0)

    return _solve_by_newton(compute_derivatives, x.shape[1])


def evaluate_repeated_splits(
    is_case: BoolArray, markers: FloatArray, *, repeats: int = 100, seed: int = 0
) -> tuple[dict[str, FloatArray], FloatArray]:
    """Evaluate marker selection and logistic regression on random 60/40 splits.

    The markers, the coefficients and the threshold all come from the training 60%.

    Args:
        is_case: (patients,) the outcome.
        markers: (patients, markers).
        repeats: The number of splits.
        seed: The random seed.

    Returns:
        The held-out `auc`, `sensitivity` and `specificity` (repeats,), and the fraction of the
        splits that selected each marker (markers,).
    """
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(seed)
    split_metrics = []
    selection_rates = np.zeros(markers.shape[1])
    for _ in range(repeats):
        is_training = draw_stratified_sample(is_case, _TRAINING_FRACTION, rng)
        x = _standardise_markers(markers, is_training)
        training_labels = is_case[is_training]
        selected = _select_markers(x[is_training], training_labels)
        model = LogisticRegression().fit(x[is_training][:, selected], training_labels)
        scores = model.decision_function(x[:, selected])
        threshold = find_youden_point(training_labels, scores[is_training]).threshold
        test_labels = is_case[~is_training]
        test_scores = scores[~is_training]
        is_positive = test_scores >= threshold
        sensitivity = is_positive[test_labels].mean()
        specificity = 1 - is_positive[~test_labels].mean()
        split_metrics.append((compute_auc(test_labels, test_scores), sensitivity, specificity))
        selection_rates[selected] += 1 / repeats
    names = ("auc", "sensitivity", "specificity")
    return dict(zip(names, np.array(split_metrics).T, strict=True)), selection_rates


def _select_markers(x: FloatArray, is_case: BoolArray) -> np.ndarray:
    """Return the indices of the strongest significant markers, or else of the strongest one."""
    # The score test stays finite for a marker that separates the classes.
    chi2 = (x.T @ (is_case - is_case.mean())) ** 2 / (len(is_case) * is_case.var())
    q_values = stats.false_discovery_control(stats.chi2.sf(chi2, 1))
    significant_count = int((q_values < _SELECTION_FDR).sum())
    return np.argsort(-chi2)[: np.clip(significant_count, 1, _MAX_SELECTED_MARKERS)]


def _standardise_markers(markers: FloatArray, rows: BoolArray | slice = slice(None)) -> FloatArray:
    """Standardise by the mean and standard deviation of `rows`. A constant marker becomes 0."""
    reference = markers[rows]
    std = np.where(np.ptp(reference, axis=0), reference.std(axis=0), np.inf)
    return (markers - reference.mean(axis=0)) / std


def _solve_by_newton(
    compute_derivatives: Callable[[FloatArray], tuple[FloatArray, FloatArray]], marker_count: int
) -> ScreenResult:
    """Maximise each likelihood. `compute_derivatives` maps beta to the score and information."""
    beta = np.zeros(marker_count)
    max_step = np.full(marker_count, _MAX_STEP)
    step = np.zeros(marker_count)
    with np.errstate(all="ignore"):
        for _ in range(_MAX_ITERATIONS):
            score, information = compute_derivatives(beta)
            has_overshot = score * step < 0
            max_step[has_overshot] /= 2
            step = np.clip(score / information, -max_step, max_step)
            beta += step
            if not (np.abs(step) > _STEP_TOLERANCE).any():
                break
        has_converged = (np.abs(score / information) < 1e-4) & (information > 1e-3)
        beta = np.where(has_converged, beta, np.nan)
        se = information**-0.5
        p = 2 * stats.norm.sf(np.abs(beta / se))
        q = np.full(marker_count, np.nan)
        q[has_converged] = stats.false_discovery_control(p[has_converged])
        return ScreenResult(np.exp(beta), np.exp(beta - Z_95 * se), np.exp(beta + Z_95 * se), p, q)
