"""Lay a grid over a slide, and sample windows of its tissue."""

import numpy as np
from numpy.typing import NDArray

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.levels import PixelArray
from molpath_platform.slides.masks import Mask
from molpath_platform.slides.overview import Overview
from molpath_platform.slides.sampling import compute_sampling_order
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import TileReader

MAX_TILE_COUNT = 4_000_000
_WINDOW_COUNT = 32
_WINDOW_UM = 48
_WINDOW_PX = 96


def build_grid(slide: Slide, extent: int) -> NDArray[np.int64]:
    """List the complete tiles of the scanned area in row-major order.

    Args:
        slide: The open slide.
        extent: The tiles' side length in level-0 pixels.

    Returns:
        The (column, row) of each tile, (tiles, 2).

    Raises:
        SlideError: The grid has more than `MAX_TILE_COUNT` tiles.
    """
    left, top, right, bottom = slide.bounds
    column_count = _count_tiles(right - left, extent)
    row_count = _count_tiles(bottom - top, extent)
    tile_count = column_count * row_count
    if tile_count > MAX_TILE_COUNT:
        raise SlideError(
            f"Too many tiles ({tile_count:,}; the limit is {MAX_TILE_COUNT:,}). Check the slide's "
            "mpp, or use larger tiles.",
            SlideFailureCode.TOO_LARGE,
        )
    return np.indices((row_count, column_count), np.int64)[::-1].reshape(2, -1).T


def _count_tiles(length_px: int, extent: int) -> int:
    """Count the complete tiles along one axis. A `length_px` of 95% of `extent` yields one."""
    return length_px // extent or int(length_px >= 0.95 * extent)


def sample_windows(slide: Slide, slide_mpp: float, overview: Overview, mask: Mask) -> PixelArray:
    """Read evenly spaced windows at about 0.5 µm/px, independently of any tiling.

    Args:
        slide: The open slide.
        slide_mpp: The resolution of level 0 in µm/px.
        overview: The slide's overview.
        mask: The pixels of `overview` to sample from.

    Returns:
        Up to 32 RGB windows, (windows, 96, 96, 3).
    """
    extent = _WINDOW_PX * max(1, round(_WINDOW_UM / _WINDOW_PX / slide_mpp))
    stride = max(extent, 2 * round(overview.downsample))
    cells = build_grid(slide, stride)
    xy = cells * stride + slide.bounds[:2]
    coverage = overview.compute_coverage(mask, xy, extent)
    min_coverage = 0.8 * coverage.max(initial=0)
    candidate_indices = np.flatnonzero((coverage > 0) & (coverage >= min_coverage))
    order = compute_sampling_order(cells[candidate_indices], seed=0)
    selected_indices = candidate_indices[order[:_WINDOW_COUNT]]
    windows = TileReader(slide, extent, _WINDOW_PX).read_batch(xy[selected_indices])
    return windows.pixels[windows.readable]
