"""Sites, sparse covariates and families of tests, on the rows of one survival analysis."""

import numpy as np
import polars as pl
import pytest

from molpath_platform.analyses.cox_models import References
from molpath_platform.analyses.site_effects import describe_site_effect
from molpath_platform.analyses.survival import check_columns, run_survival_analysis
from molpath_platform.analyses.survival_data import SurvivalData
from molpath_platform.analyses.time_auc import compute_time_auc_rows
from molpath_platform.config.analyses import Analysis
from molpath_platform.errors import ConfigError


def simulate_sites(site_effect, marker_effect, site_count=8, patient_count=400):
    """Return times, events, a marker whose mean differs by site, and the sites."""
    rng = np.random.default_rng(0)
    sites = rng.integers(site_count, size=patient_count)
    site_values = np.linspace(-1.5, 1.5, site_count)[sites]
    marker = site_values + rng.normal(size=patient_count)
    time = rng.exponential(np.exp(-site_effect * site_values - marker_effect * marker))
    event = rng.random(patient_count) < 0.5
    return time, event, pl.Series(marker), pl.Series([f"H{site}" for site in sites])


def run_analysis(data, **settings):
    analysis = Analysis(cohort="c", by=data.by_name, time="t", event="e", **settings)
    return run_survival_analysis(data, analysis, References.resolve(data, {}), 365.25, 0)[1]


def describe_sites(tables):
    return describe_site_effect(tables["cox_terms"], tables["logrank_tests"][0], "marker")


def get_term(tables, model, term="marker"):
    (row,) = (row for row in tables["cox_terms"] if (row["model"], row["term"]) == (model, term))
    return row


@pytest.mark.parametrize(
    ("site_effect", "marker_effect", "expected"),
    [
        (1, 0, "Site explains this result"),
        (3, 0.3, "Site explains much of this result"),
        (0, 0.5, None),
        (0, 0, None),
    ],
)
def test_statement_on_site(site_effect, marker_effect, expected):
    time, event, marker, sites = simulate_sites(site_effect, marker_effect)
    tables = run_analysis(SurvivalData(time, event, {"marker": marker}, sites=sites))
    statement = describe_sites(tables)
    assert (statement and statement.partition(":")[0]) == expected
    stratified = get_term(tables, "site_stratified")
    assert stratified["ci_low"] < np.exp(marker_effect) < stratified["ci_high"]


def test_log_rank_test_that_is_significant_only_across_sites_gets_a_statement():
    assert "cannot be ruled out" in describe_site_effect(
        [], {"p": 0.01, "site_stratified_p": 0.4}, "x"
    )
    assert describe_site_effect([], {"p": 0.01, "site_stratified_p": 0.02}, "x") is None


def test_marker_that_is_constant_within_sites_cannot_be_separated_from_them():
    time, event, _, sites = simulate_sites(1, 0)
    marker = (sites > "H3").replace_strict({True: "yes", False: "no"})
    tables = run_analysis(SurvivalData(time, event, {"marker": marker}, sites=sites))
    assert "cannot be separated from site" in describe_sites(tables)
    assert tables["logrank_tests"][0]["site_stratified_p"] is None


@pytest.mark.parametrize("site_count", [40, 120])
def test_adjusting_for_many_small_sites_equals_stratifying_by_them(site_count):
    time, event, marker, sites = simulate_sites(1, 0.3, site_count)
    adjusted = run_analysis(SurvivalData(time, event, {"marker": marker, "site": sites}, {}, sites))
    stratified = run_analysis(SurvivalData(time, event, {"marker": marker}, {"site": sites}, sites))
    expected = get_term(stratified, "univariate")
    for model in ("adjusted", "site_stratified"):
        row = get_term(adjusted, model)
        assert (row["hazard_ratio"], row["strata"]) == (expected["hazard_ratio"], ["site"])
    assert "stratification" in get_term(adjusted, "adjusted", "site")["reason"]
    assert len(stratified["cox_terms"]) == 1
    assert adjusted["logrank_tests"][0]["site_stratified_p"] == stratified["logrank_tests"][0]["p"]


def test_site_with_infinite_hazard_ratio_becomes_a_stratum():
    time, event, marker, sites = simulate_sites(1, 0.3, 3)
    covariates = {"marker": marker, "site": sites}
    assert get_term(run_analysis(SurvivalData(time, event, covariates)), "adjusted", "site=H1")["p"]
    time[0] = time.min() / 2
    event[0] = True
    sites[0] = "single"
    tables = run_analysis(SurvivalData(time, event, covariates), stepwise=True, horizons_years=1)
    assert get_term(tables, "adjusted")["strata"] == ["site"]
    assert get_term(tables, "stepwise")["p"] < 0.01
    assert all(row["ci_low"] <= row["auc"] <= row["ci_high"] for row in tables["time_auc"])


def test_continuous_stratum_is_refused():
    time, event, marker, sites = simulate_sites(0, 0)
    with pytest.raises(ConfigError, match="`strata: age` has 400 values"):
        check_columns(SurvivalData(time, event, {"site": sites}, {"age": marker}))
    with pytest.raises(ValueError, match="Site is in `strata`"):
        Analysis(cohort="c", by="x", time="t", event="e", adjust="site", strata="Site")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(30))
def test_tiny_cohorts_get_a_result_or_a_reason(seed, monkeypatch):
    monkeypatch.setitem(compute_time_auc_rows.__kwdefaults__, "resamples", 20)
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 25)

    def draw_levels(*levels):
        return pl.Series(rng.choice(np.array(levels, object), count).tolist(), dtype=pl.String)

    marker = pl.Series(rng.normal(size=count).round()) if seed % 2 else draw_levels("a", "b", "c")
    data = SurvivalData(
        rng.integers(6, size=count) / 2,
        rng.random(count) < rng.choice([0.05, 0.5, 1]),
        {"marker": marker, "stage": draw_levels(*("I", "II", None)[seed % 3 :])},
        {"arm": draw_levels("x", "y")} if seed % 4 < 2 else {},
        draw_levels("H0", "H1", "H2", None),
    )
    tables = run_analysis(data, stepwise=True, horizons_years=[1.2, 9], cut="optimal")
    for table_name, column in (("cox_terms", "p"), ("logrank_tests", "p"), ("time_auc", "auc")):
        for row in tables[table_name]:
            assert row.get("reason") or np.isfinite(row[column]), row
