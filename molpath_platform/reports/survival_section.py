"""The text and tables of the section on one survival analysis."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from molpath_platform.config.analyses import Analysis
from molpath_platform.reports.analysis_labels import (
    AnalysisLabels,
    TimeScale,
    describe_variance_inflation,
    format_endpoint,
    format_time_columns,
)
from molpath_platform.reports.content import Finding, ReportTable, Section
from molpath_platform.reports.figures.survival_plots import (
    COX_MODEL_TITLES,
    build_survival_figures,
    format_log_rank_test,
    format_time_auc_model,
)
from molpath_platform.reports.formatting import format_estimate, format_number, select_decimal_count
from molpath_platform.reports.tables import ColumnSource, build_table

type _Tables = Mapping[str, pl.DataFrame]


def describe_survival_analysis(labels: AnalysisLabels, analysis: Analysis) -> str:
    """Return the sentences that name the endpoint, the patients and the groups of `analysis`."""
    display = labels.display
    strata = ", ".join(map(labels.format_variable, analysis.strata))
    text = (
        f"The endpoint is {format_endpoint(analysis, display)}, timed by "
        f"{format_time_columns(analysis, display)}. {labels.describe_groups()}"
    )
    return f"{text} Patients are compared within levels of {strata}." if strata else text


def fill_survival_section(
    section: Section, tables: _Tables, labels: AnalysisLabels, analysis: Analysis
) -> None:
    """Add the tables, figures and methods text of an analysis that has run.

    Args:
        section: The section to modify.
        tables: The analysis's tables by name.
        labels: Its display names.
        analysis: Its configuration.
    """
    groups = tables["survival_groups"].filter(analysis=labels.name)
    if groups.is_empty():
        return
    terms = tables["cox_terms"].filter(analysis=labels.name)
    test = tables["logrank_tests"].filter(analysis=labels.name).row(0, named=True)
    if (cutpoint := test["cutpoint"]) is not None:
        section.text += (
            f" The high group is above {format_number(cutpoint)}, the {analysis.cut} cut-point."
        )
    section.text += describe_variance_inflation(terms)
    section.tables = [
        _build_group_table(groups, labels, labels.select_time_scale(analysis, tables)),
        *_iter_cox_tables(terms, labels),
        _build_time_auc_table(tables["time_auc"].filter(analysis=labels.name), labels, analysis),
        *_iter_subgroup_tables(tables, labels),
    ]
    section.figures = build_survival_figures(tables, labels, analysis)
    section.findings.append(_summarize_analysis(test, section.notices, labels, analysis))
    section.methods = " ".join(_describe_methods(tables, labels, analysis))


def _summarize_analysis(
    test: Mapping[str, Any], notices: Sequence[str], labels: AnalysisLabels, analysis: Analysis
) -> Finding:
    """Return the log-rank `test`, with the verdict of a notice on site, which precedes a colon."""
    verdicts = [
        notice.partition(":")[0] for notice in notices if not notice.startswith("Exploratory")
    ]
    subject = (
        f"Endpoint {format_endpoint(analysis, labels.display)}, by {labels.by_title} in "
        f"{labels.display.get_name(analysis.cohort)}"
    )
    text = ". ".join(
        [
            f"{subject}{' (filtered)' if analysis.where else ''}",
            format_log_rank_test(test),
            *verdicts,
        ]
    )
    return Finding("Survival", "warning" if notices else "info", f"{text}.")


def _build_group_table(
    groups: pl.DataFrame, labels: AnalysisLabels, scale: TimeScale
) -> ReportTable:
    def format_time(time: float | None) -> str:
        return (
            "not reached"
            if time is None
            else format_number(time * scale.factor, 2 if scale.unit == "years" else None)
        )

    def format_median(row: Mapping[str, Any]) -> str:
        if row["median"] is None and row["ci_low"] is None:
            return format_time(None)
        return (
            f"{format_time(row['median'])} ({format_time(row['ci_low'])} to "
            f"{format_time(row['ci_high'])})"
        )

    columns: dict[str, ColumnSource] = {
        "Group": lambda row: labels.format_group(row["group_name"]),
        "Patients": "n",
        "Events": "events",
        f"Median, {scale.unit} (95% CI)": format_median,
    }
    return build_table("Groups", groups, columns)


def _iter_cox_tables(terms: pl.DataFrame, labels: AnalysisLabels) -> Iterator[ReportTable]:
    columns: dict[str, ColumnSource] = {
        "Term, against its reference": labels.format_term,
        "Patients": "n",
        "Events": "events",
        "Hazard ratio (95% CI)": partial(
            format_estimate, column="hazard_ratio", decimal_count=select_decimal_count(terms)
        ),
        "p": "p",
        "q": "q",
        "Proportional hazards p": "ph_p",
        "Note": "reason",
    }
    for model_name, title in COX_MODEL_TITLES.items():
        note = "The selection makes these p-values too small." if model_name == "stepwise" else ""
        yield build_table(
            f"Cox model: {title.lower()}", terms.filter(model=model_name), columns, note
        )


def _build_time_auc_table(
    aucs: pl.DataFrame, labels: AnalysisLabels, analysis: Analysis
) -> ReportTable:
    columns: dict[str, ColumnSource] = {
        "Years": lambda row: f"{row['horizon_years']:g}",
        "Model": lambda row: format_time_auc_model(row["model"], labels, analysis),
        "AUC (95% CI)": lambda row: format_estimate(row, "auc", 3 if row["model"] == "gain" else 2),
        "Likelihood-ratio p": "p",
        "Events": "cases",
        "Still followed": "at_risk",
        "Note": "reason",
    }
    return build_table("Time-dependent AUC", aucs, columns)


def _iter_subgroup_tables(tables: _Tables, labels: AnalysisLabels) -> Iterator[ReportTable]:
    is_derived = pl.col("analysis") != labels.name
    counts = tables["survival_groups"].group_by("analysis").agg(pl.sum("n", "events"))
    tests = (
        tables["logrank_tests"]
        .filter(is_derived)
        .join(counts, on="analysis", how="left", maintain_order="left")
    )
    common_columns: dict[str, ColumnSource] = {
        "Subgroup": lambda row: labels.format_subgroup(row["analysis"]),
        "Patients": "n",
        "Events": "events",
    }
    test_columns: dict[str, ColumnSource] = {"Log-rank p": "p", "q": "q", "Note": "reason"}
    yield build_table("Subgroups and biomarkers", tests, common_columns | test_columns)
    terms = tables["cox_terms"].filter(is_derived, covariate=labels.analysis.by)
    term_columns: dict[str, ColumnSource] = {
        "Term, against its reference": labels.format_term,
        "Hazard ratio (95% CI)": partial(
            format_estimate, column="hazard_ratio", decimal_count=select_decimal_count(terms)
        ),
        "p": "p",
        "q": "q",
        "Note": "reason",
    }
    for model_name, title in (("univariate", "alone"), ("adjusted", "adjusted")):
        rows = terms.filter(model=model_name)
        yield build_table(
            f"Hazard ratios in subgroups, {title}", rows, common_columns | term_columns
        )


def _describe_methods(tables: _Tables, labels: AnalysisLabels, analysis: Analysis) -> Iterator[str]:
    """Yield a sentence for each computation that has a result in `tables`."""
    log_rank = tables["logrank_tests"].filter(analysis=labels.name).row(0, named=True)
    fitted_terms = tables["cox_terms"].filter(analysis=labels.name).drop_nulls("hazard_ratio")
    fitted_models = set(fitted_terms["model"])
    strata = ", ".join(map(labels.format_variable, analysis.strata))
    yield (
        f"In {labels.format_population()}, time to {format_endpoint(analysis, labels.display)} by "
        f"{labels.by_title} was described by Kaplan-Meier curves"
        + ("" if log_rank["p"] is None else " and compared by the log-rank test")
        + (f", stratified by {strata}." if strata else ".")
    )
    if log_rank["cutpoint"] is not None:
        is_optimal = analysis.cut == "optimal"
        yield (
            "The cut-point maximised that test, whose p-value was corrected for the search."
            if is_optimal
            else "Patients were split at the median."
        )
    if fitted_models:
        adjusted = (
            f", alone and adjusted for {', '.join(map(labels.format_variable, analysis.adjust))}"
            if "adjusted" in fitted_models
            else ""
        )
        by_site = ", and again stratified by site" if "site_stratified" in fitted_models else ""
        yield (
            "Hazard ratios came from Cox regression with Efron's method for "
            f"ties{adjusted}{by_site}."
        )
    if "stepwise" in fitted_models:
        yield "A further model had stepwise selection of those covariates by AIC."
    aucs = tables["time_auc"].filter(analysis=labels.name).drop_nulls("auc")
    if len(aucs):
        years = ", ".join(
            f"{value:g}" for value in aucs["horizon_years"].unique(maintain_order=True)
        )
        gain = (
            ", and the gain over the covariates was tested by the likelihood ratio"
            if "gain" in aucs["model"]
            else ""
        )
        yield (
            f"Cumulative/dynamic AUCs at {years} years used inverse probability of censoring "
            f"weights and bootstrap intervals{gain}."
        )
    if analysis.within and (tables["survival_groups"]["analysis"] != labels.name).any():
        subgroups = ", ".join(map(labels.format_variable, analysis.within))
        yield (
            f"This was repeated within each level of {subgroups}, with Benjamini-Hochberg "
            "correction."
        )
    if tables["biomarker_survival"]["hazard_ratio"].count():
        yield "Each biomarker had its own Cox model, with Benjamini-Hochberg correction."
