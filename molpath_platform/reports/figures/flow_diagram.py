"""A flow diagram of patients: a column of boxes for each cohort, with exclusions beside it."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from molpath_platform.reports.figures.plotting import MUTED_COLOUR, wrap_text

_MAX_COLUMN_COUNT = 2
_COLUMN_WIDTH_IN = 3.5
_BOX_WIDTH_IN = 3.2
_MARGIN_IN = 0.06
_STEM_IN = 0.25
_INDENT_IN = 0.55
_PADDING_IN = 0.07
_GAP_IN = 0.2
_FONT_SIZE_PT = 8.5
_LINE_HEIGHT_IN = 0.155


class FlowBox(NamedTuple):
    """One box, whose first line is bold."""

    lines: Sequence[str]
    is_exclusion: bool = False
    """Whether the box branches off the arrow between its neighbours."""


def draw_flow_diagram(columns: Sequence[Sequence[FlowBox]]) -> Figure:
    """Draw each of `columns` from top to bottom. Its first box must not be an exclusion."""
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    top_in = _MARGIN_IN
    for row in batched(columns, _MAX_COLUMN_COUNT, strict=False):
        top_in = _GAP_IN + max(
            _draw_column(axes, boxes, _MARGIN_IN + index * _COLUMN_WIDTH_IN, top_in)
            for index, boxes in enumerate(row)
        )
    width_in = min(len(columns), _MAX_COLUMN_COUNT) * _COLUMN_WIDTH_IN
    figure.set_size_inches(width_in, top_in)
    # The data coordinates are inches from the top left corner.
    axes.set(xlim=(0, width_in), ylim=(top_in, 0))
    return figure


def _draw_column(axes: Axes, boxes: Sequence[FlowBox], left_in: float, top_in: float) -> float:
    """Draw `boxes` with their arrows, and return the position of the bottom edge."""
    stem_x = left_in + _STEM_IN
    stem_start_y = bottom_in = top_in
    for index, box in enumerate(boxes):
        indent_in = _INDENT_IN if box.is_exclusion else 0
        bottom_in = _draw_box(axes, box, left_in + indent_in, top_in, _BOX_WIDTH_IN - indent_in)
        if box.is_exclusion:
            middle_y = (top_in + bottom_in) / 2
            _draw_arrow(axes, (stem_x, middle_y), (left_in + indent_in, middle_y))
        else:
            if index:
                _draw_arrow(axes, (stem_x, stem_start_y), (stem_x, top_in))
            stem_start_y = bottom_in
        top_in = bottom_in + _GAP_IN
    return bottom_in


def _draw_box(axes: Axes, box: FlowBox, left_in: float, top_in: float, width_in: float) -> float:
    """Draw `box`, and return the position of its bottom edge."""
    y = top_in + _PADDING_IN
    for index, text in enumerate(box.lines):
        weight = "normal" if index else "bold"
        for line in wrap_text(text, width_in - 2 * _PADDING_IN, _FONT_SIZE_PT, weight):
            y += _LINE_HEIGHT_IN
            axes.text(left_in + _PADDING_IN, y - 0.04, line, size=_FONT_SIZE_PT, weight=weight)
    height_in = y + _PADDING_IN - top_in
    colour = "white" if box.is_exclusion else "#eaf2f8"
    axes.add_patch(
        Rectangle((left_in, top_in), width_in, height_in, fc=colour, ec=MUTED_COLOUR, lw=0.8)
    )
    return top_in + height_in


def _draw_arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    style = {"arrowstyle": "-|>", "color": MUTED_COLOUR, "lw": 0.8, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)
