"""Segment and measure the nuclei of a slide, in blocks of adjacent tiles."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.nuclei.columns import VORONOI_RADIUS_UM
from molpath_platform.nuclei.measure import compute_measurements
from molpath_platform.nuclei.segment import ChunkMapper, segment_images
from molpath_platform.slides.focus import compute_local_sharpness
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.slides.levels import PixelArray
from molpath_platform.slides.masks import compute_masks
from molpath_platform.slides.sampling import is_in_tiles
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.stain import StainFit
from molpath_platform.slides.tiles import CornerArray, TileReader

type LabelledBlock = tuple[BlockImage, Callable[[], np.ndarray]]
"""A block, and a function that returns its label image on any thread."""
type Segmenter = Callable[[Iterable[BlockImage]], Iterable[LabelledBlock]]
"""Labels blocks in their order. It runs on the calling thread, and may read ahead."""

_BLOCK_PX = 1024
_MIN_SHARPNESS = 2.5


class BlockImage(NamedTuple):
    """The pixels of a square block of tiles and its margin. The geometry is in level-0 pixels."""

    rgb: PixelArray
    corner: np.ndarray
    level0_side_px: int
    tile_corners: CornerArray


@dataclass(frozen=True)
class NucleusBlock:
    """The nuclei of one square block of tiles.

    Attributes:
        labels: Label image of the block and its margin.
        corner: Level-0 (x, y) of the top left corner of `labels`.
        scale: Level-0 pixels per pixel of `labels`.
        label_ids: Labels of the nuclei that are assigned to this block.
        values: One row of NUCLEUS_COLUMNS per label ID, with x and y in level-0 pixels.
    """

    labels: np.ndarray
    corner: np.ndarray
    scale: float
    label_ids: np.ndarray
    values: np.ndarray


class _TileGroup(NamedTuple):
    """Tiles that are read as one square region, whose level-0 top left corner is `corner`."""

    corner: np.ndarray
    tiles_per_side: int
    tile_corners: CornerArray


def build_network_segmenter(map_chunks: ChunkMapper, mpp: float) -> Segmenter:
    """Return a segmenter of blocks at `mpp`, whose network `map_chunks` runs."""
    return lambda blocks: segment_images(((block, block.rgb) for block in blocks), mpp, map_chunks)


def extract_slide_nuclei(
    slide: Slide,
    slide_mpp: float,
    tile_corners: CornerArray,
    size_px: int,
    mpp: float,
    segmenter: Segmenter,
    stain: StainFit | None = None,
    thread_count: int = 1,
) -> Iterator[NucleusBlock]:
    """Yield the nuclei whose centroids lie in the tiles, one block at a time.

    Unreadable blocks, and nuclei under blur or pen marks, are skipped.

    Args:
        slide: An open slide.
        slide_mpp: Level-0 pixel size in microns.
        tile_corners: Level-0 (x, y) of tiles on one grid, of shape (tile_count, 2).
        size_px: Side length of a tile at `mpp`.
        mpp: Pixel size in microns at which nuclei are segmented and measured.
        segmenter: Labels the blocks.
        stain: Stain normalisation, applied after segmentation and before measurement.
        thread_count: The number of threads that read, label and measure blocks.

    Raises:
        SlideError: The labels from `segmenter` cannot be measured.
    """
    tile_extent_px = compute_extent_px(size_px, mpp, slide_mpp)
    scale = tile_extent_px / size_px
    margin_px = round(VORONOI_RADIUS_UM / mpp)

    @cache
    def create_reader(side_px: int) -> TileReader:
        return TileReader(slide, round(side_px * scale), side_px)

    def iterate_reads() -> Iterator[tuple[_TileGroup, TileReader]]:
        for group in _group_tiles(tile_corners, tile_extent_px, size_px, margin_px):
            yield group, create_reader(group.tiles_per_side * size_px + 2 * margin_px)

    def read_block(group_and_reader: tuple[_TileGroup, TileReader]) -> BlockImage | None:
        group, reader = group_and_reader
        corner = group.corner - round(margin_px * scale)
        batch = reader.read_batch(corner[None])
        if not batch.readable[0]:
            return None
        level0_side_px = round(reader.size_px * scale)
        return BlockImage(batch.pixels[0], corner, level0_side_px, group.tile_corners)

    def measure_block(labelled_block: LabelledBlock) -> NucleusBlock:
        (rgb, corner, level0_side_px, block_tile_corners), compute_labels = labelled_block
        side_px = len(rgb)
        labels = compute_labels()
        quality_mask = _compute_quality_mask(rgb, mpp)
        if stain is not None:
            stain.apply_in_place(rgb)
        try:
            label_ids, measurements = compute_measurements(rgb, labels, scale * slide_mpp)
        except ValueError as error:
            raise SlideError(
                f"The slide's nuclei cannot be measured: {error}.",
                SlideFailureCode.BAD_NUCLEUS_LABELS,
            ) from None
        mask_columns, mask_rows = (measurements[:, :2].T * len(quality_mask) / side_px).astype(int)
        measurements[:, :2] = corner + measurements[:, :2] * level0_side_px / side_px
        is_in_block = is_in_tiles(measurements[:, :2], block_tile_corners, tile_extent_px)
        is_selected = is_in_block & quality_mask[mask_rows, mask_columns]
        block_scale = level0_side_px / side_px
        return NucleusBlock(
            labels, corner, block_scale, label_ids[is_selected], measurements[is_selected]
        )

    with ThreadPoolExecutor(thread_count, "nuclei") as executor:
        images = executor.map(read_block, iterate_reads(), buffersize=thread_count)
        labelled_blocks = segmenter(filter(None, images))
        yield from executor.map(measure_block, labelled_blocks, buffersize=thread_count)


def _compute_quality_mask(rgb: PixelArray, mpp: float) -> np.ndarray:
    """Return a mask that is False under blur or pen, where nuclei would form a spurious subtype."""
    is_sharp = compute_local_sharpness(rgb, mpp) > _MIN_SHARPNESS
    pen_mask = compute_masks(rgb, mpp).pen.view(np.uint8)
    return is_sharp & (cv2.resize(pen_mask, is_sharp.shape, interpolation=cv2.INTER_NEAREST) == 0)


def _group_tiles(
    tile_corners: CornerArray, tile_extent_px: int, size_px: int, margin_px: int
) -> Iterator[_TileGroup]:
    """Group adjacent tiles where one shared margin means fewer pixels than a margin per tile."""
    max_tiles_per_side = max(1, _BLOCK_PX // size_px)
    grid_origin = tile_corners[0] % tile_extent_px
    block_xy = (tile_corners - grid_origin) // (tile_extent_px * max_tiles_per_side)
    block_keys = block_xy[:, 1] << 32 | block_xy[:, 0]
    order = np.argsort(block_keys, kind="stable")
    block_starts = np.flatnonzero(np.diff(block_keys[order])) + 1
    for tile_indices in np.split(order, block_starts):
        corners = tile_corners[tile_indices]
        tiles_per_side = int(np.ptp(corners, axis=0).max()) // tile_extent_px + 1
        separate_area_px = len(corners) * (size_px + 2 * margin_px) ** 2
        grouped_area_px = (tiles_per_side * size_px + 2 * margin_px) ** 2
        if separate_area_px > grouped_area_px:
            yield _TileGroup(corners.min(axis=0), tiles_per_side, corners)
        else:
            yield from (_TileGroup(corner, 1, corner[None]) for corner in corners)
