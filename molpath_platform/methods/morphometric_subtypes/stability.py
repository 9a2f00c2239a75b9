"""Consensus clustering of patient profiles, with a test of the clusters' stability."""

from typing import TypedDict

import numpy as np

from molpath_platform.methods.morphometric_subtypes.options import MorphometricSubtypesOptions
from molpath_platform.stats.consensus import (
    ConsensusClustering,
    compute_gap_p_value,
    fit_consensus_clusters,
)

MIN_CLUSTER_SIZE = 3
_MIN_CLUSTER_FRACTION = 0.03
_MAX_GAP_P = 0.05


class StabilityScores(TypedDict):
    """A row of the `consensus_scores` table."""

    k: int
    smallest: int
    pac: float
    gap_p: float
    is_stable: bool


def get_min_cluster_size(patient_count: int) -> float:
    """Return the size below which a cluster of `patient_count` patients counts as outliers."""
    return max(MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION * patient_count)


def cluster_profiles(
    profiles: np.ndarray, cluster_count: int, options: MorphometricSubtypesOptions, seed: int
) -> tuple[ConsensusClustering, StabilityScores]:
    """Cluster the profiles and score the stability of the result.

    The gap test runs only if the PAC and the cluster sizes pass. Otherwise `gap_p` is NaN.

    Args:
        profiles: Shape (patients, biomarkers).
        cluster_count: The number of clusters.
        options: Supplies `resamples` and `max_pac`.
        seed: Seeds the resampling and the gap test.
    """
    clustering = fit_consensus_clusters(profiles, cluster_count, options.resamples, seed)
    smallest_size = int(np.bincount(clustering.labels, minlength=cluster_count).min())
    min_size = get_min_cluster_size(len(profiles))
    is_candidate = clustering.pac <= options.max_pac and smallest_size >= min_size
    gap_p = compute_gap_p_value(profiles, cluster_count, seed) if is_candidate else np.nan
    return clustering, StabilityScores(
        k=cluster_count,
        smallest=smallest_size,
        pac=clustering.pac,
        gap_p=gap_p,
        is_stable=gap_p <= _MAX_GAP_P,
    )
