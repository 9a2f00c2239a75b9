"""Encode nuclei as sparse codes, pool them into a profile, and assign the nearest subtype."""

from collections.abc import Sequence

import numpy as np

from molpath_platform.methods.base import Arrays, Prediction
from molpath_platform.methods.morphometric_subtypes.options import get_subtype_names
from molpath_platform.methods.morphometric_subtypes.sparse_codes import Matrix, predict_sparse_codes
from molpath_platform.nuclei.columns import MORPHOMETRIC_COLUMNS, get_column_indices
from molpath_platform.warehouse.schema import Row

_COLUMN_INDICES = get_column_indices(*MORPHOMETRIC_COLUMNS)
_IS_SKEWED = np.array(
    [
        not name.startswith(("orientation", "intensity", "background"))
        for name in MORPHOMETRIC_COLUMNS
    ]
)
_MAX_Z_SCORE = 3


def extract_morphometry(nuclei: np.ndarray) -> Matrix:
    """Extract the 15 morphometric features, with sizes and curvatures on a log scale.

    Args:
        nuclei: Nuclear measurements, shape (nuclei, columns).
    """
    features = nuclei[:, _COLUMN_INDICES].astype(np.float32)
    features[:, _IS_SKEWED] = np.log(np.maximum(features[:, _IS_SKEWED], 1e-4))
    return features


def standardise_features(arrays: Arrays, features: Matrix) -> Matrix:
    """Convert `features` to clipped z-scores with the statistics in `arrays`. NaN becomes 0."""
    z_scores = np.nan_to_num((features - arrays["centre"]) / arrays["spread"])
    return z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)


def encode_nuclei(arrays: Arrays, nuclei: np.ndarray) -> Matrix:
    """Compute the sparse codes of `nuclei` by the model in `arrays`, shape (nuclei, biomarkers)."""
    features = standardise_features(arrays, extract_morphometry(nuclei))
    return predict_sparse_codes(arrays, features, int(arrays["sparsity"]))


def pool_codes(arrays: Arrays, slide_codes: Sequence[Matrix]) -> np.ndarray:
    """Max-pool the codes within random samples of equal size, and average the maxima.

    A single maximum over all nuclei would increase with the area of the tissue.

    Args:
        arrays: The model, whose `pool_size` is the sample size.
        slide_codes: The codes of each slide, shape (nuclei, biomarkers).

    Returns:
        The profile, shape (biomarkers,).
    """
    codes = np.vstack(slide_codes)
    pool_size = min(int(arrays["pool_size"]), len(codes))
    pooled_count = len(codes) // pool_size * pool_size
    order = np.random.default_rng(0).permutation(len(codes))[:pooled_count]
    return codes[order.reshape(-1, pool_size)].max(axis=1).mean(axis=0, dtype=np.float64)


def assign_subtype(arrays: Arrays, slide_nuclei: Sequence[np.ndarray]) -> Prediction:
    """Score a patient and each slide by the distance of their profiles to the subtype means.

    Args:
        arrays: The model.
        slide_nuclei: The nuclear measurements of each slide, shape (nuclei, columns).
    """
    slide_codes = [encode_nuclei(arrays, nuclei) for nuclei in slide_nuclei]
    patient_profile = pool_codes(arrays, slide_codes)
    slide_profiles = [pool_codes(arrays, [codes]) for codes in slide_codes]
    profiles = np.array([patient_profile, *slide_profiles])
    logits = -((profiles[:, None] - arrays["means"]) ** 2).sum(axis=2) / (2 * arrays["variance"])
    row: Row = {
        "subtype": get_subtype_names(len(arrays["means"]))[logits[0].argmax()],
        "n_nuclei": sum(map(len, slide_nuclei)),
        "profile": patient_profile.tolist(),
    }
    candidate_row: Row = {
        "group_name": row["subtype"],
        "is_exploratory": "exploratory_means" in arrays,
    }
    if candidate_row["is_exploratory"]:
        distances = ((patient_profile - arrays["exploratory_means"]) ** 2).sum(axis=1)
        candidate_row["group_name"] = f"exploratory-{distances.argmin() + 1}"
    rows = {"morphometric_profiles": [row], "candidate_subtypes": [candidate_row]}
    return Prediction(logits[0], logits[1:], None, rows=rows)
