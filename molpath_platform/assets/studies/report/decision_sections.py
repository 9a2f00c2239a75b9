"""The report's sections on clinical use: the threshold, predictive values and net benefit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from molpath_platform.assets.studies.report.results import TargetResults
from molpath_platform.reports.content import ReportFigure, ReportTable, Section
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.figures.decision_plots import (
    CurveStyle,
    draw_decision_curves,
    draw_precision_recall,
)
from molpath_platform.reports.figures.plotting import get_colour
from molpath_platform.reports.formatting import format_estimate
from molpath_platform.stats.decision_metrics import compute_precision_recall
from molpath_platform.studies.evaluation import stack_list_column

_METRIC_HEADINGS = {
    "ppv": "PPV",
    "npv": "NPV",
    "average_precision": "Average precision",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
}
_TABLE_NOTE = (
    "PPV and NPV are at the class's threshold, and hold only at this prevalence. Without a signal, "
    "the average precision equals the prevalence. Calibrated probabilities have a slope of 1 and "
    "an intercept of 0: a lower slope means that they are too extreme, and a positive intercept "
    "that they are too low."
)
_METHODS = (
    "The area under the precision-recall curve was computed as the average precision. The "
    "calibration slope and intercept come from logistic regressions of the outcome on the logit of "
    "the probability, with the slope fixed at 1 for the intercept. Clinical utility was assessed "
    "by the net benefit at threshold probabilities from 0.01 to 0.99, against treating all "
    "patients or none."
)

type MetricRows = Mapping[tuple[str, str | None], Mapping[str, Any]]
"""One evaluation set's overall patient-level rows of `metrics`, by metric and class."""


def build_decision_sections(results: TargetResults) -> Iterator[Section]:
    """Yield the predictive values, calibration and curves of a target with classes."""
    if results.target.kind != "classes" or not results.evaluation_sets:
        return
    class_names = [results.classes[index] for index in results.plotted_indices]
    tables = []
    figures = {}
    for item in results.evaluation_sets:
        metric_rows = index_metric_rows(results, item)
        names = [name for name in class_names if ("average_precision", name) in metric_rows]
        if not names:
            continue
        tables.append(_build_metric_table(results, item, metric_rows, names))
        if not results.study.is_screen:
            figures[results.format_figure_name("precision recall", item)] = (
                _build_precision_recall_figure(results, item, metric_rows, names)
            )
            figures[results.format_figure_name("decision curve", item)] = _build_decision_figure(
                results, item, names
            )
    if tables:
        tables[-1] = replace(tables[-1], note=_TABLE_NOTE)
        yield Section(f"Clinical use: {results.title}", "", tables, figures, methods=_METHODS)


def index_metric_rows(results: TargetResults, evaluation_set: EvaluationSet) -> MetricRows:
    """Return the rows of `metrics` that cover all patients of `evaluation_set`."""
    rows = results.read_metrics().filter(
        evaluation_set.row_filter, pl.col("fold").is_null(), level="patient"
    )
    return {(row["metric"], row["class"]): row for row in rows.iter_rows(named=True)}


def build_estimate_table(
    caption: str,
    metric_rows_by_label: Mapping[str, tuple[MetricRows, str | None]],
    headings: Mapping[str, str],
    label_heading: str,
) -> ReportTable:
    """Build a table with an estimate and its interval in each cell.

    Args:
        caption: The table's caption.
        metric_rows_by_label: For each row's label, its evaluation set's metrics and its class.
        headings: The heading of each metric's column.
        label_heading: The heading of the labels.
    """
    cells = [
        [metric_rows.get((metric, class_name)) for metric in headings]
        for metric_rows, class_name in metric_rows_by_label.values()
    ]
    rows = [
        [label, *(format_estimate(cell) if cell else "" for cell in row_cells)]
        for label, row_cells in zip(metric_rows_by_label, cells, strict=True)
    ]
    columns = ("cohort", "split", "class", "metric", "value", "ci_low", "ci_high", "n")
    source_rows = [cell for row_cells in cells for cell in row_cells if cell]
    data = pl.DataFrame({name: [row[name] for row in source_rows] for name in columns})
    return ReportTable(caption, [label_heading, *headings.values()], rows, data=data)


def _get_class_colour(results: TargetResults, class_name: str) -> str:
    return get_colour(results.classes.index(class_name))


def _build_metric_table(
    results: TargetResults, item: EvaluationSet, metric_rows: MetricRows, class_names: list[str]
) -> ReportTable:
    labels = item.first_repeat["label"]
    rows_by_label = {
        f"{results.class_titles[name]} ({(labels == name).sum() / len(labels):.0%})": (
            metric_rows,
            name,
        )
        for name in class_names
    }
    return build_estimate_table(item.title, rows_by_label, _METRIC_HEADINGS, "Class (prevalence)")


def _build_precision_recall_figure(
    results: TargetResults, item: EvaluationSet, metric_rows: MetricRows, class_names: list[str]
) -> ReportFigure:
    patients = item.first_repeat
    all_scores = stack_list_column(patients["scores"], len(results.classes))
    frames: list[pl.DataFrame] = []
    styles = {}
    for name in class_names:
        is_case = (patients["label"] == name).to_numpy()
        scores = all_scores[:, results.classes.index(name)]
        precision, recall = compute_precision_recall(
            is_case, scores, np.unique(scores[is_case])[::-1]
        )
        series = {
            "curve": (np.r_[0, recall], np.r_[precision[0], precision]),
            "prevalence": (np.array([0.0, 1.0]), np.full(2, is_case.mean())),
        }
        if ("ppv", name) in metric_rows:
            x, y = (metric_rows[metric, name]["value"] for metric in ("sensitivity", "ppv"))
            series["calls"] = (np.array([x]), np.array([y]))
        frames += (
            pl.DataFrame({"class": name, "series": key, "recall": x, "precision": y})
            for key, (x, y) in series.items()
        )
        area = format_estimate(metric_rows["average_precision", name])
        label = f"{results.class_titles[name]}: {area}"
        styles[name] = CurveStyle(label, _get_class_colour(results, name))
    points = pl.concat(frames)
    caption = (
        "The legend gives the average precision. A dot marks the class's threshold, and a dotted "
        "line its prevalence, which is the precision of chance. Where each fold has its own "
        "threshold, the dot can lie off the curve."
    )
    if len(patients) < len(item.patients):
        caption += " The curve is that of the first repeat."
    return ReportFigure(
        f"Precision and recall: {results.title}",
        partial(draw_precision_recall, points, styles),
        points,
        subtitle=item.title,
        caption=caption,
    )


def _build_decision_figure(
    results: TargetResults, item: EvaluationSet, class_names: list[str]
) -> ReportFigure:
    curves = (
        results.read_table("metrics", "decision_curves")
        .filter(item.row_filter, pl.col("class").is_in(class_names))
        .select("class", "threshold", "net_benefit", "ci_low", "ci_high", "treat_all")
    )
    styles = {
        name: CurveStyle(results.class_titles[name], _get_class_colour(results, name))
        for name in class_names
    }
    caption = (
        "Acting on the model is of use at the thresholds where its curve lies above both treating "
        "all and treating none. A threshold of 0.1 accepts nine false positives for one true one."
    )
    if len(styles) == 1:
        caption += " The band is the 95% interval."
    return ReportFigure(
        f"Decision curve: {results.title}",
        partial(draw_decision_curves, curves, styles),
        curves,
        subtitle=item.title,
        caption=caption,
    )
