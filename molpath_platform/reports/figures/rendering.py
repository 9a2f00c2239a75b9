"""Render figures as SVG, PDF or PNG, with their titles."""

import io
from collections.abc import Collection, Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from molpath_platform.reports.content import ReportFigure
from molpath_platform.reports.figures.plotting import MUTED_COLOUR, wrap_text

_MARGIN_IN = 0.06
_LINE_SPACING = 1.3
_POINTS_PER_INCH = 72
_METADATA: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def render_formats(
    figure: ReportFigure, file_formats: Collection[str], *, simulated: bool
) -> dict[str, bytes]:
    """Draw `figure` once, and return the contents of an image file for each of `file_formats`.

    Args:
        figure: The figure.
        file_formats: Matplotlib formats, such as `svg`, `pdf` and `png`.
        simulated: Whether to label the figure "Simulated data".
    """
    drawing = figure.draw()
    header = [
        ("Simulated data" if simulated else "", 8, "normal", "#b00020"),
        (figure.subtitle, 8.5, "normal", MUTED_COLOUR),
        (figure.title, 10, "bold", "black"),
    ]
    width_in, height_in = drawing.get_size_inches()
    # The header is above the figure's own area, so that it needs no change to any layout.
    top_in = height_in
    header_texts = []
    for text, size_pt, weight, colour in header:
        for line in reversed(wrap_text(text, width_in - 2 * _MARGIN_IN, size_pt, weight)):
            position = (_MARGIN_IN / width_in, (top_in + 0.03) / height_in)
            style: dict[str, Any] = {
                "size": size_pt,
                "weight": weight,
                "color": colour,
                "in_layout": False,
            }
            header_texts.append(drawing.text(*position, line, **style))
            top_in += _LINE_SPACING * size_pt / _POINTS_PER_INCH
    bounds = Bbox.from_extents(0, 0, width_in, top_in + _MARGIN_IN)
    images = {name: _save_figure(drawing, name, bounds) for name in file_formats}
    # `draw` may return the same object again.
    for header_text in header_texts:
        header_text.remove()
    return images


def render_previews(figures: Mapping[str, ReportFigure], *, simulated: bool) -> dict[str, bytes]:
    """Render those of `figures` that have `is_preview` as PNG, under the same keys."""
    return {
        name: render_formats(figure, ["png"], simulated=simulated)["png"]
        for name, figure in figures.items()
        if figure.is_preview
    }


def _save_figure(drawing: Figure, file_format: str, bounds: Bbox) -> bytes:
    stream = io.BytesIO()
    dpi = 100 if file_format == "png" else 200
    metadata = _METADATA.get(file_format)
    drawing.savefig(stream, format=file_format, dpi=dpi, metadata=metadata, bbox_inches=bounds)
    if drawing.get_layout_engine():
        # Layout dominates the rendering time, so later formats reuse the computed one.
        drawing.set_layout_engine("none")
    return stream.getvalue()
