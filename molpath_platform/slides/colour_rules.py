"""Select tissue by fixed colour thresholds, for stain fits with `white_balance: false`.

The selection decides which pixels such a fit sees, and so the input of every model that is stored
with that setting. Changing a threshold changes those models' scores.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.slides.levels import OPTICAL_DENSITY, WHITE, PixelArray
from molpath_platform.slides.masks import Mask

_MIN_TISSUE_CHROMA = 7


def find_tissue_by_colour(rgb: PixelArray) -> Mask:
    """Segment the pixels that have H&E colours, and are neither ink nor black padding.

    Args:
        rgb: An image at about 4 µm/px, (height, width, 3).
    """
    padding = _remove_small_objects(_compute_channel_max(rgb) <= 6, 5)
    channel_gains = WHITE / _estimate_background_colour(rgb)
    balanced = cv2.multiply(rgb, (*channel_gains, 0))
    return _find_tissue(balanced) & ~_find_pen(balanced) & ~padding


def _estimate_background_colour(rgb: PixelArray) -> NDArray[np.float64]:
    """Estimate the colour of glass. It is white if less than 2% of the image is glass."""
    green = cv2.extractChannel(rgb, 1)
    is_uniform = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8)) <= 4
    stride = max(1, max(green.shape) // 512)
    sample = rgb[::stride, ::stride][is_uniform[::stride, ::stride]]
    channel_min = sample.min(axis=1, initial=WHITE)
    channel_max = sample.max(axis=1, initial=0)
    sample = sample[(channel_min > 170) & (channel_min < WHITE) & (channel_max - channel_min < 25)]
    if len(sample) < 0.02 * green.size / stride**2:
        return np.full(3, float(WHITE))
    brighter_half = sample[sample[:, 1] >= np.median(sample[:, 1])]
    return np.median(brighter_half, axis=0)


def _find_pen(rgb: PixelArray) -> Mask:
    """Segment green, blue, black and red pen marks.

    Both H&E dyes absorb green most. Ink either does not, or is far more saturated than the dyes.
    """
    red, green, blue = (channel.astype(np.int16) for channel in cv2.split(rgb))
    channel_max = _compute_channel_max(rgb)
    is_green_or_blue = green - red > 10
    is_violet_blue = (blue - red > 85) & (red - green < 12)
    is_black = (channel_max < 110) & (np.maximum(red, blue) - green < 5 + channel_max // 7)
    non_red_ink = _remove_small_objects(is_green_or_blue | is_violet_blue | is_black, 3)
    return _apply_morphology(non_red_ink | _find_red_ink(rgb), cv2.MORPH_DILATE, 5)


def _find_red_ink(rgb: PixelArray) -> Mask:
    """Segment red ink. Its hue overlaps strong eosin, so the threshold adapts to the image."""
    red, green, blue = (cv2.LUT(channel, OPTICAL_DENSITY) for channel in cv2.split(rgb))
    chroma = green - red
    is_stained = chroma > 0.1
    if not is_stained.any():
        return is_stained
    redness = (blue - red) / np.maximum(chroma, 0.1)  # 0 is magenta, and 1 is pure red.
    threshold = np.clip(np.median(redness[is_stained][::7]) + 0.2, 0.58, 0.72)
    is_candidate = (redness > threshold) & (chroma > 0.3)
    ink_on_glass = _remove_small_objects(is_candidate & (red < 0.2 * chroma + 0.05), 3)
    max_red_on_tissue = np.minimum(0.35 * chroma + 0.05, 0.33)
    ink_on_tissue = _remove_small_objects(is_candidate & (red < max_red_on_tissue), 7)
    is_near_ink = _apply_morphology(ink_on_glass | ink_on_tissue, cv2.MORPH_DILATE, 15)
    return is_near_ink & (redness > 0.5) & (chroma > 0.2)


def _find_tissue(rgb: PixelArray) -> Mask:
    """Apply a fixed chroma threshold. Otsu's would split the tissue in an image without glass."""
    red, green, blue = cv2.split(rgb)
    is_stained = cv2.subtract(cv2.max(red, blue), green) >= _MIN_TISSUE_CHROMA
    return _apply_morphology(is_stained, cv2.MORPH_CLOSE, 5)


def _compute_channel_max(rgb: PixelArray) -> PixelArray:
    red, green, blue = cv2.split(rgb)
    return cv2.max(cv2.max(red, green), blue)


def _remove_small_objects(mask: Mask, kernel_px: int) -> Mask:
    return _apply_morphology(mask, cv2.MORPH_OPEN, kernel_px)


def _apply_morphology(mask: Mask, operation: int, kernel_px: int) -> Mask:
    kernel = np.ones((kernel_px, kernel_px), np.uint8)
    return cv2.morphologyEx(mask.view(np.uint8), operation, kernel).view(bool)
