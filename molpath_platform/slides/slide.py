"""Open a slide of any supported format."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import openslide

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.discovery import IMAGE_SUFFIXES, UNSUPPORTED_FORMATS
from molpath_platform.slides.icc import SrgbLevel, build_srgb_transform
from molpath_platform.slides.levels import Level
from molpath_platform.slides.pyramids import Pyramid
from molpath_platform.slides.readers.checks import build_unsupported_error
from molpath_platform.slides.readers.czi import read_czi
from molpath_platform.slides.readers.fastslide_reader import read_with_fastslide
from molpath_platform.slides.readers.images import read_image
from molpath_platform.slides.readers.openslide_reader import read_with_openslide
from molpath_platform.slides.readers.tiff import read_tiff
from molpath_platform.slides.scenes import SlideContents, combine_scenes
from molpath_platform.slides.zarr_files import ROOT_FILE_NAMES, ZARR_SUFFIX

_TIFF_VENDORS = (None, "aperio", "generic-tiff")
_FASTSLIDE_SUFFIXES = (".vsi", ".isyntax", ".i2syntax")
_OPENSLIDE_ONLY_SUFFIXES = (".mrxs", ".vms", ".vmu", ".czi", ".svslide")
_UNSUPPORTED_PATTERN = re.compile(r"unsupported|not (yet )?supported", re.IGNORECASE)


class Slide:
    """Open a slide for reading, as a context manager. Label and macro images are never read.

    Args:
        path: The slide's main file, or its OME-Zarr directory.
        apply_icc: Whether to convert pixels to sRGB with the file's ICC profile, if it has one.
        round_downsamples: Whether a level that is within a pixel of an integer reduction counts as
            exactly that. This places its pixels more accurately than OpenSlide's ratio of sizes.

    Attributes:
        header: The file's metadata.
        bounds: The scanned area as (left, top, right, bottom) in level-0 pixels.
        y_scale: A level-0 y, divided by the same y in the file's own pixels. It is 1 unless those
            are not square.
        is_declared_rgb: False if the file has three separate channels, which may be fluorophores.

    Raises:
        SlideError: The file is inaccessible, corrupt, unsupported, too large or not RGB.
    """

    def __init__(
        self, path: str | Path, *, apply_icc: bool = False, round_downsamples: bool = False
    ) -> None:
        self.path = Path(path)
        self._rounds_downsamples = round_downsamples
        self._resources = ExitStack()
        try:
            contents = _read_contents(self.path, self._resources)
            image = combine_scenes(contents)
            profile = contents.read_icc_profile() if apply_icc else None
            self._transform = build_srgb_transform(profile) if profile else None
        except Exception as error:
            self._resources.close()
            if isinstance(error, SlideError | MemoryError):
                raise
            # The parsers raise arbitrary exception types for corrupt files.
            raise _build_opening_error(self.path, error) from error
        self.header = image.header
        self.bounds = image.bounds
        self.y_scale = image.y_scale
        self.is_declared_rgb = image.is_declared_rgb
        self._pyramid: Pyramid | None = image.pyramid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file handles and release the levels."""
        self._resources.close()
        self._pyramid = None

    def select_level(self, downsample: float) -> Level:
        """Select the coarsest level that is at least as fine as requested, or else level 0.

        Args:
            downsample: The requested downsample. A level may exceed it by 2%.
        """
        assert self._pyramid is not None, "The slide is closed."
        level = self._pyramid(downsample)
        if self._rounds_downsamples:
            factor = max(1, round(level.downsample))
            side_px = min(self.header.width_px, self.header.height_px)
            if abs(side_px / factor - side_px / level.downsample) <= 1:
                level.downsample = factor
        return SrgbLevel(level, self._transform) if self._transform else level


def _read_contents(path: Path, resources: ExitStack) -> SlideContents:
    """Open `path` with the reader of its format. `resources` receives what must be closed."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_FORMATS:
        raise build_unsupported_error(f"MolPath cannot read {UNSUPPORTED_FORMATS[suffix]}")
    if suffix == ZARR_SUFFIX or path.name in ROOT_FILE_NAMES:
        from molpath_platform.slides.readers.ome_zarr import read_ome_zarr

        return read_ome_zarr(path if suffix == ZARR_SUFFIX else path.parent)
    path.open("rb").close()  # The libraries do not tell an inaccessible file from a corrupt one.
    if suffix in IMAGE_SUFFIXES:
        return read_image(path, resources)
    if suffix in _FASTSLIDE_SUFFIXES:
        return read_with_fastslide(path, resources)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor == "dicom" or suffix == ".dcm":
        from molpath_platform.slides.readers.dicom import read_dicom

        return read_dicom(path, resources)
    if vendor == "zeiss":
        return read_czi(path, resources)
    if vendor not in _TIFF_VENDORS:
        return read_with_openslide(path, resources)
    if vendor is None and suffix in _OPENSLIDE_ONLY_SUFFIXES:
        raise SlideError(
            f"OpenSlide does not recognise this {suffix} file. Check that it is a whole-slide "
            "image, and that its companion files are in the same directory.",
            SlideFailureCode.UNSUPPORTED_FORMAT,
        )
    return read_tiff(path, resources, vendor)


def _build_opening_error(path: Path, cause: Exception) -> SlideError:
    detail = getattr(cause, "strerror", None) or str(cause).replace(f"'{path}'", "").replace(
        str(path), ""
    )
    detail = detail.strip().partition("\n")[0] or type(cause).__name__
    is_inaccessible = isinstance(cause, FileNotFoundError | PermissionError)
    if not is_inaccessible and _UNSUPPORTED_PATTERN.search(detail):
        return build_unsupported_error(f"MolPath cannot read this file ({detail})")
    return SlideError(
        f"Unreadable ({detail}). If the file is corrupt or incomplete, copy it again.",
        SlideFailureCode.INACCESSIBLE if is_inaccessible else SlideFailureCode.UNREADABLE,
    )
