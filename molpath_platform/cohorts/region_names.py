"""Interpret the names of annotated regions, and the values of `tiles.regions`."""

import re
from collections.abc import Collection, Sequence

from molpath_platform.errors import SlideError, SlideFailureCode

ALL_REGIONS = "all"
"""The value in `tiles.regions` that keeps the tissue outside the regions too."""
ARTEFACT_REGIONS = "artefacts"
"""The value in `tiles.regions` that keeps every artefact."""

_ARTEFACT_PATTERN = re.compile(
    r"(?!(no|non|not|without) |.* free$)([a-z]+ )?art[ei]facts?( [a-z]+)?"
    r"|((tissue|air|marker|black|blue|green|red) )?"
    r"(fold(ed|ing)?|wrinkle|bubble|(pen|ink) ?(mark(er|ing)?)?|marker|tear|scratch|crack"
    r"|dust|dirt|blur(red|ry)?|out of focus|oof|cover ?slip( edge)?|cautery|crush(ed)?)"
    r"s?( (tissue|area|region))?"
)
_CONTAINER_PATTERN = re.compile(r"tissue|roi|region( of interest)?")


def require_no_regions(regions: Sequence[str]) -> None:
    """Check that `regions`, the value of `tiles.regions`, accepts a slide without annotations.

    Raises:
        SlideError: `regions` selects only named regions.
    """
    if regions and ALL_REGIONS not in map(str.casefold, regions):
        raise SlideError(
            f"The slide has no annotation file, so no {' or '.join(regions)} region.",
            SlideFailureCode.ANNOTATIONS_MISSING,
        )


def is_artefact_name(name: str) -> bool:
    """Return whether the region name `name` denotes an artefact, such as `Fold` or `pen_mark 2`."""
    return bool(_ARTEFACT_PATTERN.fullmatch(_extract_words(name)))


def is_container_name(name: str) -> bool:
    """Return whether the region name `name` denotes an outline that includes those inside it."""
    return bool(_CONTAINER_PATTERN.fullmatch(_extract_words(name)))


def select_region_name(names: Sequence[str], requested_names: Collection[str] = ()) -> str:
    """Select which of a region's `names` to report, given the case-folded `requested_names`."""
    return min(
        names, key=lambda name: (not is_artefact_name(name), name.casefold() not in requested_names)
    )


def _extract_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", name.casefold()))
