"""Consensus k-means as in ConsensusClusterPlus, and a test of cluster separation."""

from dataclasses import dataclass
from itertools import combinations

import numba
import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import cut_tree, leaves_list, linkage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform

from molpath_platform.errors import StudyError
from molpath_platform.stats.folds import factorize_values
from molpath_platform.stats.pca import compute_pca
from molpath_platform.stats.roc import FloatArray, IndexArray

_MAX_PATIENTS = 15_000
_SUBSAMPLE_FRACTION = 0.8
_NULL_SAMPLE_COUNT = 199
_RESTART_COUNT = 3
# In units of the distance between two cluster means, which lie at 0 and 1.
_DENSITY_GRID = np.linspace(-0.25, 1.25, 31)
_DENSITY_BANDWIDTH = 0.15


@dataclass(frozen=True)
class ConsensusClustering:
    """The result of consensus clustering for one number of clusters."""

    matrix: NDArray[np.float32]
    """For each pair, the fraction of the subsamples with both that put them in one cluster."""
    labels: IndexArray
    order: IndexArray
    """The leaf order of the dendrogram, which makes `matrix` block-diagonal."""
    pac: float
    """The proportion of ambiguous pairs: those with a consensus between 0.1 and 0.9."""


def fit_consensus_clusters(
    profiles: FloatArray, cluster_count: int, resamples: int, seed: int
) -> ConsensusClustering:
    """Cluster subsamples by k-means, then their consensus matrix by average linkage.

    Args:
        profiles: (patients, features).
        cluster_count: The number of clusters.
        resamples: The number of 80% subsamples.
        seed: The random seed.

    Raises:
        StudyError: There are too many patients for a dense consensus matrix.
    """
    patient_count = len(profiles)
    if patient_count > _MAX_PATIENTS:
        raise StudyError(
            f"Consensus clustering supports at most {_MAX_PATIENTS:,} patients, and there are "
            f"{patient_count:,}. Select fewer with `where`."
        )
    points = _reduce_dimensions(profiles)
    rng = np.random.default_rng(seed)
    subsample_size = max(cluster_count, int(_SUBSAMPLE_FRACTION * patient_count))
    membership = np.zeros((patient_count, resamples, cluster_count), np.float32)
    for resample_index in range(resamples):
        rows = rng.permutation(patient_count)[:subsample_size]
        labels, _ = _run_k_means(points[rows], cluster_count)
        membership[rows, resample_index, labels] = 1
    is_sampled = membership.sum(axis=2)
    flat_membership = membership.reshape(patient_count, -1)
    matrix = flat_membership @ flat_membership.T
    matrix /= np.maximum(is_sampled @ is_sampled.T, 1)
    np.fill_diagonal(matrix, 1)
    pair_consensus = squareform(matrix, checks=False)
    tree = linkage(1 - pair_consensus, "average")
    pac = float(np.mean((pair_consensus > 0.1) & (pair_consensus < 0.9)))
    labels = factorize_values(cut_tree(tree, cluster_count)[:, 0].tolist())
    return ConsensusClustering(matrix, labels, leaves_list(tree), pac)


def compute_gap_p_value(profiles: FloatArray, cluster_count: int, seed: int) -> float:
    """Test for a density gap between every pair of k-means clusters, against a uniform null.

    Every subsample of an elongated distribution is split at the same position, so consensus alone
    reports false clusters. Of the unimodal distributions, the uniform gives the deepest gaps by
    chance. Only the `cluster_count - 1` leading components are used: the cluster means span no
    more, and the remaining dimensions would always contain a gap.

    Args:
        profiles: (patients, features).
        cluster_count: The number of clusters, at least 2.
        seed: The random seed.
    """
    points = np.ascontiguousarray(_reduce_dimensions(profiles)[:, : cluster_count - 1])
    rng = np.random.default_rng(seed)
    observed_ratio = _compute_max_density_ratio(points, cluster_count, rng)
    extreme_count = 0
    for _ in range(_NULL_SAMPLE_COUNT):
        null_points = rng.random(points.shape, np.float32) * points.std(axis=0)
        if _compute_max_density_ratio(null_points, cluster_count, rng) <= observed_ratio:
            extreme_count += 1
    return (1 + extreme_count) / (_NULL_SAMPLE_COUNT + 1)


def match_labels(
    labels: IndexArray, reference_labels: IndexArray, cluster_count: int
) -> IndexArray:
    """Renumber clusters one-to-one, to maximise their agreement with a reference.

    Args:
        labels: (patients,) the cluster indices to renumber.
        reference_labels: (patients,) the cluster indices to agree with.
        cluster_count: The number of clusters in each.
    """
    pair_indices = labels * cluster_count + reference_labels
    overlap = np.bincount(pair_indices, minlength=cluster_count**2).reshape(cluster_count, -1)
    _, new_labels = linear_sum_assignment(overlap, maximize=True)
    return new_labels[labels]


def _reduce_dimensions(profiles: FloatArray) -> NDArray[np.float32]:
    """Drop the trailing principal components that together hold under 0.1% of the variance."""
    scores = compute_pca(profiles).scores
    tail_variance = np.cumsum(scores.var(axis=0)[::-1])[::-1]
    return np.ascontiguousarray(scores[:, tail_variance >= 1e-3 * tail_variance[0]], np.float32)


def _compute_max_density_ratio(
    points: np.ndarray, cluster_count: int, rng: np.random.Generator
) -> float:
    """Cluster `points`, and return the density ratio of the least separated pair of clusters."""
    permutations = [rng.permutation(points) for _ in range(_RESTART_COUNT)]
    restarts = [_run_k_means(permuted, cluster_count) for permuted in permutations]
    inertias = [inertia for _, inertia in restarts]
    best_index = inertias.index(min(inertias))
    labels, _ = restarts[best_index]
    clusters = [permutations[best_index][labels == label] for label in range(cluster_count)]
    return max(_compute_density_ratio(*pair) for pair in combinations(clusters, 2))


def _compute_density_ratio(cluster_a: np.ndarray, cluster_b: np.ndarray) -> float:
    """Return the minimum density between two clusters over the lower of the adjacent maxima."""
    if not len(cluster_a) or not len(cluster_b):
        return 1.0
    origin = cluster_a.mean(axis=0)
    axis = cluster_b.mean(axis=0) - origin
    if not axis.any():
        return 1.0
    positions = (np.vstack([cluster_a, cluster_b]) - origin) @ axis / (axis @ axis)
    kernels = np.exp(-0.5 * ((positions - _DENSITY_GRID[:, None]) / _DENSITY_BANDWIDTH) ** 2)
    density = kernels.sum(axis=1) + 1e-12
    left_maximum = np.maximum.accumulate(density)
    right_maximum = np.maximum.accumulate(density[::-1])[::-1]
    return float((density / np.minimum(left_maximum, right_maximum)).min())


@numba.njit(cache=True, fastmath=True)
def _run_k_means(points: np.ndarray, cluster_count: int) -> tuple[IndexArray, float]:
    """Run Hartigan's k-means from the first points. Return the labels and the inertia.

    Sweep 0 assigns each point to its nearest initial centre. Later sweeps move a point to another
    cluster if that lowers the inertia (the sum of squares within clusters).
    """
    point_count, dimension_count = points.shape
    initial_centres = points[:cluster_count]
    centres = np.zeros((cluster_count, dimension_count), np.float32)
    labels = np.zeros(point_count, np.intp)
    sizes = np.zeros(cluster_count)
    inertia = 0.0
    has_changed = True
    for sweep in range(100):
        if not has_changed:
            break
        inertia = 0.0
        has_changed = not sweep
        for point_index in range(point_count):
            point = points[point_index]
            old_label = labels[point_index]
            best_label = labels[point_index]
            min_cost = np.inf
            for label in range(cluster_count):
                centre = centres[label] if sweep else initial_centres[label]
                squared_distance = np.float32(0)
                for j in range(dimension_count):
                    squared_distance += (point[j] - centre[j]) ** 2
                size = sizes[label]
                if sweep and label == old_label:
                    inertia += float(squared_distance)
                    # A tie keeps the point in its cluster, and a singleton never moves.
                    cost = 0.99999 * squared_distance * size / (size - 1) if size > 1 else -1
                else:
                    cost = squared_distance * size / (size + 1) if sweep else squared_distance
                if cost < min_cost:
                    best_label = label
                    min_cost = cost
            if best_label != old_label or not sweep:
                labels[point_index] = best_label
                has_changed = True
                for label, sign in ((best_label, 1), (old_label, -1 if sweep else 0)):
                    sizes[label] += sign
                    for j in range(dimension_count if sign else 0):
                        offset = point[j] - centres[label, j]
                        centres[label, j] += offset * np.float32(sign / sizes[label])
    return labels, inertia
