"""Locate the frames of a DICOM whole-slide image, and describe their encoding."""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import imagecodecs
import numpy as np
import pydicom
from pydicom import encaps, uid

from molpath_platform.slides.codecs import TileEncoding, has_jpeg2000_colour_transform
from molpath_platform.slides.compressed_tiles import CompressedTiles
from molpath_platform.slides.readers.checks import (
    build_truncation_error,
    build_unsupported_error,
    check_untiled_size,
)
from molpath_platform.slides.tiled_level import TileGrid

_JPEG_XL_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112))
_DECODERS: dict[str, Callable[[bytes], np.ndarray]] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
    **dict.fromkeys(_JPEG_XL_SYNTAXES, imagecodecs.jpegxl_decode),
}
_NATIVE_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
_ITEM_TAG = b"\xfe\xff\x00\xe0"


def locate_frames(files: Sequence[BinaryIO]) -> list[CompressedTiles]:
    """Return the tiles of each focal plane of one pyramid level.

    Args:
        files: The level's file, or the parts of its concatenation in order.

    Raises:
        SlideError: The file is truncated, or its codec or layout is not supported.
    """
    headers = []
    spans_by_file = []
    for file in files:
        headers.append(pydicom.dcmread(file, stop_before_pixels=True))
        spans_by_file.append(_find_frame_spans(file, headers[-1]))
    spans = np.concatenate(spans_by_file)
    header = headers[0]
    grid = TileGrid(
        header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, header.Columns, header.Rows
    )
    check_untiled_size(grid.tile_width * grid.tile_height)
    is_native = header.file_meta.TransferSyntaxUID in _NATIVE_SYNTAXES

    def read_planes(frame_indices: np.ndarray, tile_index: int) -> list[bytes]:
        file_descriptor, offset, byte_count = spans[frame_indices[tile_index]].tolist()
        data = os.pread(file_descriptor, byte_count, offset)
        return [data if is_native else b"".join(encaps.generate_fragments(data))]

    encoding = _describe_encoding(header, read_planes(np.zeros(1, int), 0)[0])
    return [
        CompressedTiles(
            grid,
            np.where(frame_indices < 0, 0, spans[frame_indices, 2]).tolist(),
            partial(read_planes, frame_indices),
            encoding,
        )
        for frame_indices in _arrange_frames(headers, grid, len(spans))
    ]


def _find_frame_spans(file: BinaryIO, header: pydicom.FileDataset) -> np.ndarray:
    """Return (file descriptor, offset, byte count) for each frame. `file` is at the pixel data."""
    syntax = header.file_meta.TransferSyntaxUID
    if syntax not in _DECODERS and syntax not in _NATIVE_SYNTAXES:
        raise build_unsupported_error(f"MolPath cannot decode the DICOM codec {syntax.name}")
    frame_count = int(header.get("NumberOfFrames") or 1)
    file_size = os.fstat(file.fileno()).st_size
    element_header_bytes = 8 if syntax == uid.ImplicitVRLittleEndian else 12
    file.seek(element_header_bytes, os.SEEK_CUR)
    if syntax in _NATIVE_SYNTAXES:
        frame_bytes = header.Rows * header.Columns * 3 * header.BitsAllocated // 8
        end = file.tell() + frame_count * frame_bytes
        if end > file_size:
            raise build_truncation_error()
        starts = np.arange(file.tell(), end, frame_bytes)
    else:
        starts = _find_encapsulated_frames(file, header, frame_count)
        end = int(starts[-1])
        while (item := os.pread(file.fileno(), 8, end)).startswith(_ITEM_TAG):
            end += 8 + int.from_bytes(item[4:], "little")
        if end > file_size or end == starts[-1]:
            raise build_truncation_error()
    descriptors = np.full(frame_count, file.fileno())
    return np.column_stack([descriptors, starts, np.diff(starts, append=end)])


def _find_encapsulated_frames(
    file: BinaryIO, header: pydicom.Dataset, frame_count: int
) -> np.ndarray:
    """Return the offset of each frame's first fragment. `file` is at the basic offset table."""
    offsets = np.array(encaps.parse_basic_offsets(file), np.int64)
    if header.get("ExtendedOffsetTable"):
        offsets = np.frombuffer(header.ExtendedOffsetTable, "<u8").astype(np.int64)
    if len(offsets) == frame_count and (np.diff(offsets) > 0).all():
        return offsets + file.tell()
    try:
        fragment_count, starts = encaps.parse_fragments(file)
    except ValueError, struct.error:
        raise build_truncation_error() from None
    if fragment_count < frame_count:
        raise build_truncation_error()
    if fragment_count > frame_count > 1:
        raise build_unsupported_error("The DICOM frames are fragmented, and have no offset table")
    return np.array(starts[:frame_count])


def _arrange_frames(
    headers: Sequence[pydicom.Dataset], grid: TileGrid, frame_count: int
) -> np.ndarray:
    """Return the frame index of each (focal plane, tile), which is -1 for a missing tile."""
    header = headers[0]
    # Parsing each frame's groups is slow, and a full grid does not need them.
    is_full = header.get("DimensionOrganizationType") == "TILED_FULL"
    groups = [
        group
        for part in (() if is_full else headers)
        for group in part.get("PerFrameFunctionalGroupsSequence") or ()
    ]
    if not groups or "PlanePositionSlideSequence" not in groups[0]:
        plane_count = header.get("TotalPixelMatrixFocalPlanes") or 1
        if frame_count < plane_count * grid.tile_count:
            raise build_truncation_error()
        return np.arange(plane_count * grid.tile_count).reshape(plane_count, -1)
    positions = [group.PlanePositionSlideSequence[0] for group in groups]
    x = np.array([position.ColumnPositionInTotalImagePixelMatrix - 1 for position in positions])
    y = np.array([position.RowPositionInTotalImagePixelMatrix - 1 for position in positions])
    if (x % grid.tile_width).any() or (y % grid.tile_height).any() or min(x.min(), y.min()) < 0:
        raise build_unsupported_error("The DICOM frames are not on a regular grid")
    tile_indices = y // grid.tile_height * grid.column_count + x // grid.tile_width
    # The z of one plane can follow the tissue, so a frame's plane is its rank within its tile.
    z = [float(position.get("ZOffsetInSlideCoordinateSystem") or 0) for position in positions]
    order = np.lexsort((np.array(z), tile_indices))
    sorted_indices = tile_indices[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_indices, sorted_indices)
    frame_indices = np.full((ranks.max() + 1, grid.tile_count), -1)
    frame_indices[ranks, sorted_indices] = order
    return frame_indices


def _describe_encoding(header: pydicom.FileDataset, first_frame: bytes) -> TileEncoding:
    syntax = header.file_meta.TransferSyntaxUID
    is_8_bit = header.BitsAllocated == 8
    encoding = TileEncoding(
        None,
        partial(_decode_frame, header),
        is_ycbcr=header.PhotometricInterpretation.startswith("YBR"),
        significant_bits=None if is_8_bit else header.BitsStored,
    )
    if syntax in uid.JPEG2000TransferSyntaxes:
        # Converters from Aperio write YBR_ICT over YCbCr samples that the decoder does not convert.
        is_ycbcr = encoding.is_ycbcr and not has_jpeg2000_colour_transform(first_frame)
        return replace(encoding, codec="jpeg2000" if is_8_bit else None, is_ycbcr=is_ycbcr)
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and is_8_bit:
        return replace(encoding, codec="jpeg")
    returns_rgb = syntax in uid.JPEGTransferSyntaxes or syntax in _JPEG_XL_SYNTAXES
    return replace(encoding, is_ycbcr=False) if returns_rgb else encoding


def _decode_frame(header: pydicom.FileDataset, data: bytes, index: int) -> np.ndarray:
    if decode := _DECODERS.get(header.file_meta.TransferSyntaxUID):
        return decode(data)
    samples = np.frombuffer(data, f"<u{header.BitsAllocated // 8}")
    if header.get("PlanarConfiguration"):
        return samples.reshape(3, header.Rows, header.Columns).transpose(1, 2, 0)
    return samples.reshape(header.Rows, header.Columns, 3)
