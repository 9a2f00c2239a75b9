"""The Matplotlib style, panel layout and rendering shared by all figures."""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

# The Okabe-Ito palette, which is distinguishable with colour vision deficiency.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
LEGEND_ROW_IN = 0.17
MUTED_COLOUR = "#56606b"
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#999999", "linewidth": 0.8, "linestyle": "--"}

matplotlib.rcParams.update(
    {
        "axes.prop_cycle": f"cycler(color={COLOURS})",
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": 10,
        "font.size": 9,
        "legend.fontsize": 8,
        "legend.frameon": False,
        "pdf.fonttype": 42,
        "svg.fonttype": "none",
        "svg.hashsalt": "molpath",
        "text.parse_math": False,
    }
)


def get_colour(index: int) -> str:
    """Return the hex colour at `index` in the palette, wrapping around at its end."""
    return COLOURS[index % len(COLOURS)]


def create_plot(
    x_label: str = "",
    y_label: str = "",
    *,
    width_in: float = 2.75,
    height_in: float = 2.6,
    left_in: float = 0.62,
    right_in: float = 0.18,
    bottom_in: float = 0.48,
    footer_in: float = 0,
) -> tuple[Figure, Axes]:
    """Create a figure of one panel with fixed margins, which renders faster than `create_panels`.

    The default size is legible on a phone. The title belongs in `ReportFigure.title`.

    Args:
        x_label: The label below the panel.
        y_label: The label at the figure's left edge.
        width_in: Width of the panel in inches, without the margins.
        height_in: Height of the panel.
        left_in: The left margin. For long tick labels, add `measure_text_in` of the longest.
        right_in: The right margin.
        bottom_in: The bottom margin, which ends with `x_label`.
        footer_in: Further space below that. `add_legend` needs `LEGEND_ROW_IN` for each entry.
    """
    figure_width_in = left_in + width_in + right_in
    figure_height_in = footer_in + bottom_in + height_in + 0.1
    figure = Figure((figure_width_in, figure_height_in))
    axes = figure.add_axes(
        (
            left_in / figure_width_in,
            (footer_in + bottom_in) / figure_height_in,
            width_in / figure_width_in,
            height_in / figure_height_in,
        )
    )
    # With explicit positions, Matplotlib does not measure the tick labels to avoid them.
    axes.set_title("", y=1)
    axes.set_xlabel(x_label, va="bottom")
    axes.set_ylabel(y_label, va="top")
    axes.xaxis.set_label_coords(0.5, (0.04 - bottom_in) / height_in)
    axes.yaxis.set_label_coords((0.05 - left_in) / width_in, 0.5)
    return figure, axes


def add_legend(figure: Figure) -> None:
    """Draw the legend in the footer of a figure from `create_plot`, where it covers no data."""
    figure.legend(loc="lower left", borderaxespad=0.1, labelspacing=0.35, handletextpad=0.3)


def measure_text_in(text: str, size_pt: float = 9, weight: str = "normal") -> float:
    """Return the width in inches of one line of `text`, without kerning."""
    return size_pt * sum(_measure_character_in(character, weight) for character in text)


def shorten_text(text: str, max_width_in: float) -> str:
    """Return `text`, with its middle replaced by an ellipsis if it exceeds `max_width_in`."""
    width_in = measure_text_in(text)
    if width_in <= max_width_in:
        return text
    half_length = max(1, int(len(text) * max_width_in / width_in) // 2 - 1)
    return f"{text[:half_length]}…{text[-half_length:]}"


def wrap_text(text: str, max_width_in: float, size_pt: float, weight: str = "normal") -> list[str]:
    """Split `text` into lines of at most `max_width_in`, in a font of `size_pt` and `weight`."""
    for max_length in range(len(text), 0, -1):
        lines = textwrap.wrap(text, max_length)
        if all(measure_text_in(line, size_pt, weight) <= max_width_in for line in lines):
            return lines
    return []


@cache
def _measure_character_in(character: str, weight: str) -> float:
    """Return the advance of `character` in inches, at a font size of 1 pt."""
    font = FontProperties(size=1, weight=weight)
    # A space alone has no extent, so the character is measured between two others.
    widths_pt = [
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        for text in (f"|{character}|", "||")
    ]
    return (widths_pt[0] - widths_pt[1]) / 72


def create_panels(
    panel_count: int, width_in: float = 3.6, height_in: float = 3.5, max_column_count: int = 3
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of panels.

    Args:
        panel_count: Number of panels.
        width_in: Width of one panel in inches.
        height_in: Height of one panel in inches.
        max_column_count: Maximum number of panels in a row.

    Returns:
        The figure, and the axes of its panels in row-major order.
    """
    column_count = min(panel_count, max_column_count)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((width_in * column_count, height_in * row_count), layout="constrained")
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    return figure, panels


def plot_points_by_class(
    axes: Axes, xy: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> None:
    """Draw a scatter plot with one colour and legend entry per class.

    Args:
        axes: The panel to draw in.
        xy: (points, 2) coordinates. A single column is used for both axes.
        labels: (points,) class names. A point whose label is not in `classes` is omitted.
        classes: The class names in palette order.
    """
    for class_index, class_name in enumerate(classes):
        points = xy[labels == class_name]
        colour = get_colour(class_index)
        # The leading space keeps a name that starts with an underscore in the legend.
        label = f" {class_name}"
        axes.plot(points[:, 0], points[:, -1], "o", markersize=3, color=colour, label=label)
    axes.legend(handletextpad=0)


def render_figure(figure: Figure, file_format: str, *, simulated: bool) -> bytes:
    """Render `figure` to the contents of an image file.

    Args:
        figure: The figure. Its layout is fixed after the first call.
        file_format: A Matplotlib format, such as `png` or `svg`.
        simulated: Whether to label the figure "Simulated data".
    """
    if simulated:
        figure.suptitle("Simulated data", x=0.99, ha="right", color="#b00020", fontsize=8)
    stream = io.BytesIO()
    metadata = {"Date": None} if file_format == "svg" else None
    figure.savefig(stream, format=file_format, dpi=100, metadata=metadata)
    # Layout dominates the rendering time, so later calls reuse the computed one.
    figure.set_layout_engine("none")
    return stream.getvalue()
