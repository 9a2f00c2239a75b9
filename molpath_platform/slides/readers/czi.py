"""Read a Zeiss CZI file: through OpenSlide, or through czifile if OpenSlide cannot."""

import threading
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openslide

from molpath_platform.slides.pyramids import FocalStack
from molpath_platform.slides.readers.arrays import build_array_stack
from molpath_platform.slides.readers.checks import (
    build_not_brightfield_error,
    build_truncation_error,
    check_untiled_size,
    discard_placeholder_mpp,
    parse_integer,
    parse_positive_float,
)
from molpath_platform.slides.readers.openslide_reader import read_with_openslide
from molpath_platform.slides.scenes import Scene, SlideContents
from molpath_platform.slides.tiled_level import TileGrid

_BIT_COUNT_PROPERTY = "zeiss.Information.Image.ComponentBitCount"
_BLOCK_PX = 1024
# A subblock is a camera frame of several megapixels, which many blocks overlap.
_CACHE_BYTES = 384 << 20


def read_czi(path: Path, resources: ExitStack) -> SlideContents:
    """Open `path`. `resources` receives the open file.

    OpenSlide keeps the scenes' positions on the glass. It refuses JPEG XR and z-stacks, and reads
    samples of 9 to 15 bits too dark.
    """
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as handle:
        if not 8 < parse_integer(handle.properties.get(_BIT_COUNT_PROPERTY)) < 16:
            return read_with_openslide(path, resources)
    import czifile

    file = resources.enter_context(czifile.CziFile(path, squeeze=False))
    if max(file.header.directory_position, file.header.metadata_position) >= path.stat().st_size:
        raise build_truncation_error()
    lock = threading.Lock()
    scenes = []
    skipped_images = []
    for image in file.scenes.values():
        *_, width, height = image.bbox
        mpp, mpp_y = discard_placeholder_mpp(*image.mpp or (None, None))
        power = parse_positive_float(image.objective.get("NominalMagnification"))
        open_stack = partial(_open_stack, file, image, lock)
        scenes.append(Scene(image.name, width, height, open_stack, mpp, mpp_y, power))
        if any(size > 1 and axis not in "ZYXS" for axis, size in image.sizes.items()):
            skipped_images.append(f"{image.name}, after its first channel or time point")
    return SlideContents("zeiss", scenes, skipped_images=skipped_images)


def _open_stack(file: Any, image: Any, lock: threading.Lock) -> FocalStack:
    """Open a scene's `image`. All reads of `file` hold `lock`, since it is not thread-safe."""
    if image.sizes.get("S", 1) < 3:
        raise build_not_brightfield_error("the image is greyscale or fluorescence, and not RGB")
    subblock_px = max(np.prod(entry.stored_shape[-3:-1]) for entry in image.directory_entries)
    check_untiled_size(subblock_px)
    file.maxcache = max(1, int(_CACHE_BYTES // (3 * image.dtype.itemsize * subblock_px)))
    left, top, width, height = image.bbox
    plane_count = image.sizes.get("Z", 1)
    levels = [level for level in image.levels if level.sizes.get("Z", 1) == plane_count]
    downsamples = list(map(_get_downsample, levels))
    fill_value = np.iinfo(image.dtype).max

    @cache
    def select_plane(plane: int, level: int) -> Any:
        starts = dict(zip(levels[level].dims, levels[level].start, strict=True))
        selection = {axis: start for axis, start in starts.items() if axis not in "YXS"}
        if "Z" in selection:
            selection["Z"] += plane
        return levels[level](**selection)

    def read_rectangle(plane: int, level: int, rows: slice, columns: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        x, y, *size = (downsamples[level] * v for v in (columns.start, rows.start, *shape[::-1]))
        with lock:
            plane_image = select_plane(plane, level)
            try:
                view = plane_image(roi=(left + x, top + y, *size))
            except ValueError:  # No subblock is there: the scanner skipped this glass.
                return np.full((*shape, 3), fill_value, image.dtype)
            # Several workers would paint overlapping subblocks in any order.
            pixels = view.asarray(fillvalue=fill_value, maxworkers=1)
        return pixels.reshape(*shape, -1)[..., :3]

    grids = [
        TileGrid(-(-width // downsample), -(-height // downsample), _BLOCK_PX, _BLOCK_PX)
        for downsample in downsamples
    ]
    return build_array_stack(read_rectangle, image.dtype, plane_count, grids, downsamples)


def _get_downsample(level: Any) -> int:
    """Return the ratio of the level-0 width to the stored width, for the widest subblock."""
    index = level.directory_entries[0].dims.index("X")
    entry = max(level.directory_entries, key=lambda entry: entry.stored_shape[index])
    return round(entry.shape[index] / entry.stored_shape[index])
