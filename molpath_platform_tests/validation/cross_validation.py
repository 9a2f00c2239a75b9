"""Cross-validate a method on a simulated cohort, with the pipeline's functions and no project."""

from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, product

import numpy as np
import polars as pl

from molpath_platform.config.studies import Study
from molpath_platform.methods.base import EncodedTiles
from molpath_platform.methods.mil.method import MilMethod
from molpath_platform.methods.mil.network import SHARED_ARRAY_NAMES
from molpath_platform.methods.registry import METHODS
from molpath_platform.stats.roc import compute_auc
from molpath_platform.studies.fitted_model import fit_calibrated_model
from molpath_platform.studies.splits import build_split_plan
from molpath_platform_tests.validation.cohorts import (
    CLASSES,
    build_examples,
    simulate_cohort,
    simulate_population,
)

METHOD_OPTIONS = {
    "linear_probe": {},
    "attention_mil": {"hidden": 8, "epochs": 1, "learning_rate": 0.03, "batch_patients": 64},
}
_PAIR_OFFSETS = range(1, 11)


@dataclass(frozen=True)
class CrossValidation:
    """The out-of-fold predictions of one run, and the truth that its metrics estimate."""

    predictions: pl.DataFrame
    """The columns of `repeat_predictions`, with `time` and `event`."""
    true_metrics: dict[str, float]
    """The mean over the fold models of each metric on new patients."""
    models: list
    """The `FittedModel` of each fold."""


@cache
def cross_validate(scenario, method_name, seed, **study_keys):
    """Simulate the cohort of `seed`, then split, fit, calibrate and score as a study does."""
    method = METHODS[method_name]
    options = method.Options(**METHOD_OPTIONS[method_name])
    study = Study.model_validate({"train": "simulated"} | study_keys)
    cohort = simulate_cohort(scenario, seed)
    plan = build_split_plan(build_examples(scenario, cohort), scenario.kind, study, seed)
    frames = []
    models = []
    true_metrics = []
    for repeat, fold in product(range(plan.repeat_count), range(study.folds)):
        repeat_plan = plan.select_repeat(repeat)
        training_data = repeat_plan.build_training_data(str(fold))
        model, _ = fit_calibrated_model(method, options, training_data, study.coverage)
        score_patients = partial(score_tiles, method, options, model)
        indices = np.flatnonzero(np.array(repeat_plan.roles) == str(fold))
        frame = _build_frame(model, cohort, indices, score_patients(cohort.tiles[indices]))
        frames.append(frame.with_columns(repeat=repeat, fold=fold))
        models.append(model)
        if scenario.effect:
            population = simulate_population(scenario)
            true_metrics.append(_measure_truth(model, population, score_patients(population.tiles)))
    mean_metrics = pl.DataFrame(true_metrics).mean().row(0, named=True) if true_metrics else {}
    return CrossValidation(pl.concat(frames).sort("repeat", "patient_id"), mean_metrics, models)


def score_tiles(method, options, model, tiles):
    """Return the calibrated outputs for `tiles` (patients, tiles, features), in one batch.

    The result equals that of `method.predict` on each patient, which would cost more than the fit.
    """
    arrays = model.method
    if not isinstance(method, MilMethod):
        return model.calibrate_outputs(tiles.mean(axis=1) @ arrays["weights"] + arrays["bias"])
    # `predict` averages the members' tile outputs and attention separately, so each member scores
    # all tiles as one slide, and its attention is then renormalised within each patient.
    slide = EncodedTiles(tiles.reshape(-1, tiles.shape[2]))
    outputs = []
    for index in range(len(arrays["linear"])):
        member = {
            name: values if name in SHARED_ARRAY_NAMES else values[index : index + 1]
            for name, values in arrays.items()
        }
        prediction = method.predict(member, None, [slide], options)
        attention = prediction.attention.reshape(*tiles.shape[:2], 1).astype(np.float64)
        tile_outputs = prediction.tiles.reshape(*tiles.shape[:2], -1)
        outputs.append((attention * tile_outputs).sum(axis=1) / attention.sum(axis=1))
    return model.calibrate_outputs(np.mean(outputs, axis=0))


def _build_frame(model, cohort, indices, scores):
    columns = {"patient_id": [f"{index:05}" for index in indices], "split": "cv"}
    values = cohort.values[indices]
    if model.kind == "survival":
        columns |= {"time": values, "event": cohort.events[indices], "risk": scores[:, 0]}
    elif model.kind == "number":
        columns |= {"label": values.astype(str), "value": scores[:, 0]}
    else:
        class_indices = model.select_classes(scores)
        masks = map(model.compute_prediction_set, scores, class_indices, strict=True)
        columns |= {
            "label": np.take(CLASSES, values),
            "predicted": np.take(CLASSES, class_indices),
            "prediction_set": [list(compress(CLASSES, mask)) for mask in masks],
            "scores": scores.tolist(),
            "thresholds": [model.thresholds] * len(indices),
        }
    return pl.DataFrame(columns)


def _measure_truth(model, population, scores):
    """Compute one model's metrics on `population`, without the code under test."""
    values = population.values
    if model.kind == "number":
        return {"pearson_r": np.corrcoef(values, scores[:, 0])[0, 1]}
    if model.kind == "survival":
        # Each patient is paired with the next few, which is a random sample of all pairs.
        first = np.tile(np.arange(len(values)), len(_PAIR_OFFSETS))
        second = (first + np.repeat(_PAIR_OFFSETS, len(values))) % len(values)
        first, second = np.r_[first, second], np.r_[second, first]
        is_comparable = population.events[first] & (values[first] < values[second])
        return {"c_index": (scores[first, 0] > scores[second, 0])[is_comparable].mean()}
    is_label = np.eye(scores.shape[1], dtype=bool)[values]
    # The two classes of a binary target have the same AUC and the same squared error.
    class_indices = [1] if scores.shape[1] == 2 else list(range(scores.shape[1]))
    aucs = [compute_auc(is_label[:, index], scores[:, index]) for index in class_indices]
    squared_errors = ((scores - is_label)[:, class_indices] ** 2).sum(axis=1)
    return {"auc": np.mean(aucs), "brier": squared_errors.mean()}
