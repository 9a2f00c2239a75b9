"""Parse QuPath GeoJSON, ASAP XML, Aperio XML and Slideflow CSV into regions."""

import csv
import gzip
import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import ElementTree
from shapely import affinity
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from molpath_platform.errors import SlideError, SlideFailureCode

MAX_ANNOTATION_BYTES = 100_000_000
DEFAULT_REGION_NAME = "unnamed"
# ASAP polygons have no holes, so CAMELYON stores them in a group named `_2` or `exclusion`.
_EXCLUSION_PATTERN = re.compile(r"_2|exclu(de|ded|sion)s?|holes?|ignored?\*?", re.IGNORECASE)
# QuPath 0.2 stores the object type in `id`.
_NON_REGION_TYPES = frozenset(
    {"detection", "cell", "tile", "root"}
    | {"PathDetectionObject", "PathCellObject", "PathTileObject", "PathRootObject"}
)
_APERIO_RECTANGLE_TYPE = "1"
_APERIO_ELLIPSE_TYPE = "2"
# Aperio files have the class in any of several fields. These names are classes, not free text.
_COMMON_CLASS_PATTERN = re.compile(
    r"tumou?r|cancer|carcinoma|malignant|stroma|necrosis|normal|benign", re.IGNORECASE
)
_SLIDEFLOW_DEFAULT_NAME_PATTERN = re.compile(r"(roi|object)?[ _]?\d*", re.IGNORECASE)


@dataclass(frozen=True)
class Region:
    """One annotated shape, in level-0 pixels."""

    names: tuple[str, ...]
    """Every name that the file gives the shape, starting with its class. Never empty."""
    geometry: BaseGeometry
    """Empty for points and lines, which have no area."""
    is_hole: bool = False
    layer: int | None = None
    """The Aperio layer index. A hole applies only to its layer, or to all layers if None."""


def parse_regions(path: Path, scan_origin: tuple[float, float]) -> list[Region]:
    """Parse the annotation file `path`. `read_annotations` documents the parameters."""
    try:
        content, suffix = _read_content(path)
        if suffix == ".csv":
            return list(_parse_slideflow(content))
        if suffix != ".xml":
            return list(_parse_geojson(json.loads(content), scan_origin))
        root = ElementTree.fromstring(content)
        parse_xml = {"ASAP_Annotations": _parse_asap, "Annotations": _parse_aperio}[root.tag]
        return list(parse_xml(root))
    except SlideError, MemoryError:
        raise
    except Exception as error:  # An unexpected structure can raise any exception type.
        raise SlideError(
            f"Annotation file {path.name} is not valid QuPath GeoJSON, ASAP XML, Aperio XML or "
            f"Slideflow CSV ({error}). Export it again.",
            SlideFailureCode.BAD_ANNOTATIONS,
        ) from error


def _read_content(path: Path) -> tuple[bytes, str]:
    """Return the decompressed content of `path`, and the suffix of its format."""
    _check_size(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix == ".gz":
        with gzip.open(path) as stream:
            content = stream.read(MAX_ANNOTATION_BYTES + 1)
        suffix = Path(path.stem).suffix.lower()
    elif suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"^__MACOSX|/$", name)]
            if len(names) != 1:
                raise ValueError(f"the archive has {len(names)} files, not 1")
            with archive.open(names[0]) as member:
                content = member.read(MAX_ANNOTATION_BYTES + 1)
        suffix = Path(names[0]).suffix.lower()
    else:
        content = path.read_bytes()
    _check_size(path, len(content))
    return content, suffix


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_ANNOTATION_BYTES:
        raise SlideError(
            f"Annotation file {path.name} exceeds {MAX_ANNOTATION_BYTES / 1e6:.0f} MB. Export "
            "only the regions, without cell detections.",
            SlideFailureCode.BAD_ANNOTATIONS,
        )


def _create_region(
    names: Iterable[str | None], geometry: BaseGeometry, layer: int | None = None
) -> Region:
    """Create a region from the `names` that are not blank. An exclusion is a hole in all layers."""
    distinct_names = tuple(dict.fromkeys(filter(None, (name and name.strip() for name in names))))
    if any(map(_EXCLUSION_PATTERN.fullmatch, distinct_names)):
        return Region(distinct_names, geometry, is_hole=True)
    return Region(distinct_names or (DEFAULT_REGION_NAME,), geometry, layer=layer)


def _parse_geojson(document: Any, scan_origin: tuple[float, float]) -> Iterator[Region]:
    features = document if isinstance(document, list) else document.get("features", [document])
    for feature in features:
        properties = feature.get("properties") or {}
        yield from _parse_geojson(properties.get("childObjects", []), scan_origin)
        object_type = properties.get("objectType", properties.get("object_type", feature.get("id")))
        geometry = feature.get("geometry", feature)
        if geometry and object_type not in _NON_REGION_TYPES:
            polygon = _repair_geometry(affinity.translate(shape(geometry), *scan_origin))
            yield _create_region(_list_geojson_names(properties), polygon)


def _list_geojson_names(properties: dict[str, Any]) -> list[str | None]:
    """List the class, each part of a derived class such as `Tumor: Positive`, and the name."""
    classification = properties.get("classification") or {}
    if isinstance(classification, str):
        class_name = classification
    else:
        class_name = classification.get("name") or ": ".join(classification.get("names", []))
    labels = (properties.get(key) for key in ("name", "label", "class"))
    return [class_name, *class_name.split(":"), *(text for text in labels if isinstance(text, str))]


def _parse_asap(root: Element) -> Iterator[Region]:
    parent_by_group = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
    for element in root.iter("Annotation"):
        groups: list[str] = []
        group = element.get("PartOfGroup")
        while group and group != "None" and group not in groups:
            groups.append(group)
            group = parent_by_group.get(group)
        # ASAP names each shape `Annotation N` until it is renamed.
        name = re.sub(r"^(Annotation |_)\d+$", "", element.get("Name", ""))
        points = sorted(element.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
        is_closed = element.get("Type") not in ("Dot", "PointSet", "Measurement")
        geometry = _build_polygon(_parse_vertices(points) if is_closed else [])
        yield _create_region([*(groups or [DEFAULT_REGION_NAME]), name], geometry)


def _parse_aperio(root: Element) -> Iterator[Region]:
    for layer_index, layer in enumerate(root.iter("Annotation")):
        layer_names = [layer.get("Name"), *_list_aperio_attributes(layer)]
        for element in layer.iter("Region"):
            names = [element.get("Text"), *layer_names, *_list_aperio_attributes(element)]
            names.sort(key=lambda name: not _COMMON_CLASS_PATTERN.fullmatch(name or ""))
            region = _create_region(names, _parse_aperio_geometry(element), layer_index)
            if element.get("NegativeROA") == "1":
                region = Region(region.names, region.geometry, is_hole=True, layer=layer_index)
            yield region


def _list_aperio_attributes(element: Element) -> Iterator[str | None]:
    """Yield the text of each attribute that is not a measurement, such as the `Description`."""
    for attribute in element.findall("Attributes/Attribute"):
        name = attribute.get("Name", "")
        text = attribute.get("Value") or (name if name != "Description" else "")
        if not re.fullmatch(r"[-+\d.,eE ]*", text):
            yield text


def _parse_aperio_geometry(element: Element) -> BaseGeometry:
    shape_type = element.get("Type")
    vertices = _parse_vertices(list(element.iter("Vertex")))
    if len(vertices) != 2 or shape_type not in (_APERIO_RECTANGLE_TYPE, _APERIO_ELLIPSE_TYPE):
        return _build_polygon(vertices)
    bounding_box = shapely.box(*vertices[0], *vertices[1])
    if shape_type == _APERIO_RECTANGLE_TYPE:
        return bounding_box
    radii = np.ptp(vertices, axis=0) / 2
    return affinity.scale(bounding_box.centroid.buffer(1), *radii)


def _parse_slideflow(content: bytes) -> Iterator[Region]:
    text = content.decode(json.detect_encoding(content), "replace")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter)
    reader.fieldnames = [header.strip().lower() for header in reader.fieldnames or ()]
    vertices_by_roi = defaultdict(list)
    for row in reader:
        if row["x_base"] or row["y_base"]:
            vertex = (_parse_coordinate(row["x_base"]), _parse_coordinate(row["y_base"]))
            vertices_by_roi[row["roi_name"], row.get("label") or ""].append(vertex)
    polygons_by_name = defaultdict(list)
    for (roi_name, label), vertices in vertices_by_roi.items():
        name = label or ("" if _SLIDEFLOW_DEFAULT_NAME_PATTERN.fullmatch(roi_name) else roi_name)
        polygons_by_name[name].append(_build_polygon(vertices))
    for name, polygons in polygons_by_name.items():
        for polygon in _subtract_nested_polygons(polygons):
            yield _create_region([name], polygon)


def _subtract_nested_polygons(polygons: list[BaseGeometry]) -> Iterator[BaseGeometry]:
    """Apply Slideflow's rule: a polygon inside an odd number of others is a hole."""
    geometries = np.array(polygons)
    outer, inner = shapely.STRtree(geometries).query(geometries, predicate="contains")
    is_nested = shapely.area(geometries[outer]) > shapely.area(geometries[inner])
    outer = outer[is_nested]
    inner = inner[is_nested]
    depths = np.bincount(inner, minlength=len(polygons))
    for index in np.flatnonzero(depths % 2 == 0):
        yield polygons[index].difference(shapely.union_all(geometries[inner[outer == index]]))


def _parse_vertices(points: list[Element]) -> list[tuple[float, float]]:
    return [
        (_parse_coordinate(point.attrib["X"]), _parse_coordinate(point.attrib["Y"]))
        for point in points
    ]


def _parse_coordinate(text: str) -> float:
    """Parse `text`, which may have a decimal comma."""
    return float(text.replace(",", "."))


def _build_polygon(vertices: list[tuple[float, float]]) -> BaseGeometry:
    return _repair_geometry(shapely.Polygon(vertices if len(vertices) > 2 else None))


def _repair_geometry(geometry: BaseGeometry) -> BaseGeometry:
    """Resolve self-intersections. A geometry without area becomes an empty polygon."""
    valid_geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    return valid_geometry if valid_geometry.area > 0 else shapely.Polygon()
