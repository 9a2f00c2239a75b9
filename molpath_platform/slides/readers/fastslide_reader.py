"""Read Olympus VSI and Philips iSyntax files through fastslide."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.pyramids import FocalStack
from molpath_platform.slides.readers.arrays import build_array_stack
from molpath_platform.slides.readers.checks import (
    build_not_brightfield_error,
    discard_placeholder_mpp,
    parse_positive_float,
)
from molpath_platform.slides.scenes import Scene, SlideContents
from molpath_platform.slides.tiled_level import TileGrid

_BLOCK_PX = 512
_CACHE_BYTES = 64 << 20


def read_with_fastslide(path: Path, resources: ExitStack) -> SlideContents:
    """Open `path` with fastslide. `resources` receives the open handle."""
    import fastslide

    is_vsi = path.suffix.lower() == ".vsi"
    data_directory = path.with_name(f"_{path.stem}_")
    if is_vsi and not data_directory.is_dir():
        raise SlideError(
            f"The pixels of an Olympus VSI file are in the directory {data_directory.name}, which "
            "is missing. Copy it beside the file.",
            SlideFailureCode.UNREADABLE,
        )
    handle = resources.enter_context(fastslide.FastSlide.from_file_path(path, cache=_CACHE_BYTES))
    properties = handle.properties
    objective_power = parse_positive_float(properties.get("objective_magnification"))
    scenes = []
    skipped_images = []
    for index in range(handle.num_images):
        image = handle.images[index]
        mpp, mpp_y = discard_placeholder_mpp(*map(parse_positive_float, image.mpp))
        width, height = image.dimensions
        open_stack = partial(_open_stack, image)
        scenes.append(Scene(image.name, width, height, open_stack, mpp, mpp_y, objective_power))
        if image.t_count > 1:
            skipped_images.append(f"{image.name}, after its first time point")
    if skipped_count := properties.get("olympus_vsi.skipped_stacks"):
        skipped_images.append(f"{skipped_count} of its .ets files, which cannot be read")
    format_name = "olympus" if is_vsi else "isyntax"
    return SlideContents(format_name, scenes, lambda: handle.icc_profile, skipped_images)


def _open_stack(image: Any) -> FocalStack:
    pixel = image.read_region((0, 0), image.level_count - 1, (1, 1))
    if pixel.format.name not in ("RGB", "RGBA"):
        raise build_not_brightfield_error("the image is greyscale or fluorescence, and not RGB")

    def read_rectangle(plane: int, level: int, rows: slice, columns: slice) -> np.ndarray:
        size = (columns.stop - columns.start, rows.stop - rows.start)
        region = image.read_region((columns.start, rows.start), level, size, z=plane)
        return np.array(region.to_interleaved().numpy())

    grids = [
        TileGrid(width, height, _BLOCK_PX, _BLOCK_PX) for width, height in image.level_dimensions
    ]
    return build_array_stack(
        read_rectangle, np.dtype(pixel.dtype), image.z_count, grids, image.level_downsamples
    )
