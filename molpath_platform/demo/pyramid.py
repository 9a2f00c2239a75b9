"""Write an image as an Aperio-style pyramidal TIFF, one tile at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import tifffile

from molpath_platform.files import write_atomically
from molpath_platform.slides.levels import PixelArray

_TILE_PX = 240
_CODEC_OPTIONS: dict[str, dict[str, Any]] = {
    "rgb": {
        "compression": "jpeg",
        "compressionargs": {"level": 75, "outcolorspace": "rgb"},
        "subsampling": (1, 1),
        "photometric": "rgb",
    },
    "ycbcr": {"compression": "jpeg", "compressionargs": {"level": 75}, "photometric": "rgb"},
    "jpeg2000": {
        "compression": 33005,
        "compressionargs": {"level": 38, "codecformat": "j2k"},
        "photometric": "rgb",
    },
}


def write_pyramid(
    path: Path,
    rgb: PixelArray,
    mpp: float | None,
    *,
    size_px: tuple[int, int] | None = None,
    codec: Literal["rgb", "ycbcr", "jpeg2000"] = "rgb",
    downsamples: tuple[int, ...] = (1, 4, 16),
) -> None:
    """Write `rgb` as a pyramidal slide.

    Args:
        path: Output file, written atomically.
        rgb: uint8 level-0 image of shape (height, width, 3).
        mpp: Level-0 pixel size in microns, or None to omit it from the metadata.
        size_px: (width, height) of the slide. `rgb` repeats to fill it, so the slide is never held
            in memory. Defaults to the size of `rgb`.
        codec: JPEG in the `rgb` or `ycbcr` colour space, or `jpeg2000`.
        downsamples: Downsample factor of each level.
    """
    width, height = size_px or (rgb.shape[1], rgb.shape[0])
    description = f"Aperio Image Library\n{width}x{height} MolPath simulator"
    if mpp:
        description += f"|AppMag = {round(10 / mpp)}|MPP = {mpp}"
    with (
        write_atomically(path) as temporary_path,
        tifffile.TiffWriter(temporary_path, bigtiff=width * height > 1e10) as tiff,
    ):
        for factor in downsamples:
            level_rgb = cv2.resize(
                rgb, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA
            )
            shape = (height // factor, width // factor, 3)
            tiff.write(
                _generate_tiles(level_rgb, shape),
                shape=shape,
                dtype=np.uint8,
                tile=(_TILE_PX, _TILE_PX),
                description=description,
                metadata=None,
                **_CODEC_OPTIONS[codec],
            )


def _generate_tiles(rgb: PixelArray, shape: tuple[int, int, int]) -> Iterator[PixelArray]:
    for y in range(0, shape[0], _TILE_PX):
        tile_row = rgb.take(range(y, y + _TILE_PX), axis=0, mode="wrap")
        for x in range(0, shape[1], _TILE_PX):
            yield tile_row.take(range(x, x + _TILE_PX), axis=1, mode="wrap")
