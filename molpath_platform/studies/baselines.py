"""Baseline predictions from a few values a patient, on the study's folds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy.special import softmax

from molpath_platform.cohorts.values import normalize_key
from molpath_platform.methods.common.linear import LinearModel, tune_ridge
from molpath_platform.stats.calibration import find_class_thresholds, fit_temperature
from molpath_platform.stats.metrics import CHANCE_LEVELS
from molpath_platform.stats.roc import FloatArray, IndexArray
from molpath_platform.stats.strata import WITHIN_SITE_SUFFIX
from molpath_platform.studies.roles import FINAL, TEST
from molpath_platform.studies.splits import SplitPlan
from molpath_platform.warehouse.schema import Row

type PatientValues = Mapping[str, dict[str, Any]]
"""Values by normalised patient id, then by column name."""

_BOUNDED_COLUMNS = ("value", "ci_low", "ci_high", "delong_low", "delong_high")


def predict_from_columns(
    split_plan: SplitPlan, patient_values: PatientValues, predictions: pl.DataFrame
) -> pl.DataFrame:
    """Replace a study's predictions with those of ridge models of patient columns.

    Class probabilities are calibrated, and two classes are called by the Youden threshold, as the
    study's are.

    Args:
        split_plan: The study's splits.
        patient_values: The values of the training patients and of those in `predictions`.
        predictions: Patient predictions. One model is fitted for each `repeat` and `fold` in them.
    """
    target = split_plan.target
    outputs = np.zeros((len(predictions), target.n_outputs))
    thresholds = np.full(outputs.shape, np.nan)
    for repeat_plan, model_key, row_indices in _iter_models(split_plan, predictions):
        training_data = repeat_plan.build_training_data(model_key)
        training_rows = [
            patient_values[normalize_key(patient.id)] for patient in training_data.patients
        ]
        training_matrix = _encode_columns(training_rows, training_rows)
        tuned = tune_ridge(training_matrix, training_data.target, training_data.splits, None)
        patient_ids = predictions["patient_id"].gather(row_indices)
        test_rows = [patient_values[normalize_key(patient_id)] for patient_id in patient_ids]
        test_outputs = apply_linear_model(tuned.model, _encode_columns(test_rows, training_rows))
        if target.kind == "classes":
            test_outputs, thresholds[row_indices] = calibrate_logits(
                test_outputs, tuned.held_out, training_data.target.values
            )
        outputs[row_indices] = test_outputs
    return replace_predictions(predictions, target.classes, outputs, thresholds)


def apply_linear_model(model: LinearModel, matrix: FloatArray) -> FloatArray:
    """Apply `model` to `matrix`, (patients, columns), so that equal rows tie exactly.

    A matrix product over all rows does not guarantee that.
    """
    unique_rows, inverse = np.unique(matrix, axis=0, return_inverse=True)
    return model(unique_rows)[inverse]


def calibrate_logits(
    logits: FloatArray, held_out_logits: FloatArray, labels: IndexArray
) -> tuple[FloatArray, list[float | None]]:
    """Return the probabilities of `logits`, and each class's Youden threshold.

    Args:
        logits: (patients, classes) the outputs to calibrate.
        held_out_logits: (training patients, classes) the inner held-out outputs.
        labels: (training patients,) their class indices.
    """
    scale, shift = fit_temperature(held_out_logits, labels)
    thresholds = find_class_thresholds(softmax(scale * held_out_logits + shift, axis=1), labels)
    return softmax(scale * logits + shift, axis=1), thresholds


def replace_predictions(
    predictions: pl.DataFrame, classes: Sequence[str], outputs: FloatArray, thresholds: FloatArray
) -> pl.DataFrame:
    """Return `predictions` with the scores and calls of another model.

    Args:
        predictions: Patient predictions.
        classes: The class names. Empty for a number or a time to an event.
        outputs: (rows, outputs) probabilities, or one number or risk.
        thresholds: (rows, outputs) the threshold of each class.
    """
    predictions = predictions.drop("thresholds", "prediction_set", strict=False)
    if not classes:
        return predictions.with_columns(risk=outputs[:, 0], value=outputs[:, 0])
    class_indices = outputs.argmax(axis=1)
    if len(classes) == 2:
        class_indices = (outputs[:, 1] >= thresholds[:, 1]).astype(np.intp)
    return predictions.with_columns(
        scores=pl.Series(outputs).arr.to_list(),
        thresholds=pl.Series(thresholds).arr.to_list(),
        predicted=pl.Series(classes).gather(class_indices),
        confidence=outputs[np.arange(len(outputs)), class_indices],
    )


def find_known_sites(
    split_plan: SplitPlan, sites: Mapping[str, str | None], predictions: pl.DataFrame
) -> pl.Series:
    """Return whether the site of each row of `predictions` is among those that trained its model.

    Args:
        split_plan: The study's splits.
        sites: The site by normalised patient id.
        predictions: Patient predictions with the columns `repeat`, `fold` and `site`.
    """
    site_keys = [
        normalize_key(sites[normalize_key(example.patient.id)] or "")
        for example in split_plan.examples
    ]
    is_known = np.zeros(len(predictions), bool)
    for repeat_plan, model_key, row_indices in _iter_models(split_plan, predictions):
        roles = zip(site_keys, repeat_plan.roles, strict=True)
        training_sites = {key for key, role in roles if role not in (model_key, TEST)}
        row_sites = predictions["site"].gather(row_indices)
        is_known[row_indices] = [normalize_key(site or "") in training_sites for site in row_sites]
    return pl.Series(is_known)


def raise_to_chance(row: Row) -> Row:
    """Return a baseline's metric `row`, with a value or bound below chance set to chance.

    Guessing is always available, so a study must not look better for beating an unlucky baseline.
    """
    chance = CHANCE_LEVELS.get(row["metric"].removesuffix(WITHIN_SITE_SUFFIX))
    if chance is None:
        return row
    raised = {
        name: max(row[name], chance) for name in _BOUNDED_COLUMNS if row.get(name) is not None
    }
    if row["value"] < chance and row["p"] is not None:
        raised["p"] = 1.0
    return row | raised


def _iter_models(
    split_plan: SplitPlan, predictions: pl.DataFrame
) -> Iterator[tuple[SplitPlan, str, IndexArray]]:
    """Yield the plan and the key of each model in `predictions`, with the indices of its rows."""
    models = predictions.with_row_index().group_by("repeat", "fold").agg("index")
    for repeat, fold, row_indices in models.iter_rows():
        model_key = FINAL if fold is None else str(fold)
        yield split_plan.select_repeat(repeat), model_key, np.array(row_indices, np.intp)


def _encode_columns(
    rows: Sequence[dict[str, Any]], training_rows: Sequence[dict[str, Any]]
) -> np.ndarray:
    """Mean-impute numbers and one-hot encode the rest. Means and levels use `training_rows`."""
    # The constant column keeps the matrix two-dimensional if no column has a value.
    columns: list[list[Any]] = [[0.0] * len(rows)]
    for name in training_rows[0]:
        training_values = [row[name] for row in training_rows if row[name] is not None]
        values = [row.get(name) for row in rows]
        if training_values and all(isinstance(value, float) for value in training_values):
            mean = np.mean(training_values)
            columns.append([value if isinstance(value, float) else mean for value in values])
        else:
            keys = [None if value is None else normalize_key(str(value)) for value in values]
            for level in sorted({normalize_key(str(value)) for value in training_values}):
                columns.append([key == level for key in keys])
    return np.array(columns, np.float64).T
