"""Learn morphometric biomarkers from a cohort, and cluster its patients into subtypes."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from molpath_platform.errors import StudyError
from molpath_platform.methods.base import Arrays, FitResult, Patient, TrainingData
from molpath_platform.methods.morphometric_subtypes.options import (
    MorphometricSubtypesOptions,
    describe_unstable_clusters,
    get_subtype_names,
)
from molpath_platform.methods.morphometric_subtypes.profiles import (
    encode_nuclei,
    extract_morphometry,
    pool_codes,
    standardise_features,
)
from molpath_platform.methods.morphometric_subtypes.sparse_codes import fit_sparse_coder
from molpath_platform.methods.morphometric_subtypes.stability import (
    MIN_CLUSTER_SIZE,
    StabilityScores,
    cluster_profiles,
    get_min_cluster_size,
)
from molpath_platform.nuclei.columns import MORPHOMETRIC_COLUMNS
from molpath_platform.stats.consensus import ConsensusClustering, fit_consensus_clusters

_TOP_BIOMARKER_COUNT = 12
_EXAMPLES_PER_BIOMARKER = 8
_PAC_TOLERANCE = 0.01
_MAX_MATRIX_ROWS = 1000


def fit_subtypes(training: TrainingData, options: MorphometricSubtypesOptions) -> FitResult:
    """Learn the biomarkers, select the number of subtypes, and compute the subtype means.

    If no number of clusters is stable and `options.subtypes` is unset, there is a single class.
    Unstable clusters are stored as `exploratory_means`.

    Args:
        training: The patients, whose slides load nuclear measurements.
        options: The method's options.

    Raises:
        StudyError: There are too few patients for the number of subtypes.
    """
    patients = training.patients
    seed = training.seed
    arrays = _learn_biomarkers(patients, options, seed)
    profiles = np.array([_compute_profile(arrays, patient) for patient in patients])
    scores = _score_cluster_counts(profiles, options, seed)
    cluster_count = options.subtypes or _select_cluster_count(scores, len(profiles))
    is_stable = next(row["is_stable"] for row in scores if row["k"] == cluster_count)
    clustering = fit_consensus_clusters(profiles, cluster_count, options.resamples, seed)
    # Number the clusters by decreasing size.
    size_ranks = np.argsort(np.argsort(-np.bincount(clustering.labels), kind="stable"))
    cluster_labels = size_ranks[clustering.labels]

    cluster_arrays = _fit_subtype_means(profiles, cluster_labels, cluster_count)
    if is_stable or options.subtypes:
        subtype_count = cluster_count
        arrays |= cluster_arrays
    else:
        subtype_count = 1
        arrays |= _fit_subtype_means(profiles, np.zeros_like(cluster_labels), 1)
    warnings = []
    if not is_stable:
        arrays["exploratory_means"] = cluster_arrays["means"]
        warnings.append(describe_unstable_clusters(cluster_count, is_forced=bool(options.subtypes)))
    arrays["seed"] = np.array(seed)

    variance_order = np.argsort(-profiles.var(axis=0), kind="stable")
    top_biomarkers = variance_order[:_TOP_BIOMARKER_COUNT]
    score_table = pl.DataFrame(scores).with_columns(is_chosen=pl.col("k") == subtype_count)
    tables = {
        "biomarkers": _build_biomarker_table(arrays, variance_order),
        "biomarker_examples": _build_example_table(arrays, patients, profiles, top_biomarkers),
        "consensus_scores": score_table,
        "consensus_matrix": _build_matrix_table(clustering, cluster_labels, patients),
    }
    return FitResult(
        arrays, classes=get_subtype_names(subtype_count), tables=tables, warnings=warnings
    )


def _learn_biomarkers(
    patients: Sequence[Patient], options: MorphometricSubtypesOptions, seed: int
) -> Arrays:
    """Fit the standardisation and the sparse coder on `training_nuclei` nuclei per slide."""
    bags = [bag for patient in patients for bag in patient.slides]
    features = np.vstack(
        [extract_morphometry(bag.load_features().values[: options.training_nuclei]) for bag in bags]
    )
    feature_std = np.nanstd(features, axis=0, dtype=np.float64).astype(np.float32)
    arrays = {
        "centre": np.nanmean(features, axis=0, dtype=np.float64).astype(np.float32),
        "spread": feature_std + np.float32(1e-6),
        "sparsity": np.array(options.sparsity),
        "pool_size": np.array(options.pool_size),
    }
    return arrays | fit_sparse_coder(
        standardise_features(arrays, features), options.biomarkers, seed
    )


def _compute_profile(arrays: Arrays, patient: Patient) -> np.ndarray:
    return pool_codes(
        arrays, [encode_nuclei(arrays, bag.load_features().values) for bag in patient.slides]
    )


def _score_cluster_counts(
    profiles: np.ndarray, options: MorphometricSubtypesOptions, seed: int
) -> list[StabilityScores]:
    """Score each feasible number of clusters up to `max_subtypes`, and `subtypes` if it is set."""
    required_count = options.subtypes or 2
    max_feasible_count = len(profiles) // MIN_CLUSTER_SIZE
    if required_count > max_feasible_count:
        raise StudyError(
            f"{len(profiles)} patients are too few for {required_count} `subtypes`: each subtype "
            f"needs at least {MIN_CLUSTER_SIZE}."
        )
    max_count = min(options.max_subtypes, max_feasible_count)
    cluster_counts = sorted({*range(2, max_count + 1), required_count})
    return [cluster_profiles(profiles, count, options, seed)[1] for count in cluster_counts]


def _select_cluster_count(scores: Sequence[StabilityScores], patient_count: int) -> int:
    """Select the largest number of clusters whose PAC is within _PAC_TOLERANCE of the minimum.

    Merging two real clusters also gives a stable result, so ties favour more clusters. The
    candidates are the stable numbers, or else those without a tiny cluster, or else all.
    """
    min_size = get_min_cluster_size(patient_count)
    scores = (
        [row for row in scores if row["is_stable"]]
        or [row for row in scores if row["smallest"] >= min_size]
        or scores
    )
    min_pac = min(row["pac"] for row in scores)
    return max(row["k"] for row in scores if row["pac"] <= min_pac + _PAC_TOLERANCE)


def _fit_subtype_means(profiles: np.ndarray, labels: np.ndarray, subtype_count: int) -> Arrays:
    """Return the subtype means, and the residual variance in the subspace that they span."""
    means = np.array([profiles[labels == label].mean(axis=0) for label in range(subtype_count)])
    basis = np.linalg.qr((means[1:] - means[0]).T).Q
    variance = ((profiles - means[labels]) @ basis).var() if subtype_count > 1 else 1
    return {"means": means, "variance": np.array(max(variance, 1e-12))}


def _describe_atom(atom: np.ndarray) -> str:
    """Name the three features with the largest absolute weights, each with its sign."""
    phrases = []
    for index in np.argsort(-np.abs(atom))[:3]:
        level = "high" if atom[index] > 0 else "low"
        phrases.append(f"{level} {MORPHOMETRIC_COLUMNS[index]}")
    return ", ".join(phrases)


def _build_biomarker_table(arrays: Arrays, variance_order: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "biomarker": np.arange(len(variance_order)) + 1,
            "variation_rank": np.argsort(variance_order) + 1,
            "description": [_describe_atom(atom) for atom in arrays["atoms"]],
            "atom": arrays["atoms"].tolist(),
            "subtype_means": arrays["means"].T.tolist(),
        }
    )


def _build_example_table(
    arrays: Arrays, patients: Sequence[Patient], profiles: np.ndarray, biomarkers: np.ndarray
) -> pl.DataFrame:
    """For each biomarker, list the highest-scoring nucleus of its highest-scoring patients."""
    rows = []
    for biomarker in biomarkers:
        patient_order = np.argsort(-profiles[:, biomarker], kind="stable")
        for patient_index in patient_order[:_EXAMPLES_PER_BIOMARKER]:
            bag = max(patients[patient_index].slides, key=lambda bag: bag.n_nuclei)
            nuclei = bag.load_features().values
            nucleus_index = encode_nuclei(arrays, nuclei)[:, biomarker].argmax()
            x, y = nuclei[nucleus_index, :2].tolist()
            rows.append({"biomarker": int(biomarker) + 1, "slide_id": bag.slide_id, "x": x, "y": y})
    return pl.DataFrame(rows)


def _build_matrix_table(
    clustering: ConsensusClustering, cluster_labels: np.ndarray, patients: Sequence[Patient]
) -> pl.DataFrame:
    """Tabulate the consensus matrix, subsampled to at most _MAX_MATRIX_ROWS patients."""
    stride = math.ceil(len(patients) / _MAX_MATRIX_ROWS)
    indices = clustering.order[::stride]
    return pl.DataFrame(
        {
            "position": np.arange(len(indices)),
            "patient_id": [patients[index].id for index in indices],
            "cluster": cluster_labels[indices] + 1,
            "consensus": clustering.matrix[np.ix_(indices, indices)].tolist(),
        }
    )
