"""GeoJSON export for QuPath, whose coordinates are relative to the slide's bounds origin."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
import polars as pl
import shapely
from scipy import ndimage

from molpath_platform.files import write_atomically
from molpath_platform.nuclei.columns import (
    MORPHOMETRIC_COLUMNS,
    NUCLEUS_COLUMNS,
    get_column_indices,
)
from molpath_platform.slides.masks import read_masks
from molpath_platform.slides.slide import Slide

if TYPE_CHECKING:
    from molpath_platform.nuclei.slide_nuclei import NucleusBlock

_MIN_TISSUE_AREA_UM2 = 2500
_JOIN_WIDTH_PX = 0.1
# QuPath refuses a classification that has a name and no colour.
_TISSUE_CLASS = {"name": "Tissue", "color": [0, 158, 115]}
_NUCLEUS_CLASS = {"name": "Nucleus", "color": [0, 114, 178]}


class Shape(NamedTuple):
    """A polygon and its GeoJSON properties."""

    rings: list[np.ndarray]
    """The exterior ring, then the holes: (vertex_count, 2) arrays in level-0 pixels, not closed."""
    properties: dict[str, Any]


def write_geojson(path: Path, slide: Slide, shapes: Iterable[Shape]) -> int:
    """Stream `shapes` to a GeoJSON feature collection and return their count.

    Args:
        path: The output file, replaced atomically.
        slide: The slide whose bounds origin is subtracted from every coordinate.
        shapes: The polygons, consumed lazily because a slide can have millions.
    """
    shape_count = 0
    with write_atomically(path) as temporary_path, temporary_path.open("w") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for shape_count, (rings, properties) in enumerate(shapes, 1):
            closed_rings = [_convert_ring(ring, slide) for ring in rings]
            geometry = {"type": "Polygon", "coordinates": closed_rings}
            feature = {"type": "Feature", "geometry": geometry, "properties": properties}
            file.write(",\n" if shape_count > 1 else "\n")
            file.write(json.dumps(feature, allow_nan=False))
        file.write("]}\n")
    return shape_count


def iter_tile_shapes(
    tiles: pl.DataFrame, classes: Sequence[str], extent_px: int
) -> Iterator[Shape]:
    """Yield one square per tile, with its predictions as measurements.

    Args:
        tiles: Rows of `tile_predictions` for one slide and one target.
        classes: The class names in score order; empty for a numeric or survival target.
        extent_px: The side length of a tile in level-0 pixels.
    """
    from molpath_platform.reports.figures.slide_images import map_classes_to_colours

    square = extent_px * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    colours = dict(
        zip(classes, map_classes_to_colours(np.arange(len(classes))).tolist(), strict=True)
    )
    for row in tiles.iter_rows(named=True):
        scores = dict(zip((f"P({name})" for name in classes), row["scores"] or (), strict=True))
        scores |= {key: row[key] for key in ("risk", "value", "attention") if row[key] is not None}
        properties: dict[str, Any] = {"objectType": "tile", "measurements": scores}
        if classes:
            properties["classification"] = {
                "name": row["predicted"],
                "color": colours[row["predicted"]],
            }
        yield Shape([square + np.array([row["x"], row["y"]])], properties)


def iter_tissue_shapes(slide: Slide, slide_mpp: float) -> Iterator[Shape]:
    """Yield the outline of each tissue region.

    Args:
        slide: The open slide.
        slide_mpp: The level-0 resolution in micrometres per pixel.
    """
    overview, masks = read_masks(slide, slide_mpp)
    min_area_px = _MIN_TISSUE_AREA_UM2 / (overview.downsample * slide_mpp) ** 2
    for polygon in _trace_polygons(masks.tissue, min_area_px):
        rings = [np.array(ring.coords[:-1]) for ring in (polygon.exterior, *polygon.interiors)]
        properties = {"objectType": "annotation", "classification": _TISSUE_CLASS}
        yield Shape([ring * overview.downsample + overview.origin for ring in rings], properties)


def iter_nucleus_shapes(blocks: Iterable[NucleusBlock], *, every_feature: bool) -> Iterator[Shape]:
    """Yield the outline of each nucleus, with its features as measurements.

    Args:
        blocks: The segmented blocks of one slide.
        every_feature: Include all features instead of the morphometric ones only.
    """
    feature_names = list(NUCLEUS_COLUMNS)[2:] if every_feature else MORPHOMETRIC_COLUMNS
    column_indices = get_column_indices(*feature_names)
    for block in blocks:
        boxes = ndimage.find_objects(block.labels)
        for label, values in zip(
            block.label_ids, block.values[:, column_indices].round(5).tolist(), strict=True
        ):
            box = boxes[label - 1]
            ring = _trace_outline(block.labels[box] == label)
            corner = block.corner + block.scale * np.array([box[1].start, box[0].start])
            measurements = {
                name: value
                for name, value in zip(feature_names, values, strict=True)
                if math.isfinite(value)
            }
            properties = {
                "objectType": "detection",
                "classification": _NUCLEUS_CLASS,
                "measurements": measurements,
            }
            yield Shape([corner + block.scale * ring], properties)


def _convert_ring(ring: np.ndarray, slide: Slide) -> list[list[float]]:
    """Close `ring`, and convert it to the file's own pixels from the corner of the scanned area."""
    points = (np.vstack([ring, ring[:1]]) - slide.bounds[:2]) / (1, slide.y_scale)
    return points.round(2).tolist()


def _trace_rings(mask: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the contours of `mask`, within 0.25 px, and the parent index of each (or -1)."""
    upsampled = cv2.resize(mask.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    rings, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy[0, :, 3] if rings else np.empty(0)
    return [(ring[:, 0] + 0.5) / 2 for ring in rings], parents


def _trace_outline(mask: np.ndarray) -> np.ndarray:
    """Return the longest contour of `mask`. QuPath may refuse a ring that touches itself."""
    ring = max(_trace_rings(mask)[0], key=len)
    polygon = shapely.Polygon(ring)
    if polygon.is_valid:
        return ring
    # Pixels that meet at a corner are joined by a line without area. Give it a width.
    widened = shapely.LinearRing(ring).buffer(_JOIN_WIDTH_PX, join_style="bevel")
    return np.array(widened.exterior.coords[:-1])


def _trace_polygons(mask: np.ndarray, min_area_px: float) -> Iterator[shapely.Polygon]:
    rings, parents = _trace_rings(mask)
    is_large = np.array(
        [cv2.contourArea(ring.astype(np.float32)) >= min_area_px for ring in rings], bool
    )
    for outer_index in np.flatnonzero(is_large & (parents < 0)):
        holes = [
            rings[hole_index] for hole_index in np.flatnonzero(is_large & (parents == outer_index))
        ]
        polygon = shapely.make_valid(
            shapely.Polygon(rings[outer_index], holes), method="structure", keep_collapsed=False
        )
        yield from shapely.get_parts(polygon.simplify(0.75))
