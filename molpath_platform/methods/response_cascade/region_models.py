"""Fit the cascade's SVMs and forests on the co-occurrence features of regions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from molpath_platform.errors import StudyError
from molpath_platform.methods.base import Arrays, IndexArray, TrainingData
from molpath_platform.methods.common import svm
from molpath_platform.methods.common.forest import fit_forest
from molpath_platform.methods.response_cascade.options import ResponseCascadeOptions
from molpath_platform.methods.response_cascade.predict import CROSSED_SUFFIX
from molpath_platform.methods.response_cascade.regions import (
    Region,
    build_feature_matrix,
    standardise_features,
)
from molpath_platform.stats.calibration import fit_temperature
from molpath_platform.warehouse.schema import Row

_RANGE_QUANTILES = (0.005, 0.995)
_RANGE_SAMPLING_STRIDE = 5
_COST_MULTIPLIER = 10


class RegionModels(NamedTuple):
    """The result of `fit_region_models`."""

    arrays: Arrays
    summary_row: Row
    """Columns of the `cascade_fits` table."""
    feature_importances: dict[str, np.ndarray]
    """Of the `forest` and the `svm` of grade crossed with subtype."""


def fit_region_models(
    training: TrainingData,
    options: ResponseCascadeOptions,
    regions_by_patient: Sequence[Sequence[Region]],
    patient_indices: IndexArray,
    labels_by_suffix: Mapping[str, np.ndarray],
) -> RegionModels:
    """Fit an SVM and a forest for each labelling of the patients.

    Args:
        training: Supplies the grades, the inner splits and the seed.
        options: The method's options.
        regions_by_patient: The regions of each of `training.patients`.
        patient_indices: The patients to train on.
        labels_by_suffix: A label for each of `training.patients`, keyed by array-key suffix.

    Raises:
        StudyError: The regions cover fewer than two grades.
    """
    regions = [region for index in patient_indices for region in regions_by_patient[index]]
    region_counts = [len(regions_by_patient[index]) for index in patient_indices]
    region_patients = np.repeat(patient_indices, region_counts)
    if len(set(training.target.values[region_patients])) < 2:
        raise StudyError(
            f"Too few regions have {options.min_nuclei} nuclei in cancer tiles: training needs "
            "regions of two grades. Check that the slides' resolution reaches `region_mpp` "
            f"({options.region_mpp:g}), or lower `min_nuclei`."
        )
    sampled_nuclei = np.vstack([region.nuclei[::_RANGE_SAMPLING_STRIDE] for region in regions])
    cohort_range = np.quantile(sampled_nuclei, _RANGE_QUANTILES, axis=0)
    raw_features = build_feature_matrix(regions, cohort_range)
    arrays = {
        "cohort_range": cohort_range,
        "centre": raw_features.mean(axis=0),
        "spread": np.where(np.ptp(raw_features, axis=0) > 0, raw_features.std(axis=0), 1),
    }
    features = standardise_features(arrays, raw_features)
    cost = options.cost * _COST_MULTIPLIER

    summary_row: Row = {"n_regions": len(regions)}
    feature_importances = {}
    for suffix, patient_labels in labels_by_suffix.items():
        classes, labels = np.unique(patient_labels[region_patients], return_inverse=True)
        weights, bias = _fit_calibrated_svm(training, features, labels, region_patients, cost)
        forest = fit_forest(features, labels, options.trees, training.seed)
        arrays[f"classes{suffix}"] = classes
        arrays[f"svm{suffix}.weights"] = weights
        arrays[f"svm{suffix}.bias"] = bias
        arrays |= {f"forest{suffix}.{name}": values for name, values in forest.arrays.items()}
        summary_row[f"oob_error{suffix}"] = forest.oob_error
        if suffix == CROSSED_SUFFIX:
            summary_row["n_combinations"] = len(classes)
            feature_importances = {
                "forest": forest.feature_importances,
                "svm": (weights**2).sum(axis=1) / (weights**2).sum(),
            }
    return RegionModels(arrays, summary_row, feature_importances)


def _fit_calibrated_svm(
    training: TrainingData,
    features: np.ndarray,
    labels: np.ndarray,
    region_patients: IndexArray,
    cost: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and biases of a linear SVM, temperature-scaled on held-out margins."""
    class_count = labels.max() + 1

    def fit_svm(region_indices: np.ndarray) -> svm.SvmSolution:
        return svm.solve_linear(features, labels, class_count, region_indices, cost, training.seed)

    held_out_margins = np.zeros((len(features), class_count))
    for _, validation_indices in training.splits:
        is_held_out = np.isin(region_patients, validation_indices)
        if is_held_out.any():
            margins = fit_svm(np.flatnonzero(~is_held_out)).margins
            held_out_margins[is_held_out] = margins[is_held_out]
    scale, offset = fit_temperature(held_out_margins, labels)
    coefficients = fit_svm(np.arange(len(features))).coefficients
    return scale * features.T @ coefficients, scale * coefficients.sum(axis=0) + offset
