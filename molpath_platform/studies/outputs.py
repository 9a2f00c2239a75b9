"""Convert a method's prediction for one patient to the arrays that are cached."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from molpath_platform.methods.base import Arrays, EncodedTiles, Method, Patient, Prediction
from molpath_platform.stats.roc import Z_95
from molpath_platform.studies.fitted_model import FittedModel

type ScoreTransform = Callable[[Any], np.ndarray]

MISSING_COORDINATE = np.iinfo(np.int32).min
_FINITE_DIFFERENCE_STEP = 1e-5


def predict_patient_arrays(
    method: Method,
    options: Any,
    model: FittedModel,
    patient: Patient,
    slides: list[tuple[np.ndarray, np.ndarray]],
    *,
    includes_tiles: bool = True,
) -> Arrays:
    """Predict one patient, and return the scores of the patient, their slides and their tiles.

    Args:
        method: The study's method.
        options: The options that the model was fitted with.
        model: The fitted model, with its calibration.
        patient: The patient to predict.
        slides: For each slide, the encoded tiles (tiles, ...) and their coordinates (tiles, 2).
        includes_tiles: Whether to return the tiles' scores and attention.

    Returns:
        Arrays by name. The keys of a part of the model start with `PART.`.
    """
    tiles = [
        EncodedTiles(values, None if xy[0, 0] == MISSING_COORDINATE else xy)
        for values, xy in slides
    ]
    prediction = method.predict(model.method, patient, tiles, options)
    # The calibration of a tile network does not apply to the outputs of its parts.
    part_transform = model.apply_softmax if "pixels" in method.inputs else model.calibrate_outputs
    transform = model.calibrate_outputs if model.calibrates_slides else part_transform
    arrays = _build_score_arrays(prediction, model, model.calibrate_outputs, transform)
    if prediction.tiles is not None and includes_tiles:
        tile_scores = transform(prediction.tiles)
        arrays["tiles"] = tile_scores.astype(np.float32)
        arrays["xy"] = np.vstack([xy for _, xy in slides])
        if prediction.calls is None:
            arrays["tile_calls"] = model.select_classes(tile_scores)
        else:
            arrays["tile_calls"] = prediction.tiles.argmax(axis=1)
        if method.averaged_quantity:
            tile_std = estimate_tile_std(model, prediction.tiles, method.averaged_quantity)
            arrays["spread"] = np.array(tile_std)
    if prediction.attention is not None and includes_tiles:
        arrays["attention"] = prediction.attention
    for part_name, part in prediction.parts.items():
        part_arrays = _build_score_arrays(
            part, model.drop_thresholds(), part_transform, part_transform
        )
        for key, values in part_arrays.items():
            arrays[f"{part_name}.{key}"] = values
    return arrays


def estimate_tile_std(model: FittedModel, tile_outputs: np.ndarray, pooling: str) -> float:
    """Estimate the largest standard error of a calibrated score, times sqrt(number of tiles).

    It is derived from the farther end of the 95% interval. The delta method at the estimate would
    understate it when sampling error has moved a probability close to 0 or 1.

    Args:
        model: The fitted model, with its calibration.
        tile_outputs: (tiles, outputs) uncalibrated outputs.
        pooling: The quantity that the method averages over tiles, such as "probabilities".
    """
    pools_probabilities = pooling == "probabilities"
    if pools_probabilities:
        values = model.apply_softmax(tile_outputs)
    else:
        values = tile_outputs.astype(np.float64)
    mean = values.mean(axis=0)
    margin = Z_95 / len(values) ** 0.5

    def compute_score_changes(offsets: np.ndarray) -> np.ndarray:
        points = np.vstack([mean, mean + offsets])
        scores = model.calibrate_outputs(
            np.log(points.clip(1e-12)) if pools_probabilities else points
        )
        return scores[1:] - scores[0]

    influences = compute_score_changes(_FINITE_DIFFERENCE_STEP * (values - mean))
    # Row k is the displacement of the mean that changes score k by one standard deviation.
    directions = (influences / (influences.std(axis=0) + 1e-300)).T @ (values - mean) / len(values)
    max_changes = [
        float(np.abs(compute_score_changes(sign * margin * directions).diagonal()).max())
        for sign in (1, -1)
    ]
    return max(max_changes) / margin


def _build_score_arrays(
    prediction: Prediction,
    model: FittedModel,
    patient_transform: ScoreTransform,
    slide_transform: ScoreTransform,
) -> Arrays:
    patient_scores = patient_transform(prediction.patient)
    slide_scores = slide_transform(prediction.slides)
    class_indices = prediction.calls
    if class_indices is None:
        class_indices = model.select_classes(np.vstack([patient_scores, slide_scores]))
    return {
        "patient": patient_scores,
        "slides": slide_scores,
        "calls": class_indices,
        "rows": np.array(json.dumps(prediction.rows)),
    }
