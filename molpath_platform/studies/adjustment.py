"""Apply a fitted recalibration and threshold to the scores of a patient, their slides and tiles.

The model's own scores are cached and adjusted afterwards, so that no slide is scored again when
`calibrate_on` or `threshold` changes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from molpath_platform.config.calibration import (
    Adjustment,
    Calibration,
    OperatingThreshold,
    Recalibration,
)
from molpath_platform.methods.base import Arrays, Method
from molpath_platform.stats.roc import FloatArray, IndexArray
from molpath_platform.studies.fitted_model import FittedModel
from molpath_platform.studies.outputs import estimate_tile_std

_SCORE_KEYS = ("patient", "slides", "tiles")


def select_adjustments(
    calibrations: Sequence[Calibration],
    target_index: int,
    identities: Sequence[str],
    *,
    is_fold_model: bool,
) -> list[Adjustment]:
    """Select one patient's adjustments, in order. None of them was fitted to that patient.

    Args:
        calibrations: Those of an imported model, followed by the study's own.
        target_index: The index in the model's targets.
        identities: The identity keys of the patient and their slides.
        is_fold_model: Whether a fold model scores the patient, rather than the final model.
    """
    adjustments = []
    for calibration in calibrations:
        target = calibration.targets.get(target_index)
        if target is None or (is_fold_model and not target.adjusts_fold_models):
            continue
        folds = [
            target.fold_by_identity[key] for key in identities if key in target.fold_by_identity
        ]
        adjustments.append(target.folds[folds[0]] if folds else target.final)
    return adjustments


def apply_adjustment(
    adjustment: Adjustment, method: Method, model: FittedModel, arrays: Arrays
) -> tuple[FittedModel, Arrays]:
    """Adjust one patient's scores and calls, which replaces any rule of the method's own.

    Args:
        adjustment: The recalibration and the threshold.
        method: The study's method.
        model: The fitted model that scored the patient.
        arrays: The result of `predict_patient_arrays`.

    Returns:
        Copies of `model`, with the thresholds and prediction sets that now apply, and of `arrays`.
        After a recalibration, the array `model_patient` has the model's own scores.
    """
    if "pixels" in method.inputs and not model.calibrates_slides:
        arrays = arrays | {
            key: model.calibrate_outputs(compute_log_scores(arrays[key])).astype(arrays[key].dtype)
            for key in arrays.keys() & {"slides", "tiles"}
        }
        model = replace(model, calibrates_slides=True)
    if adjustment.recalibration:
        model, arrays = _recalibrate_model(adjustment.recalibration, method, model, arrays)
    threshold = adjustment.threshold
    if threshold:
        thresholds = list(model.thresholds)
        if len(thresholds) == 2:
            thresholds = [1 - threshold.probability] * 2
        thresholds[threshold.class_index] = threshold.probability
        model = replace(model, thresholds=thresholds)
    calls = {
        "calls": _select_classes(model, threshold, np.vstack([arrays["patient"], arrays["slides"]]))
    }
    if "tiles" in arrays:
        calls["tile_calls"] = _select_classes(model, threshold, arrays["tiles"])
    return model, arrays | calls


def compute_log_scores(scores: np.ndarray) -> FloatArray:
    """Return the finite logarithms of the probabilities `scores`, which may have underflowed."""
    return np.log(scores.clip(np.finfo(scores.dtype).tiny), dtype=np.float64)


def transform_scores(recalibration: Recalibration, scores: np.ndarray) -> FloatArray:
    """Recalibrate `scores`: (..., classes) probabilities, or (..., 1) numbers."""
    shift = np.array(recalibration.shift)
    if len(shift) == 1:
        return recalibration.scale * scores.astype(np.float64) + shift
    return softmax(recalibration.scale * compute_log_scores(scores) + shift, axis=-1)


def _recalibrate_model(
    recalibration: Recalibration, method: Method, model: FittedModel, arrays: Arrays
) -> tuple[FittedModel, Arrays]:
    new_model = replace(
        model,
        scale=recalibration.scale * model.scale,
        shift=(recalibration.scale * np.array(model.shift) + recalibration.shift).tolist(),
        thresholds=list(recalibration.thresholds),
        set_floor=list(recalibration.set_floor) or None,
        call_threshold=recalibration.thresholds[1] if len(model.classes) == 2 else None,
    )
    new_arrays = arrays | {
        key: transform_scores(recalibration, arrays[key]).astype(arrays[key].dtype)
        for key in _SCORE_KEYS
        if key in arrays
    }
    new_arrays.setdefault("model_patient", arrays["patient"])
    if "tiles" in arrays and method.averaged_quantity:
        tile_values = compute_log_scores(arrays["tiles"]) if model.classes else arrays["tiles"]
        tile_outputs = (tile_values - np.array(model.shift)) / model.scale
        tile_std = estimate_tile_std(new_model, tile_outputs, method.averaged_quantity)
        new_arrays["spread"] = np.array(tile_std)
    return new_model, new_arrays


def _select_classes(
    model: FittedModel, threshold: OperatingThreshold | None, scores: np.ndarray
) -> IndexArray:
    """Call the threshold's class where it is reached, and elsewhere the most probable other."""
    if threshold is None:
        return model.select_classes(scores)
    ranking = scores.astype(np.float64)
    is_reached = ranking[:, threshold.class_index] >= threshold.probability
    ranking[:, threshold.class_index] = np.where(is_reached, np.inf, -np.inf)
    return ranking.argmax(axis=1)
