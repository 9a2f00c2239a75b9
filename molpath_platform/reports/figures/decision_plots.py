"""Precision-recall curves and decision curves, each drawn from its source data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import polars as pl
from matplotlib.figure import Figure

from molpath_platform.reports.figures.plotting import (
    LEGEND_ROW_IN,
    REFERENCE_LINE_STYLE,
    add_legend,
    create_plot,
    shorten_text,
)

_MAX_LEGEND_WIDTH_IN = 2.3
_STYLE_BY_SERIES: dict[str, dict[str, Any]] = {
    "curve": {"drawstyle": "steps-pre"},
    "prevalence": {"linestyle": ":", "linewidth": 0.9},
    "calls": {"marker": "o", "markeredgecolor": "white", "markersize": 7, "zorder": 3},
}


class CurveStyle(NamedTuple):
    """The legend entry and the colour of one class."""

    label: str
    colour: str


def draw_precision_recall(points: pl.DataFrame, styles: Mapping[str, CurveStyle]) -> Figure:
    """Draw a curve, a line at the prevalence and a marker at the calls for each class in `styles`.

    Args:
        points: The columns `class`, `series` (`curve`, `prevalence` or `calls`), `recall` and
            `precision`. A curve is in order of increasing recall.
        styles: The style of each class, by name.
    """
    figure, axes = create_plot(
        "Recall (sensitivity)", "Precision (PPV)", footer_in=LEGEND_ROW_IN * len(styles)
    )
    for class_name, style in styles.items():
        rows = points.filter(pl.col("class") == class_name)
        for series, line_style in _STYLE_BY_SERIES.items():
            xy = rows.filter(series=series).select("recall", "precision").to_numpy().T
            label = _format_label(style.label) if series == "curve" else None
            axes.plot(*xy, color=style.colour, label=label, clip_on=False, **line_style)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    add_legend(figure)
    return figure


def draw_decision_curves(curves: pl.DataFrame, styles: Mapping[str, CurveStyle]) -> Figure:
    """Draw the net benefit of the model and of treating all, for each class in `styles`.

    Args:
        curves: Rows of `decision_curves`, in order of `threshold`.
        styles: The style of each class, by name.
    """
    figure, axes = create_plot(
        "Threshold probability", "Net benefit", footer_in=LEGEND_ROW_IN * (len(styles) + 2)
    )
    for class_name, style in styles.items():
        rows = curves.filter(pl.col("class") == class_name)
        x, value, low, high, treat_all = (
            rows.select("threshold", "net_benefit", "ci_low", "ci_high", "treat_all").to_numpy().T
        )
        axes.plot(x, value, color=style.colour, label=_format_label(style.label))
        axes.plot(x, treat_all, ":", color=style.colour, linewidth=0.9)
        if len(styles) == 1:
            axes.fill_between(x, low, high, color=style.colour, alpha=0.15, linewidth=0)
    axes.plot([], [], ":", color="black", linewidth=0.9, label=" Treat all")
    axes.axhline(0, label=" Treat none", **REFERENCE_LINE_STYLE)
    top = 1.05 * max(curves["ci_high"].to_numpy().max(), 0.01)
    axes.set(xlim=(0, 1), ylim=(-0.2 * top, top))
    add_legend(figure)
    return figure


def _format_label(label: str) -> str:
    # The leading space keeps a name that starts with an underscore in the legend.
    return f" {shorten_text(label, _MAX_LEGEND_WIDTH_IN)}"
