"""Overlays against the image in screenshots, on a plain slide and on one with scan bounds."""

import numpy as np
import pytest
from playwright.sync_api import expect

from molpath_platform_tests.viewer.test_page.conftest import ANNOTATION_BOX, SCAN_ORIGIN
from molpath_platform_tests.viewer.test_page.driver import format_viewport

ORIGINS = {"plain": (0, 0), "bounded": SCAN_ORIGIN}
RADIUS_PX = 24
PROFILE_OFFSET_PX = 14


def get_corner(slide_id):
    """Return the level-0 position of the tissue's top left corner."""
    return np.add(ORIGINS[slide_id], ANNOTATION_BOX[:2])


def get_profiles(image):
    """Return a row and a column of `image` that cross the edges of a corner at its centre."""
    index = len(image) * (RADIUS_PX + PROFILE_OFFSET_PX) // (2 * RADIUS_PX)
    return image[index], image[:, index]


def locate_step(profile):
    """Return the position at which `profile` is halfway between its first and last values."""
    fractions = (profile - profile[0]) / (profile[-1] - profile[0])
    index = np.argmax(fractions >= 0.5)
    return index - 0.5 + (0.5 - fractions[index - 1]) / (fractions[index] - fractions[index - 1])


def locate_corner(image):
    return np.array([locate_step(profile) for profile in get_profiles(image[..., 1])])


def locate_line(profile):
    """Return the centre of an outline, whose colour is further from white than the tissue's."""
    weights = 255 - profile.min(axis=1)
    indices = np.argmax(weights) + np.arange(-1, 2)
    return np.average(indices + 0.5, weights=weights[indices])


def locate_outline_corner(image):
    return np.array([locate_line(profile) for profile in get_profiles(image)])


def assert_layers_align(tab, slide_id, downsample):
    # The offset puts the corner between pixels of the screen.
    viewport = (*np.add(get_corner(slide_id), (1, -1)), downsample)
    tab.open_slide(cohort="train", slide=slide_id, at=format_viewport(viewport), layers="")
    image = tab.capture_centre(RADIUS_PX)
    pixel_ratio = len(image) / (2 * RADIUS_PX)
    tissue_corner = locate_corner(image)
    expected_corner = RADIUS_PX + np.array([-1, 1]) / downsample
    assert tissue_corner / pixel_ratio == pytest.approx(expected_corner, abs=1)

    for layer, locate in (("calls", locate_corner), ("annotations", locate_outline_corner)):
        query = {"at": format_viewport(viewport), "layers": f"{layer}:100"}
        tab.open_slide(cohort="train", slide=slide_id, **query)
        expect(tab.page.locator(f"canvas[data-layer={layer}]")).to_be_visible()
        overlaid = tab.capture_centre(RADIUS_PX)
        assert np.abs(overlaid - image).max() > 50
        assert locate(overlaid) == pytest.approx(tissue_corner, abs=pixel_ratio)


@pytest.mark.parametrize("slide_id", ORIGINS)
@pytest.mark.parametrize("downsample", [0.7, 3.3])
def test_tiles_and_annotations_align_within_a_pixel(grid_tab, slide_id, downsample):
    assert_layers_align(grid_tab, slide_id, downsample)


@pytest.mark.slow
@pytest.mark.parametrize("pixel_ratio", [1, 1.25, 2, 3])
def test_alignment_at_each_zoom_and_pixel_ratio(grid_tab, open_tab, pixel_ratio):
    tab = open_tab(grid_tab.url, device_scale_factor=pixel_ratio)
    for slide_id in ORIGINS:
        for downsample in (0.4, 1, 1.9, 2.6):
            assert_layers_align(tab, slide_id, downsample)
    tab.page.close()


def test_nuclei_align_and_are_shown_by_type(grid_tab):
    tab = grid_tab
    x, y = (get_corner("bounded") - (50, 60)).tolist()
    ellipses = {"x": [x], "y": [y], "major": [10], "minor": [4], "angle": [np.pi / 2]}
    arrays = {name: np.float32(values) for name, values in ellipses.items()}
    header = {"types": ["lymphocyte", "stromal"], "tile_count": 1, "max_per_mm2": 100}
    header |= {"left": x, "top": y, "cell_px": 200, "count": 1}
    arrays |= {"type": np.uint8([1]), "per_mm2": np.float32([[100]])}
    for route_name in ("layers/nuclei", "layers/nuclei/density"):
        tab.replace_packed_response(route_name, header, arrays)
    tab.patch_response("slide", lambda slide: slide | {"layers": {"nuclei": True}})
    tab.open_slide(cohort="train", slide="x")

    def find_stromal_pixels():
        return np.argwhere(tab.capture_centre(RADIUS_PX)[..., 2] < 150)[:, ::-1].tolist()

    query = {"cohort": "train", "slide": "bounded", "layers": "nuclei:100"}
    tab.open_slide(**query, at=format_viewport((x - 12, y, 1)))
    pixels = np.add(tab.wait_until(find_stromal_pixels), 0.5)
    assert pixels.mean(axis=0) == pytest.approx((RADIUS_PX + 12, RADIUS_PX), abs=1)
    assert np.ptp(pixels, axis=0) == pytest.approx((8, 20), abs=1)
    tab.get_button("Stromal").click()
    assert not find_stromal_pixels()
    tab.page.unroute_all(behavior="wait")
