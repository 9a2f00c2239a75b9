"""Predictive values, average precision, calibration and net benefit, against scikit-learn."""

import numpy as np
import pytest
from scipy import optimize, special
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from molpath_platform.stats.decision_metrics import (
    DECISION_THRESHOLDS,
    compute_decision_curve,
    estimate_probability_metrics,
)
from molpath_platform.stats.metrics import compute_classification_metrics
from molpath_platform.stats.strata import NO_GROUPS, RowGroups


def estimate_binary(is_case, scores, patient_indices=None, groups=NO_GROUPS):
    return estimate_probability_metrics(
        np.column_stack([~is_case, is_case]),
        np.column_stack([1 - scores, scores]),
        np.arange(len(scores)) if patient_indices is None else patient_indices,
        groups,
    )


def draw_scores(rng, count, prevalence, separation):
    """Return labels, and probabilities whose calibration slope is 0.5."""
    is_case = rng.random(count) < prevalence
    values = rng.normal(size=count) + separation * (is_case - 0.5)
    return is_case, special.expit(2 * (separation * values + special.logit(prevalence)))


@pytest.mark.parametrize("class_count", [2, 4])
def test_metrics_match_scikit_learn(class_count):
    rng = np.random.default_rng(class_count)
    labels = rng.choice(class_count, 300, p=special.softmax(np.arange(class_count)))
    is_label = np.eye(class_count, dtype=bool)[labels]
    # Rounding gives tied scores.
    scores = special.softmax(rng.normal(size=is_label.shape).round() + is_label, axis=1)
    calls = scores.argmax(axis=1)
    estimates = compute_classification_metrics(
        labels,
        calls,
        scores,
        np.arange(300),
        resamples=50,
        thresholds=np.full(scores.shape, 0.3),
        includes_decision_metrics=True,
    )
    weighted = reference.precision_recall_fscore_support(labels, calls, average="weighted")
    expected = {
        ("precision_weighted", None): weighted[0],
        ("recall_weighted", None): weighted[1],
        ("f1_weighted", None): weighted[2],
        ("auc_micro", None): reference.roc_auc_score(is_label, scores, average="micro"),
        ("average_precision", None): reference.average_precision_score(is_label, scores),
    }
    for index, (is_case, score) in enumerate(zip(is_label.T, scores.T, strict=True)):
        is_called = calls == index if class_count == 2 else score >= 0.3
        logits = special.logit(score)
        regression = LogisticRegression(alpha=0, tol=1e-10).fit(logits[:, None], is_case)
        expected |= {
            ("ppv", index): reference.precision_score(is_case, is_called),
            ("npv", index): reference.precision_score(~is_case, ~is_called),
            ("accuracy_at_threshold", index): reference.accuracy_score(is_case, is_called),
            ("f1_at_threshold", index): reference.f1_score(is_case, is_called),
            ("average_precision", index): reference.average_precision_score(is_case, score),
            ("calibration_slope", index): regression.coef_[0, 0],
            ("calibration_intercept", index): optimize.brentq(
                lambda shift, x=logits, y=is_case: special.expit(x + shift).sum() - y.sum(), -9, 9
            ),
        }
    assert {key: estimates[key].value for key in expected} == pytest.approx(expected, abs=1e-6)
    for key in expected:
        assert estimates[key].low <= estimates[key].value <= estimates[key].high, key
        assert estimates[key].low < estimates[key].high, key


def test_net_benefit_matches_a_confusion_matrix():
    is_case, scores = draw_scores(np.random.default_rng(0), 200, 0.3, 1.5)
    scores = scores.round(2) / 2
    curve = compute_decision_curve(is_case, scores, 200)
    for index in (0, 9, 29, 98):
        threshold = DECISION_THRESHOLDS[index]
        counts = reference.confusion_matrix(is_case, scores >= threshold, normalize="all")
        odds = threshold / (1 - threshold)
        assert curve.net_benefit[index] == pytest.approx(counts[1, 1] - odds * counts[0, 1])
        assert curve.treat_all[index] == pytest.approx(counts[1].sum() - odds * counts[0].sum())
    assert (curve.ci_low < curve.net_benefit).all()
    assert (curve.net_benefit < curve.ci_high).all()


def test_repeats_of_the_same_patients_do_not_narrow_intervals():
    is_case, scores = draw_scores(np.random.default_rng(0), 80, 0.3, 1.0)
    expected = estimate_binary(is_case, scores)
    groups = RowGroups(repeats=np.arange(3).repeat(80))
    actual = estimate_binary(np.tile(is_case, 3), np.tile(scores, 3), np.arange(240) % 80, groups)
    for key, estimate in expected.items():
        assert vars(actual[key]) == pytest.approx(vars(estimate))


@pytest.mark.parametrize("scores", [[0, 0, 1, 1], [0.2, 0.4, 0.4, 0.9], [0.3] * 4, [1, 1, 0, 0]])
def test_separated_or_constant_scores_have_no_slope(scores):
    estimates = estimate_binary(np.array([False, False, True, True]), np.array(scores, float))
    assert ("calibration_slope", 1) not in estimates
    assert all(np.isfinite([item.value, item.low, item.high]).all() for item in estimates.values())


@pytest.mark.parametrize(
    ("run_count", "count", "prevalence", "separation"),
    [
        (150, 100, 0.3, 1.5),
        *(
            pytest.param(2000, count, prevalence, separation, marks=pytest.mark.slow)
            for count, prevalence in ((100, 0.5), (300, 0.05), (800, 0.2))
            for separation in (0.6, 1.8)
        ),
    ],
)
def test_intervals_cover_the_population_value(run_count, count, prevalence, separation):
    rng = np.random.default_rng(1)

    def estimate_all(sample_size):
        is_case, scores = draw_scores(rng, sample_size, prevalence, separation)
        estimates = estimate_binary(is_case, scores)
        names = ("average_precision", "calibration_slope", "calibration_intercept")
        rows = [
            (item.value, item.low, item.high) for item in (estimates[name, 1] for name in names)
        ]
        curve = compute_decision_curve(is_case, scores, sample_size)
        return np.array([*rows, [column[19] for column in curve[:3]]]).T

    truth = estimate_all(100 * run_count + 50_000)[0]
    _, low, high = np.array([estimate_all(count) for _ in range(run_count)]).transpose(1, 0, 2)
    coverage = ((low <= truth) & (truth <= high)).mean(axis=0)
    print(f"\n{count} {prevalence} {separation}: AP, slope, intercept, net benefit {coverage}")
    assert coverage.min() >= 0.92
