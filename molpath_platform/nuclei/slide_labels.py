"""Read windows of an externally produced whole-slide label image."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from molpath_platform.errors import InputError, SlideError, SlideFailureCode
from molpath_platform.nuclei.label_images import convert_to_labels, read_labels
from molpath_platform.nuclei.slide_nuclei import BlockImage, LabelledBlock, Segmenter
from molpath_platform.slides.header import SlideHeader

type _PixelReader = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps row indices and column indices to the image's values on their grid."""


@contextmanager
def open_slide_labels(path: Path, header: SlideHeader) -> Iterator[Segmenter]:
    """Open a label image and yield a segmenter that resamples it for each block.

    Args:
        path: A label image or mask that covers the whole slide, at any scale.
        header: Header of the slide.

    Raises:
        SlideError: The image is invalid, or its aspect ratio differs from the slide's by over 1%.
    """
    try:
        with _open_image(path) as (shape, read_pixels):
            scales = np.array(shape[:2]) / (header.height_px, header.width_px)
            if abs(scales[0] / scales[1] - 1) > 0.01:
                raise ValueError(
                    f"it is {shape[1]} × {shape[0]} px, and must cover the whole slide, which is "
                    f"{header.width_px} × {header.height_px}"
                )

            def label_block(block: BlockImage) -> LabelledBlock:
                rgb, corner, level0_side_px, _ = block
                offsets = (np.arange(len(rgb)) + 0.5) * level0_side_px / len(rgb)
                coordinates = (corner[::-1, None] + offsets) * scales[:, None]
                rows, columns = np.floor(coordinates).astype(int)
                row_mask = (rows >= 0) & (rows < shape[0])
                column_mask = (columns >= 0) & (columns < shape[1])
                window = read_pixels(rows[row_mask], columns[column_mask])
                labels = np.zeros(rgb.shape[:2], np.int32)
                labels[np.ix_(row_mask, column_mask)] = convert_to_labels(window)
                return block, lambda: labels

            yield partial(map, label_block)
    except (ValueError, InputError) as error:
        raise SlideError(
            f"The label image {path.name} cannot be used: {error}.",
            SlideFailureCode.BAD_NUCLEUS_LABELS,
        ) from None


@contextmanager
def _open_image(path: Path) -> Iterator[tuple[tuple[int, ...], _PixelReader]]:
    """Yield the image's shape and reader. Tiled TIFF and .npy files are read lazily."""
    suffix = path.suffix.lower()
    if suffix in (".tif", ".tiff"):
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            if page.is_tiled and page.ndim == 2:
                yield page.shape, partial(_read_tiled_pixels, page)
                return
    image = np.load(path, "r", allow_pickle=False) if suffix == ".npy" else read_labels(path)
    if image.ndim not in (2, 3):
        raise ValueError(f"it must have 2 or 3 dimensions, but its shape is {image.shape}")
    yield image.shape, lambda rows, columns: image[np.ix_(rows, columns)]


def _read_tiled_pixels(page: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Read the grid of `rows` and `columns`, decoding only the TIFF tiles that it intersects."""
    values = np.zeros((len(rows), len(columns)), page.dtype)
    tile_height, tile_width = page.chunks
    tile_rows = rows // tile_height
    tile_columns = columns // tile_width
    tile_indices = np.unique(tile_rows)[:, None] * page.chunked[1] + np.unique(tile_columns)
    file = page.parent.filehandle
    for tile_index in tile_indices.ravel().tolist():
        byte_count = page.databytecounts[tile_index]
        if not byte_count:
            continue
        file.seek(page.dataoffsets[tile_index])
        tile, tile_origin, _ = page.decode(file.read(byte_count), tile_index)
        row_mask = tile_rows == tile_origin[2] // tile_height
        column_mask = tile_columns == tile_origin[3] // tile_width
        grid_in_tile = np.ix_(rows[row_mask] % tile_height, columns[column_mask] % tile_width)
        values[np.ix_(row_mask, column_mask)] = tile[0, ..., 0][grid_in_tile]
    return values
