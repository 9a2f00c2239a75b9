"""The report's sections on what the slides add to a study's covariates."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import polars as pl

from molpath_platform.assets.studies.covariate_steps import ADDED_VALUE
from molpath_platform.assets.studies.report.results import StudyResults, TargetResults
from molpath_platform.reports.content import Finding, ReportFigure, ReportTable, Section
from molpath_platform.reports.figures.forest_plot import ForestRow, draw_forest_plot
from molpath_platform.reports.figures.plotting import get_colour
from molpath_platform.reports.formatting import (
    METRIC_TITLES,
    SIGNIFICANCE_LEVEL,
    format_estimate,
    format_number,
    format_test,
)
from molpath_platform.reports.tables import build_table
from molpath_platform.studies.stacking import CLINICAL, COMBINED, CROSS_FIT_FOLD_COUNT

_TOPIC = "Added value"
_IMAGE = "image"
_MODEL_TITLES = {CLINICAL: "Covariates", _IMAGE: "Slides", COMBINED: "Both"}
_MODEL_COLOURS = {CLINICAL: get_colour(7), _IMAGE: get_colour(0), COMBINED: get_colour(1)}
_MODEL_NAMES = {"classes": "logistic", "number": "linear", "survival": "Cox"}


def build_added_value_sections(results: TargetResults) -> Iterator[Section]:
    """Yield the section on the added value of the target of `results`, if it has one."""
    gains = _read_gains(results)
    if gains.is_empty():
        return
    metric_title = METRIC_TITLES[gains["metric"][0]]
    covariates = ", ".join(map(results.display.get_name, results.study.study.covariates))
    section = Section(
        f"{_TOPIC}: {results.title}",
        f"Do the slides add to {covariates}? The gain is the {metric_title} of a model of both, "
        "less that of a model of the covariates alone, in the same patients.",
        [_build_gain_table(gains, "Patients", metric_title, has_q=False)],
        methods=_describe_methods(results, gains, covariates),
    )
    if gains["is_cross_fitted"].any():
        section.text += (
            " The study lacks the model's training patients, so the models with covariates were "
            "cross-validated within each cohort."
        )
    metrics = _read_variant_metrics(results, gains["metric"][0])
    if len(results.classes) > 2:
        section.tables += _iter_class_tables(results, metrics)
    if not results.study.is_screen:
        section.findings = [_judge_gain(results, gains.row(0, named=True), covariates)]
        if gains["difference"].count():
            section.figures = {"added value": _build_model_figure(results, gains, metrics)}
    yield section


def build_added_value_summary(study: StudyResults) -> Iterator[Section]:
    """Yield one ranking of the gains of all targets, if `study` has too many for a figure each."""
    if not study.study.covariates or not study.is_screen:
        return
    frames = [
        _read_gains(results).head(1).with_columns(title=pl.lit(results.title), set_title="title")
        for results in study.main_targets
        if results.target.members
    ]
    gains = pl.concat(frames).drop_nulls("difference").sort("p", maintain_order=True)
    if gains.is_empty():
        return
    metric_title = " or ".join(dict.fromkeys(METRIC_TITLES[name] for name in gains["metric"]))
    is_positive = (pl.col("q") < SIGNIFICANCE_LEVEL) & (pl.col("difference") > 0)
    positive_count = len(gains.filter(is_positive))
    rows = [
        ForestRow(
            row["title"],
            row["difference"],
            row["ci_low"],
            row["ci_high"],
            f"{_format_gain(row)}, {format_test(row['q'], 'q')}",
        )
        for row in gains.iter_rows(named=True)
    ]
    figure = ReportFigure(
        f"Gain from the slides: {study.display.get_name(study.name)}",
        partial(draw_forest_plot, rows, f"Gain in {metric_title}", 0.0),
        gains,
        subtitle=gains["set_title"][0] if gains["set_title"].n_unique() == 1 else "",
        caption="Each target's gain over the covariates alone, with its 95% interval.",
    )
    text = (
        f"The slides add to the covariates for {positive_count} of {len(gains)} targets, at "
        f"q < {SIGNIFICANCE_LEVEL}."
    )
    yield Section(
        f"{_TOPIC} of all targets",
        text,
        [_build_gain_table(gains, "Target", metric_title, has_q=True)],
        {"added value": figure},
        findings=[Finding(_TOPIC, "pass" if positive_count else "warning", text)],
    )


def _read_gains(results: TargetResults) -> pl.DataFrame:
    """Read the target's rows of `added_value`, in the order of its evaluation sets, with titles."""
    gains = results.read_table(ADDED_VALUE, "added_value")
    frames = [
        gains.filter(evaluation_set.row_filter).with_columns(title=pl.lit(evaluation_set.title))
        for evaluation_set in (results.evaluation_sets if len(gains) else ())
    ]
    return pl.concat(frames or [gains.clear().with_columns(title=pl.lit(""))])


def _read_variant_metrics(results: TargetResults, metric: str) -> pl.DataFrame:
    """Read the patient-level rows of `metric` of the three models, which `variant` names."""
    variants = results.study.read_table(ADDED_VALUE, "metrics").filter(target=results.target.name)
    image = results.read_metrics().with_columns(variant=pl.lit(_IMAGE))
    rows = pl.concat([variants, image]).filter(pl.col("fold").is_null())
    return rows.filter(level="patient", metric=metric)


def _format_gain(row: Mapping[str, Any]) -> str:
    return format_estimate(row, "difference", 3)


def _build_gain_table(
    gains: pl.DataFrame, first_heading: str, metric_title: str, *, has_q: bool
) -> ReportTable:
    def format_value(name: str, row: Mapping[str, Any]) -> str:
        return "" if row[name] is None else format_number(row[name], 3)

    return build_table(
        f"{metric_title} of each model, and the gain",
        gains,
        {
            first_heading: "title",
            **{title: partial(format_value, name) for name, title in _MODEL_TITLES.items()},
            "Gain (95% CI)": _format_gain,
            "p": "p",
            **({"q": "q"} if has_q else {}),
            "Note": "reason",
        },
    )


def _iter_class_tables(results: TargetResults, metrics: pl.DataFrame) -> Iterator[ReportTable]:
    """Yield a table of each class's AUC in the main evaluation set, if all models have one."""
    evaluation_set = results.evaluation_sets[0]
    rows = metrics.filter(evaluation_set.row_filter).drop_nulls("class")
    if rows["variant"].n_unique() < len(_MODEL_TITLES):
        return
    estimates = {(row["class"], row["variant"]): format_estimate(row) for row in rows.to_dicts()}
    yield ReportTable(
        f"AUC of each class (95% CI): {evaluation_set.title}",
        ["Class", *_MODEL_TITLES.values()],
        [
            [
                results.display.get_name(name, results.target.name),
                *(estimates.get((name, variant)) for variant in _MODEL_TITLES),
            ]
            for name in rows["class"].unique(maintain_order=True)
        ],
        data=rows,
    )


def _build_model_figure(
    results: TargetResults, gains: pl.DataFrame, metrics: pl.DataFrame
) -> ReportFigure:
    metric = gains["metric"][0]
    overall = metrics.filter(pl.col("class").is_null())
    rows = []
    for gain in gains.drop_nulls("difference").iter_rows(named=True):
        rows.append(ForestRow(gain["title"], is_heading=True))
        set_rows = overall.filter(pl.col("cohort").eq_missing(gain["cohort"]), split=gain["split"])
        for variant, title in _MODEL_TITLES.items():
            for row in set_rows.filter(variant=variant).iter_rows(named=True):
                estimate = (row["value"], row["ci_low"], row["ci_high"])
                rows.append(
                    ForestRow(title, *estimate, format_estimate(row), _MODEL_COLOURS[variant])
                )
        rows.append(ForestRow(f"Gain, {format_test(gain['p'])}", text=_format_gain(gain)))
    return ReportFigure(
        f"Added value: {results.title}",
        partial(draw_forest_plot, rows, METRIC_TITLES[metric], 0.0 if metric == "r2" else 0.5),
        overall,
        caption="Each model with its 95% interval. The dashed line is chance. The models share "
        "their patients, so judge the gain by its own interval, not by the overlap of theirs.",
    )


def _judge_gain(results: TargetResults, gain: Mapping[str, Any], covariates: str) -> Finding:
    prefix = f"{results.title}: " if len(results.study.main_targets) > 1 else ""
    if gain["difference"] is None:
        return Finding(_TOPIC, "info", f"{prefix}Not measured. {gain['reason']}")
    subject = covariates if len(covariates) <= 50 else "the covariates"
    result = (
        f"{METRIC_TITLES[gain['metric']]} {format_number(gain[CLINICAL], 2)} without them and "
        f"{format_number(gain[COMBINED], 2)} with, a gain of {_format_gain(gain)}, "
        f"{format_test(gain['p'])}."
    )
    if gain["p"] >= SIGNIFICANCE_LEVEL:
        text = f"{prefix}The slides are not shown to add to {subject}: {result}"
        return Finding(_TOPIC, "warning", text)
    if gain["difference"] > 0:
        return Finding(_TOPIC, "pass", f"{prefix}The slides add to {subject}: {result}")
    return Finding(_TOPIC, "fail", f"{prefix}The slides worsen a model of {subject}: {result}")


def _describe_methods(results: TargetResults, gains: pl.DataFrame, covariates: str) -> str:
    if not gains["difference"].count():
        return ""
    folds = "the folds of the image model"
    scores = "inner held-out scores of each training fold"
    if gains["is_cross_fitted"].any():
        folds = f"{CROSS_FIT_FOLD_COUNT} cross-validation folds within each cohort"
        scores = "image scores and inner held-out clinical scores of each training fold"
    return (
        f"A clinical model of {covariates} was fitted by ridge-penalised "
        f"{_MODEL_NAMES[results.target.kind]} regression, on {folds}. Missing values were replaced "
        "by the training fold's median or formed a level of their own. Continuous covariates with "
        "at least 50 training values were winsorised at the 1st and 99th percentiles, and entered "
        "as natural cubic splines with three knots. A combined "
        "model weighted the clinical and the image score by non-negative weights, fitted to the "
        f"{scores}. Added value was the paired difference in {METRIC_TITLES[gains['metric'][0]]} "
        "between the combined and the clinical model. A gain was tested by a robust score test of "
        "the image score given the covariates, limited to twice the difference's own z statistic, "
        "and its interval was obtained by inverting that test."
    )
