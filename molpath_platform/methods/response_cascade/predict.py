"""Score a patient with the cascade's three stages, and route the patient to one of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np
from scipy.special import softmax

from molpath_platform.cohorts.values import get_class_key
from molpath_platform.methods.base import Arrays, EncodedTiles, Patient, Prediction
from molpath_platform.methods.common.forest import compute_vote_fractions
from molpath_platform.methods.response_cascade.options import ResponseCascadeOptions
from molpath_platform.methods.response_cascade.regions import (
    Region,
    build_feature_matrix,
    select_cancer_regions,
    standardise_features,
)
from molpath_platform.methods.response_cascade.routing import (
    compute_margin,
    find_majority_grade,
    select_route,
)
from molpath_platform.warehouse.schema import Row

# Suffixes of array keys and part names, for labels of grade crossed with subtype or grade alone.
CROSSED_SUFFIX = ""
GRADE_ONLY_SUFFIX = "_grade_only"
# The key of the routed prediction among the parts.
_CASCADE_KEY = "cascade"


class LearnedValues(TypedDict):
    """The learned values that are stored as JSON in the model's `settings` array."""

    threshold: float
    """The margin above which the CNN's prediction is used."""
    subtypes: list[str | None]
    n_grades: int


@dataclass(frozen=True)
class _CascadeResult:
    """The predictions for one patient or slide, keyed by part name or _CASCADE_KEY."""

    scores: dict[str, np.ndarray]
    """Grade probabilities. Without regions, the SVMs and forests are absent."""
    calls: dict[str, int]
    route_row: Row


def stack_logits(tiles: Sequence[EncodedTiles]) -> np.ndarray:
    """Concatenate the CNN's logits in `tiles` as float64, shape (tiles, grades + 1)."""
    return np.vstack([slide.values for slide in tiles], dtype=np.float64)


def find_cancer_tiles(tile_logits: np.ndarray) -> np.ndarray:
    """Return a mask of the tiles that the CNN predicts as cancer.

    Args:
        tile_logits: A logit per grade, then the non-cancer logit, shape (tiles, grades + 1).
    """
    return softmax(tile_logits, axis=1)[:, -1] < 0.5


def get_cancer_xy(slide: EncodedTiles) -> np.ndarray:
    """Return the corners of the tiles of `slide` that are predicted as cancer, shape (tiles, 2)."""
    assert slide.xy is not None
    return slide.xy[find_cancer_tiles(stack_logits([slide]))].astype(np.int64)


def compute_cnn_scores(tile_logits: np.ndarray) -> np.ndarray:
    """Average the grade probabilities of `tile_logits` over cancer tiles, shape (grades,)."""
    return _compute_tile_weights(tile_logits) @ softmax(tile_logits[:, :-1], axis=1)


def convert_to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Convert a stage's `probabilities`, which may be 0, to the outputs that are calibrated."""
    return np.log(probabilities + 1e-4)


def predict_cascade(
    arrays: Arrays, patient: Patient, tiles: Sequence[EncodedTiles], options: ResponseCascadeOptions
) -> Prediction:
    """Score a patient and each slide with the cascade and with each of its parts.

    Args:
        arrays: The model. The CNN's arrays are not needed.
        patient: The patient, whose slides have `biopsy` set.
        tiles: The CNN's logits and the tile coordinates of each slide.
        options: The options that the model was fitted with.
    """
    learned: LearnedValues = json.loads(arrays["settings"].tobytes())
    regions = []
    for bag, slide_tiles in zip(patient.slides, tiles, strict=True):
        regions += select_cancer_regions(
            bag, get_cancer_xy(slide_tiles), options.min_nuclei, options.max_regions
        )
    region_scores = _score_regions(arrays, learned, regions)

    def evaluate_cascade(tile_logits: np.ndarray, region_indices: list[int]) -> _CascadeResult:
        mean_scores = {}
        if region_indices:
            for name, scores in region_scores.items():
                mean_scores[name] = scores[region_indices].mean(axis=0)
        return _combine_stages(
            learned, tile_logits, mean_scores, patient.columns.get("subtype"), options.svm_score
        )

    patient_logits = stack_logits(tiles)
    patient_result = evaluate_cascade(patient_logits, list(range(len(regions))))
    slide_results = []
    for bag, slide_tiles in zip(patient.slides, tiles, strict=True):
        indices = [index for index, region in enumerate(regions) if region.slide_id == bag.slide_id]
        slide_results.append(evaluate_cascade(stack_logits([slide_tiles]), indices))

    parts = {
        name: _build_part_prediction(name, patient_result, slide_results)
        for name in patient_result.scores
    }
    cascade_prediction = parts.pop(_CASCADE_KEY)
    route_row = patient_result.route_row | {
        "n_regions": len(regions),
        "n_nuclei": sum(len(region.nuclei) for region in regions),
    }
    region_rows = [
        _build_region_row(learned, region_scores, index, region)
        for index, region in enumerate(regions)
    ]
    return replace(
        cascade_prediction,
        tiles=patient_logits[:, :-1],
        attention=_compute_tile_weights(patient_logits),
        rows={"cascade_routes": [route_row], "region_predictions": region_rows},
        parts=parts,
    )


def _compute_tile_weights(tile_logits: np.ndarray) -> np.ndarray:
    """Weight cancer tiles equally. If there are none, weight all tiles by cancer probability."""
    weights = find_cancer_tiles(tile_logits)
    if not weights.any():
        weights = softmax(tile_logits, axis=1)[:, :-1].sum(axis=1) + 1e-30
    return weights / weights.sum()


def _score_regions(
    arrays: Arrays, learned: LearnedValues, regions: Sequence[Region]
) -> dict[str, np.ndarray]:
    """Return the probabilities by each SVM and forest, shape (regions, grades, subtypes)."""
    if not regions:
        return {}
    features = standardise_features(arrays, build_feature_matrix(regions, arrays["cohort_range"]))
    region_scores = {}
    for suffix in (CROSSED_SUFFIX, GRADE_ONLY_SUFFIX):
        trained_classes = arrays.get(f"classes{suffix}")
        if trained_classes is None:
            continue
        prefix = f"forest{suffix}."
        forest = {
            key.removeprefix(prefix): values
            for key, values in arrays.items()
            if key.startswith(prefix)
        }
        logits = features @ arrays[f"svm{suffix}.weights"] + arrays[f"svm{suffix}.bias"]
        probabilities_by_stage = {
            "svm": softmax(logits, axis=1),
            "forest": compute_vote_fractions(forest, features, len(trained_classes)),
        }
        subtype_count = len(learned["subtypes"]) if suffix == CROSSED_SUFFIX else 1
        for stage, probabilities in probabilities_by_stage.items():
            scores = np.zeros((len(regions), learned["n_grades"] * subtype_count))
            scores[:, trained_classes] = probabilities
            region_scores[stage + suffix] = scores.reshape(len(regions), -1, subtype_count)
    return region_scores


def _combine_stages(
    learned: LearnedValues,
    tile_logits: np.ndarray,
    mean_region_scores: dict[str, np.ndarray],
    known_subtype: str | None,
    min_svm_score: float,
) -> _CascadeResult:
    """Route a patient or slide. `mean_region_scores` have shape (grades, subtypes)."""
    scores = {"cnn": compute_cnn_scores(tile_logits)}
    scores |= {name: values.sum(axis=1) for name, values in mean_region_scores.items()}
    row: Row = {
        "cnn_margin": float(compute_margin(scores["cnn"])),
        "cnn_threshold": learned["threshold"],
        "known_subtype": known_subtype,
        "n_cancer_tiles": int(find_cancer_tiles(tile_logits).sum()),
    }
    svm_score = 0.0
    svm_subtype = None
    if mean_region_scores:
        svm_score = float(mean_region_scores["svm"].max())
        svm_subtype = learned["subtypes"][mean_region_scores["svm"].max(axis=0).argmax()]
        row |= {"svm_score": svm_score, "svm_subtype": svm_subtype}
    route = select_route(
        margin=row["cnn_margin"],
        threshold=learned["threshold"],
        has_nuclei=bool(mean_region_scores),
        known_subtype=known_subtype and get_class_key(known_subtype),
        svm_subtype=svm_subtype and get_class_key(svm_subtype),
        svm_score=svm_score,
        min_svm_score=min_svm_score,
    )
    row |= {"stage": route.stage, "why": route.reason}

    stage_scores = np.array([scores[name] for name in ("cnn", "svm", "forest") if name in scores])
    scores[_CASCADE_KEY] = scores[route.stage]
    scores["vote"] = stage_scores.mean(axis=0)
    calls = {name: int(values.argmax()) for name, values in scores.items()}
    calls["vote"] = find_majority_grade(stage_scores)
    return _CascadeResult(scores, calls, row)


def _build_part_prediction(
    name: str, patient_result: _CascadeResult, slide_results: Sequence[_CascadeResult]
) -> Prediction:
    """Build the prediction of part `name`. A slide that it cannot score takes the patient's."""
    results = [patient_result]
    results += [result if name in result.scores else patient_result for result in slide_results]
    logits = convert_to_logits(np.array([result.scores[name] for result in results]))
    calls = np.array([result.calls[name] for result in results])
    return Prediction(logits[0], logits[1:], None, calls=calls)


def _build_region_row(
    learned: LearnedValues, region_scores: dict[str, np.ndarray], index: int, region: Region
) -> Row:
    crossed_scores = region_scores["svm"][index]
    grade_scores = region_scores.get("svm" + GRADE_ONLY_SUFFIX, region_scores["svm"])[index]
    return {
        "slide_id": region.slide_id,
        "x": region.corner[0],
        "y": region.corner[1],
        "n_nuclei": len(region.nuclei),
        "grade_scores": grade_scores.sum(axis=1).tolist(),
        "crossed_scores": crossed_scores.sum(axis=1).tolist(),
        "subtypes": learned["subtypes"],
        "subtype_scores": crossed_scores.sum(axis=0).tolist(),
        "forest_scores": region_scores["forest"][index].sum(axis=1).tolist(),
    }
