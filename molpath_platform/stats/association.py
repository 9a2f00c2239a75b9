"""Tests of association, with R's choices between exact and approximate p-values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads `scipy.stats` on first use, which a run without these tests saves.
from numpy.typing import ArrayLike

from molpath_platform.stats.roc import FloatArray, TestResult

type TwoSampleTest = Callable[[FloatArray, FloatArray], TestResult]

MIN_GROUP_SIZE = 3
_MIN_ASYMPTOTIC_SIZE = 50


class ChiSquareResult(NamedTuple):
    """The tests of one contingency table."""

    test: TestResult
    degrees_of_freedom: int
    fisher_p: float | None
    """The p-value of Fisher's exact test. None unless the table is 2x2."""


def adjust_p_values(p_values: list[float | None]) -> list[float | None]:
    """Adjust p-values by the Benjamini-Hochberg procedure.

    Args:
        p_values: One family of tests. A None is not counted as a test, and stays None.
    """
    present_values = np.array([value for value in p_values if value is not None], float)
    assert not np.isnan(present_values).any(), "a missing p-value must be None"
    descending_order = np.argsort(present_values)[::-1]
    ranks = np.arange(len(present_values), 0, -1)
    adjusted_values = np.empty(len(ranks))
    scaled_values = present_values[descending_order] * (len(ranks) / ranks)
    adjusted_values[descending_order] = np.minimum.accumulate(scaled_values)
    q_values = iter(adjusted_values)
    return [None if value is None else float(next(q_values)) for value in p_values]


def run_mann_whitney_test(sample_a: FloatArray, sample_b: FloatArray) -> TestResult:
    """Run the two-sided Mann-Whitney test, exactly if both samples are small and have no ties.

    Args:
        sample_a: The first sample, to which the U statistic refers.
        sample_b: The second, independent sample.
    """
    is_small = max(len(sample_a), len(sample_b)) < _MIN_ASYMPTOTIC_SIZE
    value_count = len(sample_a) + len(sample_b)
    is_exact = is_small and len(np.unique(np.r_[sample_a, sample_b])) == value_count
    result = scipy.stats.mannwhitneyu(
        sample_a, sample_b, method="exact" if is_exact else "asymptotic"
    )
    return TestResult(float(result.statistic), float(np.nan_to_num(result.pvalue, nan=1)))


def run_signed_rank_test(sample_a: FloatArray, sample_b: FloatArray) -> TestResult:
    """Run Wilcoxon's two-sided signed-rank test.

    Args:
        sample_a: (pairs,) the first value of each pair.
        sample_b: (pairs,) the second value of each pair.

    Returns:
        R's statistic V, the rank sum of the positive differences, and its p-value.
    """
    differences = (sample_a - sample_b)[sample_a != sample_b]
    if not len(differences):
        return TestResult(0.0, 1.0)
    magnitudes = np.abs(differences)
    is_exact = len(np.unique(magnitudes)) == len(sample_a) < _MIN_ASYMPTOTIC_SIZE
    method = "exact" if is_exact else "asymptotic"
    result = scipy.stats.wilcoxon(differences, correction=True, method=method)
    positive_rank_sum = scipy.stats.rankdata(magnitudes)[differences > 0].sum()
    return TestResult(float(positive_rank_sum), float(result.pvalue))


# The values of the `test` column. Users' queries depend on them, so they are explicit strings.
_TEST_NAMES: dict[TwoSampleTest, str] = {
    run_mann_whitney_test: "mann_whitney",
    run_signed_rank_test: "signed_rank",
}


def compare_samples(
    sample_a: FloatArray, sample_b: FloatArray, test: TwoSampleTest = run_mann_whitney_test
) -> dict[str, Any]:
    """Compare two samples and return the result as a table row.

    Args:
        sample_a: The values of the first group.
        sample_b: The values of the second group.
        test: `run_mann_whitney_test`, or `run_signed_rank_test` for paired samples.

    Returns:
        The test's name and the sample sizes, with the medians, statistic and p-value, or with a
        `reason` if a sample has fewer than `MIN_GROUP_SIZE` values.
    """
    row = {"test": _TEST_NAMES[test], "n_a": len(sample_a), "n_b": len(sample_b)}
    if min(len(sample_a), len(sample_b)) < MIN_GROUP_SIZE:
        return row | {"reason": f"A group has fewer than {MIN_GROUP_SIZE} patients with a value."}
    medians = {"median_a": float(np.median(sample_a)), "median_b": float(np.median(sample_b))}
    return row | vars(test(sample_a, sample_b)) | medians


def run_chi_square_test(labels_a: ArrayLike, labels_b: ArrayLike) -> ChiSquareResult:
    """Test two categorical variables for independence, with Yates' correction if 2x2.

    Args:
        labels_a: (samples,) the first variable.
        labels_b: (samples,) the second variable.
    """
    table = scipy.stats.contingency.crosstab(labels_a, labels_b).count
    result = scipy.stats.chi2_contingency(table)
    fisher_p = float(scipy.stats.fisher_exact(table).pvalue) if table.shape == (2, 2) else None
    test = TestResult(float(result.statistic), float(result.pvalue))
    return ChiSquareResult(test, int(result.dof), fisher_p)
