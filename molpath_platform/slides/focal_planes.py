"""Choose the sharpest focal plane of a z-stack."""

from collections.abc import Sequence
from contextlib import suppress

import cv2
import numpy as np

from molpath_platform.slides.levels import Level, PixelArray, UnreadableRegionError
from molpath_platform.slides.pyramids import Pyramid

_CANDIDATES_PER_AXIS = 16
_PREVIEW_PX = 16
_WINDOW_COUNT = 12
_WINDOW_PX = 192
_FOCUS_MPP = 0.5
# Sensor noise is the same in every plane, and would dominate an unsmoothed Laplacian.
_SMOOTHING_SIGMA_PX = 1.0


def find_sharpest_plane(
    planes: Sequence[Pyramid], size_px: tuple[int, int], mpp: float | None
) -> int:
    """Return the index of the plane with the most detail in the same few windows of tissue.

    Args:
        planes: The pyramid of each focal plane.
        size_px: The width and height of level 0.
        mpp: The resolution of level 0 in µm/px, if it is known.
    """
    downsample = max(1, round(_FOCUS_MPP / (mpp or _FOCUS_MPP)))
    extent_px = min(_WINDOW_PX * downsample, *size_px)
    corners = _find_tissue_windows(planes[len(planes) // 2], size_px, extent_px)
    window_px = max(1, extent_px // downsample)
    scores = []
    for plane in planes:
        level = plane(downsample)
        windows = (_read_window(level, corner, extent_px, window_px) for corner in corners)
        scores.append(sum(map(_measure_detail, windows)))
    return int(np.argmax(scores))


def _find_tissue_windows(
    pyramid: Pyramid, size_px: tuple[int, int], extent_px: int
) -> list[tuple[int, int]]:
    """Return the corners of the pinkest windows. Marker ink is above the tissue, and not pink."""
    x_offsets, y_offsets = (
        np.linspace(0, side - extent_px, min(_CANDIDATES_PER_AXIS, side // extent_px), dtype=int)
        for side in size_px
    )
    level = pyramid(extent_px / _PREVIEW_PX)

    def measure_stain(corner: tuple[int, int]) -> float:
        red, green, blue, _ = cv2.mean(_read_window(level, corner, extent_px, _PREVIEW_PX))
        return min(red, blue) - green

    corners = [(x, y) for y in y_offsets.tolist() for x in x_offsets.tolist()]
    return sorted(corners, key=measure_stain, reverse=True)[:_WINDOW_COUNT]


def _read_window(level: Level, corner: tuple[int, int], extent_px: int, size_px: int) -> PixelArray:
    """Read a window, which is black if it is corrupt."""
    with suppress(UnreadableRegionError):
        return level.read_region(*corner, max(1, round(extent_px / level.downsample)), size_px)
    return np.zeros((size_px, size_px, 3), np.uint8)


def _measure_detail(window: PixelArray) -> float:
    grey = cv2.cvtColor(window, cv2.COLOR_RGB2GRAY).astype(np.float32)
    return float(cv2.Laplacian(cv2.GaussianBlur(grey, (0, 0), _SMOOTHING_SIGMA_PX), -1).std())
