"""DeLong's and Venkatraman's inference for ROC curves, as R's pROC defines it."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtr

from molpath_platform.stats.roc import Z_95, BoolArray, FloatArray, TestResult, compute_auc

_MAX_VALUES_PER_BATCH = 32_000
_MIN_BATCH_SIZE = 32
_MAX_EXACT_P = 0.1


class RocSample(NamedTuple):
    """The data of one ROC curve, as two arrays (samples,)."""

    is_case: BoolArray
    scores: FloatArray


def compute_delong_variance(is_case: BoolArray, scores: FloatArray) -> float:
    """Compute DeLong's variance of the AUC.

    Args:
        is_case: (samples,) with at least two cases and two controls.
        scores: (samples,) higher for a case.
    """
    return _compute_placement_variance(*_compute_placements(is_case, scores))


def compute_delong_interval(is_case: BoolArray, scores: FloatArray) -> tuple[float, float]:
    """Compute DeLong's 95% confidence interval of the AUC, clipped to [0, 1].

    Args:
        is_case: (samples,) with at least two cases and two controls.
        scores: (samples,) higher for a case.
    """
    area = compute_auc(is_case, scores)
    margin = Z_95 * compute_delong_variance(is_case, scores) ** 0.5
    return max(area - margin, 0.0), min(area + margin, 1.0)


def run_paired_delong_test(
    is_case: BoolArray, scores_a: FloatArray, scores_b: FloatArray
) -> TestResult:
    """Test whether two markers on the same samples have equal AUCs.

    Args:
        is_case: (samples,) with at least two cases and two controls.
        scores_a: (samples,) the first marker. The z statistic is positive if its AUC is higher.
        scores_b: (samples,) the second marker.
    """
    cases_a, controls_a = _compute_placements(is_case, scores_a)
    cases_b, controls_b = _compute_placements(is_case, scores_b)
    variance = _compute_placement_variance(cases_a - cases_b, controls_a - controls_b)
    return run_z_test((cases_a - cases_b).mean(), variance)


def run_z_test(difference: float, variance: float) -> TestResult:
    """Test whether a normally distributed `difference` with this `variance` has the mean 0."""
    z = _standardise_difference(difference, variance)
    return TestResult(z, float(2 * ndtr(-abs(z))))


def run_unpaired_delong_test(sample_a: RocSample, sample_b: RocSample) -> TestResult:
    """Test whether two independent samples have equal AUCs, with Welch's degrees of freedom.

    Args:
        sample_a: The first sample. The t statistic is positive if its AUC is higher.
        sample_b: The second sample.
    """
    cases_a, controls_a = _compute_placements(*sample_a)
    cases_b, controls_b = _compute_placements(*sample_b)
    variance_a = _compute_placement_variance(cases_a, controls_a)
    variance_b = _compute_placement_variance(cases_b, controls_b)
    variance = variance_a + variance_b
    t = _standardise_difference(cases_a.mean() - cases_b.mean(), variance)
    denominator = variance_a**2 / (len(sample_a.scores) - 1)
    denominator += variance_b**2 / (len(sample_b.scores) - 1)
    degrees_of_freedom = variance**2 / denominator if denominator else 1
    return TestResult(t, float(2 * stdtr(degrees_of_freedom, -abs(t))))


def run_paired_venkatraman_test(
    is_case: BoolArray,
    scores_a: FloatArray,
    scores_b: FloatArray,
    *,
    permutations: int = 2000,
    variance_factor: float = 1.0,
    seed: int = 0,
) -> TestResult:
    """Test whether two markers have equal ROC curves, by Venkatraman and Begg (1996).

    The statistic is the absolute difference between the error counts, summed over all thresholds.

    Args:
        is_case: (samples,) true for a case, false for a control.
        scores_a: (samples,) the first marker.
        scores_b: (samples,) the second marker.
        permutations: The number of random permutations. Fewer are drawn if p exceeds 0.1.
        variance_factor: Scales the variance of the permuted statistics, for out-of-fold scores.
        seed: The random seed.
    """
    from molpath_platform.stats.venkatraman_kernels import compute_paired_statistics

    orders = np.argsort([scores_a, scores_b], axis=1, kind="stable")
    # A copy is writable and contiguous, so the loop is compiled for only one type.
    compute_statistics = partial(compute_paired_statistics, is_case.copy(), orders)
    rng = np.random.default_rng(seed)
    null_batches = (
        compute_statistics(rng.integers(4, size=(batch_size, len(is_case)), dtype=np.uint8))
        for batch_size in _iterate_batch_sizes(permutations, len(is_case))
    )
    (observed,) = compute_statistics(np.zeros((1, len(is_case)), np.uint8))
    return _compare_with_null(float(observed), null_batches, permutations, variance_factor)


def run_unpaired_venkatraman_test(
    sample_a: RocSample,
    sample_b: RocSample,
    *,
    permutations: int = 2000,
    variance_factor: float = 1.0,
    seed: int = 0,
) -> TestResult:
    """Test whether two independent samples have equal ROC curves, by Venkatraman (2000).

    Errors are weighted by the pooled prevalence, so the statistic is symmetric in the samples.

    Args:
        sample_a: The first sample.
        sample_b: The second sample.
        permutations: The number of random permutations. Fewer are drawn if p exceeds 0.1.
        variance_factor: Scales the variance of the permuted statistics, for out-of-fold scores.
        seed: The random seed.
    """
    from molpath_platform.stats import venkatraman_kernels as kernels

    cases_a = sample_a.is_case[np.argsort(sample_a.scores, kind="stable")]
    cases_b = sample_b.is_case[np.argsort(sample_b.scores, kind="stable")]
    # As in pROC, the samples exchange unscaled ranks. That is conservative if their sizes differ.
    ranks = np.concatenate([np.arange(len(cases_a)), np.arange(len(cases_b))])
    pooled_cases = np.concatenate([cases_a, cases_b])[np.argsort(ranks, kind="stable")]
    case_count_a = int(cases_a.sum())
    control_count_a = len(cases_a) - case_count_a
    prevalence = float(pooled_cases.mean())
    bit_generator = np.random.PCG64(seed)

    def compute_null_statistics(batch_size: int) -> FloatArray:
        value_count = batch_size * len(pooled_cases)
        random_bits = bit_generator.random_raw((value_count + 1) // 2).view(np.uint32)[:value_count]
        labels = kernels.divide_samples(
            pooled_cases, case_count_a, control_count_a, random_bits.reshape(-1, batch_size)
        )
        return kernels.integrate_error_differences(*labels, prevalence)

    null_batches = map(compute_null_statistics, _iterate_batch_sizes(permutations, len(ranks)))
    (observed,) = kernels.integrate_error_differences(
        cases_a.astype(np.int8).reshape(-1, 1), cases_b.astype(np.int8).reshape(-1, 1), prevalence
    )
    return _compare_with_null(float(observed), null_batches, permutations, variance_factor)


def _iterate_batch_sizes(permutations: int, sample_count: int) -> Iterator[int]:
    batch_size = max(_MIN_BATCH_SIZE, _MAX_VALUES_PER_BATCH // sample_count)
    for start in range(0, permutations, batch_size):
        yield min(batch_size, permutations - start)


def _compare_with_null(
    observed: float, null_batches: Iterable[FloatArray], permutations: int, variance_factor: float
) -> TestResult:
    """Stop once p is sure to exceed `_MAX_EXACT_P`, which changes no decision at a lower level."""
    extreme_count = 1
    total_count = 1
    for statistics in null_batches:
        extreme_count += int((statistics * variance_factor**0.5 >= observed - 1e-9).sum())
        total_count += len(statistics)
        if extreme_count > _MAX_EXACT_P * (permutations + 1):
            break
    return TestResult(observed, extreme_count / total_count)


def _compute_placements(is_case: BoolArray, scores: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return DeLong's placement values of the cases and of the controls."""
    case_scores = scores[is_case]
    control_scores = scores[~is_case]
    return (
        _compute_fractions_below(control_scores, case_scores),
        1 - _compute_fractions_below(case_scores, control_scores),
    )


def _compute_fractions_below(values: FloatArray, limits: FloatArray) -> FloatArray:
    """Return the fraction of `values` below each of `limits`. An equal value counts as half."""
    sorted_values = np.sort(values)
    counts = sorted_values.searchsorted(limits) + sorted_values.searchsorted(limits, "right")
    return counts / (2 * len(values))


def _compute_placement_variance(cases: FloatArray, controls: FloatArray) -> float:
    return float(cases.var(ddof=1) / len(cases) + controls.var(ddof=1) / len(controls))


def _standardise_difference(difference: float, variance: float) -> float:
    """Divide by the standard error. With zero variance, the result is 0 or infinite."""
    if variance > 1e-24:
        return float(difference / variance**0.5)
    return float(np.copysign(np.inf, difference)) if abs(difference) > 1e-12 else 0.0
