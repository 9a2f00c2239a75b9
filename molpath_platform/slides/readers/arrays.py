"""Build pyramids from a library that returns rectangles of decoded pixels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from molpath_platform.slides.levels import PixelArray, UnreadableRegionError
from molpath_platform.slides.pixel_formats import (
    convert_to_rgb,
    describe_bit_depth,
    infer_significant_bits,
)
from molpath_platform.slides.pyramids import FocalStack, build_tiled_pyramid
from molpath_platform.slides.readers.checks import build_unsupported_error
from molpath_platform.slides.tiled_level import TileGrid, TileSource

type RectangleReader = Callable[[int, int, slice, slice], np.ndarray]
"""Maps (focal plane, level, rows, columns) to RGB or RGBA pixels, (height, width, channels)."""

_SAMPLE_TILE_COUNT = 6


def build_array_stack(
    read_rectangle: RectangleReader,
    dtype: np.dtype,
    plane_count: int,
    grids: Sequence[TileGrid],
    downsamples: Sequence[float] | None = None,
) -> FocalStack:
    """Build the pyramids of an image that is read, and cached, in the tiles of `grids`.

    Args:
        read_rectangle: Reads pixels. It may raise any exception if they are corrupt.
        dtype: The type of the samples.
        plane_count: The number of focal planes.
        grids: The grid of each level, from the finest.
        downsamples: The downsample of each level. By default, it follows from the sizes.

    Raises:
        SlideError: `dtype` is not supported.
    """
    if dtype.kind != "u" or dtype.itemsize > 2:
        raise build_unsupported_error(f"The image is {dtype.name}, not 8-bit or 16-bit RGB")

    def read_tile(plane: int, level: int, index: int) -> np.ndarray:
        try:
            return read_rectangle(plane, level, *grids[level].get_slices(index))
        except MemoryError:
            raise
        except Exception as error:  # Each codec has exception types of its own.
            raise UnreadableRegionError(str(error)) from error

    significant_bits = 16
    if dtype.itemsize == 2:
        indices = np.linspace(0, grids[-1].tile_count - 1, _SAMPLE_TILE_COUNT, dtype=int)
        sample = []
        for index in np.unique(indices).tolist():
            with suppress(UnreadableRegionError):
                sample.append(read_tile(plane_count // 2, len(grids) - 1, index))
        significant_bits = infer_significant_bits(sample)

    def open_source(plane: int, level: int) -> TileSource:
        def decode_tile(index: int, factor: int) -> PixelArray:
            return convert_to_rgb(read_tile(plane, level, index), significant_bits)

        return TileSource(grids[level], decode_tile)

    pyramids = [
        build_tiled_pyramid(
            grids, [partial(open_source, plane, level) for level in range(len(grids))], downsamples
        )
        for plane in range(plane_count)
    ]
    return FocalStack(pyramids, describe_bit_depth(significant_bits))
