"""False positives and coverage of survival and association analyses, on simulated cohorts.

The slow tests print the figures of docs/survival.md: run them with `pytest -s -m slow`.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom

from molpath_platform.analyses import group_tests
from molpath_platform.analyses.cox_models import References, fit_model
from molpath_platform.analyses.out_of_fold import TrainingLabels
from molpath_platform.analyses.survival import compare_groups
from molpath_platform.analyses.survival_data import SurvivalData
from molpath_platform.analyses.time_auc import compute_model_rows
from molpath_platform.config.analyses import Analysis, Association
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform.stats.time_auc import compute_time_auc
from molpath_platform_tests.validation.cohorts import SCENARIOS, Scenario, simulate_cohort
from molpath_platform_tests.validation.cross_validation import cross_validate

HORIZON = 0.5
RESAMPLES = 200
POPULATION_SIZE = 20_000
POPULATION_SEED = 10**7
NO_REFERENCES = References({}, {})
MEDIAN_CUT = Analysis(cohort="c", by="marker", time="t", event="e")
OPTIMAL_CUT = MEDIAN_CUT.model_copy(update={"cut": "optimal"})
ASSOCIATION = Association(cohort="c", by="marker")
NULL_SCENARIOS = {
    "risk": SCENARIOS["survival, no signal"],
    "predicted": SCENARIOS["classes, no signal"],
    "value": Scenario("number", 0),
}


def compute_null_p_values(predictions, column, seed, *, is_corrected=True):
    """Test an uninformative prediction against outcomes that depend on its training label."""
    rng = np.random.default_rng([2, seed])
    count = len(predictions)
    if column == "risk":
        time, event = predictions["time"].to_numpy(), predictions["event"].to_numpy()
        target = predictions["time"]
    else:
        target = predictions["label"].cast(pl.Float64 if column == "value" else pl.String)
        log_hazard = 2 * (target if column == "value" else target == "b").to_numpy()
        time, event = rng.exponential(np.exp(-log_hazard)), rng.random(count) < 0.8
    marker = predictions[column]
    labels = TrainingLabels.from_predictions(predictions) if is_corrected else None
    covariates = {"age": pl.Series(rng.normal(size=count)), "marker": marker}
    adjusted = SurvivalData(time, event, covariates, {}, None, {"marker": labels} if labels else {})
    data = adjusted.select_covariates(["marker"])
    univariate_row, *_ = fit_model(data, NO_REFERENCES).build_rows("")
    *_, adjusted_row = fit_model(adjusted, NO_REFERENCES).build_rows("")
    p_values = {
        "Cox": univariate_row.get("p"),
        "Cox, in adjust": adjusted_row.get("p"),
        "likelihood ratio": adjusted_row.get("lr_p"),
        "log-rank": compare_groups(data, MEDIAN_CUT)[1].get("p"),
    }
    if marker.dtype.is_numeric():
        p_values["optimal cut"] = compare_groups(data, OPTIMAL_CUT)[1].get("p")
    groups = group_tests.assign_groups(marker, ASSOCIATION)
    contrasts = group_tests.build_contrasts(groups, ASSOCIATION)
    measures = {("", "target"): group_tests.Measure(target)}
    rows = group_tests.run_group_tests(groups, contrasts, measures, labels)
    return p_values | {"association with the target": rows[0].get("p") if rows else None}


def measure_false_positives(method_name, column, seeds):
    """Return each test's fraction of p < 0.05, with and without the out-of-fold correction."""
    rows = {True: [], False: []}
    for seed in seeds:
        predictions = cross_validate(NULL_SCENARIOS[column], method_name, seed).predictions
        for is_corrected, p_values in rows.items():
            p_values.append(
                compute_null_p_values(predictions, column, seed, is_corrected=is_corrected)
            )
    return [
        pl.DataFrame(p_values).select(pl.all().fill_null(1) < 0.05).mean().row(0, named=True)
        for p_values in rows.values()
    ]


def project_on_signal(cohort):
    """Return each patient's position along the planted direction, which has equal weights."""
    return cohort.tiles.mean(axis=(1, 2), dtype=float)


@cache
def simulate_patients(strength, seed, patient_count=100):
    """Return a cohort, and a clinical covariate that is weakly related to its outcomes."""
    scenario, weak_scenario = (
        replace(SCENARIOS[f"survival, {name}"], patient_count=patient_count)
        for name in (strength, "weak")
    )
    clinical = project_on_signal(simulate_cohort(weak_scenario, seed, encoder_index=1))
    return simulate_cohort(scenario, seed), clinical


def compute_true_gain(population, clinical, marker):
    time, event = population.values, population.events
    x = np.column_stack([clinical / clinical.std(), marker / marker.std()])
    beta, _ = RiskSets.from_outcomes(time, event).fit_coefficients(x)
    clinical_auc = compute_time_auc(time, event, clinical, HORIZON)
    return compute_time_auc(time, event, x @ beta, HORIZON) - clinical_auc


def estimate_gain(cohort, clinical, marker, seed, training_labels):
    covariates = {"marker": pl.Series(marker), "clinical": pl.Series(clinical)}
    data = SurvivalData(cohort.values, cohort.events, covariates, {}, None, training_labels)
    *_, row = compute_model_rows(fit_model(data, NO_REFERENCES), {1: HORIZON}, RESAMPLES, seed)
    return row


def measure_gains(strength, seeds, *, is_out_of_fold):
    """Return a `gain` row for each run, with the gain of its marker among new patients."""
    population, population_clinical = simulate_patients(strength, POPULATION_SEED, POPULATION_SIZE)
    features = population.tiles.mean(axis=1)
    true_gain = compute_true_gain(population, population_clinical, project_on_signal(population))
    rows = []
    for seed in seeds:
        cohort, clinical = simulate_patients(strength, seed)
        marker = project_on_signal(cohort)
        labels = {}
        if is_out_of_fold:
            result = cross_validate(SCENARIOS[f"survival, {strength}"], "linear_probe", seed)
            marker = result.predictions["risk"]
            labels = {"marker": TrainingLabels.from_predictions(result.predictions)}
            # Each fold model scores an equal part of the new patients, as it does in the cohort.
            parts = zip(result.models, np.array_split(features, len(result.models)), strict=True)
            risks = [
                model.calibrate_outputs(part @ model.method["weights"] + model.method["bias"])
                for model, part in parts
            ]
            true_gain = compute_true_gain(population, population_clinical, np.vstack(risks)[:, 0])
        rows.append(estimate_gain(cohort, clinical, marker, seed, labels) | {"truth": true_gain})
    return pl.DataFrame(rows).with_columns(covers=pl.col("truth").is_between("ci_low", "ci_high"))


def test_out_of_fold_correction_restores_the_level_of_a_linear_smoother():
    """A model whose score is linear in the labels needs no fit, so many runs are cheap."""
    rng = np.random.default_rng(0)
    folds = np.arange(100) % 5
    rejections = []
    for _ in range(600):
        features = rng.normal(size=(100, 30))
        outcome = {"time": rng.exponential(size=100), "event": rng.random(100) < 0.7}
        rows = pl.DataFrame(outcome).with_columns(split=pl.lit("cv"))
        labels = TrainingLabels.from_predictions(rows)
        risk = (features @ features.T * (folds[:, None] != folds)) @ labels.values[:, 0]
        data = SurvivalData(*outcome.values(), {"marker": pl.Series(risk)})
        corrected = replace(data, training_labels={"marker": labels})
        rejections.append([compare_groups(d, MEDIAN_CUT)[1]["p"] < 0.05 for d in (corrected, data)])
    corrected_rate, uncorrected_rate = np.mean(rejections, axis=0)
    assert 0.01 < corrected_rate <= 0.07
    assert uncorrected_rate > 0.09


@pytest.mark.parametrize("column", ["risk", "predicted"])
def test_false_positives_in_a_few_runs(column):
    run_count = 5
    corrected, uncorrected = measure_false_positives("linear_probe", column, range(run_count))
    assert max(corrected.values()) * run_count <= binom.isf(0.01, run_count, 0.07)
    assert all(corrected[name] <= uncorrected[name] for name in corrected)


@pytest.mark.parametrize("strength", ["weak", "strong"])
def test_gain_interval_in_a_few_runs(strength):
    gains = measure_gains(strength, range(20), is_out_of_fold=False)
    assert gains["covers"].sum() >= binom.ppf(0.01, 20, 0.92)
    assert gains["auc"].mean() == pytest.approx(gains["truth"].mean(), abs=0.03)
    if strength == "strong":
        assert (gains["ci_low"] > 0).mean() >= 0.7
        assert (gains["p"] < 0.05).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method_name", "column", "seeds"),
    [
        ("linear_probe", "risk", range(1000)),
        ("linear_probe", "predicted", range(1000)),
        ("linear_probe", "value", range(200_000, 200_250)),
        ("attention_mil", "risk", range(1000)),
        ("attention_mil", "predicted", range(1000)),
    ],
)
def test_false_positives(method_name, column, seeds):
    corrected, uncorrected = measure_false_positives(method_name, column, seeds)
    print(f"\n{method_name}, {column}: {corrected}\nuncorrected: {uncorrected}")
    assert max(corrected.values()) <= 0.07


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strength", "is_out_of_fold", "seeds"),
    [
        ("weak", False, range(500)),
        ("strong", False, range(500)),
        # The width of the out-of-fold interval was chosen on this scenario's seeds below 400.
        ("weak", True, range(1000, 1300)),
        ("strong", True, range(200)),
    ],
)
def test_gain_interval_coverage(strength, is_out_of_fold, seeds):
    gains = measure_gains(strength, seeds, is_out_of_fold=is_out_of_fold)
    powers = {"excludes_zero": pl.col("ci_low") > 0, "is_significant": pl.col("p") < 0.05}
    summary = gains.select("truth", "auc", "covers", **powers).mean().row(0, named=True)
    print(f"\n{strength}, out of fold {is_out_of_fold}: {summary}")
    assert 0.92 <= summary["covers"] <= 0.98
