"""Tiling and tile quality control, on real and synthetic tissue and artefacts."""

import cv2
import numpy as np
import pytest

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import add_blur, add_pen
from molpath_platform.slides.patches import BLUR, KEPT, PADDING, PEN, UNREADABLE, find_patches
from molpath_platform.slides.slide import Slide
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import draw_test_tissue
from molpath_platform_tests.slides.images import load_rgb, tile_image

TISSUE_CLASSES = ("tumor", "stroma", "lympho")
REAL_TILE_MPP = 0.495
ARTEFACT_KEYWORDS = ("pen", "no-tissue", "white", "blurred")
STAIN_TRANSFORMS = {
    "original": lambda rgb: rgb,
    "faint": lambda rgb: (255 - (255 - rgb) * 0.35).astype(np.uint8),
    "dark": lambda rgb: (255 * (rgb / 255) ** 2).astype(np.uint8),
}


def list_real_tiles(tissue_class):
    return sorted(require_data_file(f"tiles/{tissue_class}").iterdir())


@pytest.fixture
def classify_tiles(tmp_path):
    """Return a function that tiles an image and returns the reason code of each tile."""

    def classify_image(rgb, slide_mpp=0.5, size_px=None, mpp=None):
        size_px = size_px or min(rgb.shape[:2])
        return tile_image(tmp_path, rgb, slide_mpp, size_px, mpp or slide_mpp).reason

    return classify_image


def test_corrupt_tile_is_rejected_as_unreadable(corrupt_slide_path):
    with Slide(corrupt_slide_path) as slide:
        patches = find_patches(slide, 0.25, size_px=120, mpp=0.5)
    assert patches.xy[patches.reason == UNREADABLE].tolist() == [[240, 240]]
    assert (patches.reason == KEPT).sum() == len(patches.xy) - 1


def test_grid_is_within_scan_bounds(pyramid_paths):
    with Slide(pyramid_paths["rgb"]) as slide:
        slide.bounds = (300, 200, 1200, 900)
        patches = find_patches(slide, 0.25, size_px=112, mpp=0.5)
    assert patches.xy.min(axis=0).tolist() == [300, 200]
    assert (patches.xy.max(axis=0) + 224 <= (1200, 900)).all()
    assert (patches.reason == KEPT).all()


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_real_artefacts_are_rejected_and_clean_images_are_kept(classify_tiles, mpp):
    false_negatives = []
    false_positives = []
    for path in [
        *require_data_file("artefacts/histolab").iterdir(),
        *require_data_file("artefacts/focus").iterdir(),
    ]:
        if any(keyword in path.name for keyword in ARTEFACT_KEYWORDS):
            if path.name.startswith("wsi"):  # A whole-slide overview, not a tile.
                continue
            # The level-1 crops are four times coarser than the other images.
            image_mpp = 2 if "level1" in path.name else mpp
            if classify_tiles(load_rgb(path), image_mpp)[0] == KEPT:
                false_negatives.append(path.name)
        elif "thumb" not in path.name and not path.name.startswith("low-nuclei"):
            reasons = classify_tiles(load_rgb(path), mpp, 224, 0.5)
            if (reasons != KEPT).any():
                false_positives.append(path.name)
    assert false_negatives == []
    assert false_positives == []


@pytest.mark.slow
@pytest.mark.parametrize("staining", STAIN_TRANSFORMS)
def test_real_tissue_is_kept(classify_tiles, staining):
    stride = 1 if staining == "original" else 2
    for tissue_class in TISSUE_CLASSES:
        is_kept = []
        for path in list_real_tiles(tissue_class)[::stride]:
            rgb = STAIN_TRANSFORMS[staining](load_rgb(path))
            is_kept.append(classify_tiles(rgb, REAL_TILE_MPP)[0] == KEPT)
        assert np.mean(is_kept) >= 0.97, tissue_class


def test_real_tissue_is_kept_in_mosaic_of_classes(classify_tiles):
    paths = []
    for tissue_class in TISSUE_CLASSES:
        paths += list_real_tiles(tissue_class)[:150]
    rows = []
    for row_index in range(18):
        rows.append(np.hstack([load_rgb(path) for path in paths[row_index::18][:24]]))
    assert (classify_tiles(np.vstack(rows), REAL_TILE_MPP, 150) == KEPT).mean() >= 0.97


@pytest.mark.parametrize(
    ("sigma_um", "mpp"),
    [
        (1, 0.495),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [(2.5, 0.495), (1, 0.2475)]),
    ],
)
def test_real_tissue_with_gaussian_blur_is_rejected(classify_tiles, sigma_um, mpp):
    scale = REAL_TILE_MPP / mpp
    for tissue_class in TISSUE_CLASSES:
        for path in list_real_tiles(tissue_class)[::5]:
            rgb = load_rgb(path)
            rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
            blurred = cv2.GaussianBlur(rgb, (0, 0), sigma_um / mpp)
            assert classify_tiles(blurred, mpp)[0] != KEPT, path.name


def test_colour_statistics_cover_the_raw_pixels_of_kept_tiles(tmp_path):
    rgb = draw_test_tissue(0, (672, 224))
    rgb[:, 448:] = 243
    patches = tile_image(tmp_path, rgb)
    assert patches.colour_mean == pytest.approx(rgb[:, :448].mean(axis=(0, 1)))
    assert patches.colour_std == pytest.approx(rgb[:, :448].std(axis=(0, 1)))


def test_black_padding_is_rejected(classify_tiles):
    rgb = draw_test_tissue(0, (448, 224))
    rgb[:, 260:] = 0
    assert classify_tiles(rgb).tolist() == [KEPT, PADDING]


def test_synthetic_pen_and_blur_are_rejected(tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "artefact.svs"
    for add_artefact, expected_reason in ((add_pen, PEN), (add_blur, BLUR)):
        rgb = draw_test_tissue(53, (896, 672))
        add_artefact(rgb, 0.5, rng)
        write_pyramid(path, rgb, 0.5)
        with Slide(path) as slide:
            patches = find_patches(slide, 0.5, size_px=112, mpp=0.5)
        assert set(patches.reason) == {KEPT, expected_reason}


def test_asset_checks_flag_blurred_slide_and_stain_outlier(slide_project):
    blurred = cv2.GaussianBlur(draw_test_tissue(50, (896, 448)), (0, 0), 4)
    blurred[:, :224] = draw_test_tissue(51, (224, 448))
    write_pyramid(slide_project.root / "train" / "blurred.svs", blurred, 0.5)
    stain_outlier = (255 * (draw_test_tissue(52) / 255) ** (0.3, 0.3, 0.1)).astype(np.uint8)
    write_pyramid(slide_project.root / "train" / "stain_outlier.svs", stain_outlier, 0.5)
    slide_project.config |= {
        "studies": {"kind": {"target": "kind", "train": "train"}},
        "survival": {},
    }
    slide_project.run_successfully(cohorts=["train"])
    query = "SELECT message FROM asset_status WHERE asset LIKE ?"
    assert "lost: blurred (75%)" in slide_project.query_scalar(query, "%patches[train]")
    assert "stain_outlier" in slide_project.query_scalar(query, "%normalized_tiles[train]")
