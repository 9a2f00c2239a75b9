"""Nucleus measurements against scikit-image, mahotas, SciPy, Shapely and analytic shapes."""

import cv2
import mahotas
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import ndimage
from skimage import draw
from skimage.measure import regionprops

from molpath_platform import measure_nuclei
from molpath_platform.nuclei.columns import HARALICK_FEATURES, MORPHOMETRIC_COLUMNS
from molpath_platform.nuclei.label_images import read_labels
from molpath_platform_tests.helpers.data import require_data_file


def load_tnbc_image():
    rgb = np.asarray(Image.open(require_data_file("nuclei/tnbc/images/04_1.jpg")))
    return rgb, read_labels(require_data_file("nuclei/tnbc/masks/04_1.png"))


def draw_ellipse(major_radius_um, minor_radius_um, mpp, angle_degrees=0):
    """Return a uniform 60 µm image, and a label image with one ellipse of label 7."""
    side_px = round(60 / mpp)
    centre = side_px / 2 + 0.3
    radii_px = (minor_radius_um / mpp, major_radius_um / mpp)
    labels = np.zeros((side_px, side_px), np.int32)
    labels[draw.ellipse(centre, centre, *radii_px, rotation=np.radians(angle_degrees))] = 7
    return np.full((side_px, side_px, 3), 102, np.uint8), labels


def assert_shapes_match_scikit_image(rgb, labels, mpp):
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) / 255
    rows = measure_nuclei(rgb, labels, mpp).iter_rows(named=True)
    for row, region in zip(rows, regionprops(labels, grey), strict=True):
        depths_um = ndimage.distance_transform_edt(np.pad(region.image, 1)) * mpp
        expected = {
            "label": region.label,
            "x": region.centroid[1] + 0.5,
            "y": region.centroid[0] + 0.5,
            "area_um2": region.area * mpp**2,
            "major_axis_um": region.axis_major_length * mpp,
            "minor_axis_um": region.axis_minor_length * mpp,
            "eccentricity": region.eccentricity,
            "extent": region.extent,
            "perimeter_um": region.perimeter_crofton * mpp,
            "euler_number": region.euler_number,
            "solidity": region.solidity,
            "max_radius_um": depths_um.max(),
            "mean_radius_um": depths_um[depths_um > 0].mean(),
            "median_radius_um": np.median(depths_um[depths_um > 0]),
            "intensity_mean": region.intensity_mean,
            "intensity_std": region.intensity_std,
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-5)
        assert row["max_feret_um"] == pytest.approx(region.feret_diameter_max * mpp, abs=mpp)


def test_shapes_of_real_nuclei_match_scikit_image():
    assert_shapes_match_scikit_image(*load_tnbc_image(), 0.25)


@given(arrays(bool, (7, 9)))
def test_shapes_with_holes_and_disconnected_components_match_scikit_image(mask):
    rgb = np.random.default_rng(0).integers(256, size=(7, 9, 3), dtype=np.uint8)
    assert_shapes_match_scikit_image(rgb, 3 * mask.astype(int), 0.5)


def test_texture_matches_mahotas():
    rgb, labels = load_tnbc_image()
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(int)
    rows = measure_nuclei(rgb, labels).iter_rows(named=True)
    for row, region in zip(rows, regionprops(labels, grey), strict=True):
        if region.area > 150 and region.axis_minor_length > 10:
            grey_range = region.intensity_max - region.intensity_min + 1
            levels = (region.image_intensity - region.intensity_min) * 8 // grey_range
            expected = mahotas.features.haralick(
                np.where(region.image, levels + 1, 0).astype(int),
                ignore_zeros=True,
                distance=4,
                use_x_minus_y_variance=True,
            )
            expected[:, 5] -= 2  # The 1-based levels passed to mahotas add 2 to sum_average.
            actual = [
                [row[f"{name}_{angle}"] for name in HARALICK_FEATURES] for angle in (0, 135, 90, 45)
            ]
            np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_voronoi_areas_match_shapely():
    nuclei = measure_nuclei(*load_tnbc_image())
    points = shapely.points(nuclei.select("x", "y").to_numpy() * 0.25)
    bounds = shapely.box(0, 0, 128, 128)
    cells = shapely.voronoi_polygons(shapely.multipoints(points), extend_to=bounds, ordered=True)
    expected = shapely.area(np.array(cells.geoms) & shapely.buffer(points, 20) & bounds)
    np.testing.assert_allclose(nuclei["voronoi_area_um2"], expected, rtol=0.015)


def test_background_and_gradient_match_scipy():
    rgb, labels = load_tnbc_image()
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) / 255
    gradient = np.hypot(*np.gradient(np.pad(grey, 1, "edge"), 0.25))[1:-1, 1:-1]
    for row in measure_nuclei(rgb, labels)[::8].iter_rows(named=True):
        mask = labels == row["label"]
        background = grey[(ndimage.distance_transform_edt(~mask) <= 8) & (labels == 0)]
        assert row["background_mean"] == pytest.approx(background.mean(), abs=2e-3)
        assert row["background_std"] == pytest.approx(background.std(), abs=2e-3)
        assert row["gradient_mean_per_um"] == pytest.approx(gradient[mask].mean())
        assert row["gradient_std_per_um"] == pytest.approx(gradient[mask].std())


@pytest.mark.parametrize("mpp", [0.2, 0.25, 0.5, 0.6])
def test_disc_and_ellipse_match_analytic_values_at_each_mpp(mpp):
    disc = measure_nuclei(*draw_ellipse(6, 6, mpp), mpp).row(0, named=True)
    expected = {
        "area_um2": 36 * np.pi,
        "perimeter_um": 12 * np.pi,
        "min_feret_um": 12,
        "form_factor": 1,
        "compactness": 1,
        "voronoi_area_um2": 400 * np.pi,
        "intensity_mean": 0.4,
        "relative_intensity_ring2": 1,
    }
    assert {name: disc[name] for name in expected} == pytest.approx(expected, rel=0.04)
    assert disc["bending_energy_per_um2"] == pytest.approx(1 / 36, rel=0.2)
    assert disc["intensity_share_ring4"] == pytest.approx(7 / 16, abs=0.06)

    ellipse = measure_nuclei(*draw_ellipse(10, 5, mpp, 30), mpp).row(0, named=True)
    expected = {
        "aspect_ratio": 2,
        "orientation_degrees": 30,
        "max_feret_um": 20,
        "min_feret_um": 10,
    }
    assert {name: ellipse[name] for name in expected} == pytest.approx(expected, rel=0.05)
    assert ellipse["curvature_max_per_um"] == pytest.approx(10 / 25, rel=0.25)
    assert ellipse["curvature_std_per_um"] > 1.5 * disc["curvature_std_per_um"]


def test_ring_features_measure_radial_and_angular_contrast():
    rgb, labels = draw_ellipse(8, 8, 0.25)
    _, inner_labels = draw_ellipse(6, 6, 0.25)
    rgb[inner_labels > 0] = 204
    row = measure_nuclei(rgb, labels).row(0, named=True)
    ring_ratio = row["relative_intensity_ring1"] / row["relative_intensity_ring4"]
    assert ring_ratio == pytest.approx(2, rel=0.1)
    rgb[:, 121:] //= 2
    assert measure_nuclei(rgb, labels)["wedge_cv_ring2"][0] == pytest.approx(1 / 3, abs=0.01)


def test_empty_label_image_returns_all_columns_and_no_rows():
    rgb, labels = draw_ellipse(6, 6, 0.5)
    assert measure_nuclei(rgb, np.zeros_like(labels)).shape == (0, 94)
    assert len(MORPHOMETRIC_COLUMNS) == 15


def test_64_bit_labels_are_preserved():
    rgb, labels = draw_ellipse(6, 6, 0.5)
    assert measure_nuclei(rgb, labels.astype(np.uint64) << 40)["label"][0] == 7 << 40


def test_boolean_mask_and_non_contiguous_image_are_accepted():
    rgb, labels = draw_ellipse(6, 6, 0.5)
    assert measure_nuclei(rgb[::-1], labels[::-1] > 0)["area_um2"][0] == (labels > 0).sum() / 16


def test_mismatched_label_shape_is_rejected():
    rgb, labels = draw_ellipse(6, 6, 0.5)
    with pytest.raises(ValueError, match="like the image"):
        measure_nuclei(rgb, labels[1:])
