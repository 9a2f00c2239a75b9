"""Fitting and applying stain normalisation."""

import cv2
import numpy as np
import pytest
from PIL import Image

from molpath_platform import read_tiles
from molpath_platform.slides.levels import OPTICAL_DENSITY
from molpath_platform.slides.stain_fit import estimate_stain_vectors, fit_stain_to_pixels
from molpath_platform.slides.white_point import balance_white, estimate_white_point
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import draw_test_tissue
from molpath_platform_tests.slides.images import TINTS, apply_tint, draw_section, load_rgb


@pytest.fixture(params=["macenko", "reinhard", "vahadane"])
def method(request):
    if request.param == "vahadane":
        pytest.importorskip("staintools")
    return request.param


@pytest.mark.parametrize(
    "file_name",
    [
        "histoqc/template1.jpg",
        "histoqc/template2.jpg",
        "histolab/tcga-lung-rgb.jpg",
        "focus/sharp.jpg",
    ],
)
def test_macenko_vectors_match_staintools(file_name):
    staintools = pytest.importorskip("staintools")
    rgb = load_rgb(require_data_file(f"artefacts/{file_name}"))
    reference = staintools.MacenkoStainExtractor.get_stain_matrix(rgb.copy())
    actual = estimate_stain_vectors(rgb.reshape(-1, 3), "macenko")
    cosines = (actual * reference).sum(axis=1)
    assert np.degrees(np.arccos(np.minimum(cosines, 1))).max() < 0.5


def test_lookup_table_kernel_matches_formula():
    rgb = draw_test_tissue(0)
    fit = fit_stain_to_pixels(rgb, "macenko")
    expected = np.minimum(255 * np.exp(-OPTICAL_DENSITY[rgb] @ np.array(fit.transform).T), 255)
    fit.apply_in_place(rgb)
    assert np.abs(rgb - expected).max() < 0.51


def test_normalisation_is_deterministic_and_reduces_stain_difference(tmp_path, method):
    original_path = tmp_path / "original.png"
    faded_path = tmp_path / "faded.png"
    rgb = draw_test_tissue(0)
    Image.fromarray(rgb).save(original_path)
    Image.fromarray((255 * (rgb / 255) ** (0.8, 0.6, 0.65)).astype(np.uint8)).save(faded_path)

    def read_tile(path, stain, **options):
        return read_tiles(path, [(0, 0)], 300, 0.5, stain, slide_mpp=0.5, **options).astype(int)

    original = read_tile(original_path, None)
    raw_difference = np.abs(original - read_tile(faded_path, None)).mean()
    normalised = read_tile(original_path, method)
    assert np.abs(normalised - read_tile(faded_path, method)).mean() < raw_difference / 4
    restored = read_tile(faded_path, method, stain_reference=original_path)
    balanced = balance_white(rgb, estimate_white_point(rgb))[:300, :300]
    assert np.abs(restored - balanced).mean() < raw_difference / 4
    assert (read_tile(original_path, method) == normalised).all()


@pytest.mark.parametrize("tint", TINTS)
def test_normalised_glass_is_white_and_tissue_does_not_depend_on_tint(tmp_path, method, tint):
    def read_image(rgb):
        path = tmp_path / "image.png"
        Image.fromarray(rgb).save(path, compress_level=0)
        return read_tiles(path, [(0, 0)], len(rgb), 0.5, method, slide_mpp=0.5)[0].astype(int)

    rgb, is_tissue = draw_section()
    normalised = read_image(apply_tint(rgb, TINTS[tint]))
    assert normalised[~is_tissue].mean(axis=0).min() > 250
    assert np.abs(normalised - read_image(rgb))[is_tissue].mean() < 3


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_real_tinted_glass_is_white(method):
    """Glass is the brightest smooth area of every twentieth image, where that covers 3% of it."""
    glass_levels = []
    for path in sorted(require_data_file("breakhis/images").iterdir())[::20]:
        (raw,) = read_tiles(path, [(0, 0)], 224, 0.5, slide_mpp=0.25)
        green = cv2.blur(raw[..., 1], (3, 3))
        is_smooth = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8)) <= 5
        is_glass = is_smooth & (green >= np.quantile(green, 0.99) - 10)
        if is_glass.mean() > 0.03:
            (tile,) = read_tiles(path, [(0, 0)], 224, 0.5, method, slide_mpp=0.25)
            glass_levels.append([image[is_glass].mean(axis=0).min() for image in (raw, tile)])
    print(method, np.round(glass_levels).T)
    assert np.median(glass_levels, axis=0)[1] > 245


def test_glass_stays_tinted_without_white_balance(tmp_path):
    rgb, is_tissue = draw_section()
    path = tmp_path / "image.png"
    Image.fromarray(apply_tint(rgb, TINTS["green"])).save(path)
    (tile,) = read_tiles(
        path, [(0, 0)], len(rgb), 0.5, "macenko", slide_mpp=0.5, white_balance=False
    )
    assert tile[~is_tissue].mean() < 220


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_pixels_give_finite_transform(method):
    degenerate_inputs = {
        "white": np.full((4096, 3), 255),
        "black": np.zeros((4096, 3)),
        "grey": np.full((4096, 3), 120),
        "one_stain": 255 * np.exp(-np.linspace(0.1, 2, 4096)[:, None] * (0.65, 0.70, 0.29)),
        "empty": np.zeros((0, 3)),
    }
    for name, pixels in degenerate_inputs.items():
        for white_point in (None, np.array([240.0, 235, 245])):
            fit = fit_stain_to_pixels(pixels.astype(np.uint8), method, white_point=white_point)
            assert np.isfinite(fit.transform).all(), name
