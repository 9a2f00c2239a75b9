"""The public function that reads tiles from a slide file, with optional stain normalisation."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.header import check_enlargement, compute_extent_px, resolve_mpp
from molpath_platform.slides.levels import PixelArray
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import TileReader


def read_tiles(
    path: str | Path,
    xy: ArrayLike,
    size_px: int = 224,
    mpp: float = 0.5,
    stain: str | None = None,
    *,
    slide_mpp: float | None = None,
    stain_reference: str | Path | None = None,
    white_balance: bool = True,
    apply_icc: bool = False,
) -> PixelArray:
    """Read tiles from a slide, with the same pixels that the pipeline's encoders receive.

    Args:
        path: The slide file.
        xy: The top-left corners in level-0 pixels, (tiles, 2).
        size_px: The side length of the returned images.
        mpp: The resolution of the returned images in µm/px.
        stain: "macenko", "reinhard", "vahadane" or None. The normalisation is fitted to the whole
            slide, not to these tiles.
        slide_mpp: The resolution of level 0 in µm/px. It overrides the file's metadata.
        stain_reference: An image with the target staining. None selects the standard target.
        white_balance: Whether `stain` first maps the slide's glass to white.
        apply_icc: Whether to convert the slide's pixels to sRGB with its ICC profile.

    Returns:
        uint8 RGB images, (tiles, size_px, size_px, 3), in the order of `xy`.

    Raises:
        ValueError: `xy` does not hold pairs, or `size_px` or `mpp` is not positive.
        ConfigError: `stain` or `stain_reference` is invalid.
        SlideError: The slide or a requested tile is unreadable, or the slide's mpp is missing or
            too coarse.
    """
    corners = np.asarray(xy, np.int64)
    if corners.size and corners.shape[-1] != 2:
        raise ValueError(f"xy must hold (x, y) pairs, but its shape is {corners.shape}")
    if size_px < 1 or not mpp > 0:
        raise ValueError(f"size_px and mpp must be positive, but are {size_px} and {mpp}")
    corners = corners.reshape(-1, 2)
    try:
        with Slide(path, apply_icc=apply_icc) as slide:
            slide_mpp, _ = resolve_mpp(slide.header, table_mpp=slide_mpp)
            check_enlargement(slide_mpp, mpp)
            stain_fit = None
            if stain not in (None, "none"):
                from molpath_platform.slides.stain_fit import fit_stain_to_slide

                reference = Path(stain_reference) if stain_reference else None
                stain_fit = fit_stain_to_slide(
                    slide, slide_mpp, str(stain), reference, white_balance
                )
            reader = TileReader(
                slide, compute_extent_px(size_px, mpp, slide_mpp), size_px, stain_fit
            )
            batch = reader.read_batch(corners)
        if not batch.readable.all():
            x, y = corners[~batch.readable][0]
            raise SlideError(
                f"The file is corrupt: the tile at ({x}, {y}) cannot be decoded.",
                SlideFailureCode.UNREADABLE,
            )
    except SlideError as error:
        raise SlideError(f"{path}: {error}", error.code) from None
    return batch.pixels
