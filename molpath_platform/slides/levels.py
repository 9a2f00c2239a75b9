"""The pyramid level protocol, its OpenSlide and Pillow implementations, and pixel utilities."""

from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
import openslide
from numpy.typing import NDArray
from PIL import Image

type PixelArray = NDArray[np.uint8]

WHITE = 255
OPTICAL_DENSITY = -np.log(np.maximum(np.arange(256), 1) / WHITE).astype(np.float32)
"""Lookup table from an 8-bit channel value to optical density."""


class UnreadableRegionError(Exception):
    """Report that one region cannot be decoded. Other regions of the slide may be intact."""


class Level(Protocol):
    """Read regions from one resolution of a slide.

    Attributes:
        downsample: The number of level-0 pixels per pixel of this level, along one axis.
    """

    downsample: float

    def read_region(self, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        """Read a square region and resize it. Pixels outside the slide are white.

        Args:
            x: The left edge in level-0 pixels.
            y: The top edge in level-0 pixels.
            side_px: The side length of the region in this level's pixels.
            size_px: The side length of the result.

        Returns:
            An RGB image, (size_px, size_px, 3).

        Raises:
            UnreadableRegionError: The region's data is corrupt.
        """


def resize_square(region: PixelArray, size_px: int) -> PixelArray:
    """Resize a square image, by area averaging to downscale and bicubically to upscale.

    Args:
        region: A square image. It is returned without a copy if its side is `size_px`.
        size_px: The side length of the result.
    """
    if len(region) == size_px:
        return region
    interpolation = cv2.INTER_AREA if len(region) > size_px else cv2.INTER_CUBIC
    return cv2.resize(region, (size_px, size_px), interpolation=interpolation)


def composite_on_white(image: Image.Image) -> PixelArray:
    """Convert an image to an RGB array, compositing any transparency over white.

    Args:
        image: A Pillow image of any mode.
    """
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB"))
    rgba = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, (WHITE, WHITE, WHITE))
    canvas.paste(rgba, mask=rgba)
    return np.asarray(canvas)


class OpenSlideLevel:
    """Read one pyramid level through OpenSlide.

    Args:
        path: The slide file, which is reopened after a read error.
        handle: The open slide.
        level_index: The OpenSlide level number.
    """

    def __init__(self, path: Path, handle: openslide.OpenSlide, level_index: int) -> None:
        self._path = path
        self._handle = handle
        self._level_index = level_index
        self.downsample = handle.level_downsamples[level_index]

    def read_region(self, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        # An OpenSlide handle fails permanently after one error, which another region may have
        # caused. Reopen the handle and retry once.
        for _ in range(2):
            try:
                region = self._handle.read_region((x, y), self._level_index, (side_px, side_px))
                return resize_square(composite_on_white(region), size_px)
            except openslide.OpenSlideError as error:
                last_error = error
                self._handle = openslide.OpenSlide(self._path)
        raise UnreadableRegionError(str(last_error))


class ImageLevel:
    """Read a decoded Pillow image as a slide's only level."""

    downsample = 1.0

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def read_region(self, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        region = np.full((side_px, side_px, 3), WHITE, np.uint8)
        left = max(x, 0)
        top = max(y, 0)
        right = min(x + side_px, self._image.width)
        bottom = min(y + side_px, self._image.height)
        if right > left and bottom > top:
            intersection = composite_on_white(self._image.crop((left, top, right, bottom)))
            region[top - y : bottom - y, left - x : right - x] = intersection
        return resize_square(region, size_px)
