"""Co-occurrence features of the nuclei in a region."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS, get_column_indices
from molpath_platform.nuclei.cooccurrence import (
    REDUCED_FEATURE_NAMES,
    REGION_FEATURE_NAMES,
    compute_cooccurrence_statistics,
    compute_region_features,
    reduce_measurements,
)


def compute_entropy(probabilities):
    nonzero = probabilities[probabilities > 0]
    return -(nonzero * np.log2(nonzero)).sum()


def test_features_of_four_nuclei_match_analytic_values():
    # Nuclei a to d are at 0, 10, 25 and 100 µm, with areas 10, 20, 42 and 10.
    # Nearest-neighbour pairs: ab, ba, cb, dc. Pairs within 20 µm: ab, bc.
    # Quantised areas: 0, 10, 31, 0 over the region's range; 5, 10, 21, 5 over the cohort's range
    # of 0 to 64; and 7, 15, 31, 7 from zero to the maximum.
    features = np.ones((4, len(REDUCED_FEATURE_NAMES)))
    features[:, 0] = [10, 20, 42, 10]
    xy_um = np.array([(0, 0), (10, 0), (25, 0), (100, 0)])
    cohort_range = np.array([[0.0], [64.0]]).repeat(len(REDUCED_FEATURE_NAMES), axis=1)
    actual = dict(
        zip(
            REGION_FEATURE_NAMES,
            compute_region_features(features, xy_um, cohort_range),
            strict=True,
        )
    )
    expected = {
        "mean": 20.5,
        "std": 170.75**0.5,
        "nearest.region.contrast": (100 + 100 + 441 + 961) / 4,
        "nearest.region.sum_entropy": 1.5,
        "nearest.region.difference_entropy": 1.5,
        "nearest.region.homogeneity": (2 / 11 + 1 / 22 + 1 / 32) / 4,
        "nearest.region.inverse_difference": (2 / 101 + 1 / 442 + 1 / 962) / 4,
        "radius.region.contrast": (100 + 441) / 2,
        "radius.region.sum_entropy": 1,
        "radius.cohort.contrast": (25 + 121) / 2,
        "nearest.zero.contrast": (64 + 64 + 256 + 576) / 4,
    }
    assert {name: actual[f"area_um2.{name}"] for name in expected} == pytest.approx(expected)
    assert actual["solidity.nearest.region.homogeneity"] == 1
    assert len(actual) == 960


@given(st.integers(0, 10_000))
def test_statistics_match_explicit_symmetric_matrix(seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(32, size=(9, 1), dtype=np.int16)
    pairs = rng.integers(9, size=(14, 2))
    matrix = np.zeros((32, 32))
    np.add.at(matrix, tuple(levels[pairs, 0].T), 1 / 28)
    matrix = matrix + matrix.T
    i, j = np.indices(matrix.shape)
    expected = [
        (matrix * (i - j) ** 2).sum(),
        compute_entropy(np.bincount((i + j).ravel(), matrix.ravel())),
        compute_entropy(np.bincount(abs(i - j).ravel(), matrix.ravel())),
        (matrix / (1 + abs(i - j))).sum(),
        (matrix / (1 + (i - j) ** 2)).sum(),
    ]
    assert compute_cooccurrence_statistics(levels, pairs)[0] == pytest.approx(expected)


def test_ring_and_direction_columns_are_reduced():
    measurements = np.ones((1, len(NUCLEUS_COLUMNS)))
    measurements[0, get_column_indices("wedge_cv_ring1", "wedge_cv_ring4", "contrast_90")] = [
        3,
        4,
        9,
    ]
    actual = dict(zip(REDUCED_FEATURE_NAMES, reduce_measurements(measurements)[0], strict=True))
    assert (actual["wedge_cv"], actual["contrast"], actual["entropy"]) == (0.75, 9, 1)
