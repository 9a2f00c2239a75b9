"""The report's section on a target's metrics in subgroups of patients."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import polars as pl

from molpath_platform.assets.studies.covariate_steps import SUBGROUPS
from molpath_platform.assets.studies.report.results import TargetResults
from molpath_platform.reports.content import Finding, ReportFigure, ReportTable, Section
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.figures.forest_plot import ForestRow, draw_forest_plot
from molpath_platform.reports.figures.plotting import get_colour
from molpath_platform.reports.formatting import (
    METRIC_TITLES,
    SIGNIFICANCE_LEVEL,
    format_estimate,
    format_test,
)
from molpath_platform.reports.tables import build_table
from molpath_platform.studies.subgroups import MIN_LEVEL_SIZE, MIN_MACRO_CLASS_SIZE

_MAX_PLOTTED_LEVELS = 12
_UNTESTED_COLOUR = get_colour(7)


def build_subgroup_sections(results: TargetResults) -> Iterator[Section]:
    """Yield the section on the subgroups of the target of `results`, if it has any."""
    all_rows = results.read_table(SUBGROUPS, "subgroup_metrics")
    if all_rows.is_empty():
        return
    section = Section(
        f"Subgroups: {results.title}",
        "The main model's results in each subgroup. Judge a difference by the test of "
        "heterogeneity, not by whether a level's interval includes chance: a small level has a "
        "wide interval, and among many levels some are extreme by chance.",
        methods=_describe_methods(results, all_rows),
    )
    figures = {}
    for evaluation_set in results.evaluation_sets:
        rows = all_rows.filter(evaluation_set.row_filter)
        if rows.is_empty():
            continue
        tests = _select_tests(results, rows)
        section.tables += [
            _build_test_table(tests, evaluation_set),
            _build_level_table(results, rows, evaluation_set),
        ]
        main_rows = rows.filter(metric=rows["metric"][0])
        if not results.study.is_screen and main_rows["value"].count():
            figure_name = results.format_figure_name("subgroups", evaluation_set)
            figures[figure_name] = _build_figure(results, main_rows, evaluation_set)
        differing = tests.filter(pl.col("q") < SIGNIFICANCE_LEVEL, metric=rows["metric"][0])
        if not differing.is_empty() and not section.findings:
            section.findings.append(_describe_difference(results, differing, evaluation_set))
    section.figures = figures
    yield section


def _get_metric_title(metric: str) -> str:
    return METRIC_TITLES.get(metric, metric.capitalize())


def _select_tests(results: TargetResults, rows: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each test of heterogeneity in `rows`."""
    tests = (
        rows.drop_nulls("p_heterogeneity")
        .group_by("subgroup", "metric", maintain_order=True)
        .agg(
            level_count=pl.col("is_tested").sum(),
            p=pl.col("p_heterogeneity").first(),
            q=pl.col("q_heterogeneity").first(),
        )
    )
    titles = list(map(results.display.get_name, tests["subgroup"]))
    return tests.with_columns(title=pl.Series(titles, dtype=pl.String))


def _build_test_table(tests: pl.DataFrame, evaluation_set: EvaluationSet) -> ReportTable:
    return build_table(
        f"Tests of heterogeneity: {evaluation_set.title}",
        tests,
        {
            "Subgroup": "title",
            "Metric": lambda row: _get_metric_title(row["metric"]),
            "Levels tested": "level_count",
            "p": "p",
            "q": "q",
        },
        note="q is adjusted across the study's subgroups and targets, within each metric.",
    )


def _build_level_table(
    results: TargetResults, rows: pl.DataFrame, evaluation_set: EvaluationSet
) -> ReportTable:
    metrics = rows["metric"].unique(maintain_order=True).to_list()
    table_rows = []
    for (subgroup, level), level_rows in rows.group_by("subgroup", "level", maintain_order=True):
        metric_rows = level_rows.to_dicts()
        table_rows.append(
            [
                results.display.get_name(subgroup),
                results.display.get_name(level, subgroup),
                metric_rows[0]["n"],
                *map(format_estimate, metric_rows),
                metric_rows[0]["reason"],
            ]
        )
    note = f"Each value has its 95% interval. The note is on the {_get_metric_title(metrics[0])}."
    for name in rows["class"].drop_nulls().unique():
        note += f" The positive class is {results.display.get_name(name, results.target.name)}."
    return ReportTable(
        f"Levels: {evaluation_set.title}",
        ["Subgroup", "Level", "n", *map(_get_metric_title, metrics), "Note"],
        table_rows,
        note=note,
        data=rows,
    )


def _build_figure(
    results: TargetResults, rows: pl.DataFrame, evaluation_set: EvaluationSet
) -> ReportFigure:
    """Build the forest plot of the `rows` of the main metric."""
    metric = rows["metric"][0]
    overall = results.read_metrics().filter(
        evaluation_set.row_filter,
        pl.col("fold").is_null(),
        pl.col("class").is_null(),
        level="patient",
        metric=metric,
    )
    forest_rows = [
        _build_forest_row("All patients", row, get_colour(6)) for row in overall.to_dicts()
    ]
    for (subgroup,), levels in rows.group_by("subgroup", maintain_order=True):
        p = levels["p_heterogeneity"][0]
        text = "not tested" if p is None else format_test(p)
        forest_rows.append(
            ForestRow(results.display.get_name(subgroup), text=text, is_heading=True)
        )
        plotted = levels.drop_nulls("value").sort("n", descending=True, maintain_order=True)
        plotted = plotted.head(_MAX_PLOTTED_LEVELS).sort("level_index")
        for row in plotted.iter_rows(named=True):
            label = f"{results.display.get_name(row['level'], subgroup)} (n = {row['n']:,})"
            colour = get_colour(0) if row["is_tested"] else _UNTESTED_COLOUR
            forest_rows.append(_build_forest_row(label, row, colour))
        if omitted_count := len(levels) - len(plotted):
            forest_rows.append(ForestRow(f"{omitted_count:,} more in the table"))
    reference = overall["value"][0] if len(overall) else None
    return ReportFigure(
        f"Subgroups: {results.title}",
        partial(draw_forest_plot, forest_rows, _get_metric_title(metric), reference),
        rows,
        subtitle=evaluation_set.title,
        caption="Each level with its 95% interval. The dashed line is the value in all patients, "
        "and p tests whether the levels differ. Grey levels are not in the test.",
    )


def _build_forest_row(label: str, row: Mapping[str, Any], colour: str) -> ForestRow:
    return ForestRow(
        label, row["value"], row["ci_low"], row["ci_high"], format_estimate(row), colour
    )


def _describe_difference(
    results: TargetResults, tests: pl.DataFrame, evaluation_set: EvaluationSet
) -> Finding:
    subgroups = ", ".join(
        f"{row['title']} ({format_test(row['q'], 'q')})" for row in tests.iter_rows(named=True)
    )
    metric_title = _get_metric_title(tests["metric"][0])
    text = (
        f"The {metric_title} for {results.title} differs by {subgroups} in {evaluation_set.title}."
    )
    return Finding("Subgroups", "warning", text)


def _describe_methods(results: TargetResults, rows: pl.DataFrame) -> str:
    subgroups = ", ".join(
        map(results.display.get_name, rows["subgroup"].unique(maintain_order=True))
    )
    text = (
        f"Patient-level metrics were computed in each level of {subgroups} with at least "
        f"{MIN_LEVEL_SIZE} patients."
    )
    if not rows["p_heterogeneity"].count():
        return text
    min_class_size = MIN_LEVEL_SIZE if len(results.classes) == 2 else MIN_MACRO_CLASS_SIZE
    tests = {
        "classes": "Cochran's Q for the AUC, in levels with at least "
        f"{min_class_size} patients of each class, and by a permutation test for proportions",
        "survival": f"Cochran's Q, in levels with at least {MIN_LEVEL_SIZE} events",
        "number": "Cochran's Q on Fisher's scale for Pearson's r, and by a permutation test for "
        "the mean absolute error",
    }
    return (
        f"{text} Heterogeneity was tested by {tests[results.target.kind]}, with Benjamini-Hochberg "
        "adjustment across subgroups and targets. Patients without a value were not tested."
    )
