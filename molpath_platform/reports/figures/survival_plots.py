"""Kaplan-Meier curves, forest plots of hazard ratios, and time-dependent ROC curves."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from molpath_platform.config.analyses import Analysis
from molpath_platform.reports.analysis_labels import AnalysisLabels, TimeScale, format_endpoint
from molpath_platform.reports.content import ReportFigure
from molpath_platform.reports.figures.forest_plot import ForestRow, draw_forest_plot
from molpath_platform.reports.figures.kaplan_meier import draw_kaplan_meier, select_time_ticks
from molpath_platform.reports.figures.plotting import get_colour
from molpath_platform.reports.figures.roc_plots import RocCurve, build_roc_figure
from molpath_platform.reports.formatting import format_estimate, format_test, select_decimal_count
from molpath_platform.stats.mean_roc import FALSE_POSITIVE_RATES

type _Tables = Mapping[str, pl.DataFrame]

COX_MODEL_TITLES = {
    "univariate": "Each covariate alone",
    "site_stratified": "Alone, within sites",
    "adjusted": "Adjusted",
    "adjusted_site_stratified": "Adjusted, within sites",
    "stepwise": "After stepwise selection",
}
_MAX_SUBGROUP_FIGURE_COUNT = 12
_MAX_BIOMARKER_COUNT = 30


def build_survival_figures(
    tables: _Tables, labels: AnalysisLabels, analysis: Analysis
) -> dict[str, ReportFigure]:
    """Build the figures of a survival analysis and of its subgroups and biomarkers.

    Args:
        tables: The analysis's tables by name.
        labels: Its display names.
        analysis: Its configuration.

    Returns:
        The figures by name. A figure without data is omitted.
    """
    name = labels.name
    groups = tables["survival_groups"].filter(analysis=name)
    if groups.is_empty():
        return {}
    endpoint = format_endpoint(analysis, labels.display)
    scale = labels.select_time_scale(analysis, tables)
    subtitle = _format_subtitle(labels, name, groups)
    if analysis.strata:
        subtitle += f", stratified by {', '.join(map(labels.format_variable, analysis.strata))}"
    figures = {"Kaplan-Meier": _build_kaplan_meier(tables, labels, name, endpoint, scale)}
    for figure_name, data, rows in _iter_forests(tables, labels):
        if data["hazard_ratio"].count():
            draw = partial(draw_forest_plot, rows, "Hazard ratio (95% CI)", 1, is_log=True)
            is_preview = figure_name == "Hazard ratios"
            title = f"{figure_name}: {endpoint}"
            figures[figure_name] = ReportFigure(
                title, draw, data, subtitle=subtitle, is_preview=is_preview
            )
    figures |= _build_time_roc_figures(tables, labels, analysis, subtitle)
    # Names with "][" are biomarkers within a subgroup.
    derived_names = [
        derived_name
        for derived_name in tables["logrank_tests"]["analysis"]
        if derived_name != name and "][" not in derived_name
    ]
    for derived_name in derived_names[:_MAX_SUBGROUP_FIGURE_COUNT]:
        figure = _build_kaplan_meier(tables, labels, derived_name, endpoint, scale)
        figures[f"Kaplan-Meier {derived_name.removeprefix(name)[1:-1]}"] = figure
    return figures


def format_log_rank_test(test: Mapping[str, Any]) -> str:
    """Format a row of `logrank_tests`."""
    if test["p"] is None:
        return "No log-rank test"
    test_name = "Stratified log-rank" if test["strata"] else "Log-rank"
    text = f"{test_name} {format_test(test['p'])}"
    if test["analysis"].endswith("]") and test["q"] is not None:
        text += f", {format_test(test['q'], 'q')}"
    elif test["site_stratified_p"] is not None:
        text += f"; within sites, {format_test(test['site_stratified_p'])}"
    return f"Exploratory: {text}" if test["is_exploratory"] else text


def format_time_auc_model(model_name: str, labels: AnalysisLabels, analysis: Analysis) -> str:
    """Format a value of the `model` column of `time_auc`."""
    return {
        "by": labels.by_title,
        "clinical": " + ".join(map(labels.format_variable, analysis.adjust)),
        "combined": "combined",
        "gain": f"gain from {labels.by_title}",
    }[model_name]


def is_biomarker_analysis(analysis_name: str) -> bool:
    """Return whether a value of the `analysis` column is the split of patients by a biomarker."""
    last_part = analysis_name.rpartition("[")[2]
    return (
        analysis_name.endswith("]") and last_part.startswith("biomarker_") and "=" not in last_part
    )


def _format_subtitle(labels: AnalysisLabels, name: str, groups: pl.DataFrame) -> str:
    counts = f"n = {groups['n'].sum():,}, {groups['events'].sum():,} events"
    return f"{labels.format_population(name)} ({counts})"


def _build_kaplan_meier(
    tables: _Tables, labels: AnalysisLabels, name: str, endpoint: str, scale: TimeScale
) -> ReportFigure:
    groups = tables["survival_groups"].filter(analysis=name)
    test = tables["logrank_tests"].filter(analysis=name).row(0, named=True)
    is_biomarker = is_biomarker_analysis(name)
    group_titles = {
        group_name: group_name if is_biomarker else labels.format_group(group_name)
        for group_name in groups["group_name"]
    }
    all_curves = tables["survival_curves"].with_columns(pl.col("time") * scale.factor)
    ticks, max_time = select_time_ticks(all_curves.filter(analysis=labels.name), labels.display)
    curves = all_curves.filter(analysis=name).drop("analysis")
    is_cut = (curves["time"] > max_time).any()
    by_title = labels.format_subgroup(name) if is_biomarker else labels.by_title
    population_name = labels.name if is_biomarker else name
    # A subgroup that lacks a group keeps the colours of the main figure.
    palette = [*tables["survival_groups"].filter(analysis=labels.name)["group_name"], *group_titles]
    if set(group_titles) <= {"low", "high"}:
        palette = ["low", "high"]
    colours = {key: get_colour(palette.index(key)) for key in group_titles}
    return ReportFigure(
        f"Kaplan-Meier: {endpoint} by {by_title}",
        partial(draw_kaplan_meier, curves, group_titles, colours, ticks, max_time, scale.unit),
        curves.with_columns(time_unit=pl.lit(scale.unit)),
        subtitle=(
            f"{_format_subtitle(labels, population_name, groups)}. {format_log_rank_test(test)}"
        ),
        caption="Bands are 95% intervals, and ticks mark censoring."
        + (
            " The axis ends before the longest follow-up; the tests use all of it."
            if is_cut
            else ""
        ),
        is_preview=name == labels.name,
    )


def _iter_forests(
    tables: _Tables, labels: AnalysisLabels
) -> Iterator[tuple[str, pl.DataFrame, list[ForestRow]]]:
    """Yield the name, the source data and the rows of each forest plot."""
    terms = tables["cox_terms"].filter(analysis=labels.name)
    blocks = [(title, terms.filter(model=model)) for model, title in COX_MODEL_TITLES.items()]
    yield "Hazard ratios", terms, _build_term_rows(blocks, labels)
    terms = tables["cox_terms"].filter(
        pl.col("analysis") != labels.name, model="univariate", covariate=labels.analysis.by
    )
    blocks = [
        (labels.format_subgroup(rows["analysis"][0]), rows)
        for rows in terms.partition_by("analysis")
    ]
    yield "Hazard ratios in subgroups", terms, _build_term_rows(blocks, labels)
    biomarkers = (
        tables["biomarker_survival"].filter(analysis=labels.name).head(_MAX_BIOMARKER_COUNT)
    )
    rows = [
        _build_forest_row(
            f"Biomarker {row['biomarker']}, per SD", row, 0, select_decimal_count(biomarkers)
        )
        for row in biomarkers.iter_rows(named=True)
    ]
    yield "Leading biomarkers", biomarkers, rows


def _build_term_rows(
    blocks: Sequence[tuple[str, pl.DataFrame]], labels: AnalysisLabels
) -> list[ForestRow]:
    rows = []
    decimal_count = max((select_decimal_count(terms) for _, terms in blocks), default=2)
    for block_index, (heading, terms) in enumerate(block for block in blocks if len(block[1])):
        rows.append(ForestRow(heading, is_heading=True))
        for term in terms.iter_rows(named=True):
            rows.append(
                _build_forest_row(labels.format_term(term), term, block_index, decimal_count)
            )
    return rows


def _build_forest_row(
    label: str, row: Mapping[str, Any], colour_index: int, decimal_count: int
) -> ForestRow:
    placeholder = "not selected" if row.get("model") == "stepwise" else "not estimated"
    text = format_estimate(row, "hazard_ratio", decimal_count) or placeholder
    interval = (row["hazard_ratio"], row["ci_low"], row["ci_high"])
    return ForestRow(label, *interval, text, get_colour(colour_index))


def _build_time_roc_figures(
    tables: _Tables, labels: AnalysisLabels, analysis: Analysis, subtitle: str
) -> dict[str, ReportFigure]:
    aucs = tables["time_auc"].filter(analysis=labels.name)
    rows = aucs.join(
        tables["time_roc_curves"], on=("analysis", "horizon_years", "model"), maintain_order="left"
    )
    figures = {}
    for (years,), models in rows.group_by("horizon_years", maintain_order=True):
        curves = [
            RocCurve(
                format_time_auc_model(row["model"], labels, analysis),
                np.r_[0, FALSE_POSITIVE_RATES],
                np.r_[0, row["sensitivities"]],
                format_estimate(row, "auc"),
                get_colour(index),
            )
            for index, row in enumerate(models.iter_rows(named=True))
        ]
        caption = "The AUCs of Cox models are corrected for optimism, and their curves are not."
        for gain in aucs.filter(horizon_years=years, model="gain").drop_nulls("p").to_dicts():
            caption += (
                f" Adding {labels.by_title} changes the AUC by {format_estimate(gain, 'auc', 3)}, "
                f"likelihood-ratio {format_test(gain['p'])}."
            )
        title = f"ROC at year {years:g}: {format_endpoint(analysis, labels.display)}"
        figures[f"ROC at year {years:g}"] = build_roc_figure(title, subtitle, curves, caption)
    return figures
