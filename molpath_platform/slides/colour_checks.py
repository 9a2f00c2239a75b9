"""Recognise images that are not H&E, or that were decoded in the wrong colours."""

import cv2
import numpy as np

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.levels import OPTICAL_DENSITY, WHITE, PixelArray
from molpath_platform.slides.white_point import find_coloured_glass

_MIN_STAINED_DENSITY = 0.12
_MIN_STAINED_PIXEL_COUNT = 1000
_MIN_DAB_FRACTION = 0.005
_MAX_EOSIN_FRACTION = 0.05


def is_fluorescence(rgb: PixelArray) -> bool:
    """Return whether an image is dark-field: nearly every pixel has a channel near zero.

    Args:
        rgb: An image, (height, width, 3). Pure white pixels count as unscanned and are ignored.
    """
    red, green, blue = cv2.split(rgb)
    channel_min = cv2.min(cv2.min(red, green), blue)
    is_scanned = channel_min < WHITE
    if not is_scanned.any() or np.median(channel_min[is_scanned]) > 12:
        return False
    foreground_min = channel_min[is_scanned & (cv2.max(cv2.max(red, green), blue) > 12)]
    return bool(foreground_min.size == 0 or np.quantile(foreground_min, 0.9) < 20)


def check_glass_colour(rgb: PixelArray) -> None:
    """Check that the glass in the overview `rgb` is no more than tinted.

    Raises:
        SlideError: The glass is strongly coloured.
    """
    colour = find_coloured_glass(rgb)
    if colour is not None:
        red, green, blue = colour.round().astype(int)
        raise SlideError(
            f"Not H&E colours: the glass is RGB ({red}, {green}, {blue}). The file probably "
            "declares the wrong colour space. Export or scan the slide again.",
            SlideFailureCode.NOT_HE,
        )


def check_he_stain(rgb: PixelArray) -> None:
    """Check that white-balanced tissue pixels `rgb`, (..., 3), are not immunohistochemistry.

    Both conditions are needed: faded H&E lacks eosin, and pigment in H&E is as brown as DAB.

    Raises:
        SlideError: The tissue has brown DAB and almost no eosin.
    """
    dab_fraction, eosin_fraction = compute_dye_fractions(rgb)
    if dab_fraction >= _MIN_DAB_FRACTION and eosin_fraction <= _MAX_EOSIN_FRACTION:
        raise SlideError(
            f"Not H&E: {dab_fraction:.1%} of the stained pixels are brown and {eosin_fraction:.1%} "
            "are pink, as in immunohistochemistry. To use such slides, set `tiles.require_he` to "
            "false.",
            SlideFailureCode.NOT_HE,
        )


def compute_dye_fractions(rgb: PixelArray) -> tuple[float, float]:
    """Compute the fractions of stained pixels that have the hue of DAB, and that of eosin.

    Args:
        rgb: White-balanced pixels, (..., 3).

    Returns:
        Both fractions. They are 0 if too few pixels are stained.
    """
    density = OPTICAL_DENSITY[rgb.reshape(-1, 3)]
    red, green, blue = density[density.mean(axis=1) > _MIN_STAINED_DENSITY].T
    if len(red) < _MIN_STAINED_PIXEL_COUNT:
        return 0, 0
    # Red cells also absorb blue most, but far less red than DAB does.
    is_dab = (blue > 0.4) & (blue > green) & (blue > 1.3 * red) & (red > 0.4 * green)
    is_pink = (green > 1.4 * red) & (green > 1.15 * blue)
    is_red = (red < 0.35 * green) & (blue < 1.2 * green)
    return float(is_dab.mean()), float((is_pink | is_red).mean())
