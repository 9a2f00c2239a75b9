"""Segment tissue, pen marks and padding."""

import math
from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.slides import mask_network
from molpath_platform.slides.levels import WHITE, PixelArray
from molpath_platform.slides.overview import MAX_SIDE_PX, Overview, read_overview
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.white_point import Colour, balance_white, estimate_white_point

type Mask = NDArray[np.bool_]

MASK_MPP = 4.0
"""The finest resolution that the network sees."""
_COARSE_MPP = 16.0
_WHITE_POINT_MPP = 1.0
_TARGET_SIDE_PX = 640
_MAX_NETWORK_PIXEL_COUNT = 2_000_000
_MAX_PADDING_LEVEL = 6
_CERTAIN_PEN_LOG_ODDS = 1.5
_POSSIBLE_PEN_LOG_ODDS = -1.5
_MIN_CERTAIN_FRACTION = 0.1
_MAX_GREY_CHROMA = 7
_MAX_SMOOTH_TEXTURE = 3
_GREY_STAIN_LOG_ODDS = 4.0
_MIN_STAIN_DENSITY = 0.1
_MAX_GAP_UM = 100
"""The widest unstained gap that counts as tissue, which is about the size of a fat cell."""


@dataclass(frozen=True)
class Masks:
    """Hold an image's boolean masks, each (height, width), and its white point.

    Attributes:
        tissue: Tissue that has no ink, with its small gaps, such as fat cells and alveoli.
        pen: Ink, on glass or on tissue.
        padding: The black fill of unscanned areas. It, `tissue` and `pen` are disjoint.
        stained: The part of `tissue` that is stained.
        white_point: The RGB colour of empty glass, (3,).
    """

    tissue: Mask
    pen: Mask
    padding: Mask
    stained: Mask
    white_point: Colour


def compute_masks(rgb: PixelArray, mpp: float = MASK_MPP) -> Masks:
    """Segment tissue and pen marks in a brightfield image, which need not show any glass.

    Args:
        rgb: A uint8 RGB image, (height, width, 3), from a single tile to a whole slide.
        mpp: The resolution of `rgb` in µm/px.

    Returns:
        Masks of the size of `rgb`.

    Raises:
        ValueError: `rgb` has another shape or type, or `mpp` is not positive.

    Example:
        >>> masks = compute_masks(np.asarray(Image.open("thumbnail.jpg")), mpp=25)
        >>> tissue_mm2 = masks.tissue.sum() * 0.025**2
    """
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
        raise ValueError(
            f"rgb must be uint8 with shape (height, width, 3), but is {rgb.dtype} with shape "
            f"{rgb.shape}"
        )
    if not 0 < mpp < math.inf:
        raise ValueError(f"mpp must be positive and finite, but is {mpp}")
    height, width = rgb.shape[:2]
    network_mpp = _select_network_mpp(height * width, mpp)
    image = _downsample_image(rgb, mpp / network_mpp)
    # Gaps in the tissue show the glass only at a finer resolution than the network's.
    has_fine_pixels = mpp < network_mpp == MASK_MPP
    fine_image = _downsample_image(rgb, mpp / _WHITE_POINT_MPP) if has_fine_pixels else image
    white_point = estimate_white_point(fine_image)

    padding = _find_padding(image)
    balanced = balance_white(image, white_point)
    balanced[_apply_morphology(padding, cv2.MORPH_DILATE, 3)] = WHITE
    glass_logits, stain_logits, pen_logits = cv2.split(mask_network.compute_logits(balanced))
    pen = _find_pen(pen_logits - np.maximum(glass_logits, stain_logits)) & ~padding
    stained = _find_stain(stain_logits - glass_logits, balanced) & ~pen
    tissue = _fill_gaps(stained, _MAX_GAP_UM / network_mpp) & ~pen & ~padding
    full_size_masks = (
        cv2.resize(mask.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        for mask in (tissue, pen, padding, stained & tissue)
    )
    tissue, pen, padding, stained = (mask.view(bool) for mask in full_size_masks)
    return Masks(tissue, pen, padding, stained, white_point)


def read_masks(
    slide: Slide, slide_mpp: float, max_side_px: int = MAX_SIDE_PX
) -> tuple[Overview, Masks]:
    """Read an overview of a slide, and compute its masks.

    Args:
        slide: The open slide.
        slide_mpp: The resolution of level 0 in µm/px.
        max_side_px: The limit on the overview's longer side.
    """
    left, top, right, bottom = slide.bounds
    side_um = max(right - left, bottom - top) * slide_mpp
    overview_mpp = np.clip(side_um / _TARGET_SIDE_PX, _WHITE_POINT_MPP, MASK_MPP)
    overview = read_overview(slide, overview_mpp / slide_mpp, max_side_px)
    return overview, compute_masks(overview.rgb, overview.downsample * slide_mpp)


def _select_network_mpp(pixel_count: int, mpp: float) -> float:
    """Select a coarser resolution for a larger image, so that whole strokes of ink are in view."""
    side_um = math.sqrt(pixel_count) * mpp
    preferred_mpp = min(max(side_um / _TARGET_SIDE_PX, MASK_MPP), _COARSE_MPP)
    return max(mpp, preferred_mpp, side_um / math.sqrt(_MAX_NETWORK_PIXEL_COUNT))


def _downsample_image(rgb: PixelArray, scale: float) -> PixelArray:
    if scale >= 1:
        return rgb
    height, width = (max(1, round(side_px * scale)) for side_px in rgb.shape[:2])
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)


def _find_padding(rgb: PixelArray) -> Mask:
    """Segment black areas that reach the image's edge or are rectangular. Others are ink."""
    is_black = cv2.inRange(rgb, (0, 0, 0), (_MAX_PADDING_LEVEL,) * 3) > 0
    is_black = _apply_morphology(is_black, cv2.MORPH_OPEN, 5)
    if not is_black.any():
        return is_black
    _, components, statistics, _ = cv2.connectedComponentsWithStats(is_black.view(np.uint8))
    left, top, width, height, area = statistics.T
    is_at_edge = (left == 0) | (top == 0)
    is_at_edge |= (left + width == rgb.shape[1]) | (top + height == rgb.shape[0])
    return is_black & (is_at_edge | (area > 0.95 * width * height))[components]


def _find_pen(log_odds: NDArray[np.float32]) -> Mask:
    """Grow certain ink into the adjacent possible ink, since a stroke fades towards its edges."""
    is_certain = _apply_morphology(log_odds > _CERTAIN_PEN_LOG_ODDS, cv2.MORPH_OPEN, 3)
    is_possible = _apply_morphology(log_odds > _POSSIBLE_PEN_LOG_ODDS, cv2.MORPH_OPEN, 3)
    count, components = cv2.connectedComponents(is_possible.view(np.uint8))
    areas = np.bincount(components[is_possible], minlength=count)
    certain_areas = np.bincount(components[is_certain], minlength=count)
    is_stroke = certain_areas > _MIN_CERTAIN_FRACTION * areas
    return _apply_morphology(is_stroke[components] | is_certain, cv2.MORPH_DILATE, 3)


def _find_stain(log_odds: NDArray[np.float32], balanced: PixelArray) -> Mask:
    """Threshold the odds of stain against glass. Smooth grey, as of a bubble, needs higher odds."""
    smoothed = cv2.blur(balanced, (3, 3))
    channels = cv2.split(smoothed)
    chroma = reduce(cv2.max, channels) - reduce(cv2.min, channels)
    texture = cv2.blur(cv2.absdiff(balanced[..., 1], channels[1]), (7, 7))
    is_smooth_grey = (chroma <= _MAX_GREY_CHROMA) & (texture <= _MAX_SMOOTH_TEXTURE)
    return log_odds > np.float32(_GREY_STAIN_LOG_ODDS) * is_smooth_grey


def _fill_gaps(stained: Mask, gap_px: float) -> Mask:
    """Add the gaps of up to `gap_px` to `stained`, and narrower ones at the image's edge."""
    kernel_px = max(3, round(gap_px) | 1)
    # Scattered specks must not be joined into an area.
    density = cv2.blur(stained.astype(np.float32), (kernel_px, kernel_px))
    dense = stained & (density > _MIN_STAIN_DENSITY)
    dense = _apply_morphology(dense, cv2.MORPH_CLOSE, kernel_px * 2 // 3 | 1)
    closed = _apply_morphology(np.pad(dense, kernel_px), cv2.MORPH_CLOSE, kernel_px)
    return stained | closed[kernel_px:-kernel_px, kernel_px:-kernel_px]


def _apply_morphology(mask: Mask, operation: int, kernel_px: int) -> Mask:
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_px, kernel_px))
    return cv2.morphologyEx(mask.view(np.uint8), operation, kernel).view(bool)
