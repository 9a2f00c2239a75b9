"""Calibration, thresholds, prediction sets and the risk scale, from known held-out outputs."""

import json
from dataclasses import replace

import numpy as np
import pytest

from molpath_platform.methods.base import FitResult, Method, Prediction, Target, TrainingData
from molpath_platform.reports.figures.slide_images import map_attention_to_colours
from molpath_platform.studies.fitted_model import FittedModel, calibrate_model
from molpath_platform.studies.outputs import predict_patient_arrays
from molpath_platform_tests.studies.helpers import build_patient


class ConstantTileNetwork(Method):
    """Gives the patient, the slide and its tiles the logits of the first tile."""

    inputs = ("pixels",)
    describe = fit = None

    def predict(self, arrays, patient, tiles, options):
        return Prediction(tiles[0].values[0], tiles[0].values[:1], tiles[0].values)


def calibrate_outputs(target, outputs):
    patients = [build_patient(str(index), row) for index, row in enumerate(outputs)]
    training_data = TrainingData(patients, target, [np.array_split(range(len(outputs)), 2)], 0)
    return calibrate_model(FitResult({}, outputs), training_data, 0.9)


def draw_logits(rng, class_sizes):
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    one_hot = np.eye(len(class_sizes))[labels]
    return labels, one_hot + rng.normal(size=one_hot.shape) + np.log(class_sizes)


def calibrate_classes(labels, logits):
    classes = tuple("abc"[: logits.shape[1]])
    return calibrate_outputs(Target("classes", labels, labels < 0, classes), logits)


@pytest.mark.parametrize("class_sizes", [(150, 12), (150, 3), (100, 25, 9)])
def test_sets_cover_every_class(class_sizes):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(60):
        model = calibrate_classes(*draw_logits(rng, class_sizes))
        labels, logits = draw_logits(rng, class_sizes)
        sets = np.array(
            [
                model.compute_prediction_set(scores, model.select_classes(scores))
                for scores in model.calibrate_outputs(logits)
            ]
        )
        covered.append([sets[labels == index, index].mean() for index in range(len(class_sizes))])
    # A class can exceed the target, since it is in the set wherever it is predicted.
    assert 0.87 <= np.mean(covered, axis=0).min() <= 0.94


def test_two_class_call_follows_both_thresholds():
    rng = np.random.default_rng(0)
    model = calibrate_classes(*draw_logits(rng, (400, 30)))
    labels, logits = draw_logits(rng, (4000, 300))
    scores = model.calibrate_outputs(logits)
    predicted = model.select_classes(scores)
    assert (np.eye(2, dtype=bool)[predicted] == (scores >= model.thresholds)).all()
    assert (predicted[labels == 1] == 1).mean() > 0.5 > (scores[labels == 1, 1] > 0.5).mean()


def test_threshold_is_the_prevalence_if_no_threshold_beats_chance():
    labels = np.array([0, 0, 0, 1])
    model = calibrate_classes(labels, np.eye(2)[1 - labels])
    assert model.thresholds == [0.75, 0.25]


@pytest.mark.parametrize("output_std", [0.01, 5])
def test_risk_is_in_standard_deviations_of_held_out_patients(output_std):
    outputs = np.random.default_rng(0).normal(3, output_std, (50, 1))
    target = Target("survival", np.arange(50.0), np.ones(50, bool))
    risks = calibrate_outputs(target, outputs).calibrate_outputs(outputs)
    assert (risks.mean(), risks.std()) == pytest.approx((0, 1), abs=1e-9)
    constant_outputs = np.full((50, 1), output_std)
    risks = calibrate_outputs(target, constant_outputs).calibrate_outputs(constant_outputs)
    assert risks == pytest.approx(0)


def test_tile_slide_and_patient_of_a_tile_network_agree():
    labels, logits = draw_logits(np.random.default_rng(0), (100, 10))
    model = calibrate_classes(labels, logits - np.log([100, 10]))
    for tile_logits in logits[::5]:
        slides = [(np.tile(tile_logits, (3, 1)), np.zeros((3, 2), int))]
        arrays = predict_patient_arrays(
            ConstantTileNetwork(), None, model, build_patient("p"), slides
        )
        for level in ("slides", "tiles"):
            assert np.allclose(arrays[level], arrays["patient"], atol=1e-6)
        assert len({*arrays["calls"], *arrays["tile_calls"]}) == 1


def test_file_without_decision_settings_keeps_argmax_and_one_set_threshold():
    model = calibrate_classes(*draw_logits(np.random.default_rng(0), (100, 10)))
    content = replace(model, set_floor=0.4, shift_reference={}).to_bytes()
    # Blank the keys, so that the header keeps its length.
    for key in ("call_threshold", "calibrates_slides"):
        entry = f', \\"{key}\\": {json.dumps(getattr(model, key))}'.encode()
        content = content.replace(entry, b" " * len(entry))
    stored_model = FittedModel.from_bytes(content)
    scores = np.array([0.65, 0.35])
    assert (model.select_classes(scores), stored_model.select_classes(scores)) == (1, 0)
    assert stored_model.compute_prediction_set(scores, 0).tolist() == [True, False]
    assert not stored_model.calibrates_slides


def test_flat_attention_is_not_stretched_over_the_colour_scale():
    flat_attention = np.linspace(0.99, 1.01, 100) / 100
    assert np.ptp(map_attention_to_colours(flat_attention)[1], axis=0).max() <= 3
    max_ratio, colours = map_attention_to_colours(np.r_[0.5, np.full(50, 0.01), np.zeros(49)])
    assert max_ratio == pytest.approx(50)
    assert len(np.unique(colours, axis=0)) == 3
