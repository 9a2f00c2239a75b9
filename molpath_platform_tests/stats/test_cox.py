"""Cox models against R and lifelines, and their handling of terms that cannot be estimated."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter

from molpath_platform.errors import StudyError
from molpath_platform.stats.cox import fit_cox
from molpath_platform.stats.cox_selection import select_stepwise
from molpath_platform.stats.levels import select_cox_reference
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform_tests.stats.r_reference import (
    approx_reference,
    get_floats,
    get_time_and_event,
    load_case,
)

TIME = np.arange(1.0, 41)
EVENT = np.arange(40) % 4 != 3


def build_cox_inputs(frame, names, parameters):
    frame = frame.drop_nulls(["time", "event", *names])
    columns = {
        name: get_floats(frame, name) if frame[name].dtype.is_numeric() else frame[name].to_numpy()
        for name in names
    }
    return *get_time_and_event(frame), columns, parameters["reference_levels"] or {}


def assert_fit_matches(fit, expected):
    terms = {term.name.replace("=", ""): term for term in fit.terms}
    assert terms.keys() == {row["term"] for row in expected["coefficients"]}
    for row in expected["coefficients"]:
        term = terms[row["term"]]
        actual = [term.coefficient, term.se, *term.compute_summary().values()]
        expected_values = [row[key] for key in ("coef", "se", "hr", "lower", "upper", "p")]
        assert actual == approx_reference(expected_values)
    assert [fit.log_likelihood, fit.aic] == approx_reference([expected["loglik"], expected["aic"]])
    assert fit.concordance == approx_reference(expected["concordance"])


def test_univariate_cox_matches_r():
    frame, parameters, expected = load_case("cox_uni_brca")
    for name in parameters["covariates"]:
        assert_fit_matches(fit_cox(*build_cox_inputs(frame, [name], parameters)), expected[name])


@pytest.mark.parametrize("name", ["cox_multi_brca", "cox_multi_lung"])
def test_adjusted_cox_and_proportional_hazards_match_r(name):
    frame, parameters, expected = load_case(name)
    fit = fit_cox(*build_cox_inputs(frame, parameters["covariates"], parameters))
    assert_fit_matches(fit, expected)
    for row in expected["zph"]:
        result, df = fit.proportionality[None if row["term"] == "GLOBAL" else row["term"]]
        expected_test = [row["chisq"], row["df"], row["p"]]
        assert [result.statistic, df, result.p] == approx_reference(expected_test)


@pytest.mark.parametrize("name", ["cox_step_brca", "cox_step_lung"])
def test_stepwise_selection_matches_r(name):
    frame, parameters, expected = load_case(name)
    time, event, columns, references = build_cox_inputs(frame, parameters["candidates"], parameters)
    selected = select_stepwise(time, event, columns, references)
    assert set(selected) == set(expected["selected"])
    fit = fit_cox(time, event, {key: columns[key] for key in selected}, references)
    assert_fit_matches(fit, expected["final"])


@pytest.mark.parametrize(
    "values",
    [-TIME, np.where(TIME > 20, "late", "early").astype(object)],
    ids=["numeric", "categorical"],
)
def test_monotone_likelihood_raises_convergence_error(values):
    with pytest.raises(StudyError, match="does not converge"):
        fit_cox(TIME, EVENT, {"x": values}, {})


def test_collinear_term_and_level_without_events_have_no_coefficient():
    noise = np.random.default_rng(0).normal(size=40)
    event_stages = np.tile(["I", "II"], 20)
    censored_stages = np.tile(["I"] * 4 + ["X"] * 4, 5)
    stage = np.where(EVENT, event_stages, censored_stages).astype(object)
    fit = fit_cox(TIME, EVENT, {"stage": stage, "x": noise, "doubled": 2 * noise}, {})
    assert [(term.name, term.coefficient is None) for term in fit.terms] == [
        ("stage=II", False),
        ("stage=X", True),
        ("x", False),
        ("doubled", True),
    ]


def simulate_stratified_outcomes(seed):
    """Draw tied times in strata of very different sizes, some of them without an event."""
    rng = np.random.default_rng(seed)
    strata = rng.geometric(0.2, 150) - 1
    x = rng.normal(size=150) + 0.3 * strata
    group = rng.choice(["a", "b", "c"], 150).astype(object)
    time = np.ceil(10 * rng.exponential(np.exp(0.4 * strata - 0.5 * x - 0.5 * (group == "b"))))
    return time, rng.random(150) < 0.6, {"x": x, "group": group}, strata


@pytest.mark.parametrize("seed", range(3))
def test_stratified_cox_matches_lifelines(seed):
    time, event, columns, strata = simulate_stratified_outcomes(seed)
    frame = pd.DataFrame({"time": time, "event": event, "stratum": strata, "x": columns["x"]})
    options = {"strata": "stratum", "fit_options": {"precision": 1e-10, "r_precision": 1e-14}}
    reduced = CoxPHFitter().fit(frame, "time", "event", **options)
    frame = frame.assign(b=columns["group"] == "b", c=columns["group"] == "c")
    expected = CoxPHFitter().fit(frame, "time", "event", **options)

    fit = fit_cox(time, event, columns, {}, strata)
    assert [term.coefficient for term in fit.terms] == approx_reference(list(expected.params_))
    assert [term.se for term in fit.terms] == approx_reference(list(expected.standard_errors_))
    assert fit.log_likelihood == approx_reference(expected.log_likelihood_)
    assert fit.concordance == approx_reference(expected.concordance_index_)
    expected_chi2 = 2 * (expected.log_likelihood_ - reduced.log_likelihood_)
    assert fit.likelihood_ratios["group"] == approx_reference((expected_chi2, 2))


def test_score_residuals_match_their_definition():
    _, event, columns, strata = simulate_stratified_outcomes(0)
    x = columns["x"]
    time = np.random.default_rng(1).exponential(np.exp(-0.5 * x))
    expected = np.zeros(len(x))
    for index in np.flatnonzero(event):
        hazard = np.exp(0.4 * x) * (strata == strata[index]) * (time >= time[index])
        fractions = hazard / hazard.sum()
        expected += (x - fractions @ x) * ((np.arange(len(x)) == index) - fractions)
    risk_sets = RiskSets.from_outcomes(time, event, strata)
    actual = risk_sets.compute_score_residuals(x[:, None], np.array([0.4]))
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-10)


def test_extreme_hazard_in_one_stratum_does_not_affect_the_others():
    time, event, columns, strata = simulate_stratified_outcomes(0)
    expected = fit_cox(time, event, {"x": columns["x"]}, {}, strata)
    x = {"x": np.r_[columns["x"], 200]}
    actual = fit_cox(np.r_[time, 0.1], np.r_[event, True], x, {}, np.r_[strata, 2])
    assert actual.terms[0].coefficient == approx_reference(expected.terms[0].coefficient)


def test_covariate_that_is_constant_within_strata_has_no_coefficient():
    time, event, columns, strata = simulate_stratified_outcomes(0)
    fit = fit_cox(time, event, {"x": columns["x"], "beds": 0.1 * strata + 7}, {}, strata)
    assert [term.coefficient is None for term in fit.terms] == [False, True]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"STAGE X": 20, "Stage I": 20, "Stage II": 60}, "Stage I"),
        ({"B": 20, "a": 20}, "a"),
        ({"Stage 0": 3, "Stage I": 40, "Stage II": 60}, "Stage I"),
        ({"a": 6, "b": 100, "c": 100}, "b"),
        ({"no": 2, "yes": 200}, "no"),
        ({"10": 20, "9": 20}, "9"),
        ({"mutant": 20, "wild_type": 20}, "wild_type"),
        ({"High": 20, "Intermediate": 20, "Low": 20}, "Low"),
        ({"a": 1, "b": 3, "c": 2}, "b"),
    ],
)
def test_default_reference_level(counts, expected):
    values = np.repeat(list(counts), list(counts.values())).astype(object)
    assert select_cox_reference(values, np.ones(len(values), bool)) == expected
