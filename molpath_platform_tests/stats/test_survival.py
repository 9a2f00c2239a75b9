"""Kaplan-Meier, log-rank, cut-points and time-dependent AUC against R."""

import numpy as np
import polars as pl
import pytest
from lifelines.statistics import multivariate_logrank_test
from scipy.stats import hypergeom

from molpath_platform.errors import StudyError
from molpath_platform.stats import survival
from molpath_platform.stats.time_auc import compute_time_auc
from molpath_platform_tests.stats.r_reference import (
    approx_reference,
    get_floats,
    get_time_and_event,
    load_case,
    read_reference_table,
)

R_CURVE_COLUMNS = ("time", "n_risk", "n_event", "n_censor", "surv", "lower", "upper")


@pytest.mark.parametrize("name", ["km_brca_pam50", "km_brca_er", "km_lung_sex"])
def test_kaplan_meier_and_log_rank_match_r(name):
    frame, parameters, expected = load_case(name)
    frame = frame.drop_nulls(["time", "event", parameters["group"]])
    groups = frame[parameters["group"]].cast(str)
    expected_curves = read_reference_table(expected["curve"], infer_schema=False)
    for row in expected["groups"]:
        curve = survival.fit_kaplan_meier(*get_time_and_event(frame.filter(groups == row["group"])))
        expected_median = (row["median"], row["median_lower"], row["median_upper"])
        assert curve.compute_median() == approx_reference(expected_median)
        expected_curve = expected_curves.filter(pl.col("group") == row["group"])
        for actual, column in zip(vars(curve).values(), R_CURVE_COLUMNS, strict=True):
            expected_values = get_floats(expected_curve, column)
            np.testing.assert_allclose(actual, expected_values, rtol=1e-4, err_msg=column)
    result, df = survival.run_log_rank_test(*get_time_and_event(frame), groups.to_numpy())
    expected_test = [expected["logrank"][key] for key in ("chisq", "df", "p")]
    assert [result.statistic, df, result.p] == approx_reference(expected_test)


@pytest.mark.parametrize("name", ["cutpoint_brca", "cutpoint_lung"])
def test_optimal_cutpoint_matches_r(name):
    frame, _, expected = load_case(name)
    for row in expected:
        complete_rows = frame.drop_nulls(["time", "event", row["variable"]])
        values = get_floats(complete_rows, row["variable"])
        cutpoint, result = survival.find_optimal_cutpoint(
            *get_time_and_event(complete_rows), values
        )
        assert [cutpoint, result.statistic] == approx_reference([row["cutpoint"], row["statistic"]])
        assert result.p == approx_reference(min(row["p_lau92"], 1))


@pytest.mark.parametrize("name", ["time_auc_brca", "time_auc_lung"])
def test_time_dependent_auc_matches_r(name):
    frame, parameters, expected = load_case(name)
    frame = frame.drop_nulls(["time", "event", parameters["marker"]])
    risk = get_floats(frame, parameters["marker"])
    for row in expected:
        actual = compute_time_auc(*get_time_and_event(frame), risk, row["time"])
        assert actual == approx_reference(row["auc"])


@pytest.mark.parametrize("seed", range(3))
def test_stratified_log_rank_is_the_mantel_haenszel_test(seed):
    rng = np.random.default_rng(seed)
    strata = rng.geometric(0.3, 120) - 1
    is_exposed = rng.random(120) < 0.2 + 0.1 * strata
    time = np.ceil(5 * rng.exponential(np.exp(-0.3 * strata)))
    event = rng.random(120) < 0.7
    difference = variance = 0
    for stratum, event_time in set(zip(strata[event], time[event], strict=True)):
        is_at_risk = (strata == stratum) & (time >= event_time)
        has_event = is_at_risk & event & (time == event_time)
        if is_at_risk.sum() > 1:
            table = hypergeom(is_at_risk.sum(), is_exposed[is_at_risk].sum(), has_event.sum())
            difference += is_exposed[has_event].sum() - table.mean()
            variance += table.var()
    result, df = survival.run_log_rank_test(time, event, is_exposed, strata)
    assert (result.statistic, df) == pytest.approx((difference**2 / variance, 1))


def test_stratified_log_rank_of_copies_multiplies_the_statistic_of_lifelines():
    rng = np.random.default_rng(0)
    time = np.ceil(10 * rng.exponential(size=60))
    event = rng.random(60) < 0.7
    groups = rng.integers(3, size=60)
    expected = multivariate_logrank_test(time, groups, event).test_statistic
    copies = (np.r_[time, 3 * time], np.tile(event, 2), np.tile(groups, 2), np.repeat([0, 1], 60))
    result, df = survival.run_log_rank_test(*copies)
    assert (result.statistic, df) == pytest.approx((2 * expected, 2))


def test_strata_remove_a_difference_between_strata():
    rng = np.random.default_rng(0)
    strata = rng.integers(4, size=400)
    marker = strata + rng.normal(size=400)
    time = rng.exponential(np.exp(-strata))
    event = np.ones(400, bool)
    assert survival.find_optimal_cutpoint(time, event, marker)[1].p < 1e-6
    assert survival.find_optimal_cutpoint(time, event, marker, strata)[1].p > 0.05
    pairs = (time[:, None] < 0.3) & (time > 0.3) & (strata[:, None] == strata)
    expected_auc = (marker[:, None] > marker)[pairs].mean()
    assert compute_time_auc(time, event, marker, 0.3, strata) == pytest.approx(expected_auc)
    with pytest.raises(StudyError, match="only one group to compare in each stratum"):
        survival.run_log_rank_test(time, event, strata % 2, strata)
