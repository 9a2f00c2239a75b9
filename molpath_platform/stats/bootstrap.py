"""Percentile confidence intervals from a bootstrap of patients."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

type MetricKey = tuple[str, int | None]
"""A metric's name and its class index, which is None for an overall metric."""

_MAX_WEIGHTS_PER_BATCH = 250_000
_MIN_INTERVAL_WIDTH = 1e-12


@dataclass(frozen=True)
class Estimate:
    """A point estimate, with its 95% interval and its p-value against chance, if computed."""

    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None


def bootstrap_statistics[K: Hashable](
    compute_statistics: Callable[[np.ndarray], dict[K, np.ndarray]],
    patient_count: int,
    *,
    resamples: int,
    seed: int = 0,
) -> dict[K, Estimate]:
    """Estimate statistics and their intervals by resampling patients.

    The resamples are not stratified, so the intervals include the uncertainty of the prevalence.
    A resample is a vector of weights, so the data is neither copied nor reordered.

    Args:
        compute_statistics: Maps weights (resamples, patients) to one value per resample for each
            statistic. NaN means undefined.
        patient_count: The number of patients.
        resamples: The number of resamples. 0 gives no intervals.
        seed: The random seed.

    Returns:
        The estimate of each statistic that is finite on the original data. It has no interval if
        the resamples agree, as they do for a perfect score, since that shows no certainty.
    """
    rng = np.random.default_rng(seed)
    batch_size = max(1, _MAX_WEIGHTS_PER_BATCH // patient_count)
    batches = []
    with np.errstate(invalid="ignore", divide="ignore"):
        point_values = compute_statistics(np.ones((1, patient_count)))
        for start in range(0, resamples, batch_size):
            counts = _draw_patient_counts(patient_count, min(batch_size, resamples - start), rng)
            batches.append(compute_statistics(counts))
    estimates = {}
    for key, (value,) in point_values.items():
        if not np.isfinite(value):
            continue
        estimates[key] = Estimate(float(value))
        replicates = np.concatenate([batch[key] for batch in batches] or [np.empty(0)])
        replicates = replicates[np.isfinite(replicates)]
        if len(replicates):
            low, high = np.quantile(replicates, [0.025, 0.975]).tolist()
            if high - low > _MIN_INTERVAL_WIDTH * abs(high):
                estimates[key] = Estimate(float(value), low, high)
    return estimates


def _draw_patient_counts(
    patient_count: int, resamples: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return (resamples, patients): the number of times that each patient is drawn."""
    indices = rng.integers(patient_count, size=(resamples, patient_count))
    # Offset each resample, so that one bincount covers them all.
    indices += np.arange(resamples)[:, None] * patient_count
    counts = np.bincount(indices.ravel(), minlength=indices.size)
    return counts.reshape(indices.shape).astype(np.float64)
