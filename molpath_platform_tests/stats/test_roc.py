"""ROC curves, their intervals and their comparisons against R and scikit-learn."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from molpath_platform.stats import metrics, roc, roc_inference
from molpath_platform_tests.stats.r_reference import (
    approx_permutation_p,
    approx_reference,
    get_floats,
    load_case,
)

WEIGHTED_SAMPLES = st.tuples(st.booleans(), st.integers(0, 5), st.integers(1, 3))


@pytest.mark.parametrize("name", ["roc_asah", "roc_brca_er", "roc_brca_tp53"])
def test_auc_intervals_and_youden_point_match_r(name):
    frame, parameters, expected = load_case(name)
    for marker, row in expected.items():
        complete_rows = frame.drop_nulls([parameters["label"], marker])
        labels = complete_rows[parameters["label"]].to_numpy()
        is_case = labels == 1
        scores = get_floats(complete_rows, marker)
        assert roc.compute_auc(is_case, scores) == approx_reference(row["auc"])
        variance = roc_inference.compute_delong_variance(is_case, scores)
        assert variance == approx_reference(row["delong_var"])
        interval = roc_inference.compute_delong_interval(is_case, scores)
        assert list(interval) == approx_reference(row["delong_ci"])
        point = row["youden"][0]
        expected_point = (point["threshold"], point["sensitivity"], point["specificity"])
        assert roc.find_youden_point(is_case, scores) == approx_reference(expected_point)
        class_scores = np.column_stack([-scores, scores])
        estimate = metrics.compute_classification_metrics(
            labels, labels, class_scores, np.arange(len(labels)), resamples=2000
        )["auc", 1]
        assert [estimate.low, estimate.high] == pytest.approx(
            row["bootstrap_ci_random"], abs=0.35 * row["delong_var"] ** 0.5
        )


@given(st.lists(WEIGHTED_SAMPLES, min_size=1, max_size=30))
def test_weighted_auc_matches_scikit_learn(samples):
    samples = [*samples, (True, 2, 1), (False, 2, 1)]
    is_case, scores, weights = map(np.array, zip(*samples, strict=True))
    (actual,) = roc.compute_weighted_auc(is_case, scores.astype(float), weights[None].astype(float))
    assert actual == pytest.approx(roc_auc_score(is_case, scores, sample_weight=weights))


@pytest.mark.parametrize("name", ["asah", "brca_er", "brca_tp53"])
def test_paired_comparison_matches_r(name):
    frame, parameters, expected = load_case(f"venkatraman_paired_{name}")
    frame = frame.drop_nulls([parameters["label"], *parameters["scores"]])
    is_case = frame[parameters["label"]].to_numpy() == 1
    scores = [get_floats(frame, column) for column in parameters["scores"]]
    delong = roc_inference.run_paired_delong_test(is_case, *scores)
    assert delong.statistic == approx_reference(expected["delong_statistic"])
    assert delong.p == approx_reference(expected["delong_p"])
    venkatraman = roc_inference.run_paired_venkatraman_test(is_case, *scores, permutations=5000)
    assert venkatraman.statistic == expected["E"]
    assert venkatraman.p == approx_permutation_p(expected["p_random"])


@pytest.mark.parametrize("name", ["asah", "brca_tp53"])
def test_unpaired_comparison_matches_r(name):
    frame, parameters, expected = load_case(f"venkatraman_unpaired_{name}")
    frame = frame.drop_nulls([parameters["label"], parameters["score"]])
    samples = []
    for level in parameters["levels"]:
        rows = frame.filter(pl.col(parameters["split"]) == level)
        is_case = rows[parameters["label"]].to_numpy() == 1
        samples.append(roc_inference.RocSample(is_case, get_floats(rows, parameters["score"])))
    delong = roc_inference.run_unpaired_delong_test(*samples)
    assert delong.statistic == approx_reference(expected["delong_statistic"])
    assert delong.p == approx_reference(expected["delong_p"])
    venkatraman = roc_inference.run_unpaired_venkatraman_test(*samples, permutations=5000)
    assert venkatraman.statistic == approx_reference(expected["E_pooled_prevalence"])
    assert venkatraman.p == approx_permutation_p(expected["p_random"])
