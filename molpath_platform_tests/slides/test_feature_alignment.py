"""Convert other tools' tile coordinates to level-0 pixels, and check them against the slide."""

from collections import defaultdict

import cv2
import numpy as np
import pytest

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.feature_alignment import (
    MIN_AGREEMENT,
    TissueMap,
    align_tiles,
    convert_coordinates,
)
from molpath_platform.slides.feature_metadata import FeatureMetadata
from molpath_platform.slides.features import find_coordinate_file, read_feature_file
from molpath_platform.slides.overview import Overview
from molpath_platform.slides.slide import Slide
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.feature_files import WRITERS, draw_grid

EXTENT_PX = 64
MPP = 0.25
RGB, XY = draw_grid(["........", "....sss.", "...ssTT.", "....sT..", "........"], EXTENT_PX)
FULL_GRID_XY = np.mgrid[:512:EXTENT_PX, :320:EXTENT_PX].reshape(2, -1).T


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "a.svs"
    write_pyramid(path, RGB, MPP, downsamples=(1,))
    return path


def align_coordinates(slide_path, xy, bounds=None, **fields):
    metadata = FeatureMetadata(extent_px=EXTENT_PX, **fields)
    with Slide(slide_path) as slide:
        slide.bounds = bounds or slide.bounds
        return align_tiles(convert_coordinates(xy.astype(float), metadata, MPP), metadata, slide)


@pytest.mark.parametrize("write", WRITERS)
def test_each_convention_gives_the_true_corners(tmp_path, slide_path, write):
    path = write(tmp_path, "a", np.ones((len(XY), 3), np.float32), XY, EXTENT_PX, MPP)
    file = read_feature_file(path, find_coordinate_file(path))
    with Slide(slide_path) as slide:
        positions = convert_coordinates(file.coordinates, file.metadata, MPP)
        positions = align_tiles(positions, file.metadata, slide)
    np.testing.assert_array_equal(positions.xy, XY)
    assert positions.extent_px == EXTENT_PX
    assert bool(positions.notes) == ("cached" in write.__name__)


@pytest.mark.parametrize("xy", [XY[::4], FULL_GRID_XY], ids=["sample", "with glass"])
def test_partial_fit_is_accepted_with_a_note(slide_path, xy):
    positions = align_coordinates(slide_path, xy)
    np.testing.assert_array_equal(positions.xy, xy)
    assert "may be of another slide" in positions.notes[0]


@pytest.mark.parametrize(
    ("xy", "fields", "message"),
    [
        (XY * 2, {}, r"extend to \(832, 448\), outside the slide's 512 × 320 px"),
        (XY // 2, {}, "of its tiles lie on the slide's tissue"),
        (XY * (-1, 1) + (448, 0), {}, "of its tiles lie on the slide's tissue"),
        (XY, {"slide_size_px": (600, 320)}, "of a slide of 600 × 320 px"),
    ],
)
def test_tiles_of_another_scan_are_refused(slide_path, xy, fields, message):
    with pytest.raises(SlideError, match=message) as error:
        align_coordinates(slide_path, xy, **fields)
    assert error.value.code == SlideFailureCode.FEATURES_MISALIGNED


@pytest.mark.parametrize("origin", [(0, 0), (128, 64)])
def test_coordinates_may_count_from_the_image_or_the_scanned_area(slide_path, origin):
    positions = align_coordinates(slide_path, XY - origin, bounds=(128, 64, 512, 320))
    np.testing.assert_array_equal(positions.xy, XY)


def test_tile_side_is_estimated_from_grids_with_different_origins():
    coordinates = np.vstack([FULL_GRID_XY, FULL_GRID_XY[:5] + np.array((460, 0))]).astype(float)
    assert convert_coordinates(coordinates, FeatureMetadata(), None).extent_px == EXTENT_PX
    assert convert_coordinates(coordinates[:1], FeatureMetadata(), None).extent_px is None


def select_tiles(mask, extent_px):
    """Return the corners of the tiles of which `mask` covers a tenth."""
    height, width = np.array(mask.shape) // extent_px
    blocks = mask[: height * extent_px, : width * extent_px].reshape(height, extent_px, width, -1)
    return np.argwhere(blocks.mean(axis=(1, 3)) > 0.1)[:, ::-1] * extent_px


@pytest.mark.slow
def test_real_slides_accept_their_own_tiles_and_refuse_most_others():
    """`MIN_AGREEMENT` was chosen on the thumbnails with an even index."""
    paths = sorted(require_data_file("pen-thumbnails/images").iterdir())[1::2]
    extent_px = 5  # About 128 µm.
    agreements = defaultdict(list)
    previous_xy = None
    for path in paths:
        rgb = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        tissue_map = TissueMap(Overview(rgb, (0, 0), 1, np.zeros(rgb.shape[:2], bool)))
        saturation = cv2.medianBlur(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)[..., 1], 3)
        masks = {
            "otsu": cv2.threshold(saturation, 0, 1, cv2.THRESH_OTSU)[1],
            "saturation": saturation > 8,
            "brightness": cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) < 230,
        }
        selections = {name: select_tiles(mask, extent_px) for name, mask in masks.items()}
        selections |= {"sample": selections["saturation"][::10], "other slide": previous_xy}
        for name, xy in selections.items():
            if xy is not None:
                agreements[name].append(tissue_map.measure_agreement(xy, extent_px))
        previous_xy = selections["otsu"]
    passed_counts = {
        name: (np.array(values) >= MIN_AGREEMENT).sum(axis=1) for name, values in agreements.items()
    }
    for name, counts in passed_counts.items():
        print(name, "refused, partial, full:", np.bincount(counts, minlength=3))
    wrong_counts = passed_counts.pop("other slide")
    assert np.mean(np.concatenate(list(passed_counts.values())) > 0) > 0.98
    assert np.mean(wrong_counts == 0) > 0.6
    assert np.mean(wrong_counts == 2) < 0.1
