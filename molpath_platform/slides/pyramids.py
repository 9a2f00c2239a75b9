"""Select a level of a pyramid, and combine pyramids: stretched in y, or side by side."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from molpath_platform.slides.levels import WHITE, Level, PixelArray
from molpath_platform.slides.tiled_level import TiledLevel, TileGrid, TileSource

type Pyramid = Callable[[float], Level]
"""Maps a downsample to the coarsest level that is at least as fine, or else to level 0."""

# A level of 4.0003 is selected for a downsample of 4.
_DOWNSAMPLE_TOLERANCE = 1.02


class FocalStack(NamedTuple):
    """Hold the pixels of a scene.

    Attributes:
        planes: The pyramid of each focal plane.
        notes: The entries of `SlideHeader.decoding`.
        is_declared_rgb: False for three separate channels, which may be fluorophores.
    """

    planes: Sequence[Pyramid]
    notes: Sequence[str] = ()
    is_declared_rgb: bool = True


class Placement(NamedTuple):
    """Locate a pyramid in a mosaic, in level-0 pixels."""

    pyramid: Pyramid
    left: int
    top: int
    width: int
    height: int


def build_pyramid(downsamples: Sequence[float], open_level: Callable[[int], Level]) -> Pyramid:
    """Build a pyramid that opens each level on first use.

    Args:
        downsamples: The downsample of each level, in increasing order.
        open_level: Opens the level with an index.
    """
    get_level = cache(open_level)

    def select_level(downsample: float) -> Level:
        fine_count = sum(value <= downsample * _DOWNSAMPLE_TOLERANCE for value in downsamples)
        return get_level(max(fine_count - 1, 0))

    return select_level


def build_tiled_pyramid(
    grids: Sequence[TileGrid],
    source_factories: Sequence[Callable[[], TileSource]],
    downsamples: Sequence[float] | None = None,
) -> Pyramid:
    """Build a pyramid of `TiledLevel`s.

    Args:
        grids: The grid of each level, from the finest.
        source_factories: For each level, the function that opens its tiles.
        downsamples: The downsample of each level. By default, it follows from the sizes.
    """
    base = grids[0]
    level_downsamples = downsamples or [
        (base.width / grid.width + base.height / grid.height) / 2 for grid in grids
    ]
    return build_pyramid(
        level_downsamples,
        lambda index: TiledLevel(source_factories[index](), level_downsamples[index]),
    )


def stretch_pyramid(pyramid: Pyramid, y_scale: float) -> Pyramid:
    """Return `pyramid` with its height multiplied by `y_scale`."""
    return lambda downsample: _StretchedLevel(pyramid(downsample / max(y_scale, 1)), y_scale)


def build_mosaic(placements: Sequence[Placement]) -> Pyramid:
    """Return the pyramid that shows `placements`, which do not overlap, on white."""
    return lambda downsample: _MosaicLevel(placements, downsample)


class _StretchedLevel:
    def __init__(self, level: Level, y_scale: float) -> None:
        self.downsample = level.downsample
        self._level = level
        self._y_scale = y_scale

    def read_region(self, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        height_px = max(1, round(side_px / self._y_scale))
        square_px = max(side_px, height_px)
        region = self._level.read_region(x, round(y / self._y_scale), square_px, square_px)
        region = region[:height_px, :side_px]
        # One axis may shrink while the other grows, and each needs its own interpolation.
        for size in ((size_px, height_px), (size_px, size_px)):
            is_shrunk = math.prod(size) < math.prod(region.shape[:2])
            interpolation = cv2.INTER_AREA if is_shrunk else cv2.INTER_CUBIC
            region = cv2.resize(region, size, interpolation=interpolation)
        return region


class _MosaicLevel:
    def __init__(self, placements: Sequence[Placement], downsample: float) -> None:
        self._parts = [(placement, placement.pyramid(downsample)) for placement in placements]
        self.downsample = min(level.downsample for _, level in self._parts)

    def read_region(self, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        extent_px = side_px * self.downsample
        region = np.full((size_px, size_px, 3), WHITE, np.uint8)
        for placement, level in self._parts:
            left = x - placement.left
            top = y - placement.top
            if -extent_px < left < placement.width and -extent_px < top < placement.height:
                level_side_px = max(1, round(extent_px / level.downsample))
                np.minimum(region, level.read_region(left, top, level_side_px, size_px), out=region)
        return region
