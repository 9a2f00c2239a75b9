"""Assign tiles to the annotated regions of a slide, and select the tiles to keep."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import affinity
from shapely.geometry.base import BaseGeometry

from molpath_platform.cohorts.annotation_formats import DEFAULT_REGION_NAME, Region, parse_regions
from molpath_platform.cohorts.region_names import (
    ALL_REGIONS,
    ARTEFACT_REGIONS,
    is_artefact_name,
    is_container_name,
    select_region_name,
)

# A tile's overlap with a region is estimated on a square grid of sample points.
_POINTS_PER_SIDE = 4
_POINT_COUNT = _POINTS_PER_SIDE**2
_HALF_POINT_COUNT = _POINT_COUNT // 2


class _Area(NamedTuple):
    """One connected area of a region, and its effect on the points inside it."""

    name: str
    geometry: BaseGeometry
    is_selected: bool
    is_cut_out: bool
    is_container: bool


@dataclass(frozen=True)
class Annotations:
    """The annotated regions of one slide."""

    regions: list[Region]

    def compute_areas(self) -> dict[tuple[str, ...], BaseGeometry]:
        """Map the `names` of regions to the union of their shapes, with holes subtracted."""
        merge_holes = cache(self._merge_holes)
        geometries_by_names = defaultdict(list)
        for region in self.regions:
            if not region.is_hole and not region.geometry.is_empty:
                geometry = region.geometry.difference(merge_holes(region.layer))
                geometries_by_names[region.names].append(geometry)
        return {
            names: shapely.union_all(geometries)
            for names, geometries in geometries_by_names.items()
        }

    def label_tiles(
        self, xy: NDArray[np.int64], extent_px: int, *, keep: Sequence[str] = ()
    ) -> tuple[NDArray[np.str_], NDArray[np.bool_]]:
        """Assign tiles to regions and select the tiles to keep.

        Each point belongs to the smallest area that contains it, or to an artefact.

        Args:
            xy: The tiles' top-left corners in level-0 pixels, of shape (tiles, 2).
            extent_px: The side of a tile in level-0 pixels.
            keep: The value of `tiles.regions`: case-insensitive region names, `ALL_REGIONS` and
                `ARTEFACT_REGIONS`. If empty, it selects every region that is not an artefact.

        Returns:
            Two arrays of shape (tiles,): the name of the region that at least half of each tile
            belongs to (empty if there is none), and whether at least half of it is selected.
        """
        requested_names = {name.casefold() for name in keep}
        areas = sorted(self._iterate_areas(requested_names), key=_get_painting_order)
        sampler = _PointSampler(xy, extent_px)
        has_only_artefacts = all(area.is_cut_out for area in areas)
        keeps_outside = ALL_REGIONS in requested_names or (has_only_artefacts and not keep)
        is_point_selected = np.full((len(xy), _POINT_COUNT), keeps_outside)
        if keeps_outside:
            for hole in shapely.get_parts(self._merge_holes(None)):
                indices, is_inside = sampler.sample_coverage(hole)
                is_point_selected[indices] &= ~is_inside

        # Selected names come last, so that they name a tile that is split in half.
        sorted_areas = sorted(areas, key=lambda area: area.is_selected)
        names = list(dict.fromkeys(["", *(area.name for area in sorted_areas)]))
        code_by_name = {name: code for code, name in enumerate(names)}
        point_codes = np.zeros((len(xy), _POINT_COUNT), np.int32)
        tile_codes = np.zeros(len(xy), np.int32)
        is_point_contained = np.zeros_like(is_point_selected)
        for area in areas:
            indices, is_inside = sampler.sample_coverage(area.geometry)
            code = code_by_name[area.name]
            tile_codes[indices[is_inside.sum(axis=1) >= _HALF_POINT_COUNT]] = code
            rows, columns = np.nonzero(is_inside)
            points = (indices[rows], columns)
            point_codes[points] = code
            is_point_contained[points] |= area.is_container and area.is_selected
            if area.is_cut_out:
                is_point_selected[points] = False
            elif area.is_selected or area.name != DEFAULT_REGION_NAME:
                is_point_selected[points] = area.is_selected | is_point_contained[points]

        # A code that half of a tile's points have is at one of the two central sorted positions.
        point_codes.sort(axis=1)
        for codes in point_codes.T[_HALF_POINT_COUNT - 1 : _HALF_POINT_COUNT + 1]:
            has_half = (point_codes == codes[:, None]).sum(axis=1) >= _HALF_POINT_COUNT
            np.copyto(tile_codes, codes, where=has_half & (codes > 0))
        return np.array(names)[tile_codes], is_point_selected.sum(axis=1) >= _HALF_POINT_COUNT

    def _iterate_areas(self, requested_names: set[str]) -> Iterator[_Area]:
        for names, geometry in self.compute_areas().items():
            artefact_names = [name for name in names if is_artefact_name(name)]
            is_requested = any(
                name.casefold() in requested_names for name in artefact_names or names
            )
            if artefact_names:
                is_selected = is_requested or ARTEFACT_REGIONS in requested_names
            else:
                is_selected = is_requested or not requested_names or ALL_REGIONS in requested_names
            name = select_region_name(names, requested_names)
            is_cut_out = bool(artefact_names) and not is_selected
            is_container = is_container_name(name)
            for part in shapely.get_parts(geometry):
                yield _Area(name, part, is_selected, is_cut_out, is_container)

    def _merge_holes(self, layer: int | None) -> BaseGeometry:
        """Return the union of the holes that apply to `layer`."""
        return shapely.union_all(
            [hole.geometry for hole in self.regions if hole.is_hole and hole.layer in (None, layer)]
        )


def read_annotations(
    path: Path, scan_origin: tuple[int, int] = (0, 0), y_scale: float = 1
) -> Annotations:
    """Read a slide's annotation file, with coordinates in level-0 pixels.

    Args:
        path: An ASAP or Aperio `.xml` file, a Slideflow `.csv` file or QuPath GeoJSON, which may be
            compressed as `.gz` or `.zip`.
        scan_origin: The top-left corner (x, y) of the scanned area in level-0 pixels. It is added
            to GeoJSON coordinates, which QuPath writes relative to it.
        y_scale: The slide's `y_scale`, by which non-square pixels are resampled.

    Raises:
        SlideError: The file is malformed or exceeds `MAX_ANNOTATION_BYTES`.
    """
    regions = parse_regions(path, (scan_origin[0], scan_origin[1] / y_scale))
    if y_scale != 1:
        scale_y = partial(affinity.scale, yfact=y_scale, origin=(0, 0))
        regions = [replace(region, geometry=scale_y(region.geometry)) for region in regions]
    return Annotations(regions)


def select_tiles_inside(
    area: BaseGeometry, xy: NDArray[np.int64], extent_px: int
) -> NDArray[np.bool_]:
    """Return whether at least half of each tile at `xy`, of side `extent_px`, is in `area`."""
    is_selected = np.zeros(len(xy), bool)
    if not area.is_empty:
        indices, is_inside = _PointSampler(xy, extent_px).sample_coverage(area)
        is_selected[indices] = is_inside.sum(axis=1) >= _HALF_POINT_COUNT
    return is_selected


def _get_painting_order(area: _Area) -> tuple[bool, float, bool]:
    """Return a sort key by which an area overrides those before it."""
    return area.is_cut_out, -area.geometry.area, area.is_selected


class _PointSampler:
    """Test the sample points of the tiles at `xy` against geometries."""

    def __init__(self, xy: NDArray[np.int64], extent_px: int) -> None:
        self._order = np.argsort(xy[:, 0])
        self._x, self._y = np.ascontiguousarray(xy[self._order].T, float)
        self._extent_px = extent_px
        offsets_px = (np.arange(_POINTS_PER_SIDE) + 0.5) / _POINTS_PER_SIDE * extent_px
        self._dx, self._dy = np.reshape(np.meshgrid(offsets_px, offsets_px), (2, -1))

    def sample_coverage(self, geometry: BaseGeometry) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """Return the indices of the tiles near `geometry`, and a (tiles, points) mask of it."""
        left, top, right, bottom = geometry.bounds
        start, stop = np.searchsorted(self._x, (left - self._extent_px, right))
        y = self._y[start:stop]
        indices = start + np.flatnonzero((y > top - self._extent_px) & (y < bottom))
        shapely.prepare(geometry)
        is_inside = shapely.contains_xy(
            geometry, self._x[indices, None] + self._dx, self._y[indices, None] + self._dy
        )
        return self._order[indices], is_inside
