"""Fit a recalibration and a threshold to labelled patients' scores, once for each fold of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from molpath_platform.cohorts.values import get_class_key
from molpath_platform.config.calibration import Adjustment, OperatingThreshold, Recalibration
from molpath_platform.config.threshold import Threshold
from molpath_platform.errors import StudyError, format_list
from molpath_platform.stats.calibration import (
    compute_conformal_thresholds,
    find_class_thresholds,
    fit_temperature,
)
from molpath_platform.stats.rate_thresholds import (
    count_required_patients,
    find_sensitivity_threshold,
    find_specificity_threshold,
)
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray
from molpath_platform.stats.stable_folds import assign_patient_folds
from molpath_platform.studies.adjustment import compute_log_scores, transform_scores

_FOLD_COUNT = 10
_MIN_CLASS_SIZE = 5
_MIN_FRACTION_TO_EXTRAPOLATE = 0.5
"""Of the number of patients that a threshold needs without an assumed distribution."""
_MIN_NUMBER_COUNT = 20
_MIN_NUMBER_SLOPE = 0.01


@dataclass(frozen=True)
class LabelledScores:
    """Hold the held-out scores and the labels of distinct patients."""

    keys: Sequence[str]
    """The patients' identity keys, which decide their folds."""
    scores: FloatArray
    """(patients, classes) probabilities, or (patients, 1) predicted numbers."""
    labels: np.ndarray
    """(patients,) class indices, or true numbers."""
    model_folds: IndexArray | None = None
    """(patients,) the fold of each patient, if all are cross-validated."""


@dataclass(frozen=True)
class CalibrationFitter:
    """Fit the adjustments of one target."""

    classes: Sequence[str]
    """Empty for a numeric target."""
    recalibrates: bool
    threshold: Threshold | None
    coverage: float
    seed: int

    def cross_fit(self, data: LabelledScores) -> tuple[Adjustment, list[Adjustment], IndexArray]:
        """Fit to all patients of `data`, and to all but each fold of them.

        Returns:
            The fit to all patients, the fit that leaves out each fold, and each patient's fold.

        Raises:
            StudyError: `data` has too few patients, or the threshold's class is unknown.
        """
        if self.threshold:
            self._check_threshold_size(self.threshold, data.labels)
        if self.recalibrates:
            self._check_recalibration_size(data.labels)
        folds = self._assign_folds(data)
        fold_adjustments = [
            self.fit_adjustment(data.scores[folds != fold], data.labels[folds != fold])
            for fold in range(folds.max() + 1)
        ]
        return self.fit_adjustment(data.scores, data.labels), fold_adjustments, folds

    def fit_adjustment(self, scores: FloatArray, labels: np.ndarray) -> Adjustment:
        """Fit to `scores` and `labels`, which are as in `LabelledScores`."""
        recalibration = threshold = None
        if self.recalibrates and self.classes:
            recalibration = _fit_class_recalibration(scores, labels, self.coverage)
            scores = transform_scores(recalibration, scores)
        elif self.recalibrates:
            recalibration = _fit_number_recalibration(scores[:, 0], labels)
        if self.threshold:
            threshold = self._fit_threshold(self.threshold, scores, labels)
        return Adjustment(
            patient_count=len(labels), recalibration=recalibration, threshold=threshold
        )

    def _fit_threshold(
        self, threshold: Threshold, scores: FloatArray, labels: np.ndarray
    ) -> OperatingThreshold:
        class_index = self._find_class_index(threshold)
        trial_scores = scores[self._select_trials(threshold, labels), class_index]
        requirement = (threshold.rate, threshold.confidence)
        if threshold.metric == "sensitivity":
            probability = find_sensitivity_threshold(trial_scores, *requirement)
        else:
            probability = find_specificity_threshold(trial_scores, *requirement)
        return OperatingThreshold(
            class_index=class_index,
            probability=probability,
            class_patient_count=int((labels == class_index).sum()),
            is_extrapolated=len(trial_scores) < count_required_patients(*requirement),
        )

    def _find_class_index(self, threshold: Threshold) -> int:
        class_keys = [get_class_key(name) for name in self.classes]
        if get_class_key(threshold.class_name) not in class_keys:
            problem = (
                f"has the classes {format_list(self.classes)}" if class_keys else "is a number"
            )
            raise StudyError(
                f"`threshold` names the class {threshold.class_name!r}, but the target {problem}."
            )
        return class_keys.index(get_class_key(threshold.class_name))

    def _select_trials(self, threshold: Threshold, labels: np.ndarray) -> BoolArray:
        """Return the mask of the patients among whom the threshold's rate is measured."""
        is_case: BoolArray = labels == self._find_class_index(threshold)
        return is_case if threshold.metric == "sensitivity" else ~is_case

    def _check_threshold_size(self, threshold: Threshold, labels: np.ndarray) -> None:
        actual_count = int(self._select_trials(threshold, labels).sum())
        exact_count = count_required_patients(threshold.rate, threshold.confidence)
        min_count = max(math.ceil(_MIN_FRACTION_TO_EXTRAPOLATE * exact_count), _MIN_CLASS_SIZE)
        if actual_count < min_count:
            raise StudyError(
                f"{_format_requirement(threshold, min_count)}, but there are {actual_count:,}. Add "
                f"labelled patients, or lower `{threshold.metric}`."
            )

    def _check_recalibration_size(self, labels: np.ndarray) -> None:
        if not self.classes:
            if len(labels) < _MIN_NUMBER_COUNT:
                raise StudyError(
                    f"`calibrate_on` needs at least {_MIN_NUMBER_COUNT} labelled patients, but "
                    f"there are {len(labels)}."
                )
            return
        counts = np.bincount(labels, minlength=len(self.classes))
        if (counts >= _MIN_CLASS_SIZE).sum() < 2:
            sizes = (f"{count} {name}" for name, count in zip(self.classes, counts, strict=True))
            raise StudyError(
                f"`calibrate_on` needs at least {_MIN_CLASS_SIZE} labelled patients in each of two "
                f"classes, but there are {format_list(sizes)}."
            )

    def _assign_folds(self, data: LabelledScores) -> IndexArray:
        """Return the model's folds if they are usable, and otherwise stratified ones, from 0."""
        folds = data.model_folds
        if folds is None or not self._supports_fits(data.labels, folds):
            levels = data.labels
            if not self.classes:
                levels = np.quantile(data.labels, [0.25, 0.5, 0.75]).searchsorted(data.labels)
            # Stratified folds have equal prevalences, so the fits' offsets do not bias the AUC.
            cohorts = np.zeros_like(levels)
            folds = assign_patient_folds(data.keys, levels, cohorts, _FOLD_COUNT, self.seed)
        return np.unique(folds, return_inverse=True)[1]

    def _supports_fits(self, labels: np.ndarray, folds: IndexArray) -> bool:
        """Return whether leaving out any of `folds` leaves enough patients for an exact fit."""
        min_count = _MIN_NUMBER_COUNT
        if self.threshold:
            folds = folds[self._select_trials(self.threshold, labels)]
            min_count = count_required_patients(self.threshold.rate, self.threshold.confidence)
        return bool(len(folds) - np.bincount(folds).max() >= min_count)


def format_extrapolation_warning(threshold: Threshold) -> str:
    """Format the warning for a `threshold` that was fitted to too few patients to be exact."""
    exact_count = count_required_patients(threshold.rate, threshold.confidence)
    return (
        f"{_format_requirement(threshold, exact_count)} to hold for any distribution of scores. "
        "There are fewer, so the threshold is extrapolated beyond their most extreme score, on the "
        "assumption that the logits are normal. Add labelled patients."
    )


def _format_requirement(threshold: Threshold, patient_count: int) -> str:
    relation = "with" if threshold.metric == "sensitivity" else "without"
    confidence = f" at a confidence of {threshold.confidence:g}" if threshold.confidence else ""
    return (
        f"A {threshold.metric} of {threshold.rate:g}{confidence} needs at least {patient_count:,} "
        f"patients {relation} the class {threshold.class_name}"
    )


def _fit_class_recalibration(
    scores: FloatArray, labels: IndexArray, coverage: float
) -> Recalibration:
    log_scores = compute_log_scores(scores)
    # `fit_temperature` shrinks towards its input, so that first gets these patients' prevalences.
    class_counts = np.bincount(labels, minlength=scores.shape[1])
    offset = np.log((class_counts + 0.5) / class_counts.max()) - log_scores.mean(axis=0)
    scale, shift = fit_temperature(log_scores + offset, labels)
    linear_map = Recalibration(scale=scale, shift=(scale * offset + shift).tolist())
    new_scores = transform_scores(linear_map, scores)
    youden_thresholds = find_class_thresholds(new_scores, labels)
    thresholds = (
        float(mean) if threshold is None else threshold
        for threshold, mean in zip(youden_thresholds, new_scores.mean(axis=0), strict=True)
    )
    set_floor = compute_conformal_thresholds(new_scores, labels, coverage)
    return linear_map.model_copy(
        update={"thresholds": tuple(thresholds), "set_floor": tuple(set_floor)}
    )


def _fit_number_recalibration(predictions: FloatArray, values: FloatArray) -> Recalibration:
    """Fit a least-squares line, whose slope stays positive so that no ranking is reversed."""
    centred = predictions - predictions.mean()
    slope = float(centred @ values / (centred @ centred)) if np.ptp(predictions) else 1.0
    slope = max(slope, _MIN_NUMBER_SLOPE)
    return Recalibration(scale=slope, shift=(float(values.mean() - slope * predictions.mean()),))
