"""Reading region annotations and labelling tiles with them."""

import gzip
import json
import zipfile

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.cohorts.annotation_formats import MAX_ANNOTATION_BYTES, Region
from molpath_platform.cohorts.annotations import Annotations, read_annotations
from molpath_platform.cohorts.region_names import is_artefact_name
from molpath_platform.errors import SlideError
from molpath_platform_tests.helpers.data import require_data_file

EXTERIOR = [(0, 0), (300, 0), (300, 300), (0, 300)]
HOLE = [(100, 100), (200, 100), (200, 200), (100, 200)]


def format_asap_annotation(points, group):
    coordinates = "".join(
        f'<Coordinate Order="{index}" X="{x},0" Y="{y}"/>' for index, (x, y) in enumerate(points)
    )
    return (
        f'<Annotation Type="Polygon" PartOfGroup="{group}">'
        f"<Coordinates>{coordinates}</Coordinates></Annotation>"
    )


def format_aperio_region(points, *, is_negative):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    return f'<Region NegativeROA="{int(is_negative)}"><Vertices>{vertices}</Vertices></Region>'


# The same polygon with one hole, in each format.
CONTENT_BY_FILE_NAME = {
    "qupath.geojson": json.dumps(
        [
            {
                "geometry": {"type": "Polygon", "coordinates": [EXTERIOR, HOLE]},
                "properties": {"classification": {"name": "Tumor"}},
            }
        ]
    ),
    "asap.xml": (
        "<ASAP_Annotations><Annotations>"
        + format_asap_annotation(EXTERIOR, "Tumor")
        + format_asap_annotation(HOLE, "exclusion")
        + "</Annotations></ASAP_Annotations>"
    ),
    "aperio.xml": (
        '<Annotations><Annotation Name="Tumor"><Regions>'
        + format_aperio_region(EXTERIOR, is_negative=False)
        + format_aperio_region(HOLE, is_negative=True)
        + "</Regions></Annotation></Annotations>"
    ),
    "slideflow.csv": "roi_name,x_base,y_base,label\n"
    + "".join(f"ROI_0,{x},{y},Tumor\n" for x, y in EXTERIOR)
    + "".join(f"ROI_1,{x},{y},Tumor\n" for x, y in HOLE),
}


def test_public_annotation_files_are_read():
    directory = require_data_file("tables/annotations")
    annotations_by_name = {path.name: read_annotations(path) for path in directory.glob("*/*")}
    assert len(annotations_by_name) == 8
    assert all(annotations.regions for annotations in annotations_by_name.values())
    camelyon_regions = annotations_by_name["tumor_009.xml"].regions
    assert [region.names[0] for region in camelyon_regions] == ["metastasis"] * 6
    assert len(annotations_by_name["TCGA-AC-A2FO-01A-01-TS1.xml"].regions) == 521
    (qupath_path,) = directory.glob("*/qupath05.geojson")
    assert ("unnamed",) not in read_annotations(qupath_path).compute_areas()


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_tiles_are_labelled_by_polygon_with_hole(tmp_path, file_name):
    path = tmp_path / file_name
    path.write_text(CONTENT_BY_FILE_NAME[file_name])
    annotations = read_annotations(path)
    # One tile inside the polygon, one in its hole and one outside it.
    xy = np.array([(0, 0), (100, 100), (300, 0)])

    region_names, is_kept = annotations.label_tiles(xy, 100)
    assert region_names.tolist() == ["Tumor", "", ""]
    assert is_kept.tolist() == [True, False, False]

    _, is_kept = annotations.label_tiles(xy, 100, keep=["tumor"])
    assert is_kept[0]
    _, is_kept = annotations.label_tiles(xy, 100, keep=["stroma"])
    assert not is_kept.any()
    _, is_kept = annotations.label_tiles(xy, 100, keep=["all"])
    assert is_kept[2]

    _, is_kept = read_annotations(path, scan_origin=(300, 0)).label_tiles(xy, 100)
    assert is_kept[2] == file_name.startswith("qupath"), "scan_origin applies only to QuPath"


def test_unknown_xml_format_raises_error_with_file_name(tmp_path):
    path = tmp_path / "unknown.xml"
    path.write_text("<html/>")
    with pytest.raises(SlideError, match=r"unknown\.xml .*not valid"):
        read_annotations(path)


def test_oversized_file_raises_error_with_file_name(tmp_path):
    path = tmp_path / "large.geojson"
    with path.open("wb") as file:
        file.truncate(MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(SlideError, match=r"large\.geojson .*exceeds 100 MB"):
        read_annotations(path)


def label_row(keep=(), **spans):
    """Label a row of 6 tiles of 100 px. `spans` has each region's first and last tile."""
    regions = [
        Region(tuple(name.split("__")), shapely.box(100 * first, 0, 100 * last + 100, 100))
        for name, (first, last) in spans.items()
    ]
    xy = np.array([(100 * index, 0) for index in range(6)])
    names, is_kept = Annotations(regions).label_tiles(xy, 100, keep=keep)
    return names.tolist(), np.flatnonzero(is_kept).tolist()


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_compressed_file_equals_plain_file(tmp_path, file_name):
    content = CONTENT_BY_FILE_NAME[file_name].encode()
    (tmp_path / file_name).write_bytes(content)
    (tmp_path / f"{file_name}.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(file_name, content)
    first, *others = map(read_annotations, tmp_path.iterdir())
    assert others == [first, first]


def test_decompressed_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("molpath_platform.cohorts.annotation_formats.MAX_ANNOTATION_BYTES", 1000)
    path = tmp_path / "a.geojson.gz"
    path.write_bytes(gzip.compress(b"[]" + b" " * 10_000))
    with pytest.raises(SlideError, match="exceeds"):
        read_annotations(path)


@pytest.mark.parametrize(("delimiter", "encoding"), [(";", "utf-8-sig"), ("\t", "utf-16")])
def test_resaved_slideflow_table_is_read(tmp_path, delimiter, encoding):
    rows = [("ROI_Name", "X_base", "Y_base"), *(("ROI_0", f"{x},0", y) for x, y in EXTERIOR)]
    path = tmp_path / "a.csv"
    path.write_text("\r\n".join(delimiter.join(map(str, row)) for row in rows), encoding)
    assert read_annotations(path).compute_areas()["unnamed",].area == 300**2


def test_artefacts_are_cut_out():
    assert label_row(Artefact=(1, 2)) == (["", "Artefact", "Artefact", "", "", ""], [0, 3, 4, 5])
    assert label_row(Tumor=(0, 1), Fold=(1, 5))[1] == [0]
    assert label_row(["all"], Tumor=(0, 1), Fold=(1, 3))[1] == [0, 4, 5]
    assert label_row(["tumor"], Tumor=(0, 3), fold__Tumor=(1, 1))[1] == [0, 2, 3]
    assert label_row(["fold"], Tumor=(0, 3), Fold=(1, 1))[1] == [1]
    assert label_row(["all", "artefacts"], Pen=(1, 1))[1] == list(range(6))


def test_artefact_names_are_recognised():
    artefact_names = ["Artifacts", "crush artefact", "Tissue fold", "pen_mark 2", "Ink", "OOF"]
    artefact_names += ["Air bubbles", "out-of-focus", "Blurry", "Artefact: fold", "penmarks"]
    other_names = ["Tumor", "no artefact", "artefact-free", "Appendix", "Penile", "inked margin"]
    assert all(map(is_artefact_name, artefact_names))
    assert not any(map(is_artefact_name, other_names))


def test_nested_region_is_outside_the_enclosing_one():
    names, kept_indices = label_row(["tumor"], Tumor=(0, 3), Necrosis=(1, 2))
    assert names == ["Tumor", "Necrosis", "Necrosis", "Tumor", "", ""]
    assert kept_indices == [0, 3]
    assert label_row(["tumor"], Stroma=(0, 5), Tumor=(2, 2))[1] == [2]
    assert label_row(["tumor", "necrosis"], Tumor=(0, 2), Necrosis=(1, 1))[1] == [0, 1, 2]
    assert label_row(["tumor"], Tumor=(0, 2), unnamed=(1, 1))[1] == [0, 1, 2]
    assert label_row(["tumor"], Tumor=(0, 1), Grade3=(0, 1))[1] == [0, 1]
    assert label_row(["tissue"], Tissue=(0, 3), Tumor=(1, 1), Fold=(2, 2))[1] == [0, 1, 3]


def test_nesting_is_decided_by_shape_and_not_by_total_area():
    regions = [
        Region(("Tumor",), shapely.box(0, 0, 300, 100)),
        Region(("Necrosis",), shapely.box(100, 0, 200, 100)),
        Region(("Necrosis",), shapely.box(1000, 0, 9000, 900)),
    ]
    xy = np.array([(0, 0), (100, 0)])
    names, is_kept = Annotations(regions).label_tiles(xy, 100, keep=["tumor"])
    assert (names.tolist(), is_kept.tolist()) == (["Tumor", "Necrosis"], [True, False])


@given(st.lists(st.tuples(*[st.integers(0, 400)] * 2, *[st.integers(1, 200)] * 2), max_size=4))
def test_kept_tiles_are_about_half_covered(boxes):
    shapes = [shapely.box(x, y, x + width, y + height) for x, y, width, height in boxes]
    xy = np.mgrid[500:-1:-100, :600:100].reshape(2, -1).T
    annotations = Annotations([Region(("a",), shape) for shape in shapes])
    names, is_kept = annotations.label_tiles(xy, 100, keep=["A"])
    tiles = shapely.box(*xy.T, *(xy + 100).T)
    coverage = shapely.area(shapely.intersection(tiles, shapely.union_all(shapes))) / 100**2
    assert is_kept[coverage > 0.8].all()
    assert not is_kept[coverage < 0.2].any()
    assert ((names == "a") == is_kept).all()


@pytest.mark.parametrize(
    ("layer_name", "description", "text"),
    [("Tumor", "", "review margin"), ("", "Tumor", ""), ("Layer 1", "by AB", "Tumor")],
)
def test_any_aperio_name_selects_a_region(tmp_path, layer_name, description, text):
    region = format_aperio_region(EXTERIOR, is_negative=False)
    path = tmp_path / "a.xml"
    path.write_text(
        f'<Annotations><Annotation Name="{layer_name}"><Attributes><Attribute Name="Description" '
        f'Value="{description}"/></Attributes><Regions>'
        + region.replace("<Region ", f'<Region Text="{text}" ')
        + "</Regions></Annotation></Annotations>"
    )
    for keep in (["tumor"], []):
        names, is_kept = read_annotations(path).label_tiles(np.zeros((1, 2), int), 100, keep=keep)
        assert (names.tolist(), is_kept.tolist()) == (["Tumor"], [True])


def test_qupath_children_and_derived_classes_are_read(tmp_path):
    def build_feature(points, **properties):
        return {"geometry": {"type": "Polygon", "coordinates": [points]}, "properties": properties}

    child = build_feature(EXTERIOR, classification={"names": ["Tumor", "Invasive"]})
    cell = build_feature(HOLE) | {"id": "PathCellObject"}
    root = {"geometry": {}, "properties": {"objectType": "root", "childObjects": [child, cell]}}
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps(root))
    (region,) = read_annotations(path, (10, 20), y_scale=2).regions
    assert region.names == ("Tumor: Invasive", "Tumor", "Invasive")
    assert region.geometry.bounds == (10, 20, 310, 620)
