"""Fit `multiscale_svm` to one training set."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np

from molpath_platform.methods.base import Arrays, FitResult, Patient, TrainingData
from molpath_platform.methods.common import svm
from molpath_platform.methods.multiscale_svm.enrichment import fit_cancer_enrichment
from molpath_platform.methods.multiscale_svm.options import (
    BALANCED_VARIANT,
    MultiscaleSvmOptions,
    find_class_pair,
)
from molpath_platform.methods.multiscale_svm.predict import VotingSettings
from molpath_platform.methods.multiscale_svm.sampling import TileSampler
from molpath_platform.stats.label_confidence import (
    compute_centroid_ratios,
    compute_class_centroids,
    fit_principal_plane,
)
from molpath_platform.stats.roc import find_youden_point


def fit_multiscale(training: TrainingData, options: MultiscaleSvmOptions) -> FitResult:
    """Fit the tile clusters, the SVM and the heterogeneity thresholds.

    Args:
        training: The training data. The main model has an RBF kernel, and variants a linear one.
        options: The method's options.
    """
    target = training.target
    patient_count = len(training.patients)
    is_main = training.variant is None
    sampler = TileSampler(training, options)
    arrays, tables = fit_cancer_enrichment(training, sampler, options)
    features, tile_patients = _sample_training_tiles(arrays, training.patients, sampler)
    labels = target.values[tile_patients]
    if is_main:
        gamma = 1 / max(float(features.var(axis=0).sum()), 1e-9)
        solve_dual = partial(svm.solve_rbf, svm.compute_gram_matrix(features, gamma))
    else:
        gamma = 0.0
        solve_dual = partial(svm.solve_linear, features)
    rng = np.random.default_rng(training.seed)

    def fit_svm(patient_indices: np.ndarray) -> svm.SvmSolution:
        if is_main:
            patient_indices, _ = _exclude_low_confidence_labels(training, patient_indices, options)
        tile_indices = np.flatnonzero(np.isin(tile_patients, patient_indices))
        if training.variant == BALANCED_VARIANT:
            tile_indices = _undersample_classes(tile_indices, labels, rng)
        return solve_dual(labels, target.n_outputs, tile_indices, options.cost, training.seed)

    held_out = np.full((patient_count, target.n_outputs), np.nan)
    vote_fractions = np.full((patient_count, target.n_outputs), np.nan)
    for train_indices, validation_indices in training.splits:
        margins = fit_svm(train_indices).margins
        for index in validation_indices:
            patient_margins = margins[tile_patients == index]
            held_out[index] = patient_margins.mean(axis=0)
            vote_counts = np.bincount(patient_margins.argmax(axis=1), minlength=target.n_outputs)
            vote_fractions[index] = vote_counts / len(patient_margins)

    all_indices = np.arange(patient_count)
    coefficients = fit_svm(all_indices).coefficients
    if is_main:
        _, label_arrays = _exclude_low_confidence_labels(training, all_indices, options)
        arrays |= label_arrays
        is_support = coefficients.any(axis=1)
        arrays |= {"support": features[is_support], "coefficients": coefficients[is_support]}
    else:
        arrays |= _compress_linear_svm(features, coefficients)

    pair = find_class_pair(options, target.classes) if is_main else ()
    settings = VotingSettings(
        gamma=gamma,
        pair=list(pair),
        names=[target.classes[index] for index in pair],
        classes=list(target.classes),
        voting_tiles=options.voting_tiles,
        mixed_share=options.mixed_share,
        thresholds=[
            _fit_vote_threshold(target.values == index, vote_fractions[:, index]) for index in pair
        ],
        calls_by_vote=options.calls_by_vote,
    )
    arrays["about"] = np.frombuffer(json.dumps(settings).encode(), np.uint8)
    return FitResult(arrays, held_out, tables=tables if is_main else {})


def _sample_training_tiles(
    arrays: Arrays, patients: Sequence[Patient], sampler: TileSampler
) -> tuple[np.ndarray, np.ndarray]:
    """Return the projected features of the sampled tiles, and each tile's patient index."""
    features = []
    tile_patients = []
    for patient_index, patient in enumerate(patients):
        for bag in patient.slides:
            features.append(sampler.sample_cancer_rich_tiles(arrays, bag))
            tile_patients.append(np.full(len(features[-1]), patient_index))
    return np.vstack(features), np.concatenate(tile_patients)


def _undersample_classes(
    indices: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Subsample `indices` so that every class has as many as the smallest class."""
    indices_by_class = [
        rng.permutation(indices[labels[indices] == label]) for label in np.unique(labels[indices])
    ]
    min_count = min(map(len, indices_by_class))
    return np.concatenate([class_indices[:min_count] for class_indices in indices_by_class])


def _exclude_low_confidence_labels(
    training: TrainingData, patient_indices: np.ndarray, options: MultiscaleSvmOptions
) -> tuple[np.ndarray, Arrays]:
    """Drop patients whose expression is much nearer another class's centroid than their own.

    Returns:
        The remaining `patient_indices`, and the PCA plane and class centroids that were used.
    """
    profiles = {}
    for index in patient_indices:
        if expression := training.patients[index].expression:
            profiles[index] = expression
    if not profiles:
        return patient_indices, {}
    gene_count = max(map(len, profiles.values()))
    complete_indices = np.array([index for index in profiles if len(profiles[index]) == gene_count])
    expression_matrix = np.array([profiles[index] for index in complete_indices])
    labels = training.target.values[complete_indices]
    plane = fit_principal_plane(expression_matrix)
    projected = expression_matrix @ plane
    centroids = compute_class_centroids(projected, labels, training.target.n_outputs)
    is_low_confidence = (
        compute_centroid_ratios(projected, labels, centroids) > options.low_confidence_ratio
    )
    remaining_indices = np.setdiff1d(patient_indices, complete_indices[is_low_confidence])
    return remaining_indices, {"label_plane": plane, "label_centroids": centroids}


def _compress_linear_svm(features: np.ndarray, coefficients: np.ndarray) -> Arrays:
    """Reduce a linear SVM to one support vector per class, plus a zero vector for the bias."""
    support_vectors = np.vstack([coefficients.T @ features, np.zeros_like(features[:1])])
    compressed = np.vstack([np.eye(coefficients.shape[1]), coefficients.sum(axis=0) - 1])
    return {"support": support_vectors, "coefficients": compressed.astype(np.float32)}


def _fit_vote_threshold(is_positive: np.ndarray, vote_fractions: np.ndarray) -> float:
    """Return the vote fraction that maximises Youden's index, or 1 if no patient is positive."""
    if not is_positive.any():
        return 1.0
    return float(np.clip(find_youden_point(is_positive, vote_fractions)[0], 1e-9, 1))
