"""Tissue and pen segmentation, on real and simulated images."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import pytest

from molpath_platform.slides.masks import compute_masks
from molpath_platform.slides.patches import BACKGROUND, KEPT, PEN
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.slides.images import (
    TINTS,
    apply_tint,
    draw_ink,
    draw_overview,
    draw_section,
    load_rgb,
    tile_image,
)
from scripts.mask_sources import HELD_OUT_SLIDES

POINTS_PATH = Path(__file__).with_name("mask_points.csv")
THUMBNAIL_MPP = 25
INK_TRANSMITTANCES = {
    "black": (0.05, 0.05, 0.06),
    "translucent_black": (0.45, 0.42, 0.46),
    "blue": (0.1, 0.25, 0.75),
    "translucent_blue": (0.55, 0.72, 0.93),
    "green": (0.12, 0.55, 0.4),
    "translucent_green": (0.55, 0.85, 0.75),
    "red": (0.85, 0.1, 0.15),
    "translucent_red": (0.95, 0.45, 0.52),
}


@pytest.fixture(scope="module")
def overview():
    return draw_overview()


def dilate_mask(mask, radius_px):
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius_px + 1,) * 2, np.uint8)) > 0


@pytest.mark.parametrize("colour", ["black", "green", "red"])
def test_pen_mask_matches_ground_truth(colour):
    path = require_data_file(f"artefacts/histoqc/pen_{colour}.jpg")
    ground_truth = load_rgb(path.with_name(f"pen_{colour}_mask.png"))[..., 0] > 127
    pen = compute_masks(load_rgb(path), THUMBNAIL_MPP).pen
    assert pen[ground_truth].mean() >= 0.9
    assert pen[~ground_truth].mean() < 0.05


def test_blue_pen_is_found_on_whole_slide_overview():
    rgb = load_rgb(require_data_file("artefacts/histolab/wsi-blue-pen.jpg"))
    assert compute_masks(rgb, THUMBNAIL_MPP).pen.mean() > 0.03


@pytest.mark.parametrize("tint", [(1, 1, 1), pytest.param(TINTS["green"], marks=pytest.mark.slow)])
def test_labelled_points_of_held_out_thumbnails(tint):
    """The points were drawn at random, and model-labelled from enlarged crops without any mask."""
    points_by_file = defaultdict(list)
    with POINTS_PATH.open() as file:
        for row in csv.DictReader(file):
            points_by_file[row["file"]].append(row)
    is_tissue_by_label = defaultdict(list)
    for file_name, points in points_by_file.items():
        rgb = load_rgb(require_data_file(f"pen-thumbnails/images/{file_name}"))
        tissue = compute_masks(apply_tint(rgb, tint), THUMBNAIL_MPP).tissue
        for point in points:
            is_tissue_by_label[point["label"]].append(tissue[int(point["y"]), int(point["x"])])
    print(
        {label: f"{sum(values)} of {len(values)}" for label, values in is_tissue_by_label.items()}
    )
    assert np.mean(is_tissue_by_label["pen"]) < 0.05
    assert np.mean(is_tissue_by_label["tissue"]) >= 0.97


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_microscope_images_of_held_out_cases_have_no_pen(tmp_path, stride):
    paths_by_case = defaultdict(list)
    for path in sorted(require_data_file("breakhis/images").iterdir()):
        paths_by_case[re.search(r"-(\d+-\d+)[A-Z]*-400", path.name)[1]].append(path)
    paths = [path for case in sorted(paths_by_case)[1::2] for path in paths_by_case[case]]
    reasons = np.concatenate(
        [tile_image(tmp_path, load_rgb(path), 0.25, 112).reason for path in paths[::stride]]
    )
    print(len(paths[::stride]), "images", np.unique_counts(reasons))
    assert np.mean(reasons == PEN) < 0.02
    assert np.mean(reasons == BACKGROUND) < 0.05


@pytest.mark.slow
def test_tiles_of_held_out_slides():
    is_tissue_by_class = defaultdict(list)
    with require_data_file("tiles/labels.csv").open() as file:
        for row in csv.DictReader(file):
            if row["source_slide"] in HELD_OUT_SLIDES:
                masks = compute_masks(load_rgb(require_data_file(f"tiles/{row['file']}")), 0.495)
                is_tissue = masks.tissue.mean() >= 0.5 and masks.pen.mean() <= 0.05
                name = row["label"] if row["label"] in ("empty", "adipose") else "stained"
                is_tissue_by_class[name].append(is_tissue)
    print({name: f"{sum(values)} of {len(values)}" for name, values in is_tissue_by_class.items()})
    assert np.mean(is_tissue_by_class["stained"]) >= 0.97
    assert np.mean(is_tissue_by_class["empty"]) <= 0.02


def test_fat_is_tissue(tmp_path):
    rgb = load_rgb(require_data_file("artefacts/histolab/low-nuclei-score-level0.jpg"))
    assert (tile_image(tmp_path, rgb).reason == KEPT).all()


@pytest.mark.parametrize("ink", INK_TRANSMITTANCES)
@pytest.mark.parametrize("tint", [(1, 1, 1), TINTS["yellow"]])
def test_ink_is_found_on_glass_and_on_tissue(overview, ink, tint):
    rgb, is_tissue = overview
    stroke = cv2.circle(np.zeros(is_tissue.shape, np.uint8), (450, 200), 120, 1, 30) > 0
    masks = compute_masks(apply_tint(draw_ink(rgb, stroke, INK_TRANSMITTANCES[ink]), tint), 4)
    assert masks.pen[stroke & is_tissue].mean() > 0.95
    assert masks.pen[stroke & ~is_tissue].mean() > 0.95
    assert masks.tissue[is_tissue & ~dilate_mask(stroke, 6)].mean() > 0.99
    assert masks.tissue[~dilate_mask(is_tissue, 4)].mean() < 0.01


@pytest.mark.parametrize("mpp", [0.25, 0.5, 2, 8, 30])
def test_masks_hold_at_any_resolution(overview, mpp):
    (rgb, is_tissue), source_mpp = (draw_section(), 0.5) if mpp < 4 else (overview, 4)
    scale = {"fx": source_mpp / mpp, "fy": source_mpp / mpp, "interpolation": cv2.INTER_AREA}
    masks = compute_masks(cv2.resize(rgb, None, **scale), mpp)
    expected = cv2.resize(is_tissue.view(np.uint8), None, **scale) > 0
    assert masks.tissue.shape == expected.shape
    assert masks.tissue[expected].mean() > 0.97
    assert (masks.tissue == expected).mean() > 0.94
    assert not masks.pen.any()


def test_black_fill_is_padding_but_black_ink_is_pen(overview):
    rgb = overview[0].copy()
    rgb[:, :100] = 0
    cv2.circle(rgb, (350, 200), 80, (2, 2, 2), 24)
    masks = compute_masks(rgb, 4)
    assert masks.padding[:, :100].all()
    assert not masks.padding[:, 100:].any()
    assert not masks.pen[:, :200].any()
    assert masks.pen[200, [270, 430]].all()


def test_masks_of_arbitrary_images_are_disjoint_and_repeatable():
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (1, 700), (3, 2), (130, 67)]:
        for low, high in [(0, 1), (255, 256), (0, 256)]:
            rgb = rng.integers(low, high, (*shape, 3), np.uint8)
            mpp = rng.choice([0.25, 4, 100])
            masks = compute_masks(rgb, mpp)
            assert masks.tissue.shape == masks.pen.shape == shape
            assert (masks.tissue.astype(int) + masks.pen + masks.padding).max() <= 1
            assert (compute_masks(np.asfortranarray(rgb), mpp).tissue == masks.tissue).all()


@pytest.mark.parametrize(
    ("rgb", "mpp", "message"),
    [
        (np.zeros((8, 8), np.uint8), 4, r"shape \(8, 8\)"),
        (np.zeros((8, 8, 4), np.uint8), 4, r"shape \(8, 8, 4\)"),
        (np.zeros((8, 8, 3)), 4, "float64"),
        (np.zeros((8, 8, 3), np.uint8), 0, "mpp"),
        (np.zeros((8, 8, 3), np.uint8), float("nan"), "mpp"),
    ],
)
def test_invalid_arguments_are_named(rgb, mpp, message):
    with pytest.raises(ValueError, match=message):
        compute_masks(rgb, mpp)
