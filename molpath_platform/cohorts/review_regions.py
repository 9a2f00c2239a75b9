"""Restrict a slide's tiles by the regions that reviewers drew."""

from collections.abc import Callable, Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from molpath_platform.cohorts.annotations import select_tiles_inside

type ReviewRegions = Sequence[tuple[str, Sequence[Sequence[float]]]]
"""The (action, polygon) of each region review of one slide."""
type _Labeller = Callable[[NDArray[np.int64], int], tuple[NDArray[np.str_], NDArray[np.bool_]]]


def build_area(polygon: Sequence[Sequence[float]]) -> BaseGeometry:
    """Return the area inside `polygon`. Every loop of an outline that crosses itself counts."""
    return shapely.make_valid(shapely.Polygon(polygon), method="structure", keep_collapsed=False)


def label_reviewed_tiles(
    regions: ReviewRegions, labeller: _Labeller | None, xy: NDArray[np.int64], extent_px: int
) -> tuple[NDArray[np.str_], NDArray[np.bool_]]:
    """Return the region name of each tile, and whether annotations and reviews both select it.

    Args:
        regions: The slide's region reviews.
        labeller: Assigns tiles to the regions of the slide's annotation file, if it has one.
        xy: The tiles' top-left corners in level-0 pixels, of shape (tiles, 2).
        extent_px: The side of a tile in level-0 pixels.
    """
    names, is_selected = np.full(len(xy), ""), np.ones(len(xy), bool)
    if labeller is not None:
        names, is_selected = labeller(xy, extent_px)
    if not regions or not len(xy):
        return names, is_selected
    kept_areas, excluded_areas = (
        [build_area(polygon) for action, polygon in regions if action == selected_action]
        for selected_action in ("keep_region", "exclude_region")
    )
    grid_area = shapely.box(*xy.min(axis=0), *(xy.max(axis=0) + extent_px))
    area = shapely.union_all(kept_areas or [grid_area]) - shapely.union_all(excluded_areas)
    return names, is_selected & select_tiles_inside(area, xy, extent_px)
