"""Find slides' files by their rows, and cache the open slides and the rendered images."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from molpath_platform.assets.tiles.stain import parse_stain_fields
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.integrity import get_stamp
from molpath_platform.slides.stain import StainFit
from molpath_platform.viewer.deep_zoom import TILE_PX, DeepZoomImage
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.memory_cache import MemoryCache
from molpath_platform.viewer.responses import Json
from molpath_platform.viewer.selection import find_tiling, get_slide_key
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.warehouse.schema import Row

# Each open slide caches up to 250 MB of decoded pixels.
_MAX_OPEN_SLIDE_COUNT = 3
_MAX_TILE_CACHE_BYTES = 128 << 20
_MAX_PREVIEW_CACHE_BYTES = 64 << 20


class Normalization(NamedTuple):
    """Hold the colour settings with which a study reads a slide."""

    stain: StainFit
    apply_icc: bool


class _SlideFile(NamedTuple):
    """Identify the pixels of a slide, as a cache key."""

    path: Path
    stamp: tuple[int, ...]
    image_version: str
    apply_icc: bool | None
    """None applies the ICC profile if it is valid."""


def find_normalization(snapshot: Snapshot, study: str | None, slide: Row) -> Normalization | None:
    """Return the normalisation of `slide` in `study`, or None if there is none."""
    tiling = find_tiling(snapshot, study, slide["cohort"])
    if tiling is None:
        return None
    row = snapshot.read_row("normalized_tiles", **get_slide_key(slide), tiling=tiling)
    fields = parse_stain_fields(row) if row else None
    apply_icc = snapshot.asset_plan.tilings[tiling].apply_icc
    return Normalization(StainFit(**fields), apply_icc) if fields else None


class SlideImages:
    """Render the images of the slides that a snapshot lists. Nothing is written to disk.

    Each method takes the snapshot and a row of its `slides`, and raises ViewerError if the slide
    has no pixels, or its file is missing, unreadable or not the one that the results describe.
    """

    def __init__(self) -> None:
        self._zoomed_slides = MemoryCache[DeepZoomImage](_MAX_OPEN_SLIDE_COUNT)
        # Separate caches keep a gallery of other slides from evicting the displayed one.
        self._cropped_slides = MemoryCache[DeepZoomImage](_MAX_OPEN_SLIDE_COUNT)
        self._tiles = MemoryCache[bytes](_MAX_TILE_CACHE_BYTES, len)
        self._previews = MemoryCache[bytes](_MAX_PREVIEW_CACHE_BYTES, len)

    def open_image(
        self, snapshot: Snapshot, slide: Row, apply_icc: bool | None = None
    ) -> DeepZoomImage:
        """Return the open slide. By default, its colours are converted to sRGB if possible."""
        file = _locate_file(snapshot, slide, apply_icc)
        return self._zoomed_slides.get_or_compute(file, lambda: _open_file(snapshot, slide, file))

    def describe_image(self, snapshot: Snapshot, slide: Row) -> Json:
        """Return the geometry of the slide's pyramid."""
        image = self.open_image(snapshot, slide)
        return {
            "width_px": image.header.width_px,
            "height_px": image.header.height_px,
            "bounds": image.bounds,
            "mpp": slide["mpp"],
            "objective_power": slide["objective_power"],
            "tile_size": TILE_PX,
            "max_level": image.max_level,
            "version": slide["image_version"],
        }

    def load_tile(
        self,
        snapshot: Snapshot,
        slide: Row,
        address: tuple[int, int, int],
        normalization: Normalization | None = None,
    ) -> bytes:
        """Return the JPEG of the tile whose (level, column, row) is `address`."""
        stain, apply_icc = normalization or (None, None)
        image = self.open_image(snapshot, slide, apply_icc)
        if image.compute_tile_size(*address) is None:
            message = "The slide has no tile at level {}, column {}, row {}.".format(*address)
            raise ViewerError(ErrorCode.NOT_FOUND, message)
        key = (_locate_file(snapshot, slide, apply_icc), repr(stain))
        return self._load_cached_tile(image, key, stain, *address)

    def _load_cached_tile(
        self, image: DeepZoomImage, key: Hashable, stain: StainFit | None, *address: int
    ) -> bytes:
        level, column, row = address
        load_tile = partial(self._load_cached_tile, image, key, stain)
        return self._tiles.get_or_compute(
            (key, address), lambda: image.render_tile(level, column, row, stain, load_tile)
        )

    def load_thumbnail(self, snapshot: Snapshot, slide: Row, side_px: int) -> bytes:
        """Return a JPEG of the scanned area, whose longer side is at most `side_px`."""
        file = _locate_file(snapshot, slide)
        return self._previews.get_or_compute(
            (file, side_px), lambda: _open_file(snapshot, slide, file).render_thumbnail(side_px)
        )

    def load_crop(
        self, snapshot: Snapshot, slide: Row, corner: tuple[int, int], extent_px: int, size_px: int
    ) -> bytes:
        """Return a JPEG of side `size_px` of the level-0 square of side `extent_px` at `corner`."""
        file = _locate_file(snapshot, slide)

        def render_crop() -> bytes:
            image = self._cropped_slides.get_or_compute(
                file, lambda: _open_file(snapshot, slide, file)
            )
            crop = image.render_crop(*corner, extent_px, size_px)
            if crop is None:
                message = f"extent: {extent_px} px is too large for this slide's pyramid."
                raise ViewerError(ErrorCode.BAD_REQUEST, message)
            return crop

        return self._previews.get_or_compute((file, corner, extent_px, size_px), render_crop)


def _locate_file(snapshot: Snapshot, slide: Row, apply_icc: bool | None = None) -> _SlideFile:
    directory = snapshot.project.config.cohorts[slide["cohort"]].slides
    if directory is None:
        raise ViewerError(
            ErrorCode.NO_IMAGE,
            f"Cohort {slide['cohort']} has only feature files. Set its `slides` to see them.",
        )
    if not slide["has_image"]:
        reason = slide["image_reason"] or slide["reason"] or "Run `molpath run`."
        raise ViewerError(ErrorCode.NO_IMAGE, f"The slide cannot be shown. {reason}")
    path = directory / slide["path"]
    stamp = get_stamp(path)
    if not stamp:
        raise ViewerError(
            ErrorCode.SLIDE_MISSING,
            f"The file {slide['path']} is no longer in {directory}. Restore it, or check that its "
            "drive is mounted.",
        )
    return _SlideFile(path, tuple(stamp), slide["image_version"], apply_icc)


def _open_file(snapshot: Snapshot, slide: Row, file: _SlideFile) -> DeepZoomImage:
    try:
        image = DeepZoomImage(file.path, apply_icc=file.apply_icc is not False)
    except SlideError as error:
        if file.apply_icc is None and error.code == SlideFailureCode.UNREADABLE:
            return _open_file(snapshot, slide, file._replace(apply_icc=False))  # A bad profile.
        raise ViewerError(ErrorCode.UNREADABLE, f"{slide['path']}: {error}") from None
    size_px = (image.header.width_px, image.header.height_px)
    has_other_size = size_px != (slide["width_px"], slide["height_px"])
    if has_other_size or snapshot.project.fingerprints.has_other_content(file.path):
        raise ViewerError(
            ErrorCode.SLIDE_CHANGED,
            f"The file {slide['path']} has changed since the last run, so the results do not "
            "describe it. Run `molpath run`.",
        )
    return image
