"""Simulate studies with covariates, through the pipeline's functions and without a project."""

import json
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import polars as pl
from scipy.special import softmax

from molpath_platform.config.studies import Study
from molpath_platform.methods.base import Variant
from molpath_platform.methods.registry import METHODS
from molpath_platform.studies.baselines import replace_predictions
from molpath_platform.studies.fitted_model import calibrate_model
from molpath_platform.studies.inner_scores import build_inner_frame
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.roles import format_model_key
from molpath_platform.studies.splits import build_split_plan
from molpath_platform.studies.stacking import predict_variants
from molpath_platform_tests.validation.cohorts import CLASSES, Cohort, Scenario, build_examples

FEATURE_COUNT = 8
POPULATION_SIZE = 1500
_STAGES = ("Stage I", "Stage IIA", "Stage IIB", "Stage III")


@dataclass(frozen=True)
class CovariateScenario:
    """A distribution of cohorts whose outcome depends on age, on stage and on a latent value."""

    image: str
    """What the features hold: noise, age alone, age, noisy age, age group or latent."""
    kind: str = "classes"
    class_count: int = 2
    patient_count: int = 150
    clinical_effect: float = 1.0
    latent_effect: float = 1.0
    repeats: int = 1


@dataclass(frozen=True)
class CovariateRun:
    """The out-of-fold rows of one run, and the same models' rows for new patients."""

    target: TargetModel
    image_rows: pl.DataFrame
    variant_rows: dict[str, pl.DataFrame]
    population_rows: dict[str, pl.DataFrame]


def simulate_patients(scenario, patient_count, rng, encoder_index=0):
    """Return a `Cohort`, and a frame of the same patients' outcomes and covariates.

    Another `encoder_index` gives the same patients, with independent noise in their features.
    """
    age, stage_score, latent, marker = rng.normal(size=(4, patient_count))
    stage = np.digitize(stage_score, [-0.7, 0.2, 1.0])
    risk = scenario.clinical_effect * (age + 0.4 * (stage - 1)) + scenario.latent_effect * latent
    features = rng.spawn(1 + encoder_index)[-1].normal(size=(patient_count, FEATURE_COUNT))
    if scenario.image == "age alone":
        features = np.outer(age, np.linspace(1, 2, FEATURE_COUNT))
    else:
        features[:, 0] = {
            "noise": features[:, 0],
            "age": age,
            "noisy age": age + 0.7 * features[:, 0],
            "age group": age > 0.3,
            "latent": latent + 0.5 * features[:, 0],
        }[scenario.image]
    events = np.zeros(patient_count, bool)
    if scenario.kind == "classes":
        slopes = np.linspace(-0.5, 0.5, scenario.class_count) * (scenario.class_count - 1)
        cumulative = softmax(np.outer(risk, slopes), axis=1).cumsum(axis=1)
        values = (rng.random((patient_count, 1)) > cumulative[:, :-1]).sum(axis=1)
        outcomes = {"label": np.take(CLASSES, values)}
    elif scenario.kind == "number":
        values = risk + 2 * rng.normal(size=patient_count)
        outcomes = {"label": values.astype(str)}
    else:
        event_times = rng.exponential(np.exp(-0.6 * risk))
        values = np.minimum(event_times, rng.exponential(1.5, patient_count))
        events = values == event_times
        outcomes = {"time": values, "event": events}
    sexes = rng.choice(["female", "male"], patient_count)
    markers = [None if rng.random() < 0.2 else value for value in marker]
    covariates = zip(60 + 12 * age, np.take(_STAGES, stage), sexes, markers, strict=True)
    frame = pl.DataFrame(
        {
            "patient_id": [f"{index:05}" for index in range(patient_count)],
            "covariates": list(map(json.dumps, covariates)),
            **outcomes,
        }
    )
    return Cohort(features[:, None], values, events), frame


def cross_validate_image(scenario, seed, *, has_population=False, encoder_index=0):
    """Cross-validate `linear_probe`, and return the arguments of `predict_variants`."""
    rng = np.random.default_rng([2, seed])
    cohort, patients = simulate_patients(scenario, scenario.patient_count, rng, encoder_index)
    population, new_patients = simulate_patients(scenario, POPULATION_SIZE * has_population, rng)
    study = Study.model_validate({"train": "simulated", "repeats": scenario.repeats})
    examples = build_examples(Scenario(scenario.kind, 0), cohort)
    plan = build_split_plan(examples, scenario.kind, study, seed)
    target = TargetModel("target", scenario.kind, Variant(), list(plan.target.classes))
    method = METHODS["linear_probe"]
    frames = []
    inner_frames = []
    for repeat, fold in product(range(scenario.repeats), range(study.folds)):
        repeat_plan = plan.select_repeat(repeat)
        training_data = repeat_plan.build_training_data(str(fold))
        fit_result = method.fit(training_data, method.Options())
        model = calibrate_model(fit_result, training_data, study.coverage)
        inner_outputs = model.calibrate_outputs(fit_result.held_out)
        model_key = format_model_key(fold, repeat)
        inner_frames.append(build_inner_frame("target", model_key, training_data, inner_outputs))
        is_held_out = np.array(repeat_plan.roles) == str(fold)
        rows = pl.concat(
            [
                patients.filter(is_held_out).with_columns(split=pl.lit("cv")),
                new_patients.cast(patients.schema).with_columns(split=pl.lit("applied")),
            ]
        )
        features = np.vstack([cohort.tiles[is_held_out, 0], population.tiles[:, 0]])
        outputs = model.calibrate_outputs(features @ model.method["weights"] + model.method["bias"])
        thresholds = np.tile(np.array(model.thresholds, float), (len(rows), 1))
        rows = replace_predictions(rows, target.classes, outputs, thresholds)
        frames.append(
            rows.with_columns(repeat=repeat, fold=fold, outputs=pl.Series(outputs).arr.to_list())
        )
    inner_scores = pl.concat(inner_frames).join(patients, on="patient_id", maintain_order="left")
    return target, pl.concat(frames), inner_scores


@cache
def simulate_run(scenario, seed, *, has_population=False):
    """Cross-validate `linear_probe`, `clinical` and `combined` on the cohort of `seed`."""
    target, predictions, inner_scores = cross_validate_image(
        scenario, seed, has_population=has_population
    )
    variants = predict_variants(target, predictions, inner_scores)
    return CovariateRun(
        target,
        predictions.filter(split="cv"),
        {name: rows.filter(split="cv") for name, rows in variants.items()},
        {name: rows.filter(split="applied") for name, rows in variants.items()},
    )


def measure_true_gain(run):
    """Return the fold models' mean gain on new patients, without the code under test."""
    clinical, combined = (
        np.mean(
            [_measure_metric(run.target, rows) for rows in frame.partition_by("repeat", "fold")]
        )
        for frame in run.population_rows.values()
    )
    return combined - clinical


def _measure_metric(target, rows):
    if target.kind == "number":
        values = rows["label"].cast(pl.Float64).to_numpy()
        return 1 - np.mean((rows["value"].to_numpy() - values) ** 2) / values.var()
    if target.kind == "survival":
        time, event, risk = (rows[name].to_numpy() for name in ("time", "event", "risk"))
        is_comparable = time[event, None] < time
        return (risk[event, None] > risk)[is_comparable].mean()
    aucs = []
    for index, name in enumerate(target.classes):
        ranks = rows["scores"].list.get(index).rank().to_numpy()
        is_case = (rows["label"] == name).to_numpy()
        aucs.append(0.5 + (ranks[is_case].mean() - ranks[~is_case].mean()) / len(ranks))
    return np.mean(aucs)
