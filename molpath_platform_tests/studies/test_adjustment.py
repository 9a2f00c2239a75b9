"""Adjusting cached scores gives what a model with the composed calibration would."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError

from molpath_platform.config.calibration import Adjustment, OperatingThreshold, Recalibration
from molpath_platform.config.checks import format_validation_errors
from molpath_platform.config.studies import Study
from molpath_platform.methods.base import Prediction
from molpath_platform.studies.adjustment import apply_adjustment
from molpath_platform.studies.fitted_model import FittedModel
from molpath_platform.studies.outputs import predict_patient_arrays


def build_method(tiles, pooling="outputs", calls=None):
    """Return a method of pixels that predicts the mean of `tiles` for a patient with one slide."""
    prediction = Prediction(tiles.mean(axis=0), tiles.mean(axis=0)[None], tiles, calls=calls)
    return SimpleNamespace(
        inputs=("pixels",), averaged_quantity=pooling, predict=lambda *arguments: prediction
    )


def build_model(classes, scale, shift, **fields):
    thresholds = [0.5] * len(classes)
    kind = "classes" if classes else "number"
    return FittedModel(kind, list(classes), scale, shift, None, thresholds, 1, {}, {}, **fields)


def predict_arrays(method, model):
    slide = (np.zeros((50, 1)), np.zeros((50, 2), int))
    return predict_patient_arrays(method, None, model, None, [slide])


@pytest.mark.parametrize(
    ("classes", "pooling", "calibrates_slides"),
    [("abc", "outputs", True), ("abc", "probabilities", False), ("", "outputs", True)],
)
def test_recalibration_equals_a_composed_model(classes, pooling, calibrates_slides):
    rng = np.random.default_rng(0)
    old_shift, new_shift = rng.normal(size=(2, len(classes) or 1))
    method = build_method(rng.normal(size=(50, len(old_shift))), pooling)
    model = build_model(classes, 2.0, old_shift.tolist(), calibrates_slides=calibrates_slides)
    fit = Recalibration(scale=0.7, shift=new_shift.tolist(), thresholds=model.thresholds)
    adjustment = Adjustment(patient_count=30, recalibration=fit)
    _, actual = apply_adjustment(adjustment, method, model, predict_arrays(method, model))
    shift = (0.7 * old_shift + new_shift).tolist()
    expected = predict_arrays(
        method, replace(model, scale=1.4, shift=shift, calibrates_slides=True)
    )
    for key in ("patient", "slides", "tiles", "calls", "tile_calls", "spread"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-6), key


@pytest.mark.parametrize(("probability", "expected_index"), [(0.5, 0), (0.7, 2)])
def test_threshold_replaces_the_method_s_own_call(probability, expected_index):
    method = build_method(np.log(np.tile([0.6, 0.1, 0.3], (50, 1))), calls=np.array([1, 1]))
    model = build_model("abc", 1.0, [0, 0, 0], calibrates_slides=True)
    threshold = OperatingThreshold(class_index=0, probability=probability, class_patient_count=20)
    adjustment = Adjustment(patient_count=30, threshold=threshold)
    model, arrays = apply_adjustment(adjustment, method, model, predict_arrays(method, model))
    assert {*arrays["calls"], *arrays["tile_calls"]} == {expected_index}
    assert model.thresholds == [probability, 0.5, 0.5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": "0.95"}, "threshold: must be a mapping"),
        ({"threshold": {"class": "a", "sensitivity": "95"}}, "such as 0.95, not 95"),
        ({"threshold": {"class": "a"}}, "set either `sensitivity` or `specificity`"),
        ({"threshold": {"sensitivity": "0.9"}}, "threshold.class: is required"),
        ({"threshold": {"clas": "a", "sensitivity": "0.9"}}, "Did you mean class"),
        ({"target": {"top_mutated": "0"}}, "target.top_mutated: must be greater than or equal"),
        ({"target": {"time": "t", "event": "e"}, "calibrate_on": "b"}, "not a time to an event"),
    ],
)
def test_invalid_keys_are_explained(settings, message):
    with pytest.raises(ValidationError) as error:
        Study.model_validate({"target": "kind", "train": "a"} | settings)
    (actual,) = format_validation_errors(error.value)
    assert message in actual.replace("'", "")
