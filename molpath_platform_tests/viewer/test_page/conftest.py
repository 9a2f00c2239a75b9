"""The browser and the projects that the page's tests share."""

import tarfile

import numpy as np
import pytest
import yaml

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.engine import fingerprints
from molpath_platform_tests.helpers import feature_files
from molpath_platform_tests.helpers.browser import launch_chromium
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.integration.test_format_upgrade import ARCHIVE_PATH
from molpath_platform_tests.viewer.helpers import serve_viewer, write_leica_slide
from molpath_platform_tests.viewer.test_page.driver import ViewerTab

EXTENT_PX = 128
GRID = ["..........", "..........", "....sTT...", "...ssTT...", "....sT....", ".........."]
SCAN_ORIGIN = (1100, 700)
ANNOTATION_BOX = (512, 256, 896, 512)
"""Relative to the scanned area. Its first corner is also a corner of the tissue."""
MARKUP_ID = "<img src=x onerror=alert(1)> é&#"


@pytest.fixture(scope="package")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def open_tab(browser):
    """Return a function that opens a tab, and fail if any tab had an error."""
    tabs = []

    def open_tab(url, **options):
        options = {"viewport": {"width": 1280, "height": 720}, "reduced_motion": "reduce"} | options
        tabs.append(ViewerTab(browser.new_context(**options), url))
        return tabs[-1]

    yield open_tab
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture(scope="package")
def released_project(tmp_path_factory):
    """A project of release 0.1.0, which has results of every method without a run."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory)
    root = directory / "project"
    return ProjectBuilder(root, **yaml.safe_load((root / "molpath.yaml").read_bytes()))


@pytest.fixture(scope="module")
def released_tab(open_tab, released_project):
    with serve_viewer(released_project.root) as url:
        tab = open_tab(url)
        yield tab
        tab.page.close()


def add_grid_slide(project, slide_id, patient_id, has_tumour):
    seed = len(project.tables["slides"])
    rows = GRID if has_tumour else [row.replace("T", "s") for row in GRID]
    rgb, xy = feature_files.draw_grid(rows, EXTENT_PX, seed)
    values = np.float32([rgb[y : y + EXTENT_PX, x : x + EXTENT_PX].mean((0, 1)) for x, y in xy])
    values += np.random.default_rng(seed).normal(0, 3, values.shape)
    directory = project.root / "slides"
    if slide_id == "bounded":
        write_leica_slide(directory / "bounded.scn", rgb, SCAN_ORIGIN)
        xy = xy + SCAN_ORIGIN
    elif slide_id != "features_only":
        write_pyramid(directory / f"{slide_id}.svs", rgb, 0.5, downsamples=(1, 4))
    feature_files.write_trident(project.root / "features", slide_id, values, xy, EXTENT_PX, 0.5)
    project.tables["slides"][slide_id] = {"slide_id": slide_id, "patient_id": patient_id}
    project.tables["train"][patient_id] = {"patient_id": patient_id, "kind": "ab"[has_tumour]}


@pytest.fixture(scope="package")
def grid_project(tmp_path_factory):
    """Slides of square tissue, with features for exactly those squares.

    The slide `bounded` has scan bounds, and the patient `twice` has two slides.
    """
    cohort = {"slides": "slides", "features": "features", "annotations": "regions"}
    cohort |= {"clinical": "train.csv", "slide_table": "slides.csv"}
    root = tmp_path_factory.mktemp("grid")
    project = ProjectBuilder(root, cohorts={"train": cohort}, tiles={"regions": "all"})
    project.tables = {"train": {}, "slides": {}}
    (root / "slides").mkdir()
    for name in ("plain", "bounded", "features_only"):
        add_grid_slide(project, name, name, has_tumour=True)
    for name in ("first", "second"):
        add_grid_slide(project, name, "twice", has_tumour=True)
    for name in (MARKUP_ID, "x", "y", "z"):
        add_grid_slide(project, name, name, has_tumour=False)
    for name in ("plain", "bounded"):
        feature_files.write_rectangles(root / "regions" / f"{name}.geojson", Tumor=ANNOTATION_BOX)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fingerprints, "_SETTLE_S", 0.02)
        project.add_study("kind", folds=2).run_successfully()
    return project


@pytest.fixture(scope="module")
def grid_tab(open_tab, grid_project):
    with serve_viewer(grid_project.root) as url:
        tab = open_tab(url)
        yield tab
        tab.page.close()
