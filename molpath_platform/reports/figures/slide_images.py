"""Images of slides and tiles: heat maps, Grad-CAM overlays and thumbnails."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from PIL import Image

from molpath_platform.reports.figures.plotting import COLOURS, create_panels
from molpath_platform.slides.levels import PixelArray, resize_square
from molpath_platform.slides.overview import read_overview, resize_to_fit
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import CornerArray, TileReader

_HEAT_MAP_SIDE_PX = 840
_THUMBNAIL_SIDE_PX = 160
_MIN_ATTENTION_RATIO = 4.0


def map_values_to_colours(values: np.ndarray) -> np.ndarray:
    """Map `values` in [0, 1] to viridis colours: uint8 RGB along a new last axis."""
    return colormaps["viridis"](values.astype(float), bytes=True)[..., :3]


def map_attention_to_colours(attention: np.ndarray) -> tuple[float, np.ndarray]:
    """Colour a slide's (tiles,) `attention` by its ratio to uniform attention, on a log scale.

    The scale spans at least a quarter to four times the mean, so that flat attention looks flat.

    Returns:
        The ratio at the top of the scale, and the (tiles, 3) uint8 RGB colours.
    """
    ratios = attention / (attention.mean() or 1)
    max_ratio = max(_MIN_ATTENTION_RATIO, float(ratios.max()))
    log_ratios = np.log(ratios.clip(1 / max_ratio)) / np.log(max_ratio)
    return max_ratio, map_values_to_colours((1 + log_ratios) / 2)


def map_classes_to_colours(class_indices: np.ndarray) -> np.ndarray:
    """Map (n,) `class_indices` to the palette's colours, as (n, 3) uint8 RGB."""
    return (255 * to_rgba_array(COLOURS)[class_indices % len(COLOURS), :3]).astype(np.uint8)


def render_tile_overlay(tile: PixelArray, values: np.ndarray) -> bytes:
    """Render a JPEG thumbnail of `tile` blended equally with a heat map.

    Args:
        tile: (height, width, 3) uint8 RGB.
        values: (height, width) values in [0, 1].
    """
    blended = np.asarray(tile // 2 + map_values_to_colours(values) // 2)
    return encode_jpeg(resize_square(blended, _THUMBNAIL_SIDE_PX))


def draw_heat_map(
    slide: Slide,
    xy: CornerArray,
    extent_px: int,
    values: np.ndarray,
    title: str,
    legend: str,
    limits: tuple[float, float] | None,
) -> Figure:
    """Draw the slide's overview beside a heat map with a colour bar.

    Args:
        slide: The open slide.
        xy: (tiles, 2) top-left corners in level-0 pixels.
        extent_px: Side of a tile in level-0 pixels.
        values: (tiles,) values to display.
        title: Title of the overview panel.
        legend: Label of the colour bar.
        limits: Range of the colour bar, or None for the range of `values`.
    """
    min_value, max_value = limits or (values.min(), values.max())
    normalize = Normalize(min_value, max_value)
    tile_colours = map_values_to_colours(np.asarray(normalize(values)))
    images, _ = blend_layers(slide, [(xy, extent_px, tile_colours)], _HEAT_MAP_SIDE_PX)
    height_in, width_in = np.divide(images[0].shape[:2], 100)
    figure, panels = create_panels(2, max(width_in, 3) + 0.6, max(height_in, 3) + 0.6)
    panel_titles = (title, "Grey tissue was not scored")
    for axes, image, panel_title in zip(panels, images, panel_titles, strict=True):
        axes.imshow(image)
        axes.set_title(panel_title)
        axes.set_axis_off()
    figure.colorbar(ScalarMappable(normalize, "viridis"), ax=panels, label=legend, shrink=0.6)
    return figure


def render_tile(
    slide: Slide, x: int, y: int, extent_px: int, size_px: int = _THUMBNAIL_SIDE_PX
) -> bytes:
    """Render one tile as a JPEG, without stain normalisation.

    Args:
        slide: The open slide.
        x: Left edge in level-0 pixels.
        y: Top edge in level-0 pixels.
        extent_px: Side of the tile in level-0 pixels.
        size_px: Side of the JPEG.
    """
    batch = TileReader(slide, extent_px, size_px).read_batch(np.array([[x, y]]))
    return encode_jpeg(batch.pixels[0])


def blend_layers(
    slide: Slide, layers: Sequence[tuple[CornerArray, int, np.ndarray]], side_px: int
) -> tuple[list[PixelArray], float]:
    """Tint greyscale copies of a slide's overview.

    Args:
        slide: The open slide.
        layers: For each copy, the (squares, 2) top-left corners and the side of its squares in
            level-0 pixels, and their (squares, 3) uint8 colours.
        side_px: The longer side of the images.

    Returns:
        The overview followed by the copies, and the number of level-0 pixels per image pixel.
    """
    overview = read_overview(slide, 1, max_side_px=2 * side_px)
    thumbnail = resize_to_fit(overview.rgb, side_px)
    downsample = overview.downsample * max(overview.rgb.shape[:2]) / side_px
    grey = cv2.cvtColor(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    images = [thumbnail]
    for xy, extent_px, colours in layers:
        starts = np.rint((xy - overview.origin) / downsample).astype(int)
        stops = np.rint((xy + extent_px - overview.origin) / downsample).astype(int)
        boxes = np.hstack([starts, np.maximum(stops, starts + 1)]).clip(0).tolist()
        tint = grey.copy()
        for (x0, y0, x1, y1), colour in zip(boxes, colours, strict=True):
            tint[y0:y1, x0:x1] = colour
        images.append(np.asarray(cv2.addWeighted(tint, 0.65, grey, 0.35, 0), np.uint8))
    return images, downsample


def encode_jpeg(rgb: PixelArray) -> bytes:
    """Encode the image `rgb` as a JPEG."""
    stream = io.BytesIO()
    Image.fromarray(rgb).save(stream, "JPEG", quality=80)
    return stream.getvalue()
