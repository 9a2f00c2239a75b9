"""Compute the tables of one survival analysis."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy import stats

from molpath_platform.analyses.cox_models import References, compute_cox_rows, fit_model
from molpath_platform.analyses.multiple_testing import set_q_values
from molpath_platform.analyses.survival_data import SurvivalData
from molpath_platform.analyses.time_auc import compute_time_auc_rows, compute_time_roc_rows
from molpath_platform.cohorts.patients import convert_to_text
from molpath_platform.config.analyses import Analysis
from molpath_platform.config.cohorts import DAYS_PER_UNIT
from molpath_platform.errors import ConfigError, StudyError
from molpath_platform.stats import cox, survival
from molpath_platform.stats.levels import sort_levels
from molpath_platform.stats.screens import run_cox_screen
from molpath_platform.warehouse.schema import Row

type RowsByTable = dict[str, list[Row]]

_MAX_NUMERIC_GROUPS = 5
_MAX_GROUPS = 50
_BIOMARKER_CURVE_COUNT = 3


def run_survival_analysis(
    data: SurvivalData,
    analysis: Analysis,
    references: References,
    days_per_unit: float | None,
    seed: int,
) -> tuple[list[str], RowsByTable]:
    """Compute Kaplan-Meier curves, the log-rank test, Cox models and time-dependent AUCs.

    Args:
        data: The patients' outcomes and covariates.
        analysis: The analysis's config.
        references: The reference levels of the Cox models.
        days_per_unit: The number of days in one unit of `data.time`, or None if it is unknown.
        seed: The random seed of the AUC's resamples.

    Returns:
        Each patient's group name, and the rows by table name. The rows have no `q` yet.
    """
    groups, tables = _compare_curves(data, analysis, days_per_unit)
    full_model = fit_model(data, references)
    tables["cox_terms"] = compute_cox_rows(data, full_model, references, stepwise=analysis.stepwise)
    units_per_year = DAYS_PER_UNIT["years"] / (days_per_unit or 1)
    horizons = {years: years * units_per_year for years in analysis.horizons_years}
    tables["time_auc"] = compute_time_auc_rows(data, full_model, horizons, seed=seed)
    curve_rows = compute_time_roc_rows(data, full_model, horizons, tables["time_auc"])
    tables["time_roc_curves"] = list(curve_rows)
    return groups.tolist(), tables


def screen_biomarkers(
    analysis_name: str,
    data: SurvivalData,
    biomarkers: np.ndarray,
    analysis: Analysis,
    days_per_unit: float | None,
) -> Iterator[tuple[str, RowsByTable]]:
    """Fit a Cox model to each biomarker, and high and low curves to the three most variable.

    The three are selected by variance, not by p-value, so their tests have no selection bias.

    Args:
        analysis_name: The value of the `analysis` column.
        data: The patients' outcomes and strata.
        biomarkers: (patients, biomarkers).
        analysis: The analysis's config.
        days_per_unit: The number of days in one unit of `data.time`, or None if it is unknown.

    Yields:
        An analysis name, and its rows by table name. Nothing, if there are too few events.
    """
    if data.event.sum() < cox.MIN_EVENTS:
        return
    variance_order = np.argsort(-biomarkers.var(axis=0), kind="stable")
    screen = run_cox_screen(data.time, data.event, biomarkers, data.stratum_indices)
    rows = screen.to_rows("hazard_ratio")
    ranked_rows = [
        rows[index] | {"variation_rank": rank} for rank, index in enumerate(variance_order, 1)
    ]
    yield analysis_name, {"biomarker_survival": ranked_rows}
    tables_by_title = {}
    for index in variance_order[:_BIOMARKER_CURVE_COUNT]:
        name = f"biomarker_{index + 1}"
        covariates = {name: pl.Series(biomarkers[:, index])}
        marker_data = SurvivalData(data.time, data.event, covariates, data.strata, data.sites)
        _, tables = _compare_curves(marker_data, analysis, days_per_unit)
        tables["logrank_tests"][0]["is_exploratory"] = False
        tables_by_title[f"{analysis_name}[{name}]"] = tables
    set_q_values(tables["logrank_tests"][0] for tables in tables_by_title.values())
    yield from tables_by_title.items()


def set_family_q_values(tables: RowsByTable, analysis_name: str) -> None:
    """Set `q` for the tests of all patients, and separately for those of all subgroups together.

    Args:
        tables: The rows to modify. Those that have a `q` already are another family.
        analysis_name: The `analysis` value of the rows for all patients.
    """
    for table_name, main_columns, subgroup_columns in (
        ("logrank_tests", (), ()),
        ("cox_terms", ("model",), ("model", "covariate")),
        ("time_auc", ("horizon_years",), ("horizon_years",)),
    ):
        rows = [row for row in tables[table_name] if "q" not in row]
        set_q_values((row for row in rows if row["analysis"] == analysis_name), *main_columns)
        set_q_values((row for row in rows if row["analysis"] != analysis_name), *subgroup_columns)


def is_continuous(by_column: pl.Series) -> bool:
    """Return whether `by_column` is cut in two, rather than having a group for each value."""
    return by_column.dtype.is_numeric() and by_column.n_unique() > _MAX_NUMERIC_GROUPS


def check_columns(data: SurvivalData) -> None:
    """Raise ConfigError if `by` or a numeric stratum of `data` has too many values."""
    by_column = data.covariates[data.by_name]
    if not is_continuous(by_column) and by_column.n_unique() > _MAX_GROUPS:
        raise ConfigError(f"`by: {data.by_name}` has {by_column.n_unique()} values. `recode` them.")
    for name, values in data.strata.items():
        if values.dtype.is_numeric() and values.n_unique() > max(
            len(values) / 2, _MAX_NUMERIC_GROUPS
        ):
            raise ConfigError(
                f"`strata: {name}` has {values.n_unique():,} values in {len(values):,} patients, "
                "so most would have nobody to be compared with. List it in `adjust` instead."
            )


def compare_groups(data: SurvivalData, analysis: Analysis) -> tuple[np.ndarray, Row]:
    """Group the patients by `by`, and run the log-rank test.

    Args:
        data: The patients' outcomes, covariates and strata.
        analysis: The analysis's config, for `cut`.

    Returns:
        Each patient's group name, and the row of `logrank_tests`.
    """
    by_column = data.covariates[data.by_name]
    values = by_column.to_numpy()
    strata = data.stratum_indices
    inflation = data.compute_inflation(data.by_name)
    row: Row = {"strata": list(data.strata) or None}
    # The patients stay in one group if no cut-point is found.
    groups = np.full(len(values), "all", object)
    try:
        if not is_continuous(by_column):
            groups = np.array(convert_to_text(by_column), object)
        elif analysis.cut == "optimal":
            cutpoint, result = survival.find_optimal_cutpoint(data.time, data.event, values, strata)
            z = result.statistic / np.sqrt(inflation)
            row |= {"cutpoint": cutpoint, "chi2": z**2, "df": 1}
            row["p"] = survival.compute_cutpoint_p_value(z)
        else:
            row["cutpoint"] = float(np.median(values))
        if "cutpoint" in row:
            groups = np.where(values > row["cutpoint"], "high", "low").astype(object)
        if "p" not in row:
            result, df = survival.run_log_rank_test(data.time, data.event, groups, strata)
            chi2 = result.statistic / inflation
            row |= {"chi2": chi2, "df": df, "p": float(stats.chi2.sf(chi2, df))}
    except StudyError as error:
        return groups, row | {"reason": str(error)}
    return groups, row | {"variance_inflation": inflation}


def _compare_curves(
    data: SurvivalData, analysis: Analysis, days_per_unit: float | None
) -> tuple[np.ndarray, RowsByTable]:
    """Return each patient's group name, and the rows of the log-rank test and the curves."""
    groups, log_rank_row = compare_groups(data, analysis)
    if site_data := data.select_covariates([data.by_name]).stratify_by_site():
        log_rank_row["site_stratified_p"] = compare_groups(site_data, analysis)[1].get("p")
    time_unit = next((name for name, days in DAYS_PER_UNIT.items() if days == days_per_unit), None)
    group_rows = []
    curve_rows = []
    for name in sort_levels(groups):
        is_in_group = groups == name
        curve = survival.fit_kaplan_meier(data.time[is_in_group], data.event[is_in_group])
        median, ci_low, ci_high = curve.compute_median()
        group_rows.append(
            {
                "group_name": name,
                "n": int(is_in_group.sum()),
                "events": int(data.event[is_in_group].sum()),
                "median": median,
                "ci_low": ci_low,
                "ci_high": ci_high,
                "time_unit": time_unit,
            }
        )
        curve_rows += [{"group_name": name} | row for row in pl.DataFrame(vars(curve)).to_dicts()]
    return groups, {
        "logrank_tests": [log_rank_row],
        "survival_groups": group_rows,
        "survival_curves": curve_rows,
    }
