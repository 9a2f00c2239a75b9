"""The text form of numbers, estimates, metrics and evaluation sets, for tables and figures."""

from collections.abc import Mapping
from typing import Any

import polars as pl

SIGNIFICANCE_LEVEL = 0.05
METRIC_TITLES = {
    "auc": "AUC",
    "auc_within_site": "AUC within sites",
    "auc_micro": "AUC, micro average",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision_weighted": "Weighted precision",
    "recall_weighted": "Weighted recall",
    "f1_weighted": "Weighted F1",
    "kappa": "Kappa",
    "brier": "Brier score",
    "set_coverage": "Prediction sets: coverage",
    "unsure": "Prediction sets: fraction unsure",
    "c_index": "C-index",
    "c_index_within_site": "C-index within sites",
    "pearson_r": "Pearson's r",
    "pearson_r_within_site": "Pearson's r within sites",
    "r2": "R²",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
}
"""The overall metrics that the results table shows, in its order."""
SPLIT_TITLES = {
    "cv": "cross-validated",
    "test": "held out",
    "applied": "applied",
    "discovery": "discovery",
    "seen": "used in training",
}
_MIN_DISPLAYED_P = 1e-4


def format_number(value: float | None, decimal_count: int | None = None) -> str:
    """Format `value` with `decimal_count` decimals, or three significant digits. None gives ""."""
    if value is None:
        return ""
    if decimal_count is not None:
        return f"{value:z,.{decimal_count}f}"
    return f"{value:z#.3g}".rstrip(".") if abs(value) < 100 else f"{value:,.0f}"


def format_interval(low: float, high: float, decimal_count: int | None = 2) -> str:
    """Format an interval, such as "0.79–0.84", or "-0.02 to 0.05" if a bound is negative."""
    low_text = format_number(low, decimal_count)
    separator = " to " if low_text.startswith("-") else "–"
    return f"{low_text}{separator}{format_number(high, decimal_count)}"


def format_estimate(
    row: Mapping[str, Any], column: str = "value", decimal_count: int | None = 2
) -> str:
    """Format an estimate and its confidence interval, such as "0.82 (0.79–0.84)".

    Args:
        row: A row with `column`, `ci_low` and `ci_high`. A null value or interval is omitted.
        column: The column of the estimate.
        decimal_count: As in `format_number`.
    """
    if row[column] is None:
        return ""
    text = format_number(row[column], decimal_count)
    if row["ci_low"] is None or row["ci_high"] is None:
        return text
    return f"{text} ({format_interval(row['ci_low'], row['ci_high'], decimal_count)})"


def select_decimal_count(rows: pl.DataFrame) -> int:
    """Return the decimals, from 2 to 5, at which the intervals of all `rows` have a width."""
    widths = (rows["ci_high"] - rows["ci_low"]).drop_nulls()
    min_width = min((width for width in widths if width > 0), default=1)
    return next((count for count in (2, 3, 4) if min_width >= 2 * 10**-count), 5)


def format_probability(probability: float) -> str:
    """Format `probability` with two decimals, without rounding it to certainty."""
    if probability < 0.005:
        return "< 0.01"
    return "> 0.99" if probability >= 0.995 else f"{probability:.2f}"


def format_p_value(p: float | None) -> str:
    """Format the p-value or q-value `p` with two significant digits. None gives ""."""
    if p is None:
        return ""
    if p < _MIN_DISPLAYED_P:
        return f"< {_MIN_DISPLAYED_P:g}"
    # A value that is significant must not be rounded to the significance level.
    return f"{p:.3g}" if 0.0495 <= p < SIGNIFICANCE_LEVEL else f"{p:#.2g}"


def format_test(p: float, symbol: str = "p") -> str:
    """Format `p` for a sentence, such as "p = 0.031" or "q < 0.0001"."""
    text = format_p_value(p)
    return f"{symbol} {text}" if text.startswith("<") else f"{symbol} = {text}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the regular English `noun`, such as "1 slide" or "1,200 slides"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_scope_title(cohort: str | None, split: str, patient_count: int) -> str:
    """Format the title of an evaluation set, such as "tcga, cross-validated (n = 855)".

    Args:
        cohort: The cohort's name, or None for the pooled training cohorts.
        split: A value of the `split` column.
        patient_count: Number of patients in the set.
    """
    split_title = SPLIT_TITLES.get(split, split)
    return f"{cohort or 'All training cohorts'}, {split_title} (n = {patient_count:,})"
