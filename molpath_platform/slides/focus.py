"""Measure sharpness from the Laplacian at a fixed physical scale."""

import cv2
import numpy as np

from molpath_platform.slides.levels import PixelArray, resize_square

MIN_SHARPNESS = 3.2
_FOCUS_MPP = 1.0
_WINDOW_PX = 11
_SMOOTHING_SIGMA_PX = 1.5
_NOISE_FLOOR = 2.0
_DARK_BRIGHTNESS_THRESHOLD = 75
_MIN_DARK_CONTRAST = 0.3
_GREY_WEIGHTS = np.full((1, 3), 1 / 3, np.float32)


def compute_sharpness(tile: PixelArray, mpp: float) -> float:
    """Compute the ratio of the Laplacian's standard deviation before and after smoothing.

    Contrast cancels in the ratio, so one threshold applies to weak and strong staining.

    Args:
        tile: A square RGB image, (side, side, 3).
        mpp: The resolution of `tile` in µm/px.

    Returns:
        The sharpness. A value below `MIN_SHARPNESS` indicates blur.
    """
    grey = _convert_to_grey(tile, mpp)
    fine_std = _compute_laplacian_std(grey)
    coarse_std = _compute_laplacian_std(_smooth_image(grey))
    ratio = max(fine_std - _NOISE_FLOOR, 0) / (coarse_std + 1e-3)
    brightness = cv2.mean(grey)[0]
    if brightness < _DARK_BRIGHTNESS_THRESHOLD:
        # A tissue fold is dark and out of focus, but sensor noise inflates its ratio. Darkly
        # stained tissue differs from a fold by a high fine_std relative to its brightness.
        return min(ratio, MIN_SHARPNESS * fine_std / max(brightness, 1) / _MIN_DARK_CONTRAST)
    return ratio


def compute_local_sharpness(rgb: PixelArray, mpp: float) -> np.ndarray:
    """Compute the sharpness ratio in a sliding window.

    Args:
        rgb: A square RGB image, (side, side, 3).
        mpp: The resolution of `rgb` in µm/px.

    Returns:
        A square float32 map at 1 µm/px, or at `mpp` if that is coarser.
    """
    grey = _convert_to_grey(rgb, mpp)
    fine_rms = _compute_local_laplacian_rms(grey)
    coarse_rms = _compute_local_laplacian_rms(_smooth_image(grey))
    return (fine_rms - _NOISE_FLOOR) / (coarse_rms + 1e-3)


def _convert_to_grey(tile: PixelArray, mpp: float) -> np.ndarray:
    """Downscale `tile` to `_FOCUS_MPP` if it is finer, and average its channels."""
    size_px = max(16, round(len(tile) * min(1, mpp / _FOCUS_MPP)))
    return cv2.transform(resize_square(tile, size_px).astype(np.float32), _GREY_WEIGHTS)


def _smooth_image(grey: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(grey, (0, 0), _SMOOTHING_SIGMA_PX)


def _compute_laplacian_std(grey: np.ndarray) -> float:
    _, std = cv2.meanStdDev(cv2.Laplacian(grey, -1))
    return float(std.item())


def _compute_local_laplacian_rms(grey: np.ndarray) -> np.ndarray:
    mean_square = cv2.blur(cv2.Laplacian(grey, -1) ** 2, (_WINDOW_PX, _WINDOW_PX))
    return cv2.sqrt(cv2.max(mean_square, 0.0))
