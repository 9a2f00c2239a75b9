"""The scatter plot of the methods' report sections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from molpath_platform.reports.figures.plotting import (
    LEGEND_ROW_IN,
    add_legend,
    create_plot,
    shorten_text,
)

_MAX_LABEL_WIDTH_IN = 2.4


class PointGroup(NamedTuple):
    """Points of one colour, whose `xy` has shape (points, 2)."""

    title: str
    colour: str
    xy: np.ndarray


def draw_scatter(groups: Sequence[PointGroup], x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Draw the `groups` that have points, above a legend of their titles and sizes."""
    groups = [group for group in groups if len(group.xy)]
    figure, axes = create_plot(
        shorten_text(x_label, _MAX_LABEL_WIDTH_IN),
        shorten_text(y_label, _MAX_LABEL_WIDTH_IN),
        left_in=0.72,
        footer_in=LEGEND_ROW_IN * len(groups),
    )
    for title, colour, xy in groups:
        # The leading space keeps a title that starts with an underscore in the legend.
        label = f" {shorten_text(title, _MAX_LABEL_WIDTH_IN)} ({len(xy):,})"
        axes.plot(*xy.T, "o", color=colour, markersize=3.5, alpha=0.8, mew=0, label=label)
    add_legend(figure)
    return figure, axes
