"""Decode a compressed tile or strip to RGB, downscaling during decoding if the codec can."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

from molpath_platform.slides.levels import PixelArray
from molpath_platform.slides.pixel_formats import convert_to_rgb, convert_ycbcr_to_rgb

type TileDecoder = Callable[[list[bytes], int, int], PixelArray]
"""Maps (compressed planes, tile index, downscale factor) to an RGB image."""

DECODING_ERRORS = (ValueError, OSError, RuntimeError)
_DOWNSCALE_FACTORS = (1, 2, 4, 8)
_JPEG_START_MARKER = b"\xff\xd8"
# Aperio's RGB JPEG streams declare no colour space. Without this Adobe marker the decoder assumes
# YCbCr, and returns wrong colours without an error.
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_JPEG2000_START_MARKERS = b"\xff\x4f\xff\x51"
_JPEG2000_CODING_STYLE_MARKER = b"\xff\x52"
_JPEG2000_SAMPLE_FACTOR = 4


@dataclass(frozen=True)
class TileEncoding:
    """Describe how the tiles of one pyramid level are stored.

    Attributes:
        codec: `jpeg` or `jpeg2000` for three interleaved 8-bit components, and otherwise None.
        decode_plane: Maps (one plane, tile index) to its samples, if `codec` is None.
        is_ycbcr: Whether the stored components are YCbCr.
        is_colour_space_certain: False if writers of this codec are known to misstate `is_ycbcr`.
        significant_bits: The depth of 16-bit samples, or None for 8-bit samples.
        is_premultiplied: Whether the colours of RGBA are already multiplied by alpha.
        jpeg_tables: The tables that all JPEG streams share.
    """

    codec: Literal["jpeg", "jpeg2000"] | None
    decode_plane: Callable[[bytes, int], np.ndarray]
    is_ycbcr: bool = False
    is_colour_space_certain: bool = False
    significant_bits: int | None = None
    is_premultiplied: bool = False
    jpeg_tables: bytes | None = None


@dataclass(frozen=True)
class Codec:
    """Describe how to decode tiles.

    Attributes:
        decode_tile: The decoding function.
        downscale_factors: The factors that `decode_tile` supports.
        is_corner_sited: Whether a downscaled pixel is located at the first source pixel of its
            block, and not at the block's centre.
    """

    decode_tile: TileDecoder
    downscale_factors: tuple[int, ...] = (1,)
    is_corner_sited: bool = False


def select_codec(encoding: TileEncoding, sample: list[bytes]) -> Codec:
    """Select the fastest codec for `encoding`. `sample` holds the planes of one tile, if any."""
    if encoding.codec == "jpeg2000":
        return Codec(_build_jpeg2000_decoder(encoding), _DOWNSCALE_FACTORS, is_corner_sited=True)
    if encoding.codec is None:
        return Codec(_build_generic_decoder(encoding))
    if has_contrary_jpeg_markers(encoding, sample):
        return Codec(_build_generic_decoder(encoding))
    return Codec(_build_jpeg_decoder(_build_jpeg_header(encoding)), _DOWNSCALE_FACTORS)


def decode_components(encoding: TileEncoding, planes: list[bytes], index: int) -> np.ndarray:
    """Decode one tile to (height, width, components), without converting its colours."""
    if encoding.codec == "jpeg":
        return imagecodecs.jpeg8_decode(
            planes[0], tables=encoding.jpeg_tables, colorspace="rgb", outcolorspace="rgb"
        )
    if encoding.codec == "jpeg2000":
        try:
            return _decode_jpeg2000(planes[0], _JPEG2000_SAMPLE_FACTOR)
        except DECODING_ERRORS:  # The stream may have too few resolution levels.
            return _decode_jpeg2000(planes[0], 1)
    return np.dstack([encoding.decode_plane(plane, index) for plane in planes])


def is_jpeg2000_subsampled(stream: bytes) -> bool:
    """Return whether a JPEG 2000 stream has subsampled chroma, which Pillow converts to RGB."""
    start = stream.find(_JPEG2000_START_MARKERS)
    return stream[start + 46 : start + 48] != b"\x01\x01"


def has_jpeg2000_colour_transform(stream: bytes) -> bool:
    """Return whether the decoder of a JPEG 2000 stream inverts a transform of its components."""
    start = stream.find(_JPEG2000_START_MARKERS)
    size_marker_end = start + 4 + int.from_bytes(stream[start + 4 : start + 6])
    offset = stream.find(_JPEG2000_CODING_STYLE_MARKER, size_marker_end)
    return stream[offset + 8 : offset + 9] == b"\x01"


def has_contrary_jpeg_markers(encoding: TileEncoding, planes: list[bytes]) -> bool:
    """Return whether the tile `planes` is a JPEG whose markers contradict `encoding.is_ycbcr`."""
    if encoding.codec != "jpeg" or not planes:
        return False
    try:
        colour_space = simplejpeg.decode_jpeg_header(_build_jpeg_header(encoding) + planes[0][2:])[
            2
        ]
    except ValueError:
        return False
    return colour_space == ("RGB" if encoding.is_ycbcr else "YCbCr")


def _build_jpeg_header(encoding: TileEncoding) -> bytes:
    """Return the bytes that replace the start marker of each stream."""
    header = _JPEG_START_MARKER
    if not encoding.is_ycbcr:
        header += _ADOBE_RGB_MARKER
    if encoding.jpeg_tables:
        header += encoding.jpeg_tables[2:-2]  # Without the start and end markers.
    return header


def _build_jpeg_decoder(header: bytes) -> TileDecoder:
    def decode_tile(planes: list[bytes], index: int, factor: int) -> PixelArray:
        stream = header + planes[0][2:]
        if factor == 1:
            return simplejpeg.decode_jpeg(stream)
        height, width, *_ = simplejpeg.decode_jpeg_header(stream)
        return simplejpeg.decode_jpeg(
            stream,
            min_height=-(-height // factor),
            min_width=-(-width // factor),
            min_factor=factor,
        )

    return decode_tile


def _decode_jpeg2000(stream: bytes, factor: int) -> PixelArray:
    image = Image.open(io.BytesIO(stream), formats=["JPEG2000"])
    image.reduce = factor.bit_length() - 1  # type: ignore[method-assign, assignment]
    image.load()
    return np.asarray(image)


def _build_jpeg2000_decoder(encoding: TileEncoding) -> TileDecoder:
    def decode_tile(planes: list[bytes], index: int, factor: int) -> PixelArray:
        pixels = _decode_jpeg2000(planes[0], factor)
        if encoding.is_ycbcr and not is_jpeg2000_subsampled(planes[0]):
            return convert_ycbcr_to_rgb(pixels)
        return pixels

    return decode_tile


def _build_generic_decoder(encoding: TileEncoding) -> TileDecoder:
    def decode_tile(planes: list[bytes], index: int, factor: int) -> PixelArray:
        pixels = convert_to_rgb(
            decode_components(encoding, planes, index),
            encoding.significant_bits or 16,
            is_premultiplied=encoding.is_premultiplied,
        )
        return convert_ycbcr_to_rgb(pixels) if encoding.is_ycbcr else pixels

    return decode_tile
