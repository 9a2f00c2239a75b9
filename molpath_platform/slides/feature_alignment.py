"""Convert the coordinates of a feature file to level-0 pixels, and check them against a slide."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.feature_metadata import FeatureMetadata
from molpath_platform.slides.overview import Overview, read_overview
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiles import CornerArray
from molpath_platform.slides.white_point import estimate_white_point

MIN_AGREEMENT = 0.85
_OVERVIEW_SIDE_PX = 1024
_MIN_ALTERNATIVE_GAIN = 0.05
_MAX_SIZE_DIFFERENCE_PX = 2
# STAMP cuts tiles from blocks of this side, which may extend beyond the image.
_STAMP_BLOCK_PX = 1024
_MIN_TILE_FOREGROUND = 0.02
_MIN_DARKENING = 8
_MIN_TISSUE_CHROMA = 10
_MAX_PADDING_LEVEL = 6
_PARTIAL_FIT_NOTE = (
    "The tiles omit part of the tissue, or include glass. If the tool did not select them so, the "
    "features may be of another slide."
)
_ADVICE = (
    "The two files may be of different scans. Extract the features from this slide, or remove the "
    "slide to use them without it."
)


@dataclass(frozen=True)
class TilePositions:
    """Locate the tiles of a feature file in level-0 pixels."""

    xy: CornerArray
    """The top-left corners, (tiles, 2)."""
    extent_px: int | None
    """A tile's side, or None if it is neither stated nor evident from the tiles' spacing."""
    notes: tuple[str, ...] = ()
    """Sentences on how the coordinates were changed to fit the slide, and on a partial fit."""


class Agreement(NamedTuple):
    """Measure how well tiles fit a slide. A correct pair has a high value of at least one field."""

    tiles_on_tissue: float
    """The fraction of tiles that are not on empty glass. It is low if a tool kept the glass."""
    tissue_in_tiles: float
    """The fraction of the tissue that tiles cover. It is low for a sample of the tiles."""


class TissueMap:
    """Hold all that any tool might take for tissue in `overview`, and what every tool would.

    Quality control's masks are not used: other tools keep fat, ink, blur and other stains.
    """

    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        background = estimate_white_point(overview.rgb)
        red, green, blue = cv2.split(cv2.subtract((*background, 0), overview.rgb))
        is_scanned = cv2.inRange(overview.rgb, (0,) * 3, (_MAX_PADDING_LEVEL,) * 3) == 0
        is_dark = np.maximum.reduce([red, green, blue]) > _MIN_DARKENING
        self._is_foreground = (is_scanned & is_dark) | overview.unreadable
        # Both H&E dyes absorb green most, which most inks and all shadows do not.
        chroma = cv2.subtract(green, np.minimum(red, blue))
        is_stained = is_scanned & (chroma > _MIN_TISSUE_CHROMA) & (green >= np.maximum(red, blue))
        kernel = np.ones((3, 3), np.uint8)
        self._is_tissue = cv2.morphologyEx(is_stained.view(np.uint8), cv2.MORPH_OPEN, kernel) > 0

    def measure_agreement(self, xy: CornerArray, extent_px: int) -> Agreement:
        """Compare the tissue with the tiles at `xy`, whose side is `extent_px`."""
        overview = self._overview
        starts = np.floor((xy - overview.origin) / overview.downsample).astype(int)
        stops = np.ceil((xy + extent_px - overview.origin) / overview.downsample).astype(int)
        is_in_overview = ((stops > 0) & (starts < self._is_tissue.shape[::-1])).all(axis=1)
        coverage = overview.compute_coverage(self._is_foreground, xy, extent_px)
        is_on_tissue = is_in_overview & (coverage >= _MIN_TILE_FOREGROUND)
        is_covered = np.zeros_like(self._is_tissue)
        for x0, y0, x1, y1 in np.hstack([starts, stops]).clip(0).tolist():
            is_covered[y0:y1, x0:x1] = True
        covered_fraction = is_covered[self._is_tissue].mean() if self._is_tissue.any() else 0
        return Agreement(float(is_on_tissue.mean()), float(covered_fraction))


def convert_coordinates(
    coordinates: NDArray[np.float64], metadata: FeatureMetadata, slide_mpp: float | None
) -> TilePositions | None:
    """Convert `coordinates` by `metadata`. Return None if a scale that this needs is unknown."""
    extent_px = metadata.extent_px
    if not extent_px and metadata.tile_um and slide_mpp:
        extent_px = metadata.tile_um / slide_mpp
    if metadata.um_per_unit:
        if not slide_mpp:
            return None
        coordinates = np.rint(coordinates * metadata.um_per_unit / slide_mpp)
    extent_px = extent_px or _estimate_spacing_px(coordinates)
    if metadata.is_centred:
        if not extent_px:
            return None
        coordinates = np.maximum(coordinates - extent_px // 2, 0)
    return TilePositions(
        coordinates.astype(np.int64), max(1, round(extent_px)) if extent_px else None
    )


def align_tiles(positions: TilePositions, metadata: FeatureMetadata, slide: Slide) -> TilePositions:
    """Check `positions` against `slide`, and correct their origin or axes if the tissue shows so.

    Args:
        positions: The result of `convert_coordinates`, with an `extent_px`.
        metadata: What the feature file states.
        slide: The open slide.

    Raises:
        SlideError: The tiles are of a slide of another size, are outside it, or miss its tissue.
    """
    extent_px = positions.extent_px
    assert extent_px is not None
    size_px = (slide.header.width_px, slide.header.height_px)
    _check_slide_size(metadata.slide_size_px, size_px, slide.bounds)
    limits_px = np.add(size_px, _STAMP_BLOCK_PX if metadata.um_per_unit else 0)
    candidates = [
        candidate
        for candidate in _list_candidates(positions, metadata, slide.bounds[:2])
        if (candidate.xy > -extent_px).all() and (candidate.xy < limits_px).all()
    ]
    if not candidates:
        x, y = positions.xy.max(axis=0) + extent_px
        raise _build_error(
            f"Its tiles extend to ({x:,}, {y:,}), outside the slide's {size_px[0]:,} × "
            f"{size_px[1]:,} px."
        )
    tissue_map = TissueMap(read_overview(slide, 1, _OVERVIEW_SIDE_PX))
    agreements = [tissue_map.measure_agreement(candidate.xy, extent_px) for candidate in candidates]
    scores = [
        sum(agreement) - (_MIN_ALTERNATIVE_GAIN if candidate.notes else 0)
        for candidate, agreement in zip(candidates, agreements, strict=True)
    ]
    best_index = int(np.argmax(scores))
    agreement = agreements[best_index]
    if max(agreement) < MIN_AGREEMENT:
        raise _build_error(
            f"Only {agreement.tiles_on_tissue:.0%} of its tiles lie on the slide's tissue, and "
            f"they cover {agreement.tissue_in_tiles:.0%} of it."
        )
    best = candidates[best_index]
    if min(agreement) < MIN_AGREEMENT:
        return replace(best, notes=(*best.notes, _PARTIAL_FIT_NOTE))
    return best


def _list_candidates(
    positions: TilePositions, metadata: FeatureMetadata, scan_origin: tuple[int, int]
) -> list[TilePositions]:
    """List `positions`, and the other readings of them that some tools require."""
    candidates = [positions]
    if any(scan_origin):
        correction = "The coordinates count from the corner of the scanned area, and were shifted."
        candidates.append(replace(positions, xy=positions.xy + scan_origin, notes=(correction,)))
    if metadata.may_be_transposed:
        correction = "The coordinates are in the order (y, x), and were swapped."
        xy = np.ascontiguousarray(positions.xy[:, ::-1])
        candidates.append(replace(positions, xy=xy, notes=(correction,)))
    return candidates


def _check_slide_size(
    stated_size_px: tuple[float, float] | None,
    size_px: tuple[int, int],
    bounds: tuple[int, int, int, int],
) -> None:
    """Check that `stated_size_px` is that of the whole image or of its scanned area."""
    if stated_size_px is None:
        return
    valid_sizes_px = np.array([size_px, np.subtract(bounds[2:], bounds[:2])])
    if np.abs(valid_sizes_px - stated_size_px).max(axis=1).min() > _MAX_SIZE_DIFFERENCE_PX:
        raise _build_error(
            f"It is of a slide of {stated_size_px[0]:,.0f} × {stated_size_px[1]:,.0f} px, but the "
            f"slide has {size_px[0]:,} × {size_px[1]:,} px."
        )


def _estimate_spacing_px(coordinates: NDArray[np.float64]) -> float | None:
    """Return the distance between adjacent tiles in a row or column, if any two share one."""
    gaps = []
    for along, across in (coordinates.T, coordinates.T[::-1]):
        order = np.lexsort((along, across))
        gaps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique(np.concatenate(gaps), return_counts=True)
    counts = counts * (values > 0)
    if not counts.any():
        return None
    # CLAM starts a grid in each piece of tissue, so a rare gap may be smaller than a tile.
    return float(values[np.argmax(counts >= counts.max() / 4)])


def _build_error(cause: str) -> SlideError:
    return SlideError(
        f"The feature file does not fit the slide. {cause} {_ADVICE}",
        SlideFailureCode.FEATURES_MISALIGNED,
    )
