"""Read an OME-Zarr image, of version 0.1 to 0.5, alone or in the layout of bioformats2raw."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from molpath_platform.slides.pixel_formats import find_channel_order
from molpath_platform.slides.pyramids import FocalStack
from molpath_platform.slides.readers.arrays import build_array_stack
from molpath_platform.slides.readers.checks import (
    build_not_brightfield_error,
    build_unsupported_error,
    check_untiled_size,
    convert_to_microns,
    discard_placeholder_mpp,
    parse_integer,
)
from molpath_platform.slides.readers.ome_xml import OmeImage, parse_ome_images
from molpath_platform.slides.scenes import Scene, SlideContents
from molpath_platform.slides.tiled_level import TileGrid

_DEFAULT_AXES = "tczyx"
_MIN_BLOCK_PX = 256
_OME_XML_PATH = "OME/METADATA.ome.xml"


def read_ome_zarr(directory: Path) -> SlideContents:
    """Open the OME-Zarr image or images in `directory`."""
    root = zarr.open_group(directory, mode="r")
    if "plate" in _get_attributes(root):
        raise build_unsupported_error("This OME-Zarr is a multi-well plate, and not a slide")
    groups = [root]
    if "multiscales" not in _get_attributes(root):
        groups = [root[name] for name in takewhile(root.__contains__, map(str, count()))]
    xml_path = directory / _OME_XML_PATH
    ome_images = parse_ome_images(xml_path.read_bytes()) if xml_path.is_file() else []
    scenes = []
    skipped_images = []
    for index, group in enumerate(groups):
        ome_image = ome_images[index] if len(ome_images) == len(groups) else OmeImage()
        scene, time_count = _read_scene(group, ome_image, f"image {index}")
        scenes.append(scene)
        if time_count > 1:
            skipped_images.append(f"{scene.name}, after its first time point")
    return SlideContents("ome-zarr", scenes, skipped_images=skipped_images)


def _get_attributes(group: Any) -> Mapping[str, Any]:
    return group.attrs.get("ome", group.attrs)


def _read_scene(group: Any, ome_image: OmeImage, default_name: str) -> tuple[Scene, int]:
    """Return the scene of an image's `group`, and its number of time points."""
    attributes = _get_attributes(group)
    multiscale = attributes["multiscales"][0]
    axes = [
        axis if isinstance(axis, dict) else {"name": axis}
        for axis in multiscale.get("axes", _DEFAULT_AXES)
    ]
    names = ["c" if axis.get("type") == "channel" else axis["name"].lower() for axis in axes]
    arrays = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    sizes = dict(zip(names, arrays[0].shape, strict=True))
    transforms = [
        *multiscale["datasets"][0].get("coordinateTransformations", ()),
        *multiscale.get("coordinateTransformations", ()),
    ]
    scales = [transform["scale"] for transform in transforms if "scale" in transform]
    pixel_size = (
        convert_to_microns(math.prod(scale[index] for scale in scales), axes[index].get("unit"))
        for index in map(names.index, "xy")
    )
    mpp, mpp_y = discard_placeholder_mpp(*pixel_size)
    if mpp is None:
        mpp = ome_image.mpp
        mpp_y = ome_image.mpp_y
    channels = attributes.get("omero", {}).get("channels", ())
    scene = Scene(
        ome_image.name or multiscale.get("name") or default_name,
        sizes["x"],
        sizes["y"],
        partial(_open_stack, arrays, names, channels),
        mpp,
        mpp_y,
        ome_image.objective_power,
    )
    return scene, sizes.get("t", 1)


def _open_stack(
    arrays: Sequence[Any], names: list[str], channels: Sequence[Mapping[str, Any]]
) -> FocalStack:
    """Open `arrays`, the levels of an image whose axes have `names`."""
    sizes = dict(zip(names, arrays[0].shape, strict=True))
    channel_count = sizes.get("c", 1)
    if channel_count not in (3, 4):
        raise build_not_brightfield_error(f"the image has {channel_count} channels, and is not RGB")
    order = find_channel_order(
        [channel.get("label") or "" for channel in channels],
        [parse_integer(str(channel.get("color")).lstrip("#")[:6], 16) for channel in channels],
    )
    grids = []
    for array in arrays:
        if "pickle" in repr(array.metadata).lower():
            raise build_unsupported_error("The Zarr codec `pickle` can run code, and is refused")
        shape = dict(zip(names, array.shape, strict=True))
        chunks = dict(zip(names, array.chunks, strict=True))
        check_untiled_size(chunks["x"] * chunks["y"])
        block_size = (chunks[axis] * -(-_MIN_BLOCK_PX // chunks[axis]) for axis in "xy")
        grids.append(TileGrid(shape["x"], shape["y"], *block_size))
    remaining_names = [name for name in names if name in ("y", "x", "c")]
    permutation = [remaining_names.index(name) for name in "yxc"]
    # Some writers also reduce the z axis, so that their coarser levels lack planes.
    plane_count = sizes.get("z", 1)
    level_count = sum("z" not in names or a.shape[names.index("z")] == plane_count for a in arrays)

    def read_rectangle(plane: int, level: int, rows: slice, columns: slice) -> np.ndarray:
        selection = {"z": plane, "y": rows, "x": columns, "c": slice(None)}
        pixels = arrays[level][tuple(selection.get(name, 0) for name in names)]
        return pixels.transpose(permutation)[..., order]

    stack = build_array_stack(read_rectangle, arrays[0].dtype, plane_count, grids[:level_count])
    return stack._replace(is_declared_rgb=False)
