"""Read Aperio, generic, ImageJ and OME TIFF files."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

from molpath_platform.errors import SlideError
from molpath_platform.slides.compressed_tiles import CompressedTiles, build_focal_stack
from molpath_platform.slides.pyramids import FocalStack
from molpath_platform.slides.readers.checks import (
    build_not_brightfield_error,
    build_truncation_error,
    build_unsupported_error,
    convert_to_microns,
    filter_tag_mpp,
    parse_positive_float,
)
from molpath_platform.slides.readers.ome_xml import OmeImage, parse_ome_images
from molpath_platform.slides.readers.openslide_reader import read_with_openslide
from molpath_platform.slides.readers.tiff_pages import (
    COMPRESSION_APERIO_RGB,
    COMPRESSION_APERIO_YCBCR,
    COMPRESSION_JPEG,
    PHOTOMETRIC_GREY,
    TiffPlane,
    locate_tiles,
)
from molpath_platform.slides.scenes import Scene, SlideContents

# Uncompressed, LZW, JPEG, Deflate in both codes, and PackBits.
_OPENSLIDE_COMPRESSIONS = {1, 5, COMPRESSION_JPEG, 8, 32946, 32773}
_APERIO_COMPRESSIONS = {*_OPENSLIDE_COMPRESSIONS, COMPRESSION_APERIO_YCBCR, COMPRESSION_APERIO_RGB}
_UNIT_BY_TAG = {2: "inch", 3: "cm"}
_ASPECT_TOLERANCE = 0.02

logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def read_tiff(path: Path, resources: ExitStack, vendor: str | None) -> SlideContents:
    """Open a TIFF file.

    Args:
        path: The file.
        resources: Receives the open handles.
        vendor: OpenSlide's name for the format, or None if it does not recognise the file.
    """
    # Files that the OME-XML names are not part of the slide's fingerprint, and are not opened.
    tiff = resources.enter_context(tifffile.TiffFile(path, _multifile=False))
    _check_not_truncated(tiff)
    if not _is_plain_pyramid(tiff, vendor):
        return _read_series(tiff, vendor)
    # Reversed, so that the first page of each size takes precedence.
    page_by_size = {
        (page.imagewidth, page.imagelength): page
        for page in reversed([page.aspage() for page in tiff.pages])
        if page.is_tiled
    }

    def find_tiles(size_px: tuple[int, int]) -> CompressedTiles | None:
        with suppress(KeyError, SlideError):
            return locate_tiles([page_by_size[size_px]])
        return None

    return read_with_openslide(path, resources, find_tiles)


def _check_not_truncated(tiff: tifffile.TiffFile) -> None:
    for page in tiff.pages:
        end_offsets = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(end_offsets, default=0) > tiff.filehandle.size:
            raise build_truncation_error()


def _is_plain_pyramid(tiff: tifffile.TiffFile, vendor: str | None) -> bool:
    """Return whether OpenSlide reads all of `tiff`, in the right colours and at the right scale."""
    page = tiff.pages.first
    compressions = _APERIO_COMPRESSIONS if vendor == "aperio" else _OPENSLIDE_COMPRESSIONS
    if vendor is None or tiff.is_ome or tiff.is_imagej or page.subifds:
        return False
    if (
        page.compression not in compressions
        or page.dtype != np.uint8
        or page.photometric == PHOTOMETRIC_GREY
    ):
        return False
    if page.planarconfig != 1 or (vendor != "aperio" and _get_page_axes(tiff.series[0])):
        return False
    tiles = locate_tiles([page])
    return tiles.detected_ycbcr in (None, tiles.encoding.is_ycbcr)


def _read_series(tiff: tifffile.TiffFile, vendor: str | None) -> SlideContents:
    """Describe each series of pages as a scene."""
    all_series = list(tiff.series)
    if tiff.is_ome:
        images = _match_ome_images(all_series, parse_ome_images(tiff.ome_metadata))
        pyramids = [series.levels for series in all_series]
    else:
        pyramids = _group_levels(all_series)
        # Other writers copy one resolution to all pages, so only the largest is known to be tissue.
        images = [_read_description(tiff, pyramids[0][0].keyframe, vendor)]
        images += (OmeImage(levels[0].name) for levels in pyramids[1:])
    scenes = []
    skipped_images = []
    for index, (levels, image) in enumerate(zip(pyramids, images, strict=True)):
        page = levels[0].keyframe
        name = image.name or f"image {index + 1}"
        open_stack = partial(_open_stack, levels, image)
        size_px = (page.imagewidth, page.imagelength)
        scenes.append(
            Scene(name, *size_px, open_stack, image.mpp, image.mpp_y, image.objective_power)
        )
        if any(size > 1 and axis not in "ZC" for axis, size in _get_page_axes(levels[0]).items()):
            skipped_images.append(f"{name}, after its first page or time point")
    if tiff.is_ome and not any(scene.mpp for scene in scenes):
        index = max(range(len(scenes)), key=lambda index: scenes[index].pixel_count)
        image = _apply_resolution_tags(images[index], pyramids[index][0].keyframe)
        scenes[index] = replace(scenes[index], mpp=image.mpp, mpp_y=image.mpp_y)
    is_pyramid = not tiff.is_imagej and not tiff.pages.first.subifds
    format_name = "ome-tiff" if tiff.is_ome else (vendor if is_pyramid else None) or "tiff"
    largest_page = max((levels[0].keyframe for levels in pyramids), key=lambda page: page.size)
    return SlideContents(format_name, scenes, lambda: largest_page.iccprofile, skipped_images)


def _match_ome_images(
    all_series: Sequence[tifffile.TiffPageSeries], images: list[OmeImage]
) -> list[OmeImage]:
    """Return the image of each series. An image whose pages are absent has no series."""
    matches = []
    for series in all_series:
        size_px = (series.keyframe.imagewidth, series.keyframe.imagelength)
        index = next((i for i, image in enumerate(images) if image.size_px == size_px), None)
        matches.append(OmeImage() if index is None else images.pop(index))
    return matches


def _group_levels(
    all_series: Sequence[tifffile.TiffPageSeries],
) -> list[list[tifffile.TiffPageSeries]]:
    """Return the levels of each image, from the largest. Reduced pages are levels of the first."""
    main_series, *other_series = sorted(all_series, key=lambda series: -series.keyframe.size)
    base = main_series.keyframe
    pyramids = [list(main_series.levels)]
    for series in other_series:
        page = series.keyframe
        aspect_ratio = page.imagewidth * base.imagelength / (page.imagelength * base.imagewidth)
        is_alike = (page.dtype, page.samplesperpixel) == (base.dtype, base.samplesperpixel)
        if not page.is_reduced:
            pyramids.append(list(series.levels))
        elif page.is_tiled and is_alike and abs(aspect_ratio - 1) < _ASPECT_TOLERANCE:
            pyramids[0] += series.levels
    pyramids[0].sort(key=lambda level: -level.keyframe.size)
    return pyramids


def _read_description(
    tiff: tifffile.TiffFile, page: tifffile.TiffPage, vendor: str | None
) -> OmeImage:
    """Read the scale of a file without OME-XML: Aperio's, ImageJ's, or that of the tags."""
    image = _apply_resolution_tags(OmeImage(), page)
    if vendor == "aperio":
        pairs = (field.partition("=") for field in page.description.split("|"))
        values = {key.strip(): parse_positive_float(value) for key, _, value in pairs}
        if mpp := values.get("MPP"):
            image = OmeImage(mpp=mpp)
        return replace(image, objective_power=values.get("AppMag"))
    metadata = tiff.imagej_metadata or {}
    if "unit" not in metadata or not all(page.resolution):
        return image
    mpp = convert_to_microns(1 / page.resolution[0], metadata["unit"])
    mpp_y = convert_to_microns(1 / page.resolution[1], metadata.get("yunit", metadata["unit"]))
    return OmeImage(mpp=mpp, mpp_y=mpp_y) if filter_tag_mpp(mpp) else image


def _apply_resolution_tags(image: OmeImage, page: tifffile.TiffPage) -> OmeImage:
    unit = _UNIT_BY_TAG.get(page.resolutionunit)
    mpp, mpp_y = (
        filter_tag_mpp(convert_to_microns(1 / (resolution or math.inf), unit))
        for resolution in page.resolution
    )
    return replace(image, mpp=mpp, mpp_y=mpp_y)


def _get_page_axes(series: tifffile.TiffPageSeries) -> dict[str, int]:
    """Return the size of each axis along which `series` has separate pages."""
    page_axes = series.keyframe.axes
    axis_count = len(series.axes) - len(page_axes)
    return dict(zip(series.axes[:axis_count], series.shape[:axis_count], strict=True))


def _open_stack(levels: Sequence[tifffile.TiffPageSeries], image: OmeImage) -> FocalStack:
    pages_by_level = [_select_pages(level, image.channel_order) for level in levels]
    plane_count = len(pages_by_level[0])
    planes = [
        [
            locate_tiles(pages[plane], image.significant_bits)
            for pages in pages_by_level
            if len(pages) == plane_count
        ]
        for plane in range(plane_count)
    ]
    return build_focal_stack(planes)._replace(
        is_declared_rgb=levels[0].keyframe.photometric != PHOTOMETRIC_GREY
    )


def _select_pages(
    series: tifffile.TiffPageSeries, channel_order: Sequence[int]
) -> list[list[TiffPlane]]:
    """Return for each focal plane its RGB page, or its red, green and blue pages."""
    sizes = _get_page_axes(series)
    is_rgb = series.keyframe.samplesperpixel > 1
    channel_count = sizes.get("C", 1)
    if not is_rgb and channel_count != 3:
        raise build_not_brightfield_error("the image is not stored as RGB")
    pages = [series.keyframe] if series.is_truncated else list(series)
    planes = []
    for plane in range(sizes.get("Z", 1)):
        plane_pages = []
        for channel in (0,) if is_rgb else channel_order:
            position = [{"Z": plane, "C": channel}.get(axis, 0) for axis in sizes]
            index = int(np.ravel_multi_index(position, tuple(sizes.values()))) if sizes else 0
            page = pages[index] if index < len(pages) else None
            if page is not None:
                plane_pages.append(page)
        if len(plane_pages) == (1 if is_rgb else 3):
            planes.append(plane_pages)
    if not planes:
        raise build_unsupported_error("The image's channels are not all in this file")
    return planes
