"""Estimate the colour of empty glass, which depends on the scanner, and balance images to it."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.slides.levels import WHITE, PixelArray

type Colour = NDArray[np.float64]
"""Red, green and blue from 0 to 255, (3,)."""

_SAMPLE_SIDE_PX = 512
_WINDOW = np.ones((5, 5), np.uint8)
_MIN_BRIGHTNESS = 130
_MAX_SATURATION = 0.3
_COLOUR_TOLERANCE = 10
_TYPICAL_GLASS_LEVEL = 240
# A smaller uniform area can be a patch of blurred tissue.
_MIN_COLOURED_GLASS_AREA_PX = 2500


def estimate_white_point(rgb: PixelArray) -> Colour:
    """Estimate the colour of empty glass.

    It is the colour of the bright, uniform area. In an image without one, it is that of the
    brightest gaps in the tissue, unless they are stained, in which case it is a neutral grey.

    Args:
        rgb: An image at 1 µm/px or coarser, (height, width, 3).
    """
    sample = _downsample_image(rgb)
    glass_colour = _find_uniform_glass(sample)
    if glass_colour is not None:
        return glass_colour
    pixels = sample.reshape(-1, 3)
    colour = np.median(pixels[pixels[:, 1] >= np.quantile(pixels[:, 1], 0.995)], axis=0)
    if _is_glass_colour(colour) and _compute_pinkness(colour) < 0.05:
        # Narrow gaps are mixed with the stain around them, which lowers green.
        red, green, blue = colour
        return np.array([red, max(green, min(red, blue)), blue])
    return np.full(3, max(colour.max(), _TYPICAL_GLASS_LEVEL), np.float64)


def balance_white(rgb: PixelArray, white_point: Colour) -> PixelArray:
    """Scale each channel of `rgb`, (..., 3), so that `white_point` becomes white."""
    balanced = np.empty(rgb.shape, np.uint8)
    if rgb.size:
        cv2.multiply(rgb.reshape(1, -1, 3), (*WHITE / white_point, 0), balanced.reshape(1, -1, 3))
    return balanced


def find_coloured_glass(rgb: PixelArray) -> Colour | None:
    """Return the colour of a large, uniform, saturated area, if nothing in `rgb` is like glass."""
    sample = _downsample_image(rgb)
    pixels = sample[(_compute_local_range(sample) <= 2) & (sample.max(axis=2) >= _MIN_BRIGHTNESS)]
    if not len(pixels):
        return None
    colour = np.median(pixels, axis=0)
    min_area_px = max(0.1 * sample[..., 0].size, _MIN_COLOURED_GLASS_AREA_PX)
    if _is_similar(pixels, colour).sum() < min_area_px or _is_glass_colour(colour):
        return None
    is_bright = sample.max(axis=2) > 0.85 * colour.max()
    has_glass = np.mean(is_bright & _is_glass_colour(sample, max_saturation=0.15)) > 0.02
    return None if has_glass else colour


def _find_uniform_glass(sample: PixelArray) -> Colour | None:
    local_range = _compute_local_range(sample)
    is_fill = sample.min(axis=2) == WHITE
    is_candidate = (local_range <= 5) & ~is_fill & _is_glass_colour(sample)
    scanned_green = sample[~is_fill, 1]
    pixels = sample[is_candidate]
    if len(pixels) <= 0.01 * len(scanned_green):
        return None
    colour = np.median(pixels[pixels[:, 1] >= np.median(pixels[:, 1])], axis=0)
    if np.mean(scanned_green > colour[1] + _COLOUR_TOLERANCE) > 0.05:
        return None
    # Hyaline and colloid are pink and smooth too, but never as uniform as glass.
    uniform_count = np.count_nonzero(is_candidate & (local_range <= 3))
    if _compute_pinkness(colour) > 0.05 and uniform_count < 0.05 * len(scanned_green):
        return None
    # Pure white is either the fill of unscanned areas, which borders on glass, or clipped glass.
    fill = cv2.morphologyEx(is_fill.view(np.uint8), cv2.MORPH_OPEN, _WINDOW)
    is_border = cv2.dilate(fill, _WINDOW, iterations=2) > cv2.dilate(fill, _WINDOW)
    if fill.mean() > 0.02 and is_border.any():
        return colour if _is_similar(sample[is_border], colour).mean() > 0.4 else None
    return colour


def _downsample_image(rgb: PixelArray) -> PixelArray:
    """Average squares of pixels, so that the longer side is at most `_SAMPLE_SIDE_PX`."""
    factor = math.ceil(max(rgb.shape[:2]) / _SAMPLE_SIDE_PX)
    height, width = (max(1, side_px // factor) for side_px in rgb.shape[:2])
    cropped = rgb[: height * factor, : width * factor]
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)


def _compute_local_range(rgb: PixelArray) -> NDArray[np.uint8]:
    return cv2.morphologyEx(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.MORPH_GRADIENT, _WINDOW)


def _is_glass_colour(
    colours: np.ndarray, max_saturation: float = _MAX_SATURATION
) -> NDArray[np.bool_]:
    brightness = colours.max(axis=-1)
    is_neutral = colours.min(axis=-1) >= (1 - max_saturation) * brightness
    return is_neutral & (brightness >= _MIN_BRIGHTNESS)


def _is_similar(pixels: PixelArray, colour: Colour) -> NDArray[np.bool_]:
    return np.abs(pixels - colour).max(axis=-1) <= _COLOUR_TOLERANCE


def _compute_pinkness(colour: Colour) -> float:
    """Compute the relative deficit of green, which both H&E dyes absorb most."""
    red, green, blue = colour
    return 1 - 2 * green / (red + blue)
