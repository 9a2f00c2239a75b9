"""Select regions inside cancer, and compute their co-occurrence features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from molpath_platform.methods.base import Arrays, Bag
from molpath_platform.nuclei.cooccurrence import (
    REGION_FEATURE_NAMES,
    compute_region_features,
    reduce_measurements,
)
from molpath_platform.slides.sampling import is_in_tiles

_MAX_Z_SCORE = 6


@dataclass(frozen=True)
class Region:
    """The nuclei of one region that lie in cancer tiles."""

    slide_id: str
    corner: tuple[int, int]
    """The top-left corner in level-0 pixels."""
    xy_um: np.ndarray
    """The centroids, shape (nuclei, 2)."""
    nuclei: np.ndarray
    """The reduced features, shape (nuclei, features)."""


def select_cancer_regions(
    bag: Bag, cancer_xy: np.ndarray, min_nuclei: int, max_regions: int
) -> list[Region]:
    """Select the candidate regions of a slide that have the most nuclei in cancer tiles.

    Args:
        bag: The slide. `bag.biopsy` must be set.
        cancer_xy: The corners of the cancer tiles in level-0 pixels, shape (tiles, 2).
        min_nuclei: The minimum number of nuclei with finite features in a region's cancer tiles.
        max_regions: The maximum number of regions to return.
    """
    assert bag.biopsy is not None
    regions = []
    for corner, measurements in bag.biopsy.load_regions().items():
        cancer_nuclei = measurements[
            is_in_tiles(measurements[:, :2], cancer_xy, bag.biopsy.extent_px)
        ]
        features = reduce_measurements(cancer_nuclei)
        is_finite = np.isfinite(features).all(axis=1)
        if is_finite.sum() >= min_nuclei:
            xy_um = cancer_nuclei[is_finite, :2] * bag.biopsy.mpp
            regions.append(Region(bag.slide_id, corner, xy_um, features[is_finite]))
    return sorted(regions, key=lambda region: -len(region.nuclei))[:max_regions]


def build_feature_matrix(regions: Sequence[Region], cohort_range: np.ndarray) -> np.ndarray:
    """Compute the co-occurrence features, shape (regions, features).

    Args:
        regions: The regions, possibly none.
        cohort_range: The quantisation bounds of each nuclear feature, shape (2, nuclear features).
    """
    rows = [
        compute_region_features(region.nuclei, region.xy_um, cohort_range) for region in regions
    ]
    return np.array(rows, np.float32).reshape(-1, len(REGION_FEATURE_NAMES))


def standardise_features(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """Convert `features` to clipped z-scores by the statistics in `arrays`, at about unit norm."""
    z_scores = (features - arrays["centre"]) / arrays["spread"]
    return z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE) / np.float32(features.shape[1] ** 0.5)
