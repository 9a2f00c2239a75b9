"""Principal component analysis by singular value decomposition."""

from typing import NamedTuple

import numpy as np


class PrincipalComponents(NamedTuple):
    """The components of a matrix, in order of decreasing variance."""

    scores: np.ndarray
    """(samples, components): the centred samples projected onto the axes."""
    axes: np.ndarray
    """(components, features): orthonormal rows."""


def compute_pca(samples: np.ndarray) -> PrincipalComponents:
    """Compute all min(samples, features) principal components.

    Args:
        samples: (samples, features). The columns are centred here, but not scaled.
    """
    centred = samples - samples.mean(axis=0)
    left_vectors, singular_values, axes = np.linalg.svd(centred, full_matrices=False)
    return PrincipalComponents(left_vectors * singular_values, axes)
