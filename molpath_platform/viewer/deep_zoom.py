"""Render a slide as the JPEG tiles of a Deep Zoom pyramid, and as crops and thumbnails.

The pyramid covers all level-0 pixels from (0, 0), whatever the slide's bounds, so that the
coordinates of the tables apply to it unchanged.
"""

import math
import threading
import weakref
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import simplejpeg

from molpath_platform.slides.levels import (
    WHITE,
    Level,
    PixelArray,
    UnreadableRegionError,
    resize_square,
)
from molpath_platform.slides.overview import read_overview, resize_to_fit
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.stain import StainFit

TILE_PX = 512
_JPEG_QUALITY = 85
# A tile that needs a larger square of its level is composed from the four tiles below it.
_MAX_READ_PX = 4 * TILE_PX + 64
_UNREADABLE_GREY = 128

type TileLoader = Callable[[int, int, int], bytes]
"""Maps (level, column, row) to the JPEG of that tile, from a cache."""


class DeepZoomImage:
    """Render one slide. The methods are thread-safe, and the file is closed on garbage collection.

    Args:
        path: The slide's main file.
        apply_icc: Whether to convert pixels to sRGB with the file's ICC profile.

    Raises:
        SlideError: The file cannot be opened.
    """

    def __init__(self, path: Path, *, apply_icc: bool) -> None:
        self._slide = Slide(path, apply_icc=apply_icc, round_downsamples=True)
        weakref.finalize(self, self._slide.close)
        self._level_lock = threading.Lock()
        self.header = self._slide.header
        self.bounds = self._slide.bounds
        self.y_scale = self._slide.y_scale
        self.max_level = (max(self.header.width_px, self.header.height_px) - 1).bit_length()

    def compute_tile_size(self, level: int, column: int, row: int) -> tuple[int, int] | None:
        """Return the (width, height) of a tile, or None if the pyramid has no such tile."""
        if not 0 <= level <= self.max_level or min(column, row) < 0:
            return None
        downsample = 1 << (self.max_level - level)
        width = min(TILE_PX, -(-self.header.width_px // downsample) - column * TILE_PX)
        height = min(TILE_PX, -(-self.header.height_px // downsample) - row * TILE_PX)
        return (width, height) if min(width, height) > 0 else None

    def render_tile(
        self, level: int, column: int, row: int, stain: StainFit | None, load_tile: TileLoader
    ) -> bytes:
        """Render a tile that `compute_tile_size` accepts.

        Args:
            level: The Deep Zoom level. `max_level` is the full resolution.
            column: The tile's index from the left.
            row: The tile's index from the top.
            stain: The normalisation to apply.
            load_tile: Provides the tiles below this one, if the file has no level near it.
        """
        size = self.compute_tile_size(level, column, row)
        assert size is not None
        extent_px = TILE_PX << (self.max_level - level)
        x = column * extent_px
        y = row * extent_px
        left, top, right, bottom = self.bounds
        if x >= right or y >= bottom or x + extent_px <= left or y + extent_px <= top:
            pixels = _fill_square(TILE_PX, WHITE)
        elif extent_px / self._select_level(extent_px / TILE_PX).downsample > _MAX_READ_PX:
            pixels = self._compose_tile(level, column, row, load_tile)
        else:
            pixels = self._read_square(x, y, extent_px, TILE_PX, stain)
        return _encode_jpeg(pixels[: size[1], : size[0]])

    def render_crop(self, x: int, y: int, extent_px: int, size_px: int) -> bytes | None:
        """Render the square at (`x`, `y`) in `size_px` pixels, or None if it is too large."""
        if extent_px / self._select_level(extent_px / size_px).downsample > 4 * _MAX_READ_PX:
            return None
        return _encode_jpeg(self._read_square(x, y, extent_px, size_px, None))

    def render_thumbnail(self, side_px: int) -> bytes:
        """Render the scanned area, with a longer side of at most `side_px`."""
        left, top, right, bottom = self.bounds
        longer_side_px = max(right - left, bottom - top)
        downsample = 2 ** max(0, math.floor(math.log2(longer_side_px / side_px)))
        with self._level_lock:
            overview = read_overview(self._slide, downsample)
        return _encode_jpeg(resize_to_fit(overview.rgb, min(side_px, longer_side_px)))

    def _select_level(self, downsample: float) -> Level:
        with self._level_lock:  # The first use of a level reads the file's directory.
            return self._slide.select_level(downsample)

    def _read_square(
        self, x: int, y: int, extent_px: int, size_px: int, stain: StainFit | None
    ) -> PixelArray:
        level = self._select_level(extent_px / size_px)
        try:
            pixels = level.read_region(x, y, max(1, round(extent_px / level.downsample)), size_px)
        except UnreadableRegionError:
            return _fill_square(size_px, _UNREADABLE_GREY)  # White would look like glass.
        if stain is not None:
            pixels = pixels.copy()
            stain.apply_in_place(pixels)
        return pixels

    def _compose_tile(self, level: int, column: int, row: int, load_tile: TileLoader) -> PixelArray:
        pixels = _fill_square(2 * TILE_PX, WHITE)
        for row_offset, column_offset in product((0, 1), repeat=2):
            address = (level + 1, 2 * column + column_offset, 2 * row + row_offset)
            if size := self.compute_tile_size(*address):
                corner = pixels[row_offset * TILE_PX :, column_offset * TILE_PX :]
                corner[: size[1], : size[0]] = simplejpeg.decode_jpeg(load_tile(*address))
        return resize_square(pixels, TILE_PX)


def _fill_square(side_px: int, grey_level: int) -> PixelArray:
    return np.full((side_px, side_px, 3), grey_level, np.uint8)


def _encode_jpeg(pixels: PixelArray) -> bytes:
    return simplejpeg.encode_jpeg(
        np.ascontiguousarray(pixels), _JPEG_QUALITY, colorsubsampling="420"
    )
