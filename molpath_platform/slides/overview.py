"""Read a low-resolution overview of the scanned area from the slide's pyramid levels."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.slides.levels import WHITE, PixelArray
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import CornerArray, TileReader

MAX_SIDE_PX = 4096
_BLOCK_PX = 1024


@dataclass(frozen=True)
class Overview:
    """Hold a downsampled image of the scanned area.

    Attributes:
        rgb: The image, (height, width, 3).
        origin: The level-0 (x, y) of its top-left corner.
        downsample: The number of level-0 pixels per overview pixel, along one axis.
        unreadable: The pixels that could not be decoded, (height, width).
    """

    rgb: PixelArray
    origin: tuple[int, int]
    downsample: float
    unreadable: NDArray[np.bool_]

    def compute_coverage(
        self, mask: NDArray[np.bool_], xy: CornerArray, extent_px: int
    ) -> NDArray[np.float64]:
        """Compute the fraction of each tile that a mask covers.

        Args:
            mask: A mask of the overview, (height, width).
            xy: The tiles' top-left corners in level-0 pixels, (tiles, 2).
            extent_px: The tiles' side length in level-0 pixels.
        """
        integral = cv2.integral(mask.view(np.uint8))
        mask_size = np.array(mask.shape[::-1])
        start = np.rint((xy - self.origin) / self.downsample).astype(int)
        start = np.clip(start, 0, mask_size - 1)
        stop = np.rint((xy + extent_px - self.origin) / self.downsample).astype(int)
        stop = np.clip(stop, start + 1, mask_size)
        x0, y0 = start.T
        x1, y1 = stop.T
        covered_px = integral[y1, x1] - integral[y0, x1] - integral[y1, x0] + integral[y0, x0]
        return covered_px / ((x1 - x0) * (y1 - y0))


def read_overview(slide: Slide, downsample: float, max_side_px: int = MAX_SIDE_PX) -> Overview:
    """Read the scanned area in blocks, so that memory is bounded even without a pyramid.

    Args:
        slide: The open slide.
        downsample: The requested downsample, which is rounded to a power of two.
        max_side_px: The limit on the overview's longer side. It overrides `downsample`.
    """
    left, top, right, bottom = slide.bounds
    min_downsample = max(right - left, bottom - top) / max_side_px
    # Powers of two match the pyramid levels and the decoders' downscale factors.
    factor = 2 ** max(0, round(math.log2(downsample)), math.ceil(math.log2(min_downsample)))
    width = -(-(right - left) // factor)
    height = -(-(bottom - top) // factor)
    residual_factor = factor / slide.select_level(factor).downsample
    block_px = 2 ** round(math.log2(_BLOCK_PX / residual_factor))
    block_px = max(1, min(max(width, height), block_px))
    block_xy = np.array(
        [(x, y) for y in range(0, height, block_px) for x in range(0, width, block_px)]
    )

    rgb = np.full((height, width, 3), WHITE, np.uint8)
    unreadable = np.zeros((height, width), bool)
    reader = TileReader(slide, block_px * factor, block_px)
    for batch in reader.stream_batches(block_xy * factor + (left, top)):
        blocks = zip(block_xy[batch.index], batch.pixels, batch.readable, strict=True)
        for (x, y), block, is_readable in blocks:
            rgb[y : y + block_px, x : x + block_px] = block[: height - y, : width - x]
            unreadable[y : y + block_px, x : x + block_px] = not is_readable
    return Overview(rgb, (left, top), factor, unreadable)


def resize_to_fit(rgb: PixelArray, side_px: int) -> PixelArray:
    """Resize an image, preserving its aspect ratio.

    Args:
        rgb: An image, (height, width, 3).
        side_px: The length of the result's longer side.
    """
    scale = side_px / max(rgb.shape[:2])
    width = max(1, round(rgb.shape[1] * scale))
    height = max(1, round(rgb.shape[0] * scale))
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
