"""Classification metrics against R, and their intervals."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from molpath_platform.stats.metrics import compute_classification_metrics
from molpath_platform.stats.proportions import estimate_proportion
from molpath_platform.stats.score_metrics import estimate_score_metrics
from molpath_platform.stats.strata import NO_GROUPS
from molpath_platform_tests.stats.r_reference import (
    approx_reference,
    load_case,
)


def test_accuracy_interval_and_kappa_match_r():
    frame, _, expected = load_case("agreement_nac_table2")
    for row in expected:
        cells = frame.filter(pl.col("matrix") == row["matrix"])
        labels, predictions = (
            np.repeat(cells[column].rank("dense").to_numpy().astype(int) - 1, cells["count"])
            for column in ("truth", "predicted")
        )
        estimates = compute_classification_metrics(
            labels, predictions, np.eye(4)[predictions], np.arange(row["n"]), resamples=0
        )
        accuracy = estimates["accuracy", None]
        actual = [accuracy.value, accuracy.low, accuracy.high, estimates["kappa", None].value]
        expected_values = [row[key] for key in ("accuracy", "lower", "upper", "kappa")]
        assert actual == approx_reference(expected_values)


def test_class_that_is_never_called_has_exact_intervals():
    labels = (np.arange(300) < 25).astype(np.intp)
    predictions = np.zeros(300, np.intp)
    is_in_set = np.eye(2, dtype=bool)[predictions]
    estimates = compute_classification_metrics(
        labels,
        predictions,
        0.1 + 0.8 * is_in_set,
        np.arange(300),
        resamples=100,
        is_in_set=is_in_set,
    )
    expected = tuple(stats.binomtest(0, 25).proportion_ci())
    for metric in ("recall", "set_coverage"):
        assert (estimates[metric, 1].low, estimates[metric, 1].high) == pytest.approx(expected)
    assert estimates["set_coverage", None].value == pytest.approx(275 / 300)
    assert estimates["balanced_accuracy", None].high > 0.55
    assert all(item.low is None or item.low < item.high for item in estimates.values())


def test_brier_interval_covers_at_low_prevalence():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        probabilities = rng.uniform(0, 0.1, 300)
        labels = (rng.random(300) < probabilities).astype(np.intp)
        scores = np.column_stack([1 - probabilities, probabilities])
        is_label = np.eye(2, dtype=bool)[labels]
        brier = estimate_score_metrics(is_label, scores, np.arange(300), NO_GROUPS, None)[
            "brier", None
        ]
        # The mean of p (1 - p) for p uniform on (0, 0.1).
        is_covered.append(brier.low <= 0.05 - 0.01 / 3 <= brier.high)
    assert 0.92 <= np.mean(is_covered) <= 0.98


def test_slides_of_one_patient_do_not_narrow_a_proportion():
    successes = (np.arange(30) < 20).astype(float)
    assert estimate_proportion(4 * successes, np.full(30, 4.0)) == estimate_proportion(
        successes, np.ones(30)
    )
