"""Region features from cell-level co-occurrence: Haralick statistics over pairs of nuclei."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import xlogy

from molpath_platform.nuclei.columns import (
    HARALICK_FEATURES,
    RADIAL_FEATURES,
    SHAPE_COLUMNS,
    TEXTURE_ANGLES_DEGREES,
    get_column_indices,
)

LEVEL_COUNT = 32
NEIGHBOURHOOD_RADIUS_UM = 20.0
REDUCED_FEATURE_NAMES = (*SHAPE_COLUMNS, *RADIAL_FEATURES, *HARALICK_FEATURES)
"""The 30 reduced features of a nucleus."""
STATISTIC_NAMES = (
    "contrast",
    "sum_entropy",
    "difference_entropy",
    "homogeneity",
    "inverse_difference",
)
_FEATURE_SUFFIXES = (
    "mean",
    "std",
    *(
        f"{pairing}.{value_range}.{statistic}"
        for pairing in ("nearest", "radius")
        for value_range in ("region", "cohort", "zero")
        for statistic in STATISTIC_NAMES
    ),
)
REGION_FEATURE_NAMES = tuple(
    f"{feature}.{suffix}" for feature in REDUCED_FEATURE_NAMES for suffix in _FEATURE_SUFFIXES
)
"""The 960 features of a region."""

_BIN_COUNT = 2 * LEVEL_COUNT
_SHAPE_INDICES = get_column_indices(*SHAPE_COLUMNS)
_INNER_RING_INDICES = get_column_indices(*(f"{name}_ring1" for name in RADIAL_FEATURES))
_OUTER_RING_INDICES = get_column_indices(*(f"{name}_ring4" for name in RADIAL_FEATURES))
_TEXTURE_INDICES = np.array(
    [
        get_column_indices(*(f"{name}_{angle}" for name in HARALICK_FEATURES))
        for angle in TEXTURE_ANGLES_DEGREES
    ]
)


def reduce_measurements(measurements: np.ndarray) -> np.ndarray:
    """Reduce the measurement columns to the 30 features of REDUCED_FEATURE_NAMES.

    Shape features are copied. A radial feature becomes the ratio of ring 1 to ring 4, and a
    texture feature becomes its maximum over the four angles.

    Args:
        measurements: Array of shape (nucleus_count, len(NUCLEUS_COLUMNS)).
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ring_ratios = measurements[:, _INNER_RING_INDICES] / measurements[:, _OUTER_RING_INDICES]
    texture_maxima = np.fmax.reduce(measurements[:, _TEXTURE_INDICES], axis=1)
    return np.hstack([measurements[:, _SHAPE_INDICES], ring_ratios, texture_maxima])


def compute_region_features(
    features: np.ndarray, xy_um: np.ndarray, cohort_range: np.ndarray
) -> np.ndarray:
    """Compute the features of REGION_FEATURE_NAMES for a region with two or more nuclei.

    Args:
        features: Reduced features, of shape (nucleus_count, 30).
        xy_um: Centroids in microns, of shape (nucleus_count, 2).
        cohort_range: Lower and upper bound of each feature in the training cohort, (2, 30).

    Returns:
        A float32 vector of length 960.
    """
    tree = KDTree(xy_um)
    _, neighbour_indices = tree.query(xy_um, 2)
    nearest_pairs = np.column_stack([np.arange(len(xy_um)), neighbour_indices[:, 1]])
    radius_pairs = tree.query_pairs(NEIGHBOURHOOD_RADIUS_UM, output_type="ndarray")
    if not len(radius_pairs):
        radius_pairs = nearest_pairs

    minima = features.min(axis=0)
    maxima = features.max(axis=0)
    value_ranges = ((minima, maxima), cohort_range, (np.minimum(minima, 0), np.maximum(maxima, 0)))
    levels = np.hstack([_quantise_features(features, *bounds) for bounds in value_ranges])
    statistics = np.array(
        [compute_cooccurrence_statistics(levels, pairs) for pairs in (nearest_pairs, radius_pairs)]
    )
    # From (pairing, range, feature, statistic) to one row per feature.
    statistics = statistics.reshape(2, len(value_ranges), -1, len(STATISTIC_NAMES))
    statistics = statistics.transpose(2, 0, 1, 3).reshape(len(minima), -1)
    feature_rows = np.column_stack([features.mean(axis=0), features.std(axis=0), statistics])
    return feature_rows.ravel().astype(np.float32)


def compute_cooccurrence_statistics(levels: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Compute the statistics of STATISTIC_NAMES for each column of `levels`.

    All five depend only on the sums and absolute differences of paired levels, so the
    co-occurrence matrix is never built.

    Args:
        levels: Quantised features in [0, LEVEL_COUNT), of shape (nucleus_count, column_count).
        pairs: Row indices into `levels`, of shape (pair_count, 2).

    Returns:
        An array of shape (column_count, 5). Entropies are in bits.
    """
    first_levels = levels[pairs[:, 0]]
    second_levels = levels[pairs[:, 1]]
    sum_histograms = _compute_histograms(first_levels + second_levels)
    difference_histograms = _compute_histograms(np.abs(first_levels - second_levels))
    differences = np.arange(_BIN_COUNT)
    return np.column_stack(
        [
            difference_histograms @ differences**2,
            _compute_entropy_bits(sum_histograms),
            _compute_entropy_bits(difference_histograms),
            difference_histograms @ (1 / (1 + differences)),
            difference_histograms @ (1 / (1 + differences**2)),
        ]
    )


def _quantise_features(features: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    fractions = (features - lower) / np.where(upper > lower, upper - lower, np.inf)
    return (fractions * LEVEL_COUNT).clip(0, LEVEL_COUNT - 1).astype(np.int16)


def _compute_histograms(values: np.ndarray) -> np.ndarray:
    """Return the normalised histogram of each column, of shape (column_count, _BIN_COUNT)."""
    row_count, column_count = values.shape
    bin_offsets = np.arange(column_count, dtype=np.int16) * _BIN_COUNT
    counts = np.bincount((values + bin_offsets).ravel(), minlength=column_count * _BIN_COUNT)
    return counts.reshape(-1, _BIN_COUNT) / row_count


def _compute_entropy_bits(histograms: np.ndarray) -> np.ndarray:
    return -xlogy(histograms, histograms).sum(axis=1) / np.log(2)
