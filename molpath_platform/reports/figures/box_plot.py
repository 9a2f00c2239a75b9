"""Box plots from stored percentiles."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from molpath_platform.reports.content import ReportFigure
from molpath_platform.reports.figures.plotting import create_plot, get_colour, shorten_text

_PERCENTILE_NAMES = ("p5", "p25", "median", "p75", "p95")
_WIDTH_IN = 3.2


class Box(NamedTuple):
    """The distribution of one group."""

    label: str
    patient_count: int
    percentiles: Sequence[float]
    """The 5th, 25th, 50th, 75th and 95th."""


def build_box_figure(title: str, subtitle: str, x_label: str, boxes: Sequence[Box]) -> ReportFigure:
    """Build a figure of horizontal `boxes`, whose axis has the label `x_label`."""
    rows = [(box.label, box.patient_count, *box.percentiles) for box in boxes]
    return ReportFigure(
        f"Box plot: {title}",
        partial(_draw_boxes, boxes, x_label),
        pl.DataFrame(rows, ["group", "patients", *_PERCENTILE_NAMES], orient="row"),
        subtitle=subtitle,
        caption="Median and quartiles. Whiskers reach the 5th and 95th percentiles.",
    )


def _draw_boxes(boxes: Sequence[Box], x_label: str) -> Figure:
    height_in = 0.5 * len(boxes)
    x_label = shorten_text(x_label, _WIDTH_IN)
    figure, axes = create_plot(x_label, width_in=_WIDTH_IN, height_in=height_in, left_in=0.17)
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    for index, box in enumerate(boxes):
        low, first_quartile, median, third_quartile, high = box.percentiles
        colour = get_colour(index)
        x = [low, first_quartile, np.nan, third_quartile, high, np.nan, median, median]
        axes.plot(x, index + np.r_[np.zeros(6), -0.2, 0.2], color="black", linewidth=1)
        corners = [first_quartile, third_quartile, third_quartile, first_quartile]
        axes.fill(corners, index + np.r_[-0.2, -0.2, 0.2, 0.2], color=colour, alpha=0.55)
        label = f"{shorten_text(box.label, _WIDTH_IN - 0.7)} (n = {box.patient_count:,})"
        axes.text(0, index - 0.3, label, size=8, transform=axes.get_yaxis_transform())
    axes.set_ylim(len(boxes) - 0.6, -0.6)
    axes.locator_params(axis="x", nbins=5)
    return figure
