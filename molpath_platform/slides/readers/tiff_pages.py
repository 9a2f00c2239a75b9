"""Locate the stored tiles of TIFF pages, and describe their encoding."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Literal

import imagecodecs
import numpy as np
import tifffile

from molpath_platform.slides.codecs import TileEncoding
from molpath_platform.slides.compressed_tiles import CompressedTiles
from molpath_platform.slides.readers.checks import (
    build_not_brightfield_error,
    build_unsupported_error,
    check_untiled_size,
)
from molpath_platform.slides.tiled_level import TileGrid

type TiffPlane = tifffile.TiffPage | tifffile.TiffFrame

COMPRESSION_JPEG = 7
COMPRESSION_APERIO_YCBCR = 33003
COMPRESSION_APERIO_RGB = 33005
_COMPRESSION_VIPS_YCBCR = 33004
_JPEG2000_COMPRESSIONS = (
    COMPRESSION_APERIO_YCBCR,
    _COMPRESSION_VIPS_YCBCR,
    COMPRESSION_APERIO_RGB,
    34712,
)
PHOTOMETRIC_GREY = 1
_PHOTOMETRIC_RGB = 2
_PHOTOMETRIC_YCBCR = 6
_PLANAR_SEPARATE = 2


def locate_tiles(
    planes: Sequence[TiffPlane], significant_bits: int | None = None
) -> CompressedTiles:
    """Locate the tiles or strips of one level.

    Args:
        planes: One page of RGB or RGBA, or the three pages of red, green and blue.
        significant_bits: The depth of 16-bit samples that the file's description states.

    Raises:
        SlideError: The pixels are not RGB, or their type, codec or strip size is not supported.
    """
    page = planes[0].keyframe
    _check_pixel_format(page, len(planes))
    grid = TileGrid(
        page.imagewidth,
        page.imagelength,
        page.tilewidth or page.imagewidth,
        page.tilelength or min(page.rowsperstrip, page.imagelength),
    )
    check_untiled_size(grid.tile_width * grid.tile_height)
    file_descriptor = page.parent.filehandle.fileno()
    tile_count = grid.tile_count
    is_separate = page.planarconfig == _PLANAR_SEPARATE and page.samplesperpixel > 1
    spans = [
        (plane.dataoffsets, plane.databytecounts, sample * tile_count)
        for plane in planes
        for sample in range(page.samplesperpixel if is_separate else 1)
    ]

    def read_planes(index: int) -> list[bytes]:
        return [
            os.pread(file_descriptor, byte_counts[start + index], offsets[start + index])
            for offsets, byte_counts, start in spans
        ]

    encoding = _describe_encoding(planes[0], len(spans), significant_bits)
    return CompressedTiles(grid, planes[0].databytecounts[:tile_count], read_planes, encoding)


def _check_pixel_format(page: tifffile.TiffPage, page_count: int) -> None:
    if page.samplesperpixel * page_count not in (3, 4):
        raise build_not_brightfield_error("the image is not stored as RGB")
    is_colour = page.photometric in (PHOTOMETRIC_GREY, _PHOTOMETRIC_RGB, _PHOTOMETRIC_YCBCR)
    if page.photometric == PHOTOMETRIC_GREY and page.samplesperpixel == 4:
        raise build_not_brightfield_error("the image has 4 channels, and is not RGB")
    if page.dtype not in ("uint8", "uint16") or not is_colour:
        raise build_unsupported_error("The image is not 8-bit or 16-bit RGB")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise build_unsupported_error(f"MolPath cannot decode the TIFF compression {name}")


def _describe_encoding(
    plane: TiffPlane, plane_count: int, significant_bits: int | None
) -> TileEncoding:
    page = plane.keyframe
    jpeg_tables = plane.jpegtables or page.jpegtables
    is_jpeg = page.compression == COMPRESSION_JPEG
    is_jpeg2000 = page.compression in _JPEG2000_COMPRESSIONS
    codec: Literal["jpeg", "jpeg2000"] | None = None
    if plane_count == 1 and page.samplesperpixel == 3 and page.dtype == np.uint8:
        codec = "jpeg" if is_jpeg else "jpeg2000" if is_jpeg2000 else None
    is_ycbcr = page.photometric == _PHOTOMETRIC_YCBCR
    if is_jpeg and plane_count > 1:
        # Bio-Formats tags every JPEG as YCbCr, although its separate planes hold R, G and B.
        is_ycbcr = False
    elif codec == "jpeg2000":
        is_ycbcr |= _has_ycbcr_compression(page)
    elif codec is None and page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        is_ycbcr = False  # These decoders return RGB.
    return TileEncoding(
        codec,
        partial(_decode_segment, page, jpeg_tables),
        is_ycbcr,
        is_colour_space_certain=codec is None and page.photometric != _PHOTOMETRIC_YCBCR,
        significant_bits=(significant_bits or page.bitspersample)
        if page.dtype != np.uint8
        else None,
        is_premultiplied=page.extrasamples == (1,),
        jpeg_tables=jpeg_tables,
    )


def _has_ycbcr_compression(page: tifffile.TiffPage) -> bool:
    """Aperio stores YCbCr under 33003 and libvips under 33004. Bio-Formats stores RGB in both."""
    if "Bio-Formats" in page.parent.pages.first.software:
        return False
    if page.compression == COMPRESSION_APERIO_YCBCR:
        return not page.parent.is_ome
    return page.compression == _COMPRESSION_VIPS_YCBCR


def _decode_segment(
    page: tifffile.TiffPage, jpeg_tables: bytes | None, data: bytes, index: int
) -> np.ndarray:
    if page.compression == COMPRESSION_JPEG and page.planarconfig == _PLANAR_SEPARATE:
        return imagecodecs.jpeg8_decode(data, tables=jpeg_tables)
    return page.decode(data, index, jpegtables=jpeg_tables)[0][0]
