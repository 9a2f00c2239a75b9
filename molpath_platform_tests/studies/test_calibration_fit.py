"""Cross-fitted recalibrations and thresholds, on simulated scores."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from molpath_platform.config.threshold import Threshold
from molpath_platform.errors import StudyError
from molpath_platform.stats import rate_thresholds
from molpath_platform.studies.adjustment import transform_scores
from molpath_platform.studies.calibration_fit import CalibrationFitter, LabelledScores


def draw_hospital(rng, class_sizes, separation=1.5):
    """Return scores that are too extreme, and far too high for the first class."""
    labels = np.arange(len(class_sizes)).repeat(class_sizes)
    is_label = np.eye(len(class_sizes))[labels]
    logits = 3 * (rng.normal(size=is_label.shape) + separation * is_label)
    logits[:, 0] += 6
    keys = [f"patient:{number}" for number in rng.permutation(len(labels))]
    return LabelledScores(keys, special.softmax(logits, axis=1), labels)


def create_fitter(class_count=2, recalibrates=False, **threshold):
    rule = Threshold.model_validate({"class": "A"} | threshold) if threshold else None
    return CalibrationFitter(list("abcd"[:class_count]), recalibrates, rule, 0.9, seed=0)


def measure_rate(adjustment, scores, labels, metric):
    """Return whether each patient among whom `metric` is measured is called correctly."""
    if adjustment.recalibration:
        scores = transform_scores(adjustment.recalibration, scores)
    is_called = scores[:, 0] >= adjustment.threshold.probability
    return is_called[labels == 0] if metric == "sensitivity" else ~is_called[labels != 0]


@pytest.mark.parametrize(
    ("run_count", "class_sizes", "recalibrates", "threshold"),
    [
        (150, (20, 60), False, {"sensitivity": 0.95}),
        (150, (30, 45), False, {"specificity": 0.9}),
        *(
            pytest.param(300, *case, marks=pytest.mark.slow)
            for case in (
                ((10, 40), True, {"sensitivity": 0.95}),
                ((20, 80), True, {"sensitivity": 0.95}),
                ((39, 160), True, {"sensitivity": 0.95}),
                ((200, 800), False, {"sensitivity": 0.95}),
                ((39, 20, 90, 40), True, {"sensitivity": 0.95}),
                ((40, 159), True, {"specificity": 0.9}),
                ((100, 400), False, {"sensitivity": 0.95, "confidence": 0.9}),
            )
        ),
    ],
)
def test_threshold_reaches_its_rate(run_count, class_sizes, recalibrates, threshold):
    rng = np.random.default_rng(0)
    fitter = create_fitter(len(class_sizes), recalibrates, **threshold)
    metric, rate = fitter.threshold.metric, fitter.threshold.rate
    new_patients = draw_hospital(rng, 40_000 * np.array(class_sizes) // sum(class_sizes))
    actual_rates = []
    reported_rates = []
    for _ in range(run_count):
        data = draw_hospital(rng, class_sizes)
        final, adjustments, folds = fitter.cross_fit(data)
        actual_rates.append(
            measure_rate(final, new_patients.scores, new_patients.labels, metric).mean()
        )
        outcomes = [
            measure_rate(item, data.scores[folds == fold], data.labels[folds == fold], metric)
            for fold, item in enumerate(adjustments)
        ]
        reported_rates.append(np.concatenate(outcomes).mean())
    reached_fraction = np.mean(np.array(actual_rates) >= rate)
    print(f"\n{class_sizes} {recalibrates} {threshold}: new {np.mean(actual_rates):.4f}", end=" ")
    print(f"reported {np.mean(reported_rates):.4f} reached {reached_fraction:.3f}")
    # The tolerance covers the error of the runs and of the sample of new patients.
    assert rate - 0.008 <= np.mean(actual_rates) <= rate + 0.035
    assert rate - 0.008 <= np.mean(reported_rates) <= rate + 0.035
    assert reached_fraction >= threshold.get("confidence", 0.45) - 0.03


def test_fold_fit_ignores_the_labels_of_its_own_patients():
    data = draw_hospital(np.random.default_rng(0), (50, 50))
    folds = np.arange(100) % 5
    flipped_labels = np.where(folds == 2, 1 - data.labels, data.labels)
    fitter = create_fitter(recalibrates=True, sensitivity=0.9)
    first, second = (
        fitter.cross_fit(LabelledScores(data.keys, data.scores, labels, folds))[1]
        for labels in (data.labels, flipped_labels)
    )
    assert [first[fold] == second[fold] for fold in range(5)] == [False, False, True, False, False]


def test_recalibration_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    data = draw_hospital(rng, (300, 1500))
    fit = create_fitter(recalibrates=True).fit_adjustment(data.scores, data.labels).recalibration
    raw_logits = special.logit(data.scores[:, 0])
    expected = special.expit(1.5 * (raw_logits - 6) / 3 + np.log(300 / 1500))
    assert np.abs(transform_scores(fit, data.scores)[:, 0] - expected).mean() < 0.015


def test_cross_fitting_does_not_bias_the_auc_of_a_weak_model():
    rng = np.random.default_rng(0)
    differences = []
    for _ in range(20):
        data = draw_hospital(rng, (23, 77), separation=0.3)
        _, adjustments, folds = create_fitter(recalibrates=True).cross_fit(data)
        scores = np.empty_like(data.scores)
        for fold, adjustment in enumerate(adjustments):
            is_in_fold = folds == fold
            scores[is_in_fold] = transform_scores(adjustment.recalibration, data.scores[is_in_fold])
        before, after = (roc_auc_score(data.labels, item[:, 1]) for item in (data.scores, scores))
        differences.append(after - before)
    assert abs(np.mean(differences)) < 0.015


@pytest.mark.parametrize("confidence", [None, 0.5, 0.9, 0.95])
@pytest.mark.parametrize("rate", [0.3, 0.5, 0.8, 0.9, 0.95, 0.99])
def test_required_count_is_the_first_with_a_rank(rate, confidence):
    count = rate_thresholds.count_required_patients(rate, confidence)
    assert rate_thresholds.find_threshold_rank(count, rate, confidence) >= 1
    assert rate_thresholds.find_threshold_rank(count - 1, rate, confidence) == 0


@pytest.mark.parametrize("run_count", [400, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("distribution", "min_rate"), [(stats.norm, 0.95), (stats.t(3), 0.93), (stats.gumbel_l, 0.92)]
)
def test_extrapolated_threshold_is_near_its_rate(run_count, distribution, min_rate):
    samples = special.expit(distribution.rvs(size=(run_count, 10), random_state=0))
    thresholds = [rate_thresholds.find_sensitivity_threshold(row, 0.95, None) for row in samples]
    mean_rate = distribution.sf(special.logit(thresholds)).mean()
    print(f"\n{distribution}: {mean_rate:.4f}")
    assert min_rate - 0.005 <= mean_rate <= 0.97
    mirrored = rate_thresholds.find_specificity_threshold(1 - samples[0], 0.95, None)
    assert mirrored == pytest.approx(1 - thresholds[0])


def test_tied_controls_are_not_called():
    assert rate_thresholds.find_specificity_threshold(np.full(30, 0.25), 0.9, None) > 0.25


@pytest.mark.parametrize(
    ("class_sizes", "arguments", "message"),
    [
        ((9, 50), {"sensitivity": 0.95}, "at least 10 patients with the class A, but there are 9"),
        ((0, 50), {"sensitivity": 0.95}, "there are 0. Add labelled patients"),
        ((50, 4), {"specificity": 0.9}, "at least 5 patients without"),
        ((29, 50), {"sensitivity": 0.95, "confidence": 0.95}, "at least 30 patients"),
        ((4, 50), {"recalibrates": True}, "at least 5 .* 4 a, 50 b"),
        ((50, 50), {"class": "z", "sensitivity": 0.9}, "'z', but the target has the classes a, b"),
    ],
)
def test_unusable_patients_are_refused(class_sizes, arguments, message):
    with pytest.raises(StudyError, match=message):
        create_fitter(**arguments).cross_fit(draw_hospital(np.random.default_rng(0), class_sizes))
