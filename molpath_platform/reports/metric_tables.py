"""The tables of a study's metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from molpath_platform.config.display import Display
from molpath_platform.reports.content import ReportTable
from molpath_platform.reports.findings import format_baseline_name
from molpath_platform.reports.formatting import (
    METRIC_TITLES,
    format_estimate,
    format_p_value,
    format_scope_title,
)

type _Row = Mapping[str, Any]

_CLASS_TABLE_COLUMNS = {
    "Each class against the rest": {
        "auc": "AUC",
        "sensitivity": "Sensitivity",
        "specificity": "Specificity",
        "accuracy_at_threshold": "Accuracy",
        "f1_at_threshold": "F1",
    },
    "Calls of each class": {
        "precision": "Precision",
        "recall": "Recall",
        "f1": "F1",
        "set_coverage": "Set coverage",
    },
}
"""The columns of each table of classes. One table of them all would be wider than the page."""
_CLASS_TABLE_NOTES = (
    "All but the AUC are at the class's threshold, which was learned without the scored patient.",
    "Set coverage is the fraction of the class's patients whose prediction set includes it.",
)
_LEVEL_METRICS = (
    "auc",
    "accuracy",
    "precision_weighted",
    "recall_weighted",
    "f1_weighted",
    "c_index",
    "pearson_r",
    "r2",
    "mae",
)
_MEMBER_METRICS = ("auc", "accuracy", "kappa", "c_index", "r2", "pearson_r", "mae")
_DEFAULT_DISPLAY = Display()


def build_metric_tables(
    metrics: pl.DataFrame,
    baselines: pl.DataFrame,
    display: Display = _DEFAULT_DISPLAY,
    clinical_columns: Sequence[str] = (),
) -> list[ReportTable]:
    """Build the tables of patient-level metrics, pooled over folds.

    Args:
        metrics: One target's rows of the `metrics` table.
        baselines: The same target's rows of the `baselines` table.
        display: The user's display names.
        clinical_columns: The display names of the columns of the clinical baseline.

    Returns:
        For each cohort and split, a table of overall metrics with one column per baseline,
        followed by tables of per-class metrics if the target has classes.
    """
    # Tables that an earlier release stored have their columns in another order.
    rows = pl.concat([metrics, baselines], how="diagonal")
    rows = rows.filter(pl.col("fold").is_null(), level="patient")
    tables = []
    for scope_rows in rows.partition_by("cohort", "split"):
        overall_rows = scope_rows.filter(pl.col("class").is_null())
        tables.append(_build_overall_table(overall_rows, display, clinical_columns))
        class_rows = scope_rows.filter(pl.col("baseline").is_null()).drop_nulls("class")
        if len(class_rows):
            for (caption, titles), note in zip(
                _CLASS_TABLE_COLUMNS.items(), _CLASS_TABLE_NOTES, strict=True
            ):
                tables.append(
                    replace(
                        _build_class_table(class_rows, titles, display), caption=caption, note=note
                    )
                )
    return tables


def build_level_table(metrics: pl.DataFrame) -> ReportTable:
    """Build the comparison of tiles, slides and patients, from one evaluation set's `metrics`."""
    rows = metrics.filter(
        pl.col("fold").is_null(), pl.col("class").is_null(), pl.col("metric").is_in(_LEVEL_METRICS)
    )
    count_by_level = dict(rows.select("level", "n").iter_rows())
    levels = [level for level in ("tile", "slide", "patient") if level in count_by_level]
    cells = _format_estimates(rows, "metric", "level")
    return ReportTable(
        "Tiles, slides and patients",
        ["Metric", *(f"{level.title()}s (n = {count_by_level[level]:,})" for level in levels)],
        [
            [METRIC_TITLES[metric], *(cells.get((metric, level), "") for level in levels)]
            for metric in _LEVEL_METRICS
            if metric in rows["metric"]
        ],
        note="Slides and tiles are scored against their patient's label."
        + (" Tiles are not independent, so they have no interval." if "tile" in levels else ""),
        data=rows,
    )


def build_member_tables(
    metrics: pl.DataFrame,
    classes: Sequence[str],
    ensemble_name: str,
    display: Display = _DEFAULT_DISPLAY,
) -> list[ReportTable]:
    """Build the tables that compare an ensemble with its members, by patient and pooled over folds.

    Args:
        metrics: One target's rows of the `metrics` table, for the ensemble and its members.
        classes: The target's classes. With more than two, each gets a column of AUCs.
        ensemble_name: The title of the rows whose `variant` is null.
        display: The user's display names.

    Returns:
        For each cohort and split, a table with one row per variant.
    """
    metrics = metrics.filter(pl.col("fold").is_null(), level="patient")
    headings: dict[tuple[str, str | None], str] = {
        (metric, None): METRIC_TITLES[metric]
        for metric in _MEMBER_METRICS
        if metric in metrics["metric"]
    }
    if len(classes) > 2:
        headings |= {("auc", name): f"AUC {display.get_name(name)}" for name in classes}
    tables = []
    for scope_rows in metrics.partition_by("cohort", "split"):
        rows = []
        for variant_rows in scope_rows.partition_by("variant"):
            cells = _format_estimates(variant_rows, "metric", "class")
            variant = display.get_name(variant_rows["variant"][0] or ensemble_name)
            rows.append([variant, variant_rows["n"][0], *map(cells.get, headings)])
        header = ["Model", "Patients", *headings.values()]
        tables.append(
            ReportTable(_format_caption(scope_rows, display), header, rows, data=scope_rows)
        )
    return tables


def format_metric(row: _Row) -> str:
    """Format a row of `metrics`. An error has the target's unit, so it has no fixed decimals."""
    return format_estimate(row, decimal_count=None if row["metric"] in ("mae", "rmse") else 2)


def _format_estimates(rows: pl.DataFrame, *key_columns: str) -> dict[tuple[Any, ...], str]:
    return {
        tuple(row[name] for name in key_columns): format_metric(row)
        for row in rows.iter_rows(named=True)
    }


def _format_caption(rows: pl.DataFrame, display: Display) -> str:
    cohort, split, patient_count = rows.select("cohort", "split", "n").row(0)
    return format_scope_title(cohort and display.get_name(cohort), split, patient_count)


def _build_overall_table(
    rows: pl.DataFrame, display: Display, clinical_columns: Sequence[str]
) -> ReportTable:
    """Build a table with one row per metric, and a column for the study and for each baseline."""
    baseline_names = rows["baseline"].drop_nulls().unique(maintain_order=True).to_list()
    row_by_key = {(row["metric"], row["baseline"]): row for row in rows.iter_rows(named=True)}
    table_rows = []
    for metric, title in METRIC_TITLES.items():
        if (metric, None) in row_by_key:
            cells = [row_by_key.get((metric, name)) for name in (None, *baseline_names)]
            table_rows.append([title, *(format_metric(cell) if cell else "" for cell in cells)])
            if any(tests := [_format_test(cell) for cell in cells]):
                table_rows.append([f"{title}: p against chance", *tests])
    format_heading = partial(format_baseline_name, clinical_columns=clinical_columns)
    header = ["Metric (95% CI)", "From slides", *map(format_heading, baseline_names)]
    return ReportTable(_format_caption(rows, display), header, table_rows, data=rows)


def _build_class_table(
    rows: pl.DataFrame, titles: Mapping[str, str], display: Display
) -> ReportTable:
    """Build a table with one row per class. It omits a column that is empty."""
    classes = rows["class"].unique(maintain_order=True).to_list()
    rows = rows.filter(pl.col("metric").is_in(list(titles)))
    row_by_key = {(row["metric"], row["class"]): row for row in rows.iter_rows(named=True)}
    target = rows["target"].first()
    columns = {"Class": [display.get_name(name, str(target)) for name in classes]}
    for metric, title in titles.items():
        cells = [row_by_key.get((metric, name)) for name in classes]
        columns[title] = [format_metric(cell) if cell else "" for cell in cells]
        # Both classes of a binary target have the overall test.
        columns[f"{title}: p"] = [_format_test(cell) for cell in cells if len(classes) > 2]
    columns = {heading: texts for heading, texts in columns.items() if any(texts)}
    table_rows = list(map(list, zip(*columns.values(), strict=True))) if len(rows) else []
    return ReportTable("", list(columns), table_rows, data=rows)


def _format_test(row: _Row | None) -> str:
    """Format a metric's p-value, with its q-value if that is displayed differently."""
    if row is None or row["p"] is None:
        return ""
    p, q = format_p_value(row["p"]), format_p_value(row["q"])
    return p if p == q else f"{p} (q {q})"
