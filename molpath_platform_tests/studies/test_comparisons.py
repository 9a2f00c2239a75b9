"""Tests between out-of-fold ROC curves."""

import numpy as np
import polars as pl
import pytest

from molpath_platform.stats.roc_inference import run_paired_delong_test
from molpath_platform.studies.comparisons import ClassScores, compare_curves

IS_CASE = np.arange(120) % 2 == 0


def build_curve(scores, folds, is_case=IS_CASE):
    frame = pl.DataFrame(
        {"person": np.arange(120), "is_case": is_case, "score": scores, "threshold": 0.0}
    ).with_columns(repeat=0, fold=pl.Series(np.broadcast_to(folds, 120).tolist(), dtype=pl.Int32))
    return ClassScores(frame)


def test_fold_offsets_are_not_a_difference():
    scores = np.random.default_rng(0).normal(size=120) + 2 * IS_CASE
    folds = np.arange(120) // 24
    for row in compare_curves(
        build_curve(scores, folds), build_curve(scores + 9 * folds, folds), 0
    ):
        assert row["auc_a"] == row["auc_b"]
        assert row["p"] == 1


def test_only_out_of_fold_scores_are_corrected():
    scores = np.random.default_rng(0).normal(size=(2, 120)) + [[1], [0]] * IS_CASE
    independent = list(compare_curves(*(build_curve(row, None) for row in scores), 0))
    expected = run_paired_delong_test(IS_CASE, *scores)
    assert independent[0]["statistic"] == pytest.approx(expected.statistic)
    folds = np.arange(120) // 60
    out_of_fold = list(compare_curves(*(build_curve(row, folds) for row in scores), 0))
    assert 0.6 < out_of_fold[0]["statistic"] / expected.statistic < 0.85
    assert out_of_fold[1]["p"] > independent[1]["p"]


def test_curve_with_one_case_has_a_reason():
    curve = build_curve(np.arange(120.0), np.arange(120) % 3, np.arange(120) == 0)
    assert all(row["reason"].startswith("Too few") for row in compare_curves(curve, curve, 0))
