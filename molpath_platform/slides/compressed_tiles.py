"""Levels whose compressed tiles MolPath reads itself, as in TIFF and DICOM files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from molpath_platform.slides.codecs import (
    DECODING_ERRORS,
    TileEncoding,
    decode_components,
    has_contrary_jpeg_markers,
    is_jpeg2000_subsampled,
    select_codec,
)
from molpath_platform.slides.levels import PixelArray, UnreadableRegionError
from molpath_platform.slides.pixel_formats import (
    describe_bit_depth,
    detect_ycbcr,
    infer_significant_bits,
)
from molpath_platform.slides.pyramids import FocalStack, Pyramid, build_tiled_pyramid
from molpath_platform.slides.tiled_level import TileGrid, TileSource

_SAMPLE_TILE_COUNT = 6
_MAX_LEVEL_COLOUR_DIFFERENCE = 15


@dataclass(frozen=True)
class CompressedTiles:
    """Locate the stored tiles of one level of one focal plane.

    Attributes:
        grid: The size of the level and of its tiles.
        byte_counts: The stored size of each tile, by rows. A missing tile has 0.
        read_planes: Returns the compressed planes of the tile with an index.
        encoding: How the tiles are stored, according to the file's metadata.
        allows_downscaling: Whether the codec may downscale as it decodes.
    """

    grid: TileGrid
    byte_counts: Sequence[int]
    read_planes: Callable[[int], list[bytes]]
    encoding: TileEncoding
    allows_downscaling: bool = True

    @cached_property
    def largest_index(self) -> int:
        """Return the index of the tile with the most bytes, which is likely to show tissue."""
        return int(np.argmax(self.byte_counts))

    @cached_property
    def detected_ycbcr(self) -> bool | None:
        """Return whether the pixels, or else JPEG markers, show YCbCr, or None if neither does."""
        if self.encoding.is_colour_space_certain or self.encoding.significant_bits:
            return None
        is_ycbcr = detect_ycbcr(self.decode_sample())
        if is_ycbcr is None and has_contrary_jpeg_markers(self.encoding, self.read_largest_tile()):
            return not self.encoding.is_ycbcr
        return is_ycbcr

    def read_largest_tile(self) -> list[bytes]:
        """Return the planes of the largest tile, which are none if every tile is missing."""
        return self.read_planes(self.largest_index) if self.byte_counts[self.largest_index] else []

    def decode_sample(self) -> list[np.ndarray]:
        """Decode the components of a few tiles, without those that are corrupt."""
        stored_indices = np.flatnonzero(self.byte_counts)
        if not len(stored_indices):
            return []
        positions = np.linspace(0, len(stored_indices) - 1, _SAMPLE_TILE_COUNT).astype(int)
        tiles = []
        for index in sorted({self.largest_index, *stored_indices[positions].tolist()}):
            with suppress(*DECODING_ERRORS):
                planes = self.read_planes(index)
                if self.encoding.codec != "jpeg2000" or not is_jpeg2000_subsampled(planes[0]):
                    tiles.append(
                        self._crop_padding(decode_components(self.encoding, planes, index), index)
                    )
        return tiles

    def _crop_padding(self, tile: np.ndarray, index: int) -> np.ndarray:
        """Crop a tile, which may be downscaled, to the part that is within the level."""
        rows, columns = self.grid.get_slices(index)
        scale = tile.shape[1] / self.grid.tile_width
        height = int((rows.stop - rows.start) * scale)
        return tile[:height, : int((columns.stop - columns.start) * scale)]

    def open_source(self) -> TileSource:
        """Return the source that decodes these tiles."""
        codec = select_codec(self.encoding, self.read_largest_tile())

        def decode_tile(index: int, factor: int) -> PixelArray | None:
            if not self.byte_counts[index]:
                return None
            return codec.decode_tile(self.read_planes(index), index, factor)

        factors = tuple(
            factor
            for factor in (codec.downscale_factors if self.allows_downscaling else (1,))
            if self.grid.tile_width % factor == 0 and self.grid.tile_height % factor == 0
        )
        return TileSource(self.grid, decode_tile, factors, codec.is_corner_sited)


def build_focal_stack(planes: Sequence[Sequence[CompressedTiles]]) -> FocalStack:
    """Correct the metadata of `planes` from their pixels, and build their pyramids.

    Args:
        planes: For each focal plane, its levels from the finest. All planes have the same levels.
    """
    levels = planes[len(planes) // 2]
    encodings = [_correct_colour_space(level, levels) for level in levels]
    notes = set()
    for level, encoding in zip(levels, encodings, strict=True):
        is_corrected = encoding.is_ycbcr != level.encoding.is_ycbcr
        is_converted = encoding.is_ycbcr and encoding.codec != "jpeg"
        if is_corrected or is_converted or encoding.codec == "jpeg2000":
            notes.add(f"{'YCbCr' if encoding.is_ycbcr else 'RGB'} components")
    if declared_bits := levels[0].encoding.significant_bits:
        bits = infer_significant_bits(levels[-1].decode_sample(), declared_bits)
        encodings = [replace(encoding, significant_bits=bits) for encoding in encodings]
        notes.update(describe_bit_depth(bits))
    pyramids = [
        build_tiled_pyramid(
            [level.grid for level in plane],
            [
                replace(level, encoding=_apply_correction(level.encoding, encoding)).open_source
                for level, encoding in zip(plane, encodings, strict=True)
            ],
        )
        for plane in planes
    ]
    is_ycbcr_jpeg2000 = encodings[0].is_ycbcr and encodings[0].codec == "jpeg2000"
    if is_ycbcr_jpeg2000 and not _has_consistent_levels(pyramids[0], levels):
        stack = build_focal_stack([plane[:1] for plane in planes])
        return stack._replace(
            notes=[*stack.notes, "level 0 only, as the others have other colours"]
        )
    return FocalStack(pyramids, sorted(notes))


def _has_consistent_levels(pyramid: Pyramid, levels: Sequence[CompressedTiles]) -> bool:
    """Return whether a tile has the same mean colour in the first two levels.

    libvips 8.18 converts each JPEG 2000 level to YCbCr once more than the level before it.
    """
    if len(levels) == 1:
        return True
    grid = levels[0].grid
    rows, columns = grid.get_slices(levels[0].largest_index)
    extent_px = min(rows.stop - rows.start, columns.stop - columns.start)
    colours = []
    for level in (pyramid(1), pyramid(grid.width / levels[1].grid.width)):
        side_px = max(1, round(extent_px / level.downsample))
        try:
            region = level.read_region(columns.start, rows.start, side_px, side_px)
        except UnreadableRegionError:
            return True
        colours.append(region.mean(axis=(0, 1)))
    return bool(np.abs(colours[0] - colours[1]).max() < _MAX_LEVEL_COLOUR_DIFFERENCE)


def _correct_colour_space(
    level: CompressedTiles, all_levels: Sequence[CompressedTiles]
) -> TileEncoding:
    """Prefer the level's own pixels, then those of a level that is stored alike, then its tags."""
    encoding = level.encoding
    for other in (level, *all_levels):
        is_alike = (other.encoding.codec, other.encoding.is_ycbcr) == (
            encoding.codec,
            encoding.is_ycbcr,
        )
        if is_alike and other.detected_ycbcr is not None:
            return replace(encoding, is_ycbcr=other.detected_ycbcr)
    return encoding


def _apply_correction(encoding: TileEncoding, corrected: TileEncoding) -> TileEncoding:
    return replace(
        encoding, is_ycbcr=corrected.is_ycbcr, significant_bits=corrected.significant_bits
    )
