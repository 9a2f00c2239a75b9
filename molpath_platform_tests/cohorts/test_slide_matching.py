"""Match annotation and feature files to slides by name."""

import pytest

from molpath_platform.cohorts.slide_matching import match_files

UUID = "0a1b2c3d-0000-4000-8000-0123456789ab"
BARCODE = "TCGA-A1-A0SB-01Z-00-DX1"


@pytest.mark.parametrize(
    ("slide_name", "path"),
    [
        ("a", "A.GeoJSON"),
        ("a", "x/a.geojson.gz"),
        ("a", "a.svs.xml"),
        ("a", "a.geojson.zip"),
        ("a", "a_annotations.geojson"),
        ("a", "a.svs - annotations.json"),
        ("a", "a.scn - Series 1.geojson"),
        ("a", "roi_a.csv"),
        ("a", "a.ome.h5"),
        ("a", "a.svs.pt"),
        ("a", "a_features.h5"),
        ("a", "a_labels.png"),
        ("1.10", "1.10.xml"),
        ("a_roi", "a_roi.xml"),
        (f"id/{BARCODE}.{UUID}", f"{BARCODE}.h5"),
        (BARCODE, f"{BARCODE}.{UUID.upper()}.h5"),
    ],
)
def test_file_matches_its_slide(slide_name, path):
    matches = match_files([slide_name, "b", "1.1"], [path], lambda name: False)
    assert matches.paths_by_slide == {slide_name: [path]}


def test_similar_names_do_not_match():
    paths = [
        "S1_2.geojson",
        "S10.geojson",
        "S1.nuclei.geojson",
        "S1_features.json",
        "S1.1.xml",
        f"{BARCODE}.{UUID.replace('0a', 'ff')}.h5",
    ]
    assert (
        match_files(["S1", f"{BARCODE}.{UUID}"], paths, lambda name: False).unmatched_paths == paths
    )


def test_best_match_supersedes_the_others():
    paths = ["a.xml", "a_roi.xml", "old/a.xml", "b.xml", "b.geojson"]
    matches = match_files(["a", "b"], paths, lambda name: False)
    assert matches.paths_by_slide == {"a": ["a.xml"], "b": ["b.xml", "b.geojson"]}
    assert matches.superseded_paths == ["a_roi.xml", "old/a.xml"]


def test_shared_names_match_by_directory():
    paths = ["uni/P0/HE.h5", "P1_HE.h5", "HE.h5", "P9/HE.h5"]
    matches = match_files(["P0/HE", "P1/HE", "P2/HE"], paths, lambda name: True)
    assert matches.paths_by_slide["P0/HE"] == ["uni/P0/HE.h5"]
    assert {"HE.h5", "P9/HE.h5"} <= set(matches.unmatched_paths)
    assert match_files(
        ["P0/HE", "P1/HE"], ["P1_HE.h5"], lambda name: "/" in name
    ).paths_by_slide == {"P1/HE": ["P1_HE.h5"]}
    assert not match_files(["P0/HE"], ["P1/HE.h5"], lambda name: True).paths_by_slide
