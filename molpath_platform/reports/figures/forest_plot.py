"""A forest plot: one estimate and interval per row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullLocator

from molpath_platform.reports.figures.plotting import (
    REFERENCE_LINE_STYLE,
    create_plot,
    get_colour,
    measure_text_in,
    shorten_text,
)

_ROW_HEIGHT_IN = 0.2
_PLOT_WIDTH_IN = 2.1
_MAX_LABEL_WIDTH_IN = 2.8
_LOG_LIMITS = (1e-3, 1e3)


class ForestRow(NamedTuple):
    """One row of a forest plot."""

    label: str
    value: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    text: str = ""
    """Shown on the right, such as the estimate and its p-value."""
    colour: str = get_colour(0)
    is_heading: bool = False


def draw_forest_plot(
    rows: Sequence[ForestRow], x_label: str, reference: float | None, *, is_log: bool = False
) -> Figure:
    """Draw `rows` from top to bottom.

    Args:
        rows: At least one row. One without a value has only its texts.
        x_label: The label of the axis.
        reference: The position of the dashed line, such as chance or no effect.
        is_log: Whether the axis is logarithmic, as for ratios.
    """
    weights = ["bold" if row.is_heading else "normal" for row in rows]
    labels = [shorten_text(row.label, _MAX_LABEL_WIDTH_IN) for row in rows]
    left_in = 0.2 + max(
        measure_text_in(label, weight=weight) for label, weight in zip(labels, weights, strict=True)
    )
    right_in = 0.2 + max(measure_text_in(row.text) for row in rows)
    figure, axes = create_plot(
        x_label,
        width_in=_PLOT_WIDTH_IN,
        height_in=_ROW_HEIGHT_IN * (len(rows) + 0.4),
        left_in=max(left_in, 0.6),
        right_in=max(right_in, 0.6),
    )
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    transform = axes.get_yaxis_transform()
    for index, (row, label, weight) in enumerate(zip(rows, labels, weights, strict=True)):
        x = (0.06 - left_in) / _PLOT_WIDTH_IN
        axes.text(x, index, label, transform=transform, va="center_baseline", weight=weight)
        axes.text(1.05, index, row.text, transform=transform, va="center_baseline")
    if is_log:
        axes.set_xscale("log")
    _plot_estimates(axes, rows, is_log)
    if reference is not None:
        axes.axvline(reference, **REFERENCE_LINE_STYLE)
    axes.set_ylim(len(rows) - 0.3, -0.7)
    if is_log:
        x_min, x_max = axes.get_xlim()
        x_min, x_max = axes.set_xlim(min(x_min, 0.45), max(x_max, 2.2))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if x_max / x_min < 40 else (1,)))
        axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_locator=NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5, 10)))
    return figure


def _plot_estimates(axes: Axes, rows: Sequence[ForestRow], is_log: bool) -> None:
    """Plot all rows of one colour as two artists, which is faster than two for each row."""
    estimates = np.array([(row.value, row.ci_low, row.ci_high, None) for row in rows], float)
    if is_log:
        estimates = estimates.clip(*_LOG_LIMITS)
    for colour in dict.fromkeys(row.colour for row in rows):
        indices = np.flatnonzero([row.colour == colour for row in rows])
        # The last column is NaN, which separates the intervals.
        axes.plot(estimates[indices, 1:].ravel(), indices.repeat(3), color=colour)
        axes.plot(estimates[indices, 0], indices, "s", markersize=4, color=colour)
