"""PERMANOVA on Euclidean distances, as vegan's adonis2."""

from dataclasses import dataclass

import numpy as np

from molpath_platform.stats.roc import FloatArray


@dataclass(frozen=True)
class PermanovaResult:
    """The pseudo-F statistic, the fraction of variance explained, and the p-value.

    The field names become the `permanova_*` columns.
    """

    f: float
    r2: float
    p: float


def run_permanova(
    profiles: FloatArray, groups: np.ndarray, *, permutations: int = 999, seed: int = 0
) -> PermanovaResult:
    """Test whether the groups' centroids differ.

    Args:
        profiles: (samples, features).
        groups: (samples,) group labels, with at least two distinct values.
        permutations: The number of random permutations of `groups`.
        seed: The random seed.
    """
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    centred = profiles - profiles.mean(axis=0)
    rng = np.random.default_rng(seed)
    permuted_indices = rng.permuted(np.tile(group_indices, (permutations, 1)), axis=1)
    # Row 0 is the observed assignment.
    assignments = np.vstack([group_indices, permuted_indices])
    group_squares = [
        (((assignments == index) @ centred) ** 2).sum(axis=1) / size
        for index, size in enumerate(sizes)
    ]
    between_squares = np.sum(group_squares, 0)
    r2 = float(between_squares[0] / (centred**2).sum())
    f = r2 / max(1 - r2, 1e-300) * (len(profiles) - len(sizes)) / (len(sizes) - 1)
    p = float(np.mean(between_squares >= between_squares[0] * (1 - 1e-9)))
    return PermanovaResult(f, r2, p)
