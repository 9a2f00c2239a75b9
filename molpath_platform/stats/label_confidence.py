"""Agreement between a patient's label and the class centroids of expression profiles."""

import numpy as np

from molpath_platform.stats.pca import compute_pca
from molpath_platform.stats.roc import FloatArray


def fit_principal_plane(profiles: FloatArray) -> FloatArray:
    """Compute the first two principal axes, as (genes, 2).

    Distances are measured in this plane: over all genes, noise makes the centroids equidistant.

    Args:
        profiles: (patients, genes) expression.
    """
    return compute_pca(profiles).axes[:2].T.copy()


def compute_class_centroids(
    profiles: FloatArray, labels: np.ndarray, class_count: int
) -> FloatArray:
    """Compute the mean profile of each class, which is infinite for a class without patients.

    Args:
        profiles: (patients, dimensions).
        labels: (patients,) class indices.
        class_count: The number of rows of the result.
    """
    missing_centroid = np.full(profiles.shape[1], np.inf)
    centroids = [
        profiles[labels == index].mean(axis=0) if index in labels else missing_centroid
        for index in range(class_count)
    ]
    return np.array(centroids)


def compute_centroid_ratios(
    profiles: FloatArray, labels: np.ndarray, centroids: FloatArray
) -> FloatArray:
    """Divide each patient's distance to their label's centroid by that to the nearest centroid.

    Args:
        profiles: (patients, dimensions).
        labels: (patients,) class indices.
        centroids: (classes, dimensions).

    Returns:
        (patients,) ratios, which are 1 where the label's centroid is the nearest.
    """
    distances = np.linalg.norm(profiles[:, None] - centroids, axis=2) + 1e-12
    return distances[np.arange(len(labels)), labels] / distances.min(axis=1)
