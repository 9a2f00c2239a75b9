"""Images for the tests of quality control and stain normalisation."""

from functools import cache

import cv2
import numpy as np
from PIL import Image

from molpath_platform.demo.tissue import BACKGROUND_INTENSITY
from molpath_platform.slides.patches import find_patches
from molpath_platform.slides.slide import Slide
from molpath_platform_tests.helpers.project_builder import draw_test_tissue

TINTS = {
    "green": (0.8, 0.88, 0.78),
    "yellow": (1, 0.96, 0.82),
    "blue": (0.86, 0.92, 1),
    "pink": (1, 0.88, 0.95),
    "dim": (0.7, 0.7, 0.7),
}


def load_rgb(path):
    return np.asarray(Image.open(path).convert("RGB"))


def apply_tint(rgb, transmittance):
    return np.rint(rgb * np.array(transmittance)).astype(np.uint8)


@cache
def draw_section():
    """Return a simulated square of tissue on noisy glass at 0.5 µm/px, and its mask."""
    noise = np.random.default_rng(0).normal(0, 1, (672, 672, 1))
    rgb = np.rint(noise + [BACKGROUND_INTENSITY] * 3).astype(np.uint8)
    is_tissue = np.zeros((672, 672), bool)
    is_tissue[112:560, 112:560] = True
    rgb[is_tissue] = draw_test_tissue(0, (448, 448)).reshape(-1, 3)
    return rgb, is_tissue


def draw_overview():
    """Return a simulated elliptical section at 4 µm/px, 2.4 mm wide, and its mask."""
    texture = cv2.resize(
        draw_test_tissue(1, (800, 800), 1), (200, 200), interpolation=cv2.INTER_AREA
    )
    rgb = np.pad(texture, ((0, 200), (0, 400), (0, 0)), "symmetric")
    is_tissue = cv2.ellipse(np.zeros((400, 600), np.uint8), ((300, 200), (480, 320), 0), 1, -1) > 0
    rgb[~is_tissue] = BACKGROUND_INTENSITY
    return rgb, is_tissue


def draw_ink(rgb, stroke, transmittance):
    """Return `rgb` under ink of the colour `transmittance`, where the mask `stroke` is set."""
    alpha = cv2.GaussianBlur(stroke.astype(np.float32), (0, 0), 1.5)[..., None]
    return np.rint(rgb * np.array(transmittance) ** alpha).astype(np.uint8)


def draw_ihc(positive_fraction):
    """Return simulated nuclear immunohistochemistry on glass, at 0.5 µm/px."""
    rng = np.random.default_rng(0)
    texture = cv2.resize(rng.normal(0, 8, (224, 224)), (448, 448))[..., None]
    rgb = (texture + np.array([212, 210, 226])).clip(0, 255).astype(np.uint8)
    for centre in rng.integers(448, size=(300, 2)).tolist():
        colour = (140, 95, 65) if rng.random() < positive_fraction else (120, 125, 180)
        cv2.circle(rgb, centre, 6, colour, -1)
    return np.pad(rgb, ((112, 112), (112, 112), (0, 0)), constant_values=BACKGROUND_INTENSITY)


def tile_image(directory, rgb, slide_mpp=0.5, size_px=224, mpp=0.5, **settings):
    """Save `rgb` in `directory`, and return the result of `find_patches` for it."""
    path = directory / "image.png"
    Image.fromarray(rgb).save(path, compress_level=0)
    with Slide(path) as slide:
        return find_patches(slide, slide_mpp, size_px=size_px, mpp=mpp, **settings)
