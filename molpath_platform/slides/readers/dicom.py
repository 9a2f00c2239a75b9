"""Read a DICOM whole-slide series: through OpenSlide, or directly if that would misread it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import openslide
import pydicom
from pydicom import uid
from pydicom.filereader import read_partial

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.compressed_tiles import CompressedTiles, build_focal_stack
from molpath_platform.slides.readers.checks import (
    build_not_brightfield_error,
    convert_to_microns,
    parse_positive_float,
)
from molpath_platform.slides.readers.dicom_frames import locate_frames
from molpath_platform.slides.readers.openslide_reader import read_with_openslide
from molpath_platform.slides.scenes import Scene, SlideContents

_PER_FRAME_GROUPS_TAG = 0x52009230
_SERIES_NUMBER_TAG = 0x00200011
_JP2_SIGNATURE = b"\x00\x00\x00\x0cjP"
_MAX_SPARSE_FRAME_COUNT = 20_000
"""pydicom takes 3 s to parse this many positions, each time that a slide is opened."""
_OPENSLIDE_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.JPEGBaseline8Bit,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
)


def read_dicom(path: Path, resources: ExitStack) -> SlideContents:
    """Open the series that the file `path` belongs to. `resources` receives the open files."""
    headers = _read_series_headers(path)
    if not headers:
        raise SlideError(
            "The DICOM series has no whole-slide image of type VOLUME. Check that it is a slide, "
            "and that all its files are in the same directory.",
            SlideFailureCode.UNSUPPORTED_FORMAT,
        )
    base = headers[0]
    if base.SamplesPerPixel != 3:
        raise build_not_brightfield_error("the image is not stored as RGB")
    planes = None
    is_plain = all(
        header.file_meta.TransferSyntaxUID in _OPENSLIDE_SYNTAXES
        and (header.get("TotalPixelMatrixFocalPlanes") or 1) == 1
        for header in headers
    )
    if is_plain and not all(map(_is_ycbcr_jpeg, headers)):
        planes = _locate_planes(headers, resources)
        is_plain = len(planes) == 1 and all(map(_is_read_by_openslide, planes[0]))
    if is_plain:
        with suppress(openslide.OpenSlideError):  # It refuses some series for their labels.
            return read_with_openslide(path, resources, partial(_find_tiles, headers, resources))
    stack = build_focal_stack(planes or _locate_planes(headers, resources))
    stack = stack._replace(notes=[base.file_meta.TransferSyntaxUID.name, *stack.notes])
    optical_path = (base.get("OpticalPathSequence") or [{}])[0]
    scene = Scene("", *_get_size(base), lambda: stack)
    scene = _apply_pixel_spacing(scene, base)
    scene = replace(
        scene, objective_power=parse_positive_float(optical_path.get("ObjectiveLensPower"))
    )
    return SlideContents("dicom", [scene], lambda: optical_path.get("ICCProfile"))


def _read_header(path: Path, end_tag: int) -> pydicom.FileDataset:
    with path.open("rb") as file:
        return read_partial(file, lambda tag, *_: tag >= end_tag)


def _read_series_headers(path: Path) -> list[pydicom.FileDataset]:
    """Read the headers of the series' pyramid levels, from the largest, without duplicates."""
    series_uid = _read_header(path, _SERIES_NUMBER_TAG).get("SeriesInstanceUID")
    header_by_uid: dict[str, pydicom.FileDataset] = {}
    with os.scandir(path.parent) as entries:
        names = sorted(entry.name for entry in entries if entry.is_file())
    for name in names:
        sibling = path.with_name(name)
        if sibling.suffix.lower() != path.suffix.lower() or name.startswith("."):
            continue
        try:
            identity = _read_header(sibling, _SERIES_NUMBER_TAG)
        except Exception:  # A corrupt file is a slide of its own, which is set aside.
            continue
        is_level = "VOLUME" in (identity.get("ImageType") or ())
        if is_level and identity.get("SeriesInstanceUID") == series_uid:
            header = _read_header(sibling, _PER_FRAME_GROUPS_TAG)
            if "TotalPixelMatrixColumns" in header:
                header_by_uid.setdefault(header.get("SOPInstanceUID", name), header)
    return sorted(header_by_uid.values(), key=_get_size, reverse=True)


def _get_size(header: pydicom.Dataset) -> tuple[int, int]:
    return header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows


def _is_ycbcr_jpeg(header: pydicom.FileDataset) -> bool:
    is_jpeg = header.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit
    return is_jpeg and header.PhotometricInterpretation.startswith("YBR")


def _is_read_by_openslide(level: CompressedTiles) -> bool:
    """Return whether OpenSlide is right. It trusts the tags, and converts only JPEG."""
    if level.read_planes(level.largest_index)[0].startswith(_JP2_SIGNATURE):
        return False  # Bio-Formats writes JP2 files, where DICOM requires bare codestreams.
    is_ycbcr = level.encoding.is_ycbcr if level.detected_ycbcr is None else level.detected_ycbcr
    return is_ycbcr == (level.encoding.is_ycbcr and level.encoding.codec == "jpeg")


def _find_tiles(
    headers: Sequence[pydicom.FileDataset], resources: ExitStack, size_px: tuple[int, int]
) -> CompressedTiles | None:
    """Locate the frames of the level of `size_px`, or return None to leave it to OpenSlide."""
    level_headers = [header for header in headers if _get_size(header) == size_px]
    if any(map(_has_many_frame_positions, level_headers)):
        return None
    try:
        (levels,) = _locate_planes(level_headers, resources)
    except Exception:  # The level has several planes, or a layout that only OpenSlide can parse.
        return None
    # Stored embeddings of such slides are of OpenSlide's pixels. Downscaling subsampled chroma in
    # the decoder would move an embedding by 4% of its norm.
    return replace(levels[0], allows_downscaling=False)


def _has_many_frame_positions(header: pydicom.FileDataset) -> bool:
    is_sparse = header.get("DimensionOrganizationType") != "TILED_FULL"
    return is_sparse and int(header.get("NumberOfFrames") or 1) > _MAX_SPARSE_FRAME_COUNT


def _locate_planes(
    headers: Sequence[pydicom.FileDataset], resources: ExitStack
) -> list[list[CompressedTiles]]:
    """Return for each focal plane its levels, without those that lack some of the planes."""
    parts_by_image = defaultdict(list)
    for header in headers:
        parts_by_image[header.get("ConcatenationUID") or header.filename].append(header)
    planes_by_size: dict[tuple[int, int], list[CompressedTiles]] = defaultdict(list)
    for parts in parts_by_image.values():
        parts.sort(key=lambda header: header.get("InConcatenationNumber") or 0)
        paths = [Path(part.filename) for part in parts]
        files = [resources.enter_context(path.open("rb")) for path in paths]
        planes_by_size[_get_size(parts[0])] += locate_frames(files)
    levels = list(planes_by_size.values())
    complete_levels = [planes for planes in levels if len(planes) == len(levels[0])]
    return [list(plane) for plane in zip(*complete_levels, strict=True)]


def _apply_pixel_spacing(scene: Scene, header: pydicom.Dataset) -> Scene:
    try:
        measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        row_spacing_mm, column_spacing_mm = measures.PixelSpacing
    except AttributeError, IndexError, TypeError, ValueError:
        return scene
    mpp = convert_to_microns(column_spacing_mm, "mm")
    return replace(scene, mpp=mpp, mpp_y=convert_to_microns(row_spacing_mm, "mm"))
