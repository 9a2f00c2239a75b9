"""Fit the variants `clinical` and `combined` on the folds of a study's image model."""

import json
from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.optimize import minimize

from molpath_platform.cohorts.study_columns import ColumnValue
from molpath_platform.errors import StudyError
from molpath_platform.methods.base import Patient, Target
from molpath_platform.methods.common.linear import build_loss_function, tune_ridge
from molpath_platform.stats.roc import FloatArray
from molpath_platform.studies.baselines import (
    apply_linear_model,
    calibrate_logits,
    replace_predictions,
)
from molpath_platform.studies.covariate_encoding import encode_covariates
from molpath_platform.studies.evaluation import filter_labelled, stack_list_column
from molpath_platform.studies.examples import Example
from molpath_platform.studies.fold_assignment import draw_folds
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.roles import FINAL, format_model_key

CLINICAL = "clinical"
COMBINED = "combined"
CROSS_FIT_FOLD_COUNT = 5
_MIN_CROSS_FIT_PATIENTS = 20
_MIN_PROBABILITY = 1e-300
_MIN_STD = 1e-9


def predict_variants(
    target: TargetModel, predictions: pl.DataFrame, inner_scores: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    """Return `predictions` with the scores of `CLINICAL`, and with those of `COMBINED`.

    The rows of each `repeat` and `fold` are scored by models that see only the rows of
    `inner_scores` with that model key, so no label of a held-out patient reaches them.

    Args:
        target: The image model.
        predictions: Its patient predictions, with `outputs` and with `covariates` as JSON.
        inner_scores: Its rows of `inner_scores.SCHEMA`, with the outcomes and `covariates`.

    Raises:
        StudyError: A model has too few training patients.
    """
    shape = (len(predictions), len(target.classes) or 1)
    outputs = {name: np.zeros(shape) for name in (CLINICAL, COMBINED)}
    thresholds = {name: np.full(shape, np.nan) for name in outputs}
    models = predictions.with_row_index().group_by("repeat", "fold").agg("index")
    for repeat, fold, row_indices in models.iter_rows():
        model_key = FINAL if fold is None else format_model_key(fold, repeat)
        training_rows = inner_scores.filter(model_key=model_key)
        results = _predict_fold(target, training_rows, predictions[row_indices])
        for name, (fold_outputs, fold_thresholds) in zip(outputs, results, strict=True):
            outputs[name][row_indices] = fold_outputs
            thresholds[name][row_indices] = fold_thresholds
    return {
        name: replace_predictions(predictions, target.classes, outputs[name], thresholds[name])
        for name in outputs
    }


def plan_cross_fit(
    target: TargetModel, predictions: pl.DataFrame, seed: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the arguments of `predict_variants` that cross-validate it within one cohort.

    Args:
        target: The image model.
        predictions: Its predictions of patients who did not train it, as for `predict_variants`.
            Those without a label are scored by models of all labelled patients.
        seed: The random seed of the folds.

    Raises:
        StudyError: The cohort has too few labelled patients.
    """
    labelled = filter_labelled(predictions, target)
    outcomes = read_outcomes(labelled, target)
    if (
        len(labelled) < _MIN_CROSS_FIT_PATIENTS
        or _count_rarer_side(outcomes) < CROSS_FIT_FOLD_COUNT
    ):
        raise StudyError(
            f"Fitting the covariates in this cohort needs {_MIN_CROSS_FIT_PATIENTS} labelled "
            f"patients, with {CROSS_FIT_FOLD_COUNT} events or {CROSS_FIT_FOLD_COUNT} patients in "
            f"each of two classes. It has {len(labelled)} labelled patients."
        )

    def draw_row_folds(rows: pl.DataFrame, fold_seed: int) -> np.ndarray:
        examples = [Example(Patient(patient_id, ()), "") for patient_id in rows["patient_id"]]
        row_outcomes = read_outcomes(rows, target)
        return draw_folds(examples, row_outcomes, CROSS_FIT_FOLD_COUNT, False, fold_seed)

    labelled = labelled.with_columns(fold=draw_row_folds(labelled, seed))
    rows_by_key = {
        str(fold): labelled.filter(pl.col("fold") != fold) for fold in set(labelled["fold"])
    }
    inner_scores = pl.concat(
        rows.with_columns(model_key=pl.lit(key), inner_fold=draw_row_folds(rows, seed + 1))
        for key, rows in (rows_by_key | {FINAL: labelled}).items()
    )
    folds = labelled.select("patient_id", "fold")
    predictions = predictions.drop("fold").join(
        folds, on="patient_id", how="left", maintain_order="left"
    )
    return predictions, inner_scores


def read_outcomes(rows: pl.DataFrame, target: TargetModel) -> Target:
    """Encode the outcomes of the labelled `rows` for `target`."""
    if target.kind == "survival":
        return Target("survival", rows["time"].to_numpy(), rows["event"].to_numpy())
    if target.kind == "number":
        values = rows["label"].cast(pl.Float64).to_numpy()
    else:
        class_indices = rows["label"].cast(pl.Enum(target.classes)).to_physical()
        values = class_indices.to_numpy().astype(np.intp)
    return Target(target.kind, values, np.zeros(len(rows), bool), tuple(target.classes))


def read_image_outputs(rows: pl.DataFrame, target: TargetModel) -> FloatArray:
    """Return the column `outputs` of `rows` on a linear scale: logits, a number or a log risk."""
    outputs = stack_list_column(rows["outputs"], len(target.classes) or 1)
    return _centre_logits(np.log(outputs.clip(_MIN_PROBABILITY))) if target.classes else outputs


def read_covariates(rows: pl.DataFrame) -> list[list[ColumnValue]]:
    """Return the values of the covariates of each of `rows`."""
    return json.loads(f"[{','.join(rows['covariates'])}]")


def _predict_fold(
    target: TargetModel, training_rows: pl.DataFrame, test_rows: pl.DataFrame
) -> list[tuple[FloatArray, Sequence[float | None]]]:
    """Return the outputs for `test_rows` and the thresholds, of `CLINICAL` and of `COMBINED`."""
    outcomes = read_outcomes(training_rows, target)
    inner_image = read_image_outputs(training_rows, target)
    scored_indices = np.flatnonzero(np.isfinite(inner_image).all(axis=1))
    inner_folds = training_rows["inner_fold"].to_numpy()
    splits = [
        (np.flatnonzero(inner_folds != fold), np.flatnonzero(inner_folds == fold))
        for fold in np.unique(inner_folds)
    ]
    if len(splits) < 2 or len(scored_indices) < 2:
        raise StudyError("Too few training patients have a label and an inner held-out score.")
    covariates = read_covariates(training_rows) + read_covariates(test_rows)
    matrix = encode_covariates(covariates, len(training_rows))
    training_matrix, test_matrix = np.split(matrix, [len(training_rows)])
    tuned = tune_ridge(training_matrix, outcomes, splits, None)
    test_clinical = apply_linear_model(tuned.model, test_matrix)
    clinical = _calibrate_outputs(test_clinical, tuned.held_out, outcomes)

    inner_inputs = np.stack([tuned.held_out, inner_image])[:, scored_indices]
    test_inputs = np.stack([test_clinical, read_image_outputs(test_rows, target)])
    if target.classes:
        inner_inputs = _centre_logits(inner_inputs)
        test_inputs = _centre_logits(test_inputs)
    weights, bias = _fit_combiner(inner_inputs, outcomes[scored_indices])
    if not weights[1]:
        return [clinical, clinical]
    inner_combined, test_combined = (
        weights[0] * inputs[0] + weights[1] * inputs[1] + bias
        for inputs in (inner_inputs, test_inputs)
    )
    return [clinical, _calibrate_outputs(test_combined, inner_combined, outcomes[scored_indices])]


def _fit_combiner(inputs: FloatArray, outcomes: Target) -> tuple[FloatArray, FloatArray]:
    """Fit a non-negative weight for each of `inputs`, (models, patients, outputs), and a bias.

    Held-out scores without a signal correlate negatively with the outcome, so a negative weight
    would fit an artefact. The weights of the standardised inputs have a standard normal prior.
    """
    model_count = len(inputs)
    means = inputs.mean(axis=1)
    deviations = inputs - means[:, None]
    stds = np.sqrt((deviations**2).mean(axis=(1, 2)))
    stds[stds < _MIN_STD] = np.inf
    standardised = deviations / stds[:, None, None]
    outcome_mean = 0.0
    outcome_std = 1.0
    if outcomes.kind == "number":
        outcome_mean = outcomes.values.mean()
        outcome_std = outcomes.values.std() or 1.0
        outcomes = Target("number", (outcomes.values - outcome_mean) / outcome_std, outcomes.events)
    compute_loss = build_loss_function(outcomes)
    # The bias has a far weaker prior, which keeps that of an absent class finite.
    precisions = np.r_[np.ones(model_count), np.full(outcomes.n_outputs, 0.01)]

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        outputs = np.tensordot(parameters[:model_count], standardised, 1) + parameters[model_count:]
        loss, output_gradient = compute_loss(outputs)
        gradient = np.r_[np.tensordot(standardised, output_gradient), output_gradient.sum(axis=0)]
        return loss + precisions @ parameters**2 / 2, gradient + precisions * parameters

    bounds = [(0, None)] * model_count + [(None, None)] * outcomes.n_outputs
    start = np.zeros(len(bounds))
    solution = minimize(compute_objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    weights = solution[:model_count] / stds * outcome_std
    return weights, solution[model_count:] * outcome_std + outcome_mean - weights @ means


def _calibrate_outputs(
    outputs: FloatArray, held_out: FloatArray, outcomes: Target
) -> tuple[FloatArray, Sequence[float | None]]:
    """Put `outputs` on the scale of the image model's, by the `held_out` outputs of `outcomes`."""
    if outcomes.kind == "classes":
        return calibrate_logits(outputs, held_out, outcomes.values)
    if outcomes.kind == "survival":
        std = held_out.std()
        outputs = (outputs - held_out.mean()) / (std if std > _MIN_STD else 1.0)
    return outputs, [None]


def _centre_logits(logits: FloatArray) -> FloatArray:
    return logits - logits.mean(axis=-1, keepdims=True)


def _count_rarer_side(outcomes: Target) -> int:
    """Return the size of the second largest class, the number of events, or that of patients."""
    if outcomes.kind == "classes":
        return int(np.sort(np.bincount(outcomes.values, minlength=outcomes.n_outputs))[-2])
    return int(outcomes.events.sum()) if outcomes.kind == "survival" else len(outcomes.values)
