"""Synthetic slides shared by the tests of slide reading."""

import shutil

import pytest
import tifffile

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform_tests.helpers.project_builder import draw_test_tissue


@pytest.fixture(scope="session")
def source_rgb():
    """Return the level-0 pixels of the synthetic slides, at 0.25 µm/px."""
    return draw_test_tissue(0, (1504, 1104), 0.25)


@pytest.fixture(scope="session")
def pyramid_paths(tmp_path_factory, source_rgb):
    """Return the path of an Aperio slide for each codec."""
    paths = {}
    for codec in ("rgb", "ycbcr", "jpeg2000"):
        paths[codec] = tmp_path_factory.mktemp(codec) / "slide.svs"
        write_pyramid(paths[codec], source_rgb, 0.25, codec=codec)
    return paths


@pytest.fixture
def corrupt_slide_path(pyramid_paths, tmp_path):
    """Return a slide whose stored level-0 tile at (240, 240) is overwritten with zeros."""
    path = shutil.copy(pyramid_paths["rgb"], tmp_path / "corrupt.svs")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[8])
        file.write(bytes(tiff.pages[0].databytecounts[8]))
    return path
