"""Fit, calibrate and serialise the model of one fold, or the final model."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from scipy.special import softmax

from molpath_platform.config.studies import TargetKind
from molpath_platform.errors import DamagedFileError
from molpath_platform.methods.base import Arrays, FitResult, Method, TrainingData
from molpath_platform.stats.calibration import (
    compute_conformal_thresholds,
    find_class_thresholds,
    fit_temperature,
)
from molpath_platform.stats.novelty import compute_novelty_distance, fit_novelty, whiten_embeddings
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray
from molpath_platform.stats.shift import fit_shift_reference
from molpath_platform.studies.model_store import StoredModel, TargetModel
from molpath_platform.studies.roles import FINAL

_NOVELTY_QUANTILE = 0.99
_MIN_NOVELTY_LIMIT = 1e-9
_MIN_RISK_STD = 1e-9
_ARRAY_FIELDS = ("method", "novelty_model", "shift_reference")
# A safetensors file starts with the size of its JSON header, as a little-endian integer.
_HEADER_SIZE_BYTES = 8


@dataclass(frozen=True)
class FittedModel:
    """Hold a fitted model and the calibration learned from its inner held-out predictions.

    The field names are stored in the model's safetensors file. A field's default is the behaviour
    of a file that was written without it.
    """

    kind: TargetKind
    classes: list[str]
    scale: float
    """The calibration's multiplier of the raw outputs."""
    shift: list[float]
    """The calibration's offset for each output."""
    set_floor: list[float] | float | None
    """The minimum probability in a prediction set: of each class, or one value for all."""
    thresholds: list[float | None]
    """For each class, the probability threshold that maximises Youden's J."""
    novelty_limit: float
    """The novelty distance above which a slide is flagged `unfamiliar`."""
    method: Arrays
    """The parameters that the method fitted."""
    novelty_model: Arrays
    call_threshold: float | None = None
    """The probability from which the second of two classes is predicted. If it is None, the most
    probable class is predicted."""
    calibrates_slides: bool = False
    """Whether a tile network's slide and tile scores are calibrated, as other methods' are."""
    shift_reference: Arrays = field(default_factory=dict)
    """The training patients' moments. If it is empty, no cohort can be tested for a shift."""

    def calibrate_outputs(self, outputs: np.ndarray) -> FloatArray:
        """Convert raw `outputs`, (..., outputs), to class probabilities, a number or a risk."""
        adjusted = self.scale * np.asarray(outputs, np.float64) + self.shift
        return softmax(adjusted, axis=-1) if self.classes else adjusted

    def apply_softmax(self, logits: np.ndarray) -> FloatArray:
        """Convert `logits`, (..., classes), to probabilities without calibration."""
        return softmax(np.asarray(logits, np.float64), axis=-1)

    def select_classes(self, scores: FloatArray) -> IndexArray:
        """Return the index of the predicted class for calibrated `scores`, (..., classes)."""
        if self.call_threshold is None:
            return scores.argmax(axis=-1)
        return (scores[..., 1] >= self.call_threshold).astype(np.intp)

    def compute_prediction_set(self, scores: FloatArray, class_index: int) -> BoolArray:
        """Return the mask of one patient's set, which always has the predicted `class_index`."""
        return (scores >= np.asarray(self.set_floor)) | (np.arange(len(scores)) == class_index)

    def drop_thresholds(self) -> FittedModel:
        """Return a copy without thresholds, for an ensemble member that they were not fitted to."""
        thresholds: list[float | None] = [None] * len(self.classes)
        return replace(self, set_floor=None, thresholds=thresholds, call_threshold=None)

    def compute_novelty(self, slide_means: np.ndarray) -> FloatArray:
        """Return the distance of `slide_means`, (slides, features), in units of `novelty_limit`."""
        return compute_novelty_distance(self.novelty_model, slide_means) / self.novelty_limit

    def to_bytes(self) -> bytes:
        """Serialise to safetensors, with the fields that are not arrays as JSON metadata."""
        metadata = dict(vars(self))
        arrays: Arrays = {}
        for field_name in _ARRAY_FIELDS:
            for key, values in metadata.pop(field_name).items():
                arrays[f"{field_name}.{key}"] = np.asarray(values, order="C")
        return safetensors.numpy.save(arrays, {"molpath": json.dumps(metadata)})

    @classmethod
    def from_bytes(cls, content: bytes) -> FittedModel:
        """Deserialise `content`, a result of `to_bytes`."""
        header_size = int.from_bytes(content[:_HEADER_SIZE_BYTES], "little")
        header = json.loads(content[_HEADER_SIZE_BYTES : _HEADER_SIZE_BYTES + header_size])
        field_values = json.loads(header["__metadata__"]["molpath"])
        field_values |= {field_name: {} for field_name in _ARRAY_FIELDS}
        for array_name, values in sorted(safetensors.numpy.load(content).items()):
            field_name, _, key = array_name.partition(".")
            field_values[field_name][key] = values
        return cls(**field_values)


def load_fitted_model(
    model: StoredModel, target: TargetModel | None = None, fold: int | None = None
) -> FittedModel:
    """Load one fitted model of a stored model.

    Args:
        model: The stored model.
        target: An element of `model.targets`. By default, the first that was fitted.
        fold: The fold index. By default, load the model fitted to all training patients.
    """
    target = target or next(candidate for candidate in model.targets if candidate.members)
    file_name = target.members[FINAL if fold is None else str(fold)]
    return read_fitted_model(model.directory / file_name)


def read_fitted_model(path: Path) -> FittedModel:
    """Return the fitted model in the safetensors file at `path`."""
    try:
        return FittedModel.from_bytes(path.read_bytes())
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedFileError(path, "Restore it from a copy.") from error


def fit_calibrated_model(
    method: Method, options: Any, training_data: TrainingData, coverage: float
) -> tuple[FittedModel, FitResult]:
    """Fit a method, then calibrate it on its inner held-out predictions.

    Args:
        method: The method to fit.
        options: An instance of `method.Options`.
        training_data: The patients, their target and the inner splits.
        coverage: The probability with which a prediction set should contain the true class,
            whichever class that is.

    Returns:
        The calibrated model, and the method's result with its tables and warnings.
    """
    fit_result = method.fit(training_data, options)
    return calibrate_model(fit_result, training_data, coverage), fit_result


def calibrate_model(
    fit_result: FitResult, training_data: TrainingData, coverage: float
) -> FittedModel:
    """Calibrate the `fit_result` of `training_data`, with prediction sets of `coverage`."""
    target = training_data.target
    classes = list(target.classes or fit_result.classes)
    scale = 1.0
    shift = np.zeros(len(classes) or 1)
    conformal_thresholds = None
    thresholds: list[float | None] = [None] * len(classes)
    if fit_result.held_out is not None:
        is_finite = np.isfinite(fit_result.held_out).all(axis=1)
        outputs = fit_result.held_out[is_finite]
        labels = target.values[is_finite]
        if target.kind == "classes":
            scale, shift = fit_temperature(outputs, labels)
            scores = softmax(scale * outputs + shift, axis=1)
            conformal_thresholds = compute_conformal_thresholds(scores, labels, coverage)
            thresholds = find_class_thresholds(scores, labels)
        elif target.kind == "survival":
            # Each fold's model has its own penalty, so its raw outputs have a scale of their own.
            std = float(outputs.std())
            scale = 1 / std if std > _MIN_RISK_STD else 1.0
            shift = -scale * outputs.mean(axis=0)
    novelty_model, novelty_limit, shift_reference = _fit_distribution(training_data)
    return FittedModel(
        kind=target.kind,
        classes=classes,
        scale=scale,
        shift=shift.tolist(),
        set_floor=conformal_thresholds,
        thresholds=thresholds,
        novelty_limit=novelty_limit,
        method=fit_result.arrays,
        novelty_model=novelty_model,
        call_threshold=thresholds[1] if len(classes) == 2 else None,
        calibrates_slides=True,
        shift_reference=shift_reference,
    )


def _fit_distribution(training_data: TrainingData) -> tuple[Arrays, float, Arrays]:
    """Return the novelty model, and its limit and shift reference from inner held-out patients."""
    patients = training_data.patients
    slide_means = np.array([bag.mean for patient in patients for bag in patient.slides], np.float64)
    slide_patients = np.repeat(range(len(patients)), [len(patient.slides) for patient in patients])
    patient_means = np.array([patient.mean for patient in patients])
    distances = []
    held_out_offsets = []
    for training_indices, validation_indices in training_data.splits:
        inner_model = fit_novelty(slide_means[np.isin(slide_patients, training_indices)])
        validation_means = slide_means[np.isin(slide_patients, validation_indices)]
        distances.append(compute_novelty_distance(inner_model, validation_means))
        held_out_offsets.append(whiten_embeddings(inner_model, patient_means[validation_indices]))
    limit = float(np.quantile(np.concatenate(distances), _NOVELTY_QUANTILE))
    return (
        fit_novelty(slide_means),
        max(limit, _MIN_NOVELTY_LIMIT),
        fit_shift_reference(patient_means, held_out_offsets),
    )
