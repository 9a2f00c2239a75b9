"""Test whether a cohort's patients are distributed like a model's training patients.

The reference holds only moments of the training patients, so an export can carry it. One test is
of the cohort's mean embedding and one of its spread, both in the novelty model's whitened space.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtr

from molpath_platform.stats.novelty import whiten_embeddings
from molpath_platform.stats.roc import FloatArray

# The null distributions are approximated from moments. This level leaves room for that error.
SIGNIFICANCE_LEVEL = 0.01
_TEST_COUNT = 2
_MAX_PATIENTS_FOR_PAIRS = 500
_MIN_VARIANCE = 1e-12


class ShiftTest(NamedTuple):
    """The result of `compute_shift_test`. The field names are also table columns."""

    distance: float
    """The distance between the two means, in units of a patient's distance from the mean."""
    spread_ratio: float
    """The cohort's typical distance from the training mean, relative to held-out patients'."""
    p: float
    is_shifted: bool


def fit_shift_reference(
    embeddings: FloatArray, held_out_offsets: Sequence[FloatArray]
) -> dict[str, np.ndarray]:
    """Summarise the training patients for `compute_shift_test`.

    Args:
        embeddings: (patients, features) the mean embedding of each training patient.
        held_out_offsets: For each inner split, its validation patients' embeddings as whitened by
            the novelty model of its training patients, (patients, components + features).

    Returns:
        The arrays of the reference, or none if no split has two validation patients.
    """
    pair_products = []
    for offsets in held_out_offsets:
        sample = offsets[:_MAX_PATIENTS_FOR_PAIRS]
        pair_products.append((sample @ sample.T)[np.triu_indices(len(sample), 1)])
    products = np.concatenate(pair_products)
    if not products.size:
        return {}
    squared_norms = np.concatenate([(offsets**2).sum(axis=1) for offsets in held_out_offsets])
    log_norms = np.log(squared_norms + _MIN_VARIANCE) / 2
    return {
        "mean": embeddings.mean(axis=0),
        "patient_count": np.array(len(embeddings)),
        "squared_norm_mean": np.array(squared_norms.mean() + _MIN_VARIANCE),
        "squared_norm_variance": np.array(squared_norms.var(ddof=1)),
        "pair_product_variance": np.array((products**2).mean()),
        "log_norm_mean": np.array(log_norms.mean()),
        "log_norm_variance": np.array(log_norms.var(ddof=1) + _MIN_VARIANCE),
    }


def compute_shift_test(
    reference: dict[str, np.ndarray], novelty_model: dict[str, np.ndarray], embeddings: FloatArray
) -> ShiftTest:
    """Test a cohort against the training patients, with a Bonferroni correction for two tests.

    Args:
        reference: The result of `fit_shift_reference`.
        novelty_model: The result of `fit_novelty` for the same patients.
        embeddings: (patients, features) the mean embeddings of patients outside the training set.
    """
    training_count = reference["patient_count"].item()
    cohort_count = len(embeddings)
    offsets = whiten_embeddings(novelty_model, embeddings)
    mean_offset = offsets.mean(axis=0) - whiten_embeddings(novelty_model, reference["mean"][None])
    relative_square = (mean_offset**2).sum() / reference["squared_norm_mean"].item()
    sampling_factor = 1 / training_count + 1 / cohort_count
    mean_p = _compute_mean_p(reference, relative_square / sampling_factor, cohort_count)

    log_norms = np.log((offsets**2).sum(axis=1) + _MIN_VARIANCE) / 2
    log_ratio = log_norms.mean() - reference["log_norm_mean"].item()
    standard_error = math.sqrt(reference["log_norm_variance"].item() * sampling_factor)
    # One-sided: the inner splits have fewer patients than the model, so their distances are larger.
    spread_p = stdtr(training_count - 1, -log_ratio / standard_error)

    p = float(min(1, _TEST_COUNT * min(mean_p, spread_p)))
    distance = math.sqrt(max(0, relative_square - sampling_factor))
    return ShiftTest(distance, math.exp(log_ratio), p, p < SIGNIFICANCE_LEVEL)


def _compute_mean_p(reference: dict[str, np.ndarray], statistic: float, cohort_count: int) -> float:
    """Return the upper tail at `statistic` of a log-normal with its null mean, 1, and variance."""
    training_count = reference["patient_count"].item()
    norm_variance = reference["squared_norm_variance"].item()
    gaussian_variance = 2 * reference["pair_product_variance"].item()
    # Heavy tails add variance in a small cohort. In a large one, the mean is nearly Gaussian.
    tail_weight = (training_count**-3 + cohort_count**-3) / (
        1 / training_count + 1 / cohort_count
    ) ** 2
    variance = (
        gaussian_variance
        + tail_weight * max(0, norm_variance - gaussian_variance)
        + norm_variance / training_count
    )
    log_variance = math.log1p(variance / reference["squared_norm_mean"].item() ** 2) + _MIN_VARIANCE
    log_statistic = math.log(statistic + _MIN_VARIANCE)
    return float(ndtr(-(log_statistic + log_variance / 2) / math.sqrt(log_variance)))
