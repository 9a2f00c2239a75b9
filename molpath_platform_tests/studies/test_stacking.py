"""The design matrix, the variants `clinical` and `combined`, and the test of their difference."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from molpath_platform.errors import StudyError
from molpath_platform.stats.added_value import compute_association_z, estimate_gain
from molpath_platform.studies.covariate_encoding import encode_covariates
from molpath_platform.studies.stacking import plan_cross_fit, predict_variants
from molpath_platform_tests.validation.covariate_runs import CovariateScenario, cross_validate_image

NUMBERS = st.none() | st.integers(0, 20).map(float)
LEVELS = st.none() | st.sampled_from(["a", "b", "c", "stage i", "stage iia", "stage iib", "iv"])
ROWS = st.lists(st.tuples(NUMBERS, LEVELS), min_size=1, max_size=30)


@pytest.fixture(scope="module")
def image_run():
    scenario = CovariateScenario("latent", patient_count=80, latent_effect=2.5)
    return cross_validate_image(scenario, seed=0)


@given(ROWS, ROWS)
def test_test_rows_do_not_change_the_training_matrix(training_rows, test_rows):
    matrix = encode_covariates(training_rows + test_rows, len(training_rows))
    assert np.isfinite(matrix).all()
    expected = encode_covariates(training_rows, len(training_rows))
    np.testing.assert_array_equal(matrix[: len(training_rows)], expected)


def test_missing_and_unseen_values_get_training_values():
    rows = [(1.0, "a"), (3.0, "a"), (3.0, "b"), (None, None), (None, "c")]
    _, numbers, is_missing, is_a, is_b, has_no_level = encode_covariates(rows, 4, 1).T
    assert numbers.tolist() == [1, 3, 3, 3, 3]
    assert is_missing.tolist() == [0, 0, 0, 1, 1]
    assert is_a.tolist() == [1, 1, 0, 0, 0.5]
    assert is_b.tolist() == [0, 0, 1, 0, 0.25]
    assert has_no_level.tolist() == [0, 0, 0, 1, 0.25]


def test_no_row_is_extreme_for_a_fold_without_it():
    """Rare levels, missing values and outliers must not dominate an inner model's scores."""
    rng = np.random.default_rng(0)
    rows = [(float(age), str(rng.choice(["x", "y"])), 0.0) for age in rng.normal(60, 10, 200)]
    rows[:3] = [(999.0, "rare", 1.0), (None, None, None), (None, None, None)]
    matrix = encode_covariates(rows, len(rows))
    stds = matrix[1:].std(axis=0)
    assert (np.abs(matrix[0] - matrix[1:].mean(axis=0))[stds > 0] / stds[stds > 0]).max() < 5


def test_stages_are_ordered_however_they_are_spelled():
    rows = [("stage i",), ("stage iia",), ("stage iib",), ("stage iv",), ("iiic",), ("2a",)]
    assert encode_covariates(rows, 4)[:, 1].tolist() == [1, 2, 2, 4, 3, 2]


def test_the_spline_is_linear_beyond_its_knots():
    spline = encode_covariates([(float(age),) for age in range(101)], 101)[:, 2]
    assert not spline[:11].any()
    assert np.diff(spline[10:91]).min() > 0
    np.testing.assert_allclose(np.diff(spline[90:100], 2), 0, atol=1e-9)


def test_a_fold_reads_only_its_own_inner_scores(image_run):
    target, predictions, inner_scores = image_run
    own_rows = predictions.filter(fold=0)
    assert set(own_rows["patient_id"]).isdisjoint(inner_scores.filter(model_key="0")["patient_id"])
    expected = predict_variants(target, own_rows, inner_scores)
    actual = predict_variants(
        target, own_rows.with_columns(label=None), inner_scores.filter(model_key="0")
    )
    for name, rows in expected.items():
        assert actual[name]["scores"].equals(rows["scores"])
    assert not actual["combined"]["scores"].equals(actual["clinical"]["scores"])


def test_an_image_model_that_validates_one_inner_fold_is_combined(image_run):
    target, predictions, inner_scores = image_run
    outputs = pl.when(inner_fold=0).then("outputs").otherwise(pl.lit([np.nan, np.nan]))
    inner_scores = inner_scores.with_columns(outputs=outputs)
    variants = predict_variants(target, predictions.filter(fold=0), inner_scores)
    assert np.allclose(variants["combined"]["scores"].list.sum(), 1)


def test_an_inverted_image_score_gets_no_weight(image_run):
    target, predictions, inner_scores = image_run
    inner_scores = inner_scores.with_columns(pl.col("outputs").list.reverse())
    variants = predict_variants(target, predictions.filter(fold=0), inner_scores)
    assert variants["combined"].equals(variants["clinical"])


def test_cross_fitting_holds_out_every_labelled_patient(image_run):
    target, predictions, _ = image_run
    predictions = predictions.with_columns(label=pl.when(pl.int_range(pl.len()) > 3).then("label"))
    rows, inner_scores = plan_cross_fit(target, predictions, seed=0)
    assert rows["fold"].is_null().to_list() == rows["label"].is_null().to_list()
    for fold, held_out in rows.drop_nulls("fold").group_by("fold"):
        training_ids = inner_scores.filter(model_key=str(fold[0]))["patient_id"]
        assert sorted([*training_ids, *held_out["patient_id"]]) == sorted(
            rows.drop_nulls("label")["patient_id"]
        )
    with pytest.raises(StudyError, match="needs 20 labelled patients"):
        plan_cross_fit(target, predictions.head(15), seed=0)


def test_association_agrees_with_the_t_test_of_a_regression():
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(4000, 2))
    scores = covariates[:, 0] + rng.normal(size=4000)
    outcomes = covariates.sum(axis=1) + 0.05 * scores + rng.normal(size=4000)
    design = np.column_stack([scores, covariates, np.ones(4000)])
    coefficients, (squared_error,), *_ = np.linalg.lstsq(design, outcomes)
    expected = coefficients[0] / np.sqrt(
        squared_error / 3996 * np.linalg.inv(design.T @ design)[0, 0]
    )
    actual = compute_association_z(outcomes[:, None], scores[:, None], covariates, np.arange(4000))
    assert actual == pytest.approx(expected, rel=0.05)


def test_a_quadratic_gain_gets_the_exact_lower_bound():
    # If the gain is c z², its standard error is 2 c z, and its exact lower bound is c (z - 1.96)².
    estimate = estimate_gain(0.002 * 4**2, 2 * 0.002 * 4, 4.0, is_out_of_fold=False)
    assert estimate.p == pytest.approx(2 * stats.norm.sf(4))
    assert estimate.low == pytest.approx(0.002 * (4 - stats.norm.isf(0.025)) ** 2, rel=1e-4)


@given(
    st.integers(-300, 300).map(lambda value: value / 1000),
    st.floats(0.001, 0.1),
    st.floats(-5, 10),
    st.booleans(),
)
def test_the_interval_excludes_zero_exactly_when_significant(gain, error, z, is_out_of_fold):
    estimate = estimate_gain(gain, error, z, is_out_of_fold)
    assert estimate.low <= gain <= estimate.high
    assert (estimate.p < 0.05) == (estimate.low > 0 or estimate.high < 0)
