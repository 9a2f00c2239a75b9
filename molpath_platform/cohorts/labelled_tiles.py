"""Read labelled example tiles from a directory that has one subdirectory per class."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from molpath_platform.cohorts.columns import SLIDE_HEADER_PATTERN, read_table
from molpath_platform.cohorts.links import infer_patient_id, normalize_preparation
from molpath_platform.cohorts.values import Cell, normalize_key
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import InputError
from molpath_platform.slides.discovery import IMAGE_SUFFIXES, walk_directory
from molpath_platform.slides.levels import PixelArray, composite_on_white, resize_square

TILE_SUFFIXES = (*IMAGE_SUFFIXES, ".tif", ".tiff")
_MAX_PIXEL_COUNT = 25_000_000
# An image's shorter side must be at least this fraction of the tile extent.
_MIN_EXTENT_FRACTION = 0.95


@dataclass(frozen=True)
class LabelledTile:
    """An example image and its class."""

    path: Path
    label: str
    source: str
    """The id of the patient or slide that the image comes from."""
    preparation: str | None


class _TileMetadata(NamedTuple):
    source: str
    preparation: str | None


def list_tile_files(root: Path) -> list[Path]:
    """List the image files in the subdirectories of `root`, recursively."""
    paths: list[Path] = []
    for directory, _, file_names in walk_directory(root):
        if directory != root:
            paths.extend(
                directory / name for name in file_names if name.lower().endswith(TILE_SUFFIXES)
            )
    return paths


def find_labelled_tiles(cohort: Cohort) -> list[LabelledTile]:
    """List the images in the `labelled_tiles` directory of `cohort`.

    An image's source comes from `slide_table`, or else from its file name by `infer_patient_id`.

    Raises:
        InputError: `slide_table` has no file column or no source column.
    """
    root = cohort.labelled_tiles or Path()
    metadata_by_file = _read_tile_metadata(cohort)
    tiles = []
    for path in list_tile_files(root):
        relative_path = path.relative_to(root)
        metadata = (
            metadata_by_file.get(normalize_key(relative_path.as_posix()))
            or metadata_by_file.get(normalize_key(path.name))
            or _TileMetadata(infer_patient_id(path.name, cohort), None)
        )
        label = relative_path.parts[0]
        tiles.append(LabelledTile(path, label, metadata.source, metadata.preparation))
    return tiles


def cut_tiles(path: Path, extent_px: int, size_px: int) -> PixelArray:
    """Split an image into non-overlapping square tiles, discarding partial tiles.

    Args:
        path: The image file.
        extent_px: The side of a tile in the image's pixels. An image that is up to 5% smaller is
            tiled at the length of its shorter side.
        size_px: The side of a tile after resizing.

    Returns:
        RGB tiles of shape (tiles, size_px, size_px, 3), in row-major order.

    Raises:
        InputError: The image is unreadable, too large or too small.
    """
    try:
        with Image.open(path) as image:
            if image.width * image.height > _MAX_PIXEL_COUNT:
                raise InputError(
                    f"{path} exceeds {_MAX_PIXEL_COUNT / 1e6:.0f} megapixels. Use it as an "
                    "annotated slide."
                )
            rgb = composite_on_white(image)
    except OSError:
        raise InputError(f"{path} is not a readable image. Replace or remove it.") from None
    height_px, width_px = rgb.shape[:2]
    side_px = min(extent_px, height_px, width_px)
    if side_px < _MIN_EXTENT_FRACTION * extent_px:
        raise InputError(
            f"{path} is {side_px} px on its shorter side, but the gate's tiles need {extent_px} "
            "px. Lower the gate's `size_px`."
        )
    tiles = [
        resize_square(rgb[y : y + side_px, x : x + side_px], size_px)
        for y in range(0, height_px - side_px + 1, side_px)
        for x in range(0, width_px - side_px + 1, side_px)
    ]
    return np.array(tiles)


def _read_tile_metadata(cohort: Cohort) -> dict[str, _TileMetadata]:
    """Map each normalized file name or relative path in `slide_table` to its metadata."""
    if not cohort.slide_table:
        return {}
    table = read_table(cohort.slide_table, cohort)
    file_columns = table.find_columns(SLIDE_HEADER_PATTERN)
    source_column = table.find_patient_column(cohort.patient_column)
    if not file_columns or source_column is None:
        raise InputError(
            f"{table.path} needs a `file` column, and a `patient_column` for each tile's source."
        )
    preparations: list[Cell] = [None] * len(table.line_numbers)
    for column in table.columns:
        if normalize_key(column.name) == "preparation":
            preparations = column.parse_ids()
            break
    rows = zip(file_columns[0].parse_ids(), source_column.parse_ids(), preparations, strict=True)
    metadata_by_file = {}
    for file_name, source, preparation in rows:
        if file_name and source:
            key = normalize_key(file_name).replace("\\", "/")
            metadata_by_file[key] = _TileMetadata(source, normalize_preparation(preparation))
    return metadata_by_file
