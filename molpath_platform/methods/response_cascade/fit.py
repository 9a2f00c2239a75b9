"""Fit the cascade: the CNN, its margin threshold, and the SVMs and forests."""

import json
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import polars as pl
from scipy.special import softmax

from molpath_platform.cohorts.values import find_canonical_spellings, get_class_key
from molpath_platform.errors import StudyError, format_list
from molpath_platform.methods.base import (
    Bag,
    EncodedTiles,
    FitResult,
    IndexArray,
    Patient,
    TrainingData,
)
from molpath_platform.methods.common.tile_cnn import (
    TileCnn,
    select_early_stopping_split,
    train_with_restarts,
)
from molpath_platform.methods.response_cascade.options import ResponseCascadeOptions
from molpath_platform.methods.response_cascade.predict import (
    CROSSED_SUFFIX,
    GRADE_ONLY_SUFFIX,
    LearnedValues,
    compute_cnn_scores,
    convert_to_logits,
    get_cancer_xy,
    predict_cascade,
    stack_logits,
)
from molpath_platform.methods.response_cascade.region_models import fit_region_models
from molpath_platform.methods.response_cascade.regions import Region, select_cancer_regions
from molpath_platform.methods.response_cascade.routing import (
    MAX_MARGIN,
    compute_margin,
    describe_unreached_precision,
    fit_margin_threshold,
    is_cnn_preferred,
)
from molpath_platform.networks.tile_dataset import TileDataset
from molpath_platform.nuclei.cooccurrence import REGION_FEATURE_NAMES
from molpath_platform.slides.sampling import is_in_tiles

_MAX_TRAINING_REGIONS = 20_000


def fit_cascade(
    method: TileCnn[ResponseCascadeOptions], training: TrainingData, options: ResponseCascadeOptions
) -> FitResult:
    """Fit all stages of the cascade.

    Args:
        method: Supplies the CNN's training config and `encode_slide`.
        training: The training data, whose target classes are the response grades.
        options: The method's options.

    Raises:
        StudyError: Too few tiles are labelled as cancer, or too few regions have enough nuclei.
    """
    patients = training.patients
    grades = training.target.values
    grade_count = training.target.n_outputs
    train_indices, validation_indices = select_early_stopping_split(training)
    cancer_xy_by_slide = {
        bag: bag.biopsy.load_cancer_xy()
        for patient in patients
        for bag in patient.slides
        if bag.biopsy
    }
    train_tiles = _build_tile_set(training, train_indices, cancer_xy_by_slide, options)
    validation_tiles = _build_tile_set(training, validation_indices, cancer_xy_by_slide, options)
    network = train_with_restarts(
        method, training, options, train_tiles, validation_tiles, grade_count + 1
    )

    @cache
    def encode_slide(bag: Bag) -> EncodedTiles:
        return method.encode_slide([network.arrays], bag)[0]

    def select_training_regions(patient: Patient) -> list[Region]:
        region_limit = min(options.max_regions, _MAX_TRAINING_REGIONS // len(cancer_xy_by_slide))
        regions = []
        for bag in patient.slides:
            cancer_xy = cancer_xy_by_slide[bag]
            if cancer_xy is None:
                cancer_xy = get_cancer_xy(encode_slide(bag))
            regions += select_cancer_regions(
                bag, cancer_xy, options.min_nuclei, max(1, region_limit)
            )
        return regions

    encoded_by_patient = {
        index: [encode_slide(bag) for bag in patients[index].slides] for index in validation_indices
    }
    cnn_scores = np.array(
        [compute_cnn_scores(stack_logits(tiles)) for tiles in encoded_by_patient.values()]
    )
    is_correct = cnn_scores.argmax(axis=1) == grades[validation_indices]
    threshold = fit_margin_threshold(compute_margin(cnn_scores), is_correct, options.cnn_precision)
    subtype_names, subtype_indices = _index_subtypes(patients)

    def serialize_settings(threshold: float) -> dict[str, np.ndarray]:
        learned = LearnedValues(threshold=threshold, subtypes=subtype_names, n_grades=grade_count)
        return {"settings": np.frombuffer(json.dumps(learned).encode(), np.uint8)}

    regions_by_patient = [select_training_regions(patient) for patient in patients]
    crossed_labels = {CROSSED_SUFFIX: grades * len(subtype_names) + subtype_indices}
    inner_models = fit_region_models(
        training, options, regions_by_patient, train_indices, crossed_labels
    )
    inner_arrays = serialize_settings(threshold) | inner_models.arrays
    held_out = np.full((len(patients), grade_count), np.nan)
    for index, tiles in encoded_by_patient.items():
        held_out[index] = predict_cascade(inner_arrays, patients[index], tiles, options).patient
    warnings = []
    if threshold == MAX_MARGIN:
        prefers_cnn = is_cnn_preferred(
            cnn_scores,
            softmax(held_out[validation_indices], axis=1),
            grades[validation_indices],
            options.cnn_precision,
        )
        if prefers_cnn:
            threshold = 0.0
            held_out[validation_indices] = convert_to_logits(cnn_scores)
        warnings.append(
            describe_unreached_precision(options.cnn_precision, len(is_correct), prefers_cnn)
        )

    all_labels = crossed_labels | {GRADE_ONLY_SUFFIX: grades}
    final_models = fit_region_models(
        training, options, regions_by_patient, np.arange(len(patients)), all_labels
    )
    tables = {
        "learning_curves": network.learning_curves,
        "cascade_fits": pl.DataFrame([final_models.summary_row | {"cnn_threshold": threshold}]),
        "feature_importance": pl.DataFrame(
            {"feature": REGION_FEATURE_NAMES} | final_models.feature_importances
        ),
    }
    arrays = network.arrays | serialize_settings(threshold) | final_models.arrays
    return FitResult(arrays, held_out, tables=tables, warnings=warnings)


def _index_subtypes(patients: Sequence[Patient]) -> tuple[list[str | None], np.ndarray]:
    """Return the distinct subtypes in their most common spellings, and each patient's index."""
    values = [patient.columns.get("subtype") for patient in patients]
    spellings = find_canonical_spellings(values)
    subtypes = [value and spellings[get_class_key(value)] for value in values]
    names = sorted(set(subtypes), key=lambda name: name or "")
    return names, np.array([names.index(subtype) for subtype in subtypes])


def _build_tile_set(
    training: TrainingData,
    patient_indices: IndexArray,
    cancer_xy_by_slide: Mapping[Bag, np.ndarray | None],
    options: ResponseCascadeOptions,
) -> TileDataset:
    """Label cancer tiles with their patient's grade, and other tiles with an additional class.

    Slides whose entry in `cancer_xy_by_slide` is None are skipped.
    """
    non_cancer_label = training.target.n_outputs
    slide_pixels = []
    slide_labels = [np.empty(0, np.intp)]
    for index in patient_indices:
        for bag in training.patients[index].slides:
            cancer_xy = cancer_xy_by_slide[bag]
            if cancer_xy is None:
                continue
            tiles = bag.load_features()
            assert tiles.xy is not None and bag.biopsy is not None
            is_cancer = is_in_tiles(tiles.xy, cancer_xy, bag.biopsy.extent_px)
            grade = training.target.values[index]
            slide_pixels.append(tiles.values)
            slide_labels.append(np.where(is_cancer, grade, non_cancer_label))
    labels = np.concatenate(slide_labels)
    if not (labels < non_cancer_label).any():
        raise StudyError(
            "Too few training slides have tiles labelled as cancer. Annotate it with regions named "
            f"{format_list(options.cancer_regions)} (`cancer_regions`), or list a tumour gate."
        )
    return TileDataset(slide_pixels, labels)
