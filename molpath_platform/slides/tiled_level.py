"""Read one pyramid level from its stored tiles, with a cache of decoded tiles."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from molpath_platform.slides.codecs import DECODING_ERRORS
from molpath_platform.slides.levels import (
    WHITE,
    Level,
    PixelArray,
    UnreadableRegionError,
    resize_square,
)

BAND_WIDTH_PX = 16384
"""Tiles are read in vertical bands of this width, which bounds the cache size for any slide."""
CACHE_SCALE = ContextVar("CACHE_SCALE", default=1)
"""Multiplies the cache's capacity, while several threads or tile sizes share a level."""
_MAX_CACHE_BYTES = 512 << 20
_CUBIC_MARGIN_PX = 2


class _MissingTileError(Exception):
    """Signal that a stored tile has no data, so the fallback level must read the region."""


@dataclass(frozen=True)
class TileGrid:
    """Hold the size of a level and of its tiles or strips, in its own pixels."""

    width: int
    height: int
    tile_width: int
    tile_height: int

    @property
    def column_count(self) -> int:
        """Return the number of tiles in a row."""
        return -(-self.width // self.tile_width)

    @property
    def tile_count(self) -> int:
        """Return the number of tiles, which are indexed by rows."""
        return self.column_count * -(-self.height // self.tile_height)

    def get_slices(self, tile_index: int) -> tuple[slice, slice]:
        """Return the rows and the columns of the level that a tile covers."""
        row, column = divmod(tile_index, self.column_count)
        top = row * self.tile_height
        left = column * self.tile_width
        return (
            slice(top, min(top + self.tile_height, self.height)),
            slice(left, min(left + self.tile_width, self.width)),
        )


@dataclass(frozen=True)
class TileSource:
    """Decode the tiles of one level.

    Attributes:
        grid: The size of the level and of its tiles.
        decode_tile: Maps (tile index, downscale factor) to RGB pixels, or None if it has no data.
        downscale_factors: The factors that `decode_tile` supports.
        is_corner_sited: As in `Codec`.
    """

    grid: TileGrid
    decode_tile: Callable[[int, int], PixelArray | None]
    downscale_factors: tuple[int, ...] = (1,)
    is_corner_sited: bool = False


class TiledLevel:
    """Read regions from a level's tiles. Reads are thread-safe.

    Args:
        source: The tiles of this level.
        downsample: The number of level-0 pixels per pixel of this level, along one axis.
        fallback: The level that reads regions with a missing tile. If None, such tiles are white.
    """

    def __init__(
        self, source: TileSource, downsample: float, fallback: Level | None = None
    ) -> None:
        self.downsample = downsample
        self._source = source
        self._fallback = fallback
        self._downscale_factors = source.downscale_factors
        self._height = source.grid.height
        self._width = source.grid.width
        self._tile_height = source.grid.tile_height
        self._tile_width = source.grid.tile_width
        self._column_count = source.grid.column_count
        # An LRU cache, keyed by (tile index, downscale factor).
        self._cache: OrderedDict[tuple[int, int], PixelArray] = OrderedDict()
        self._cache_lock = threading.Lock()

    def read_region(self, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        left = x / self.downsample
        top = y / self.downsample
        factor = self._select_downscale_factor(left, top, side_px, size_px)
        try:
            return self._resample_region(left, top, side_px, size_px, factor)
        except _MissingTileError:
            assert self._fallback is not None
            return self._fallback.read_region(x, y, side_px, size_px)
        except UnreadableRegionError:
            if factor == 1 or not self._source.is_corner_sited:
                raise
            # A JPEG 2000 stream may have too few resolution levels for `factor`. If it decodes at
            # full resolution, disable this factor and the larger ones.
            region = self._resample_region(left, top, side_px, size_px, 1)
            self._downscale_factors = tuple(
                candidate for candidate in self._downscale_factors if candidate < factor
            )
            return region

    def _select_downscale_factor(self, left: float, top: float, side_px: int, size_px: int) -> int:
        """Select the largest factor by which the codec may downscale this region."""
        for factor in reversed(self._downscale_factors):
            if self._source.is_corner_sited and factor * size_px <= side_px * 1.02:
                return factor
            # Downscaled JPEG decoding equals area averaging only for regions aligned to blocks.
            if left % factor == 0 and top % factor == 0 and side_px % (factor * size_px) == 0:
                return factor
        return 1

    def _resample_region(
        self, left: float, top: float, side_px: int, size_px: int, factor: int
    ) -> PixelArray:
        """Decode at `factor`, and resample to `size_px`. `left` and `top` are in level pixels."""
        phase = (factor - 1) / 2 if self._source.is_corner_sited else 0
        left = (left + phase) / factor
        top = (top + phase) / factor
        side = side_px / factor
        x = round(left)
        y = round(top)
        is_pixel_aligned = max(abs(left - x), abs(top - y)) < 1 / 64 and side.is_integer()
        if is_pixel_aligned:
            return resize_square(self._assemble_region(x, y, int(side), factor), size_px)

        x = math.floor(left) - _CUBIC_MARGIN_PX
        y = math.floor(top) - _CUBIC_MARGIN_PX
        region = self._assemble_region(x, y, math.ceil(side) + 2 * _CUBIC_MARGIN_PX + 1, factor)
        warped_px = size_px if factor > 1 and side < 1.1 * size_px else math.ceil(side)
        step = side / warped_px
        centre = (step - 1) / 2
        to_source = np.array([[step, 0, left - x + centre], [0, step, top - y + centre]])
        # Linear interpolation matches OpenSlide, but would blur pixels that were downscaled.
        interpolation = cv2.INTER_LINEAR if factor == 1 else cv2.INTER_CUBIC
        warped = cv2.warpAffine(
            region, to_source, (warped_px, warped_px), flags=interpolation | cv2.WARP_INVERSE_MAP
        )
        return resize_square(warped, size_px)

    def _assemble_region(self, x: int, y: int, side_px: int, factor: int) -> PixelArray:
        """Copy a square from the stored tiles. Coordinates are in pixels downscaled by `factor`."""
        tile_height = self._tile_height // factor
        tile_width = self._tile_width // factor
        left = max(x, 0)
        top = max(y, 0)
        right = min(x + side_px, -(-self._width // factor))
        bottom = min(y + side_px, -(-self._height // factor))
        if right <= left or bottom <= top:
            return np.full((side_px, side_px, 3), WHITE, np.uint8)
        region = np.empty((side_px, side_px, 3), np.uint8)
        if min(right - left, bottom - top) < side_px:
            region.fill(WHITE)
        cache_capacity = self._compute_cache_capacity(side_px, tile_height, tile_width)
        columns = _split_span(left, right, tile_width, x)
        for row, source_rows, target_rows in _split_span(top, bottom, tile_height, y):
            first_index = row * self._column_count
            for column, source_columns, target_columns in columns:
                tile = self._load_tile(first_index + column, factor, cache_capacity)
                target = region[target_rows, target_columns]
                if tile is None:
                    target.fill(WHITE)
                    continue
                crop = tile[source_rows, source_columns]
                if crop.shape != target.shape:  # The stored tile is smaller than the grid's.
                    target.fill(WHITE)
                    target = target[: crop.shape[0], : crop.shape[1]]
                target[:] = crop
        return region

    def _compute_cache_capacity(self, side_px: int, tile_height: int, tile_width: int) -> int:
        """Count the stored tiles under one row of regions in a band, up to the byte limit."""
        band_column_count = -(-BAND_WIDTH_PX // self._tile_width) + side_px // tile_width + 2
        column_count = min(band_column_count, self._column_count)
        row_count = side_px // tile_height + 3
        max_tile_count = max(1, _MAX_CACHE_BYTES // (3 * tile_height * tile_width))
        return min(column_count * row_count * CACHE_SCALE.get(), max_tile_count)

    def _load_tile(self, tile_index: int, factor: int, cache_capacity: int) -> PixelArray | None:
        """Return a decoded tile, or None if it has no data and there is no fallback."""
        key = (tile_index, factor)
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        try:
            tile = self._source.decode_tile(tile_index, factor)
        except DECODING_ERRORS as error:
            raise UnreadableRegionError(str(error)) from error
        if tile is None:
            if self._fallback is not None:  # OpenSlide handles missing tiles per vendor.
                raise _MissingTileError
            return None
        with self._cache_lock:
            self._cache[key] = tile
            while len(self._cache) > cache_capacity:
                self._cache.popitem(last=False)
        return tile


@lru_cache(maxsize=4096)
def _split_span(start: int, stop: int, tile_px: int, origin: int) -> list[tuple[int, slice, slice]]:
    """Split the pixels from `start` to `stop` on one axis among the tiles of length `tile_px`.

    Returns:
        For each tile, its index, its own slice, and the slice of a region that begins at `origin`.
    """
    parts = []
    for index in range(start // tile_px, (stop - 1) // tile_px + 1):
        tile_start = index * tile_px
        first = max(start, tile_start)
        last = min(stop, tile_start + tile_px)
        source = slice(first - tile_start, last - tile_start)
        parts.append((index, source, slice(first - origin, last - origin)))
    return parts
