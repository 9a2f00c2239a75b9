"""Read tiles at a requested µm/px. All slide pixels are read through this module."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from molpath_platform.slides.levels import WHITE, PixelArray, UnreadableRegionError, resize_square
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.spool import RegionSpool
from molpath_platform.slides.tiled_level import BAND_WIDTH_PX, CACHE_SCALE

if TYPE_CHECKING:
    from molpath_platform.slides.stain import StainFit

type CornerArray = NDArray[np.int64]
"""The top-left (x, y) of each tile in level-0 pixels, (tiles, 2)."""

_PIXELS_PER_BATCH = 64 * 224 * 224


@dataclass(frozen=True)
class TileBatch:
    """Hold a batch of tiles.

    Attributes:
        index: The index of each tile in the requested corners, (tiles,).
        pixels: The RGB images, (tiles, size_px, size_px, 3).
        readable: Whether each tile was decoded, (tiles,). An unreadable tile is white.
        extra_pixels: The same tiles at each of the reader's `extra_sizes_px`.
    """

    index: NDArray[np.intp]
    pixels: PixelArray
    readable: NDArray[np.bool_]
    extra_pixels: Mapping[int, PixelArray] = field(default_factory=dict)


class TileReader:
    """Read square tiles of one extent from a slide.

    Args:
        slide: The open slide.
        extent_px: The tiles' side length in level-0 pixels.
        size_px: The side length of the returned images.
        stain: The stain normalisation to apply to each tile.
        extra_sizes_px: Further sides at which to read each tile, while its decoded data is cached.
            The pixels equal those of a reader with that `size_px`.
        spool: Stores the tiles that are read, and returns those that it has.
    """

    def __init__(
        self,
        slide: Slide,
        extent_px: int,
        size_px: int,
        stain: StainFit | None = None,
        *,
        extra_sizes_px: Collection[int] = (),
        spool: RegionSpool | None = None,
    ) -> None:
        self.size_px = size_px
        self._extent_px = extent_px
        self._stain = stain
        self._spool = spool
        self._levels = {
            size: slide.select_level(extent_px / size) for size in (size_px, *extra_sizes_px)
        }

    def read_batch(self, xy: CornerArray) -> TileBatch:
        """Read all tiles into one batch, in the order of `xy`.

        Args:
            xy: The top-left corners in level-0 pixels, (tiles, 2).
        """
        return self._decode_tiles(xy, self._compute_read_order(xy), keep_input_order=True)

    def stream_batches(self, xy: CornerArray, *, thread_count: int = 0) -> Iterator[TileBatch]:
        """Yield batches in an order that reuses decoded tiles. Their `index` refers to `xy`.

        Args:
            xy: The top-left corners in level-0 pixels, (tiles, 2).
            thread_count: The number of prefetch threads. With 0, the calling thread reads.
        """
        return self.map_batches(lambda batch: batch, xy, thread_count=thread_count)

    def map_batches[R](
        self,
        function: Callable[[TileBatch], R],
        xy: CornerArray,
        *,
        thread_count: int = 0,
        reads_ahead: bool = True,
    ) -> Iterator[R]:
        """Yield `function(batch)` for each batch of `stream_batches`.

        Args:
            function: Called in the thread that has read the batch.
            xy: The top-left corners in level-0 pixels, (tiles, 2).
            thread_count: The number of reader threads. With 0, the calling thread reads.
            reads_ahead: Whether the threads read while the caller works. If not, they take turns
                with it, which suits a caller that uses every core.
        """
        order = self._compute_read_order(xy)
        batch_size = compute_batch_size(self.size_px)
        batch_indices = [
            order[start : start + batch_size] for start in range(0, len(order), batch_size)
        ]

        def process_batch(indices: NDArray[np.intp]) -> R:
            with CACHE_SCALE.set(len(self._levels) * max(1, 2 * thread_count - 1)):
                batch = self._decode_tiles(xy, indices)
            return function(batch)

        if not thread_count:
            yield from map(process_batch, batch_indices)
            return
        with ThreadPoolExecutor(thread_count, "reader") as pool:
            if reads_ahead:
                yield from pool.map(process_batch, batch_indices, buffersize=thread_count + 1)
            else:
                for group in batched(batch_indices, thread_count, strict=False):
                    yield from list(pool.map(process_batch, group))

    def _compute_read_order(self, xy: CornerArray) -> NDArray[np.intp]:
        """Sort by vertical band, then by y, then by x."""
        band_index = xy[:, 0] // round(BAND_WIDTH_PX * self._levels[self.size_px].downsample)
        return np.lexsort((xy[:, 0], xy[:, 1], band_index))

    def _decode_tiles(
        self, xy: CornerArray, order: NDArray[np.intp], *, keep_input_order: bool = False
    ) -> TileBatch:
        """Read `xy[order]`. With `keep_input_order`, `order` must be a permutation of all tiles."""
        pixels = {size: np.empty((len(order), size, size, 3), np.uint8) for size in self._levels}
        readers = [
            (
                partial(self._spool.read_region, level) if self._spool else level.read_region,
                max(1, round(self._extent_px / level.downsample)),
                size,
            )
            for size, level in self._levels.items()
        ]
        readable = np.ones(len(order), bool)
        output_indices = order.tolist() if keep_input_order else range(len(order))
        for index, (x, y) in zip(output_indices, xy[order].tolist(), strict=True):
            for read_region, side_px, size in readers:
                try:
                    pixels[size][index] = read_region(x, y, side_px, size)
                except UnreadableRegionError:
                    pixels[size][index] = WHITE
                    readable[index] &= size != self.size_px
                    continue
                if self._stain is not None:
                    self._stain.apply_in_place(pixels[size][index])
        indices = np.arange(len(order)) if keep_input_order else order
        return TileBatch(indices, pixels.pop(self.size_px), readable, pixels)


def compute_batch_size(size_px: int) -> int:
    """Return the number of tiles of side `size_px` in a streamed batch."""
    return max(1, _PIXELS_PER_BATCH // size_px**2)


def crop_concentric_views(tiles: PixelArray, scales: tuple[int, ...]) -> Iterator[PixelArray]:
    """Crop the centre of each tile at several scales, and resize the crops to one size.

    Args:
        tiles: RGB images, (tiles, side, side, 3).
        scales: The crops' side lengths, in multiples of `size_px = side // max(scales)`.

    Yields:
        For each scale, the crops as (tiles, size_px, size_px, 3).
    """
    size_px = tiles.shape[1] // max(scales)
    for scale in scales:
        start = (tiles.shape[1] - scale * size_px) // 2
        stop = start + scale * size_px
        crops = tiles[:, start:stop, start:stop]
        yield (
            crops if scales == (1,) else np.array([resize_square(crop, size_px) for crop in crops])
        )
