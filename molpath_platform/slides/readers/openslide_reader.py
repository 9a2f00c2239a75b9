"""Read a slide through OpenSlide, and decode its stored tiles directly where that is equal."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import cv2
import openslide

from molpath_platform.slides.compressed_tiles import CompressedTiles
from molpath_platform.slides.levels import Level, OpenSlideLevel, UnreadableRegionError
from molpath_platform.slides.pyramids import FocalStack, build_pyramid
from molpath_platform.slides.readers.checks import filter_tag_mpp, parse_positive_float
from molpath_platform.slides.scenes import Scene, SlideContents
from molpath_platform.slides.tiled_level import TiledLevel

_MAX_MEAN_DIFFERENCE = 2


def read_with_openslide(
    path: Path,
    resources: ExitStack,
    find_tiles: Callable[[tuple[int, int]], CompressedTiles | None] = lambda _: None,
) -> SlideContents:
    """Open `path` with OpenSlide.

    Args:
        path: The slide's main file.
        resources: Receives the open handle.
        find_tiles: Returns the stored tiles of the level with a (width, height), if it knows them.
    """
    handle = resources.enter_context(openslide.OpenSlide(path))
    properties = handle.properties
    vendor = properties[openslide.PROPERTY_NAME_VENDOR]
    mpp = parse_positive_float(properties.get(openslide.PROPERTY_NAME_MPP_X))
    mpp_y = parse_positive_float(properties.get(openslide.PROPERTY_NAME_MPP_Y))
    if vendor == "generic-tiff" or (vendor == "aperio" and "aperio.MPP" not in properties):
        mpp = filter_tag_mpp(mpp)
        mpp_y = filter_tag_mpp(mpp_y)
    bounds = None
    if openslide.PROPERTY_NAME_BOUNDS_WIDTH in properties:
        left = int(properties[openslide.PROPERTY_NAME_BOUNDS_X])
        top = int(properties[openslide.PROPERTY_NAME_BOUNDS_Y])
        width = int(properties[openslide.PROPERTY_NAME_BOUNDS_WIDTH])
        height = int(properties[openslide.PROPERTY_NAME_BOUNDS_HEIGHT])
        bounds = (left, top, left + width, top + height)

    def open_level(index: int) -> Level:
        level = OpenSlideLevel(path, handle, index)
        tiles = find_tiles(handle.level_dimensions[index])
        return _select_faster_level(level, tiles) if tiles else level

    scene = Scene(
        "",
        *handle.dimensions,
        lambda: FocalStack([build_pyramid(handle.level_downsamples, open_level)]),
        mpp,
        mpp_y,
        parse_positive_float(properties.get(openslide.PROPERTY_NAME_OBJECTIVE_POWER)),
        bounds,
    )

    def read_icc_profile() -> bytes | None:
        profile = handle.color_profile
        return profile.tobytes() if profile else None

    return SlideContents(vendor, [scene], read_icc_profile)


def _select_faster_level(level: OpenSlideLevel, tiles: CompressedTiles) -> Level:
    """Return a level that decodes `tiles` directly, if it reads the largest as `level` does."""
    direct_level = TiledLevel(tiles.open_source(), level.downsample, level)
    grid = tiles.grid
    row, column = divmod(tiles.largest_index, grid.column_count)
    x = math.ceil(column * grid.tile_width * level.downsample)
    y = math.ceil(row * grid.tile_height * level.downsample)
    side_px = min(grid.tile_height, grid.tile_width) // 2
    try:
        actual = direct_level.read_region(x, y, side_px, side_px)
        reference = level.read_region(x, y, side_px, side_px)
    except UnreadableRegionError:
        return level
    return direct_level if cv2.absdiff(actual, reference).mean() < _MAX_MEAN_DIFFERENCE else level
