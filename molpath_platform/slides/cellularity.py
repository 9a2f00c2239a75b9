"""Estimate the nucleus density and the colour variance of a tile."""

import cv2
import numpy as np

from molpath_platform.slides.levels import OPTICAL_DENSITY, PixelArray, resize_square

_DETECTION_MPP = 1.5
_SIGMA_PX = 1.6
_MIN_RESPONSE = 0.09


def estimate_nuclei_per_mm2(tile: PixelArray, mpp: float) -> float:
    """Estimate the nuclei per mm² from the peaks of the Laplacian of Gaussian.

    The filter runs on the red channel, which haematoxylin absorbs strongly and eosin weakly.

    Args:
        tile: A square RGB image, (side, side, 3).
        mpp: The resolution of `tile` in µm/px.
    """
    resampled = resize_square(tile, max(8, round(len(tile) * mpp / _DETECTION_MPP)))
    red_density = cv2.LUT(cv2.extractChannel(resampled, 0), OPTICAL_DENSITY)
    smoothed = cv2.GaussianBlur(red_density, (0, 0), _SIGMA_PX)
    response = cv2.Laplacian(smoothed, -1) * -(_SIGMA_PX**2)
    local_maximum = cv2.dilate(response, np.ones((5, 5), np.uint8))
    is_peak = (response >= local_maximum) & (response > _MIN_RESPONSE)
    area_mm2 = (len(tile) * mpp / 1000) ** 2
    return float(is_peak.sum() / area_mm2)


def compute_colour_variance(tile: PixelArray) -> float:
    """Compute the variance of the pixel values, averaged over the channels.

    Args:
        tile: An RGB image, (height, width, 3).
    """
    _, channel_std = cv2.meanStdDev(tile)
    return float((channel_std**2).mean())
