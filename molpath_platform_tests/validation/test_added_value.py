"""The level, power and coverage of the tests of added value, heterogeneity and macro AUC.

The slow tests print the tables of docs/added_value.md and docs/subgroups.md.
"""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from molpath_platform.studies.added_value import compute_added_value
from molpath_platform.studies.comparisons import ClassScores
from molpath_platform.studies.macro_comparisons import compare_macro_aucs
from molpath_platform.studies.subgroups import compute_subgroup_rows
from molpath_platform_tests.helpers.rates import (
    COVERAGE_RANGE,
    assert_compatible,
)
from molpath_platform_tests.validation.covariate_runs import (
    CovariateScenario,
    cross_validate_image,
    measure_true_gain,
    simulate_run,
)

_SIGNAL = {"image": "latent", "latent_effect": 1.2, "patient_count": 200}
NULL_SCENARIOS = {
    "binary": (CovariateScenario("noisy age"), 120),
    "multiclass": (CovariateScenario("noisy age", class_count=3), 40),
    "survival": (CovariateScenario("noisy age", "survival"), 50),
    "number": (CovariateScenario("noisy age", "number"), 50),
    "repeats": (CovariateScenario("noisy age", repeats=2), 20),
    "exact_copy": (CovariateScenario("age"), 60),
    "only_copy": (CovariateScenario("age alone"), 60),
    "nonlinear_copy": (CovariateScenario("age group"), 30),
    "no_signal": (CovariateScenario("noise", clinical_effect=0), 40),
}
"""Each scenario with its number of runs."""
SIGNAL_SCENARIOS = {
    "binary": (CovariateScenario(**_SIGNAL), 60),
    "multiclass": (CovariateScenario(**_SIGNAL, class_count=3), 25),
    "survival": (CovariateScenario(**_SIGNAL, kind="survival"), 25),
    "number": (CovariateScenario(**_SIGNAL, kind="number"), 25),
}
LEVEL_FRACTIONS = {"two levels": [0.7, 0.3], "five levels": [0.4, 0.25, 0.2, 0.1, 0.05]}


def measure_gains(scenario, run_count, *, has_population=False):
    rows = []
    for seed in range(run_count):
        run = simulate_run(scenario, seed, has_population=has_population)
        row = compute_added_value(run.target, run.image_rows, run.variant_rows)
        rows.append(row | {"truth": measure_true_gain(run) if has_population else None})
    gains = pl.DataFrame(rows)
    assert ((gains["p"] < 0.05) == ((gains["ci_low"] > 0) | (gains["ci_high"] < 0))).all()
    return gains


def measure_heterogeneity(runs, fractions, *, is_degraded=False):
    """Return each metric's rejection rate for random levels.

    With `is_degraded`, the patients of the second level exchange their predictions at random.
    """
    rows = []
    for seed, run in enumerate(runs):
        rng = np.random.default_rng([3, seed])
        indices = rng.choice(len(fractions), len(run.image_rows), p=fractions)
        levels = pl.Series(indices).gather(run.image_rows["patient_id"].cast(pl.Int64))
        predictions = run.image_rows.with_columns(level=levels.cast(pl.String), level_index=levels)
        if is_degraded:
            outputs = pl.selectors.by_name(
                "scores", "predicted", "risk", "value", require_all=False
            )
            degraded = predictions.filter(level_index=1).with_columns(outputs.shuffle(seed))
            predictions = pl.concat([predictions.filter(level_index=0), degraded])
        tests = {
            row["metric"]: row["p_heterogeneity"]
            for row in compute_subgroup_rows(predictions, run.target, seed)
        }
        rows.append(tests)
    return (
        pl.DataFrame(rows, infer_schema_length=None).select((pl.all() < 0.05).mean()).to_dicts()[0]
    )


@pytest.mark.parametrize("image", ["age alone", "noisy age"])
def test_an_image_of_a_covariate_adds_nothing(image):
    gains = measure_gains(CovariateScenario(image, clinical_effect=2, patient_count=100), 3)
    assert gains["image"].mean() > 0.65
    assert gains["p"].min() > 0.05


@pytest.mark.parametrize("kind", ["classes", "survival", "number"])
def test_an_image_of_a_further_cause_adds(kind):
    scenario = CovariateScenario("latent", kind, latent_effect=2.5)
    (gain,) = measure_gains(scenario, 1, has_population=True).to_dicts()
    assert gain["p"] < 0.01
    assert gain["ci_low"] < gain["truth"] < gain["ci_high"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NULL_SCENARIOS)
def test_false_positives(name):
    gains = measure_gains(*NULL_SCENARIOS[name])
    rate = (gains["p"] < 0.05).mean()
    means = gains.select("clinical", "image", "combined").mean().row(0)
    print(f"\n{name}, {len(gains)} runs, {np.round(means, 3)}: {rate:.3f}")
    assert_compatible(rate, len(gains), 0, 0.05)


@pytest.mark.slow
def test_false_positives_of_all_scenarios():
    p_values = pl.concat(measure_gains(*item)["p"] for item in NULL_SCENARIOS.values())
    rate = (p_values < 0.05).mean()
    print(f"\nall scenarios, {len(p_values)} runs: {rate:.3f}")
    assert rate <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", SIGNAL_SCENARIOS)
def test_power_and_coverage(name):
    gains = measure_gains(*SIGNAL_SCENARIOS[name], has_population=True)
    power = (gains["ci_low"] > 0).mean()
    coverage = gains["truth"].is_between(gains["ci_low"], gains["ci_high"]).mean()
    means = gains.select("clinical", "truth", "difference").mean().row(0)
    print(f"\n{name}, {len(gains)} runs, {np.round(means, 3)}: {power=:.3f}, {coverage=:.3f}")
    assert power >= 0.6
    assert_compatible(coverage, len(gains), *COVERAGE_RANGE)


@pytest.mark.slow
@pytest.mark.parametrize("name", SIGNAL_SCENARIOS)
def test_heterogeneity(name):
    def list_runs(scenario, run_count, *, has_population):
        return [
            simulate_run(scenario, seed, has_population=has_population) for seed in range(run_count)
        ]

    signal_runs = list_runs(*SIGNAL_SCENARIOS[name], has_population=True)
    runs = list_runs(*NULL_SCENARIOS[name], has_population=False) + signal_runs
    power = measure_heterogeneity(signal_runs, [0.5, 0.5], is_degraded=True)
    rates = {key: measure_heterogeneity(runs, value) for key, value in LEVEL_FRACTIONS.items()}
    print(f"\n{name}, {len(runs)} runs: {rates}; {len(signal_runs)} runs: {power=}")
    for level_rates in rates.values():
        for rate in level_rates.values():
            assert_compatible(rate, len(runs), 0, 0.05)
    assert max(power.values()) > 0.15


@pytest.mark.slow
def test_false_positives_between_macro_aucs():
    """Compare encoders of equal quality on the same patients, with and without a signal."""
    for image in ("noise", "latent"):
        scenario = CovariateScenario(image, class_count=3, patient_count=100)
        p_values = []
        for seed in range(12):
            sides = [_select_class_scores(scenario, seed, index) for index in range(4)]
            p_values += (compare_macro_aucs(*pair)["p"] for pair in pairwise([*sides, sides[0]]))
        rate = np.mean(np.array(p_values) < 0.05)
        print(f"\nmacro AUC, {image}, {len(p_values)} pairs: {rate:.3f}")
        assert_compatible(rate, len(p_values), 0, 0.05)


def _select_class_scores(scenario, seed, encoder_index):
    target, predictions, _ = cross_validate_image(scenario, seed, encoder_index=encoder_index)
    return {
        name: ClassScores(
            predictions.select(
                "repeat",
                "fold",
                person="patient_id",
                is_case=pl.col("label") == name,
                score=pl.col("scores").list.get(index),
                threshold=pl.col("thresholds").list.get(index),
            )
        )
        for index, name in enumerate(target.classes)
    }
