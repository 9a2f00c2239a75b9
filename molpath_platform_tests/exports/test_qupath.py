"""The exported GeoJSON meets the requirements of the reader in QuPath 0.4 to 0.7.

The requirements are those of `PathObjectTypeAdapter`, `MeasurementListTypeAdapter`,
`PathClassTypeAdapter` and `ROITypeAdapters` in QuPath's package `qupath.lib.io`.
"""

import json
import math
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import shapely

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.exports import geojson
from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS
from molpath_platform.slides.slide import Slide
from molpath_platform_tests.helpers.feature_files import draw_grid


@pytest.fixture
def slide(tmp_path):
    rgb, _ = draw_grid([".......", ".sss.T.", ".s.s...", ".sss...", "......."], 64)
    write_pyramid(tmp_path / "a.svs", rgb, 2.0, downsamples=(1,))
    with Slide(tmp_path / "a.svs") as reader:
        yield reader


def assert_valid_geometry(geometry):
    assert geometry.keys() == {"type", "coordinates"}
    assert geometry["type"] == "Polygon"
    for ring in geometry["coordinates"]:
        # JTS refuses a ring that is open or has under four points.
        assert len(ring) >= 4
        assert ring[0] == ring[-1]
        assert all(len(point) == 2 for point in ring)
    # The reader reduces the precision to 0.01 px, which requires a valid polygon.
    polygon = shapely.geometry.shape(geometry)
    assert polygon.is_valid, shapely.is_valid_reason(polygon)
    assert shapely.set_precision(polygon, 0.01).area > 0


def assert_valid_classification(classification):
    # An object without `color` raises "Unable to parse PathClass". The colour is an int[].
    assert classification.keys() == {"name", "color"}
    assert classification["name"].strip()
    assert len(classification["color"]) == 3
    assert all(type(level) is int and 0 <= level <= 255 for level in classification["color"])


def export_features(slide, shapes, object_type):
    """Write `shapes`, check every field that QuPath reads, and return the GeoJSON features."""
    path = slide.path.with_suffix(".geojson")
    shape_count = geojson.write_geojson(path, slide, shapes)
    document = json.loads(path.read_text("ascii"))
    assert document["type"] == "FeatureCollection"
    assert len(document["features"]) == shape_count > 0
    for feature in document["features"]:
        assert feature.keys() == {"type", "geometry", "properties"}
        assert feature["type"] == "Feature"
        assert_valid_geometry(feature["geometry"])
        properties = feature["properties"]
        assert properties.keys() <= {"objectType", "classification", "measurements"}
        assert properties["objectType"] == object_type  # Any unknown type becomes an annotation.
        if "classification" in properties:
            assert_valid_classification(properties["classification"])
        assert all(map(math.isfinite, properties.get("measurements", {}).values()))  # Never null.
    return document["features"]


@pytest.mark.parametrize("classes", [[], ["Basal", "Luminal é"]])
def test_scores_are_tiles_with_measurements(slide, classes):
    row = {"x": 64, "y": 128, "value": None, "attention": 0.5, "risk": None, "scores": None}
    row |= {"scores": [0.25, 0.75], "predicted": classes[1]} if classes else {"risk": -1.5}
    shapes = geojson.iter_tile_shapes(pl.DataFrame([row]), classes, 64)
    (feature,) = export_features(slide, shapes, "tile")
    assert shapely.geometry.shape(feature["geometry"]).bounds == (64, 128, 128, 192)
    assert len(feature["properties"]["measurements"]) == (3 if classes else 2)


def test_tissue_is_annotations_with_holes(slide):
    features = export_features(slide, geojson.iter_tissue_shapes(slide, 2.0), "annotation")
    assert sorted(len(feature["geometry"]["coordinates"]) for feature in features) == [1, 2]


def test_nuclei_of_any_shape_are_valid_detections(slide):
    masks = np.random.default_rng(0).random((200, 5, 5)) < 0.5
    masks[0] = np.eye(5)
    masks[1] = False
    masks[:, 2, 2] = True
    label_ids = np.arange(1, len(masks) + 1)
    values = np.ones((len(masks), len(NUCLEUS_COLUMNS)))
    values[0] = np.nan
    values[1] = np.inf
    block = SimpleNamespace(
        labels=np.hstack(list(masks * label_ids[:, None, None])),
        label_ids=label_ids,
        values=values,
        corner=np.array([10, 20]),
        scale=0.99,
    )
    shapes = geojson.iter_nucleus_shapes([block], every_feature=True)
    assert len(export_features(slide, shapes, "detection")) == len(masks)
