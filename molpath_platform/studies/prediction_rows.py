"""Convert patients' score arrays to rows of the prediction tables."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from molpath_platform.methods.base import Arrays, Patient
from molpath_platform.studies.fitted_model import FittedModel
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.outputs import MISSING_COORDINATE
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.tables import TABLES


class ScoredPatient(NamedTuple):
    """Hold a patient's `slide_predictions` rows and score arrays, for building tile rows."""

    slide_rows: list[Row]
    arrays: Arrays


def build_patient_columns(fitted_model: FittedModel, arrays: Arrays) -> Row:
    """Return the patient's prediction in `arrays`, with the prediction set of `fitted_model`."""
    scores = arrays["patient"]
    class_index = arrays["calls"][0]
    columns = _build_prediction_columns(fitted_model, scores, class_index)
    if "model_patient" in arrays and not fitted_model.classes:
        columns["model_value"] = float(arrays["model_patient"][0])
    if fitted_model.set_floor is not None:
        is_in_set = fitted_model.compute_prediction_set(scores, class_index)
        columns["prediction_set"] = np.array(fitted_model.classes)[is_in_set].tolist()
    return columns


def iter_slide_columns(
    fitted_model: FittedModel, patient: Patient, arrays: Arrays
) -> Iterator[Row]:
    """Yield the prediction in `arrays`, and the novelty, of each slide of `patient`."""
    distances = fitted_model.compute_novelty(np.array([bag.mean for bag in patient.slides]))
    for bag, scores, class_index, distance in zip(
        patient.slides, arrays["slides"], arrays["calls"][1:], distances.tolist(), strict=True
    ):
        yield {
            **_build_prediction_columns(fitted_model, scores, class_index),
            "slide_id": bag.slide_id,
            "n_tiles": bag.n_tiles,
            "novelty": distance,
            "unfamiliar": distance > 1,
            "scores": scores.tolist() if fitted_model.classes else None,
        }


def iter_detail_rows(fitted_model: FittedModel, arrays: Arrays) -> Iterator[tuple[str, Row]]:
    """Yield the table name and columns of each class score and method row in `arrays`."""
    for index, class_name in enumerate(fitted_model.classes):
        row: Row = {"class": class_name, "score": float(arrays["patient"][index])}
        if "model_patient" in arrays:
            row["model_score"] = float(arrays["model_patient"][index])
        yield "patient_scores", row | {"threshold": fitted_model.thresholds[index]}
    for table_name, method_rows in json.loads(str(arrays["rows"])).items():
        yield from ((table_name, row) for row in method_rows)


def build_tile_frame(target: TargetModel, scored_patients: list[ScoredPatient]) -> pl.DataFrame:
    """Return the `tile_predictions` rows of `scored_patients` for `target`."""

    def concatenate_arrays(key: str) -> np.ndarray:
        return np.concatenate([patient.arrays[key] for patient in scored_patients])

    slide_rows = [row for patient in scored_patients for row in patient.slide_rows]
    tile_counts = [row["n_tiles"] for row in slide_rows]
    tile_scores = concatenate_arrays("tiles")
    xy = concatenate_arrays("xy")
    slide_frame = pl.DataFrame(slide_rows, TABLES["slide_predictions"].schema).drop(
        "scores", "n_tiles", "novelty", "unfamiliar"
    )
    columns = {
        "tile": pl.Series(np.concatenate([np.arange(count) for count in tile_counts])),
        "x": pl.Series(xy[:, 0]).replace(MISSING_COORDINATE, None),
        "y": pl.Series(xy[:, 1]).replace(MISSING_COORDINATE, None),
    }
    if "attention" in scored_patients[0].arrays:
        columns["attention"] = pl.Series(concatenate_arrays("attention"))
    if target.classes:
        class_indices = concatenate_arrays("tile_calls")
        columns["predicted"] = pl.Series(target.classes).gather(class_indices)
        columns["confidence"] = pl.Series(tile_scores[np.arange(len(tile_scores)), class_indices])
        columns["scores"] = pl.Series(tile_scores).arr.to_list()
    else:
        columns["risk" if target.kind == "survival" else "value"] = pl.Series(tile_scores[:, 0])
    slide_indices = np.repeat(np.arange(len(tile_counts)), tile_counts)
    return slide_frame[slide_indices].with_columns(**columns)


def _build_prediction_columns(
    fitted_model: FittedModel, scores: np.ndarray, class_index: int
) -> Row:
    if fitted_model.classes:
        return {
            "predicted": fitted_model.classes[class_index],
            "confidence": float(scores[class_index]),
        }
    return {"risk" if fitted_model.kind == "survival" else "value": float(scores[0])}
