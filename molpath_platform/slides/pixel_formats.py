"""Infer the colour space and the bit depth of stored pixels, and convert them to 8-bit RGB."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from molpath_platform.slides.levels import WHITE, PixelArray

_NEUTRAL_CHROMA = 128
_GLASS_MIN_LUMA = 200
_GLASS_MAX_CHROMA = 12
_GAMUT_MARGIN = 20
_MAX_PADDING_LEVEL = 4
_MIN_RGB_OUT_OF_GAMUT_FRACTION = 0.2
_MAX_YCBCR_OUT_OF_GAMUT_FRACTION = 0.05
_MIN_GLASS_FRACTION = 0.01
_SAMPLE_PIXELS_PER_TILE = 2048
_CHANNEL_INITIALS = "rgb"
# From the offsets of (Cb, Cr) to those of (R, G, B) from the luma, as in JFIF.
_CHROMA_TO_RGB = np.array([[0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


def detect_ycbcr(tiles: Iterable[np.ndarray]) -> bool | None:
    """Detect from their values whether the components of 8-bit `tiles` are YCbCr or RGB.

    Converters often write tags that contradict their pixels. In YCbCr, glass is near
    (240, 128, 128). In RGB, glass and most tissue are values that no colour has in YCbCr.

    Returns:
        True for YCbCr, False for RGB, or None if the pixels could be either.
    """
    pixels = _sample_pixels(tiles).astype(np.float32)
    is_padding = (pixels.max(axis=1) <= _MAX_PADDING_LEVEL) | (
        pixels.min(axis=1) >= WHITE - _MAX_PADDING_LEVEL
    )
    pixels = pixels[~is_padding]
    if not len(pixels):
        return None
    luma = pixels[:, :1]
    chroma = pixels[:, 1:] - _NEUTRAL_CHROMA
    distance_from_grey = np.abs(luma + chroma @ _CHROMA_TO_RGB - WHITE / 2).max(axis=1)
    out_of_gamut_fraction = np.mean(distance_from_grey > WHITE / 2 + _GAMUT_MARGIN)
    if out_of_gamut_fraction > _MIN_RGB_OUT_OF_GAMUT_FRACTION:
        return False
    is_glass = (luma[:, 0] > _GLASS_MIN_LUMA) & (np.abs(chroma).max(axis=1) < _GLASS_MAX_CHROMA)
    is_in_gamut = out_of_gamut_fraction < _MAX_YCBCR_OUT_OF_GAMUT_FRACTION
    return True if is_in_gamut and is_glass.mean() > _MIN_GLASS_FRACTION else None


def convert_ycbcr_to_rgb(pixels: PixelArray) -> PixelArray:
    """Convert full-range YCbCr `pixels`, (height, width, 3), to RGB."""
    return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)


def infer_significant_bits(tiles: Iterable[np.ndarray], declared_bits: int | None = None) -> int:
    """Infer how many of the low bits of 16-bit brightfield `tiles` are used.

    Glass is near the top of the camera's range. Many files declare 16 bits whatever that is.

    Args:
        tiles: A sample of the image, each (height, width, channels).
        declared_bits: The depth in the file's metadata. It is used if the pixels agree with it.
    """
    values = _sample_pixels(tiles)
    values = values[values < np.iinfo(np.uint16).max]  # Writers fill gaps with the maximum.
    if not values.any():
        return declared_bits or 16
    used_bits = max(8, int(np.quantile(values, 0.999)).bit_length())
    if declared_bits and used_bits <= declared_bits <= used_bits + 1:
        return declared_bits
    return used_bits + used_bits % 2


def describe_bit_depth(significant_bits: int) -> list[str]:
    """Return the entry of `SlideHeader.decoding` for 16-bit samples, unless all bits are used."""
    return [f"{significant_bits} significant bits"] if significant_bits < 16 else []


def convert_to_rgb(
    pixels: np.ndarray, significant_bits: int = 16, *, is_premultiplied: bool = False
) -> PixelArray:
    """Convert RGB or RGBA `pixels` of 8 or 16 bits to 8-bit RGB on a white background.

    Args:
        pixels: An image, (height, width, 3 or 4).
        significant_bits: The depth of 16-bit samples.
        is_premultiplied: Whether the colours of RGBA are already multiplied by alpha.
    """
    if pixels.dtype.itemsize == 2:
        pixels = np.minimum(pixels >> (significant_bits - 8), WHITE)
    if pixels.shape[-1] == 4:
        alpha = pixels[..., 3:] / np.float32(WHITE)
        colour = pixels[..., :3] * (1 if is_premultiplied else alpha)
        pixels = np.minimum(np.rint(colour + WHITE * (1 - alpha)), WHITE)
    return pixels.astype(np.uint8, copy=False)


def find_channel_order(names: Sequence[str], colours: Sequence[int | None]) -> list[int]:
    """Return the indices of the red, green and blue channels. The default is the stored order.

    Args:
        names: The name of each channel.
        colours: The display colour of each channel as 0xRRGGBB, or None.
    """
    labels = [name.strip().lower() for name in names]
    for keys, values in (
        (("red", "green", "blue"), labels),
        (_CHANNEL_INITIALS, labels),
        ((0xFF0000, 0x00FF00, 0x0000FF), colours),
    ):
        index_by_value: dict[object, int] = {value: index for index, value in enumerate(values)}
        if all(key in index_by_value for key in keys):
            return [index_by_value[key] for key in keys]
    return [0, 1, 2]


def _sample_pixels(tiles: Iterable[np.ndarray]) -> np.ndarray:
    """Return evenly spaced pixels of `tiles` without their alpha, (pixels, 3)."""
    samples = [np.empty((0, 3), np.uint8)]
    for tile in tiles:
        pixels = tile.reshape(-1, tile.shape[-1])[:, :3]
        # An odd step does not sample the same columns in every row.
        samples.append(pixels[:: len(pixels) // _SAMPLE_PIXELS_PER_TILE | 1])
    return np.concatenate(samples)
