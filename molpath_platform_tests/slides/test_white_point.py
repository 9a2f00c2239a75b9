"""Estimation of the colour of glass."""

import numpy as np
import pytest

from molpath_platform.demo.tissue import BACKGROUND_INTENSITY
from molpath_platform.slides.white_point import balance_white, estimate_white_point
from molpath_platform_tests.helpers.project_builder import draw_test_tissue
from molpath_platform_tests.slides.images import TINTS, apply_tint, draw_ink, draw_overview


@pytest.fixture(scope="module")
def overview():
    return draw_overview()


@pytest.mark.parametrize("tint", TINTS)
@pytest.mark.parametrize("fill_level", [None, 0, 255])
def test_tinted_glass_is_found_beside_unscanned_areas(overview, tint, fill_level):
    rgb = apply_tint(overview[0], TINTS[tint])
    if fill_level is not None:
        rgb = np.pad(rgb, ((0, 500), (300, 0), (0, 0)), constant_values=fill_level)
    expected = BACKGROUND_INTENSITY * np.array(TINTS[tint])
    assert estimate_white_point(rgb) == pytest.approx(expected, abs=1)


def test_pale_ink_is_not_taken_for_glass_that_is_clipped_to_white(overview):
    rgb, is_tissue = overview
    rgb = np.where(is_tissue[..., None], rgb, 255)
    stroke = np.zeros_like(is_tissue)
    stroke[:, 5:55] = True
    assert estimate_white_point(draw_ink(rgb, stroke, (0.8, 0.9, 0.98))).tolist() == [255] * 3


def test_image_without_glass_has_a_neutral_white_point():
    solid_tissue = draw_test_tissue(0, mpp=1, atypia=1)
    assert np.ptp(estimate_white_point(solid_tissue)) <= 5


def test_balance_white_scales_and_clips_each_channel():
    pixels = np.array([[200, 220, 240], [100, 110, 250]], np.uint8)
    balanced = balance_white(pixels, np.array([200.0, 220, 240]))
    assert balanced == pytest.approx(np.array([[255, 255, 255], [127.5, 127.5, 255]]), abs=0.5)
