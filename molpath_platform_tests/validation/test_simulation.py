"""The level and coverage of cross-validated statistics, on simulated cohorts.

The slow tests print the tables of docs/validation.md.
"""

import numpy as np
import pytest

from molpath_platform.methods.base import EncodedTiles
from molpath_platform.methods.registry import METHODS
from molpath_platform_tests.helpers.rates import (
    COVERAGE_RANGE,
    MAX_FALSE_POSITIVES,
    assert_compatible,
)
from molpath_platform_tests.validation.cohorts import SCENARIOS, build_examples, simulate_cohort
from molpath_platform_tests.validation.cross_validation import (
    METHOD_OPTIONS,
    cross_validate,
    score_tiles,
)
from molpath_platform_tests.validation.summaries import (
    evaluate_runs,
    measure_comparisons,
    measure_coverages,
    measure_false_positives,
    pair_equal_cohorts,
)

NULL_RUN_COUNTS = {"classes, no signal": 1020, "survival, no signal": 1000}
PROBE_RUN_COUNTS = {
    "classes, weak": 200,
    "classes, strong": 300,
    "5% class, weak": 200,
    "5% class, strong": 300,
    "survival, weak": 400,
    "survival, strong": 400,
}
MIL_RUN_COUNT = 200


def simulate_runs(method_name, scenario_name, run_count):
    scenario = SCENARIOS[scenario_name]
    return [cross_validate(scenario, method_name, seed) for seed in range(run_count)]


@pytest.mark.parametrize("scenario_name", ["classes, no signal", "survival, no signal"])
def test_runs_without_signal_are_near_chance(scenario_name):
    run_count = 10
    runs = simulate_runs("linear_probe", scenario_name, run_count)
    frames = evaluate_runs(SCENARIOS[scenario_name], runs)
    for rate in measure_false_positives(frames).values():
        assert_compatible(rate, run_count, 0, MAX_FALSE_POSITIVES)
    rows = frames["auc" if "auc" in frames else "c_index"]
    assert rows["value"].mean() == pytest.approx(0.5, abs=0.06)
    assert ((rows["p"] < 0.05) == ((rows["ci_low"] > 0.5) | (rows["ci_high"] < 0.5))).all()


@pytest.mark.parametrize("scenario_name", ["5% class, strong", "survival, strong"])
def test_planted_signal_is_found_and_covered(scenario_name):
    run_count = 4
    runs = simulate_runs("linear_probe", scenario_name, run_count)
    frames = evaluate_runs(SCENARIOS[scenario_name], runs)
    assert frames["auc" if "auc" in frames else "c_index"]["p"].max() < 0.01
    for coverage, _ in measure_coverages(frames).values():
        assert_compatible(coverage, run_count, *COVERAGE_RANGE)


@pytest.mark.parametrize("method_name", METHOD_OPTIONS)
def test_batched_scores_equal_the_methods_predictions(method_name):
    scenario = SCENARIOS["classes, strong"]
    model = cross_validate(scenario, method_name, seed=0, folds=2).models[0]
    method = METHODS[method_name]
    options = method.Options(**METHOD_OPTIONS[method_name])
    cohort = simulate_cohort(scenario, seed=1)
    expected = [
        method.predict(model.method, example.patient, [EncodedTiles(tiles)], options).patient
        for example, tiles in zip(build_examples(scenario, cohort), cohort.tiles[:5], strict=False)
    ]
    actual = score_tiles(method, options, model, cohort.tiles[:5])
    np.testing.assert_allclose(actual, model.calibrate_outputs(np.array(expected)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("scenario_name", NULL_RUN_COUNTS)
@pytest.mark.parametrize("method_name", METHOD_OPTIONS)
def test_false_positives_against_chance(method_name, scenario_name):
    runs = simulate_runs(method_name, scenario_name, NULL_RUN_COUNTS[scenario_name])
    rates = measure_false_positives(evaluate_runs(SCENARIOS[scenario_name], runs))
    print(f"\n{method_name}, {scenario_name}, {len(runs)} runs: {rates}")
    assert max(rates.values()) <= MAX_FALSE_POSITIVES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method_name", "opponent"),
    [
        ("linear_probe", "other features"),
        ("linear_probe", "other patients"),
        ("attention_mil", "other features"),
        ("attention_mil", "other patients"),
        ("attention_mil", "linear_probe"),
    ],
)
def test_false_positives_between_curves(method_name, opponent):
    def simulate_null_runs(name):
        return simulate_runs(name, "classes, no signal", NULL_RUN_COUNTS["classes, no signal"])

    runs = simulate_null_runs(method_name)
    if opponent in METHODS:
        run_pairs = list(zip(runs, simulate_null_runs(opponent), strict=True))
    else:
        run_pairs = pair_equal_cohorts(runs)
    rates = measure_comparisons(run_pairs, is_paired=opponent != "other patients")
    print(f"\n{method_name} against {opponent}, {len(run_pairs)} pairs: {rates}")
    assert max(rates.values()) <= MAX_FALSE_POSITIVES


@pytest.mark.slow
@pytest.mark.parametrize("scenario_name", PROBE_RUN_COUNTS)
@pytest.mark.parametrize("method_name", METHOD_OPTIONS)
def test_coverage(method_name, scenario_name):
    run_count = PROBE_RUN_COUNTS[scenario_name] if method_name == "linear_probe" else MIL_RUN_COUNT
    runs = simulate_runs(method_name, scenario_name, run_count)
    frames = evaluate_runs(SCENARIOS[scenario_name], runs)
    for metric, coverages in measure_coverages(frames).items():
        truth = frames[metric]["truth"].mean()
        print(f"\n{method_name}, {scenario_name}, {metric} {truth:.3f}: {coverages}")
        for coverage in coverages:
            assert_compatible(coverage, len(runs), *COVERAGE_RANGE)
