"""Slide metadata, and the resolution and validation of a slide's µm/px (mpp)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from molpath_platform.errors import SlideError, SlideFailureCode

MAX_ENLARGEMENT = 2.0
MAX_SLIDE_MPP = 8.0
# The ratio of an mpp to the nominal 10 / objective power. A 20x scan is 0.5 µm/px on most scanners,
# but from 0.12 to 0.65 on some. A cohort's mpp is a guess, and so has the narrower range.
_FILE_RATIO_RANGE = (0.2, 1.75)
_COHORT_RATIO_RANGE = (1 / 1.5, 1.5)
_MPP_AGREEMENT_TOLERANCE = 0.05
_ENLARGEMENT_TOLERANCE = 1.03


@dataclass(frozen=True)
class SlideHeader:
    """Hold the metadata that a slide file declares.

    Attributes:
        format: The OpenSlide vendor name or the image format.
        width_px: The width of level 0.
        height_px: The height of level 0.
        mpp: The resolution of level 0 in µm/px, or None if it is absent or implausible.
        objective_power: The nominal magnification, or None if it is absent.
        decoding: What the reader had to choose or correct, such as the focal plane, or None. It is
            part of the cache keys, so it must change whenever a reader's pixels do.
        skipped_images: The images in the file that are not read, apart from labels and overviews.
    """

    format: str
    width_px: int
    height_px: int
    mpp: float | None
    objective_power: float | None
    decoding: str | None = None
    skipped_images: Sequence[str] = ()


def resolve_mpp(
    header: SlideHeader, *, table_mpp: float | None = None, cohort_mpp: float | None = None
) -> tuple[float, str]:
    """Resolve a slide's mpp from the slide table, the file and the cohort, in that precedence.

    Args:
        header: The file's metadata.
        table_mpp: The slide's `mpp` in the slide table.
        cohort_mpp: The cohort's `mpp` setting.

    Returns:
        The mpp in µm/px, and its source: "slide_table", "file" or "cohort".

    Raises:
        SlideError: The mpp is missing, contradicts the objective power or exceeds `MAX_SLIDE_MPP`.
    """
    if table_mpp is not None:
        mpp = table_mpp
        source = "slide_table"
    elif header.mpp is not None:
        mpp = header.mpp
        source = "file"
    elif cohort_mpp is not None:
        _check_objective_power(cohort_mpp, "cohort", header.objective_power, _COHORT_RATIO_RANGE)
        mpp = cohort_mpp
        source = "cohort"
    else:
        raise SlideError(
            "The slide's metadata has no usable mpp (µm/px). Set `mpp:` on the cohort, or give the "
            "slide an `mpp` in the slide table.",
            SlideFailureCode.MPP_MISSING,
        )
    if mpp > MAX_SLIDE_MPP:
        raise SlideError(
            f"Too coarse: {mpp:g} µm/px exceeds the limit of {MAX_SLIDE_MPP:g} µm/px. Supply the "
            "full-resolution scan, or correct its mpp in the slide table.",
            SlideFailureCode.TOO_COARSE,
        )
    is_confirmed = math.isclose(mpp, cohort_mpp or 0, rel_tol=_MPP_AGREEMENT_TOLERANCE)
    if source == "file" and not is_confirmed:
        _check_objective_power(mpp, "file", header.objective_power, _FILE_RATIO_RANGE)
    return mpp, source


def _check_objective_power(
    mpp: float, source: str, objective_power: float | None, ratio_range: tuple[float, float]
) -> None:
    if not objective_power:
        return
    min_ratio, max_ratio = ratio_range
    if not min_ratio <= mpp * objective_power / 10 <= max_ratio:
        raise SlideError(
            f"The {source}'s mpp of {mpp:g} µm/px contradicts the slide's {objective_power:g}x "
            f"objective power (about {10 / objective_power:g} µm/px). "
            "Give this slide its true mpp, in the `mpp` column of the slide table.",
            SlideFailureCode.MPP_IMPLAUSIBLE,
        )


def check_enlargement(slide_mpp: float, tile_mpp: float) -> None:
    """Check that tiles need upsampling by at most `MAX_ENLARGEMENT`.

    Args:
        slide_mpp: The resolution of level 0 in µm/px.
        tile_mpp: The resolution of the tiles in µm/px.

    Raises:
        SlideError: The slide is too coarse for `tile_mpp`.
    """
    if slide_mpp / tile_mpp > MAX_ENLARGEMENT * _ENLARGEMENT_TOLERANCE:
        raise SlideError(
            f"Too coarse: the slide is {slide_mpp:g} µm/px, and tiles at {tile_mpp:g} µm/px would "
            "enlarge it more than twofold. Supply a finer scan, or raise `tiles.mpp`.",
            SlideFailureCode.TOO_COARSE,
        )


def compute_extent_px(size_px: int, tile_mpp: float, slide_mpp: float) -> int:
    """Compute a tile's side length in level-0 pixels.

    Args:
        size_px: The side length of the tile image.
        tile_mpp: The resolution of the tile image in µm/px.
        slide_mpp: The resolution of level 0 in µm/px.
    """
    return max(1, round(size_px * tile_mpp / slide_mpp))
