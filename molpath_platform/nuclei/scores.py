"""Instance segmentation metrics."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class SegmentationScores(NamedTuple):
    """Dice, the aggregated Jaccard index (Kumar et al., 2017) and panoptic quality."""

    dice: float
    aggregated_jaccard: float
    panoptic_quality: float


def score_labels(true_labels: np.ndarray, predicted_labels: np.ndarray) -> SegmentationScores:
    """Score a predicted label image. All scores are 1 if both images are empty.

    Args:
        true_labels: Ground-truth label image, with 0 for background.
        predicted_labels: Label image of the same shape.
    """
    if not true_labels.any() or not predicted_labels.any():
        score = float(true_labels.any() == predicted_labels.any())
        return SegmentationScores(score, score, score)
    true_areas = np.bincount(true_labels.ravel())
    predicted_areas = np.bincount(predicted_labels.ravel())
    true_areas[0] = predicted_areas[0] = 0
    overlap = (true_labels > 0) & (predicted_labels > 0)
    dice = 2 * overlap.sum() / (true_areas.sum() + predicted_areas.sum())

    intersections = sparse.coo_array(
        (np.ones(overlap.sum()), (true_labels[overlap], predicted_labels[overlap])),
        (len(true_areas), len(predicted_areas)),
    )
    intersections.sum_duplicates()
    true_ids = intersections.row
    predicted_ids = intersections.col
    unions = true_areas[true_ids] + predicted_areas[predicted_ids] - intersections.data
    iou = intersections.data / unions

    order = np.lexsort((-iou, true_ids))
    best_matches = order[np.unique(true_ids[order], return_index=True)[1]]
    unmatched_area = (
        np.delete(true_areas, true_ids).sum()
        + np.delete(predicted_areas, predicted_ids[best_matches]).sum()
    )
    matched_intersection = intersections.data[best_matches].sum()
    aggregated_jaccard = matched_intersection / (unions[best_matches].sum() + unmatched_area)

    instance_count = np.count_nonzero(true_areas) + np.count_nonzero(predicted_areas)
    panoptic_quality = 2 * iou[iou > 0.5].sum() / instance_count
    return SegmentationScores(float(dice), float(aggregated_jaccard), float(panoptic_quality))
