"""Load the real and simulated images that the mask network is trained on, and label them by rule.

A label is a set of permitted classes, stored as bits, so that a rule can leave a pixel undecided.
"""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from molpath_platform.demo.tissue import BACKGROUND_INTENSITY, Morphology, Stain, draw_tissue
from molpath_platform.slides.mask_network import GLASS, PEN, STAIN
from molpath_platform.slides.read_tiles import read_tiles

GLASS_BIT = 1 << GLASS
STAIN_BIT = 1 << STAIN
PEN_BIT = 1 << PEN
HELD_OUT_SLIDES = ("CRC-Prim-HE-03", "CRC-Prim-HE-06", "CRC-Prim-HE-09")
_SOURCE_MPP = 2.0
_MOSAIC_SIDE = 8
_SCANNER_WHITE = 244


@dataclass(frozen=True)
class Source:
    """Hold an image in optical density, (height, width, 3), and its label bits, (height, width)."""

    density: np.ndarray
    labels: np.ndarray


def is_held_out_thumbnail(index: int) -> bool:
    """Return whether the thumbnail at `index`, in the order of the file names, is for scoring."""
    return index % 4 == 3


def load_thumbnails(data_directory: Path) -> list[Source]:
    """Load the pen-marked thumbnails that are not held out."""
    paths = sorted((data_directory / "pen-thumbnails" / "images").iterdir())
    sources = []
    for index, path in enumerate(paths):
        if not is_held_out_thumbnail(index):
            rgb = _load_rgb(path)
            pixels = rgb[::4, ::4].reshape(-1, 3)
            is_bright = pixels[:, 1] >= np.quantile(pixels[:, 1], 0.9)
            density = _convert_to_density(rgb, np.median(pixels[is_bright], axis=0))
            sources.append(Source(density, _label_thumbnail(density)))
    return sources


def load_colorectal_mosaics(data_directory: Path, rng: np.random.Generator) -> list[Source]:
    """Build a mosaic at 2 µm/px from the tiles of each class of each slide that is not held out."""
    tiles_by_group = defaultdict(list)
    with (data_directory / "tiles" / "labels.csv").open() as file:
        for row in csv.DictReader(file):
            if row["source_slide"] not in HELD_OUT_SLIDES:
                tile = _resample_image(_load_rgb(data_directory / "tiles" / row["file"]), 0.495)
                tiles_by_group[row["label"], row["source_slide"]].append(tile)
    sources = []
    for (label, _), tiles in tiles_by_group.items():
        # Debris is blood, mucus or necrosis, which look unalike, so each tile gets its own mosaic.
        for group in [[tile] for tile in tiles[::5]] if label == "debris" else [tiles]:
            indices = rng.integers(len(group), size=(_MOSAIC_SIDE, _MOSAIC_SIDE))
            rows = [[np.rot90(group[i], rng.integers(4)) for i in row] for row in indices]
            source = _build_clean_source(np.vstack([np.hstack(row) for row in rows]))
            if label == "empty":
                source.labels[:] = GLASS_BIT
            sources.append(source)
    return sources


def load_fields(data_directory: Path) -> list[Source]:
    """Load the breast fields and the skin section, which have no ink, at 2 µm/px."""
    sources = []
    for name, mpp in (("brca-m2c", 0.5), ("tnbc", 0.25)):
        for path in sorted((data_directory / "nuclei" / name / "images").iterdir()):
            sources.append(_build_clean_source(_resample_image(_load_rgb(path), mpp)))
    slide_path = data_directory / "slides" / "CMU-1-Small-Region.svs"
    (section,) = read_tiles(slide_path, [(0, 700)], size_px=550, mpp=_SOURCE_MPP)
    return sources + [_build_clean_source(section)] * 10


def draw_simulated_sections(rng: np.random.Generator) -> list[Source]:
    """Draw sections of the demo's tissue at 2 µm/px."""
    sources = []
    for _ in range(12):
        morphology = Morphology(rng.random(), rng.random(), 2 * rng.random())
        rgb = draw_tissue((600, 600), 1.0, morphology, Stain(), rng)
        sources.append(_build_clean_source(_resample_image(rgb, 1.0), BACKGROUND_INTENSITY))
    return sources


def _load_rgb(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB"))


def _resample_image(rgb: np.ndarray, mpp: float) -> np.ndarray:
    scale = mpp / _SOURCE_MPP
    return cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _convert_to_density(rgb: np.ndarray, white: np.ndarray | float) -> np.ndarray:
    return -np.log(np.maximum(rgb, 2) / white).astype(np.float32)


def _build_clean_source(rgb: np.ndarray, white: float = _SCANNER_WHITE) -> Source:
    """Label an image that has no ink or dirt: whatever absorbs light is stained."""
    density = _convert_to_density(rgb, white)
    green = cv2.GaussianBlur(density[..., 1], (0, 0), 1)
    labels = np.select([green > 0.07, green < 0.03], [STAIN_BIT, GLASS_BIT], GLASS_BIT | STAIN_BIT)
    return Source(density, labels.astype(np.uint8))


def _label_thumbnail(density: np.ndarray) -> np.ndarray:
    """Label long strokes that absorb red as ink, and pink or purple pixels far from ink as stain.

    The thresholds suit only these thumbnails, which come from one laboratory.
    """
    red, green, blue = cv2.split(cv2.GaussianBlur(density, (0, 0), 1))
    chroma = green - (red + blue) / 2
    red_contrast = cv2.morphologyEx(red, cv2.MORPH_TOPHAT, np.ones((41, 41), np.uint8))
    is_neutral = (red > 0.3) & (chroma < 0.14 * green)
    is_dark_stroke = (red_contrast > 1.05) | (red_contrast > 0.55) & (red > 0.68 * green)
    is_blue_or_green = red > green + 0.12
    is_candidate = is_neutral | is_dark_stroke | is_blue_or_green
    is_ink = _keep_long_components(is_candidate)
    is_suspect = is_ink | is_blue_or_green | (is_neutral & (red > 0.5)) | (red_contrast > 0.9)
    is_near_ink = cv2.dilate(is_suspect.view(np.uint8), np.ones((9, 9), np.uint8)) > 0
    is_stained = (chroma > 0.022) & (chroma > 0.13 * green)
    is_clear = (chroma < 0.009) & (green < 0.2)
    labels = np.select([is_stained, is_clear], [STAIN_BIT, GLASS_BIT], GLASS_BIT | STAIN_BIT)
    labels[is_near_ink] |= PEN_BIT
    labels[is_ink] = PEN_BIT
    return labels.astype(np.uint8)


def _keep_long_components(mask: np.ndarray) -> np.ndarray:
    opened = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    _, components, statistics, _ = cv2.connectedComponentsWithStats(opened)
    is_long = statistics[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1) >= 40
    is_long[0] = False
    return is_long[components]
