"""Check from a small pixel sample that a slide is decodable and brightfield."""

from pathlib import Path

import numpy as np

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.colour_checks import is_fluorescence
from molpath_platform.slides.header import SlideHeader
from molpath_platform.slides.levels import WHITE, PixelArray
from molpath_platform.slides.readers.checks import build_not_brightfield_error
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import TileReader

_WINDOWS_PER_AXIS = 4
_WINDOW_PX = 64
_MIN_BRIGHTFIELD_LEVEL = 80


def probe_slide(path: Path) -> SlideHeader:
    """Open a slide, check a 4 by 4 grid of windows at low resolution, and return its header.

    Args:
        path: The slide file.

    Raises:
        SlideError: The slide cannot be opened or decoded, or is not brightfield.
    """
    with Slide(path) as slide:
        left, top, right, bottom = slide.bounds
        shorter_side_px = min(right - left, bottom - top)
        level = slide.select_level(shorter_side_px / (_WINDOWS_PER_AXIS * _WINDOW_PX))
        extent = min(round(_WINDOW_PX * level.downsample), shorter_side_px)
        relative_offsets = (np.arange(_WINDOWS_PER_AXIS) + 0.5) / _WINDOWS_PER_AXIS
        x_offsets = left + relative_offsets * (right - left - extent)
        y_offsets = top + relative_offsets * (bottom - top - extent)
        corners = np.array([(x, y) for y in y_offsets for x in x_offsets], np.int64)
        windows = TileReader(slide, extent, _WINDOW_PX).read_batch(corners)
    if not windows.readable.any():
        raise SlideError(
            "Unreadable: the pixel data cannot be decoded. Copy or export the file again.",
            SlideFailureCode.UNREADABLE,
        )
    pixels = np.vstack(list(windows.pixels[windows.readable]))
    if is_fluorescence(pixels) or (not slide.is_declared_rgb and _is_mostly_dark(pixels)):
        raise build_not_brightfield_error("the image is dark-field, such as fluorescence")
    return slide.header


def _is_mostly_dark(rgb: PixelArray) -> bool:
    """Return whether most pixels are dark. Pure black and white are unscanned, and ignored."""
    brightness = rgb.mean(axis=2)
    scanned_brightness = brightness[(brightness > 0) & (brightness < WHITE)]
    return bool(scanned_brightness.size and np.median(scanned_brightness) < _MIN_BRIGHTFIELD_LEVEL)
