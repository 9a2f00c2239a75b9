"""A slide's overview and heat maps as JPEGs, each with a scale bar and its own legend."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from molpath_platform.reports.figures.slide_images import (
    blend_layers,
    encode_jpeg,
    map_classes_to_colours,
)
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import CornerArray

HEAT_MAP_SIDE_PX = 720
_FONT_SIZE_PX = 27
_LINE_HEIGHT_PX = 34
_MARGIN_PX = 8
_BAR_HEIGHT_PX = 20
_NEUTRAL_COLOUR = (250, 245, 205)


@dataclass(frozen=True)
class ColourBar:
    """A continuous scale."""

    colours: np.ndarray
    """(steps, 3) uint8 RGB, from left to right."""
    labels: tuple[str, str, str]
    """The labels of the left end, the middle and the right end."""

    def map_positions(self, positions: np.ndarray) -> np.ndarray:
        """Return the (n, 3) colours at `positions`, where 0 is the left end and 1 the right."""
        indices = np.rint(np.nan_to_num(positions, nan=0.5).clip(0, 1) * (len(self.colours) - 1))
        return self.colours[indices.astype(int)]


type Legend = ColourBar | Mapping[str, int]
"""A colour bar, or the palette index of each class by its name."""


@dataclass(frozen=True)
class HeatMapLayer:
    """The colours of some of a slide's squares."""

    caption: str
    xy: CornerArray
    """(squares, 2) top-left corners in level-0 pixels."""
    extent_px: int
    colours: np.ndarray
    """(squares, 3) uint8 RGB."""
    legend: Legend


def build_diverging_bar(labels: tuple[str, str, str]) -> ColourBar:
    """Build a bar from the palette's first colour, blue, to its second, orange, with `labels`."""
    low, high = map_classes_to_colours(np.arange(2))
    halves = (np.linspace(low, _NEUTRAL_COLOUR, 128), np.linspace(_NEUTRAL_COLOUR, high, 128))
    return ColourBar(np.vstack(halves).astype(np.uint8), labels)


def render_heat_maps(slide: Slide, mpp: float, layers: Sequence[HeatMapLayer]) -> list[bytes]:
    """Render the overview of `slide`, whose resolution is `mpp`, and then each of `layers`."""
    squares = [(layer.xy, layer.extent_px, layer.colours) for layer in layers]
    images, downsample = blend_layers(slide, squares, HEAT_MAP_SIDE_PX)
    legends = [None, *(layer.legend for layer in layers)]
    return [
        encode_jpeg(_annotate_image(image, mpp * downsample, legend))
        for image, legend in zip(images, legends, strict=True)
    ]


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(findfont("DejaVu Sans"), _FONT_SIZE_PX)


def _annotate_image(rgb: np.ndarray, mpp: float, legend: Legend | None) -> np.ndarray:
    """Return `rgb` above its scale bar and `legend`, on a canvas of a fixed width."""
    max_line_count = 4 + (len(legend) if isinstance(legend, Mapping) else 0)
    canvas = Image.new(
        "RGB", (HEAT_MAP_SIDE_PX, len(rgb) + _LINE_HEIGHT_PX * max_line_count), "white"
    )
    canvas.paste(Image.fromarray(rgb))
    draw = ImageDraw.Draw(canvas)
    draw.font = _load_font()
    y = _draw_scale_bar(draw, len(rgb) + _MARGIN_PX, mpp)
    if isinstance(legend, ColourBar):
        bar = cv2.resize(legend.colours[None], (HEAT_MAP_SIDE_PX, _BAR_HEIGHT_PX))
        canvas.paste(Image.fromarray(bar), (0, y))
        y += _BAR_HEIGHT_PX + _MARGIN_PX // 2
        for fraction, label, anchor in zip(
            (0, 0.5, 1), legend.labels, ("la", "ma", "ra"), strict=True
        ):
            draw.text((fraction * HEAT_MAP_SIDE_PX, y), label, "black", anchor=anchor)
        y += _LINE_HEIGHT_PX
    elif legend:
        y = _draw_class_legend(draw, y, legend)
    return np.asarray(canvas)[:y]


def _draw_scale_bar(draw: ImageDraw.ImageDraw, y: int, mpp: float) -> int:
    """Draw a bar of a round length at `y`, and return the y below it."""
    max_length_um = mpp * HEAT_MAP_SIDE_PX / 3
    power = 10 ** math.floor(math.log10(max_length_um))
    length_um = max(factor * power for factor in (1, 2, 5) if factor * power <= max_length_um)
    length_px = round(length_um / mpp)
    draw.rectangle((0, y + 12, length_px - 1, y + 18), "black")
    label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    draw.text((length_px + _MARGIN_PX, y), label, "black")
    return y + _LINE_HEIGHT_PX + _MARGIN_PX // 2


def _draw_class_legend(draw: ImageDraw.ImageDraw, y: int, legend: Mapping[str, int]) -> int:
    """Draw a swatch and a name for each class from `y`, and return the y below them."""
    x = 0.0
    colours = map_classes_to_colours(np.array(list(legend.values())))
    for name, colour in zip(legend, colours.tolist(), strict=True):
        width_px = _LINE_HEIGHT_PX + draw.textlength(name)
        if x and x + width_px > HEAT_MAP_SIDE_PX:
            x = 0
            y += _LINE_HEIGHT_PX
        draw.rectangle((x, y + 4, x + _FONT_SIZE_PX - 2, y + _FONT_SIZE_PX), tuple(colour))
        draw.text((x + _LINE_HEIGHT_PX, y), name, "black")
        x += width_px + 3 * _MARGIN_PX
    return y + _LINE_HEIGHT_PX
