"""Find the regions that a pathologist circled in pen."""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy import ndimage
from skimage.morphology import remove_small_objects
from skimage.segmentation import watershed

from molpath_platform.slides.masks import Mask

_GRID_SIDE_PX = 384
_MIN_RADIUS_PX = 7
"""The smallest radius of a circle. The loops of handwritten digits are mostly narrower."""
_GAP_RADII_PX = (0, 1.5, 2.5, 4, 6, 9, 13, 18, 25, 33, 44, 58, 76, 100)
_MAX_GAP_RATIO = 0.8
"""The widest gap in an outline, relative to the diameter of the largest disc inside it."""
_MIN_OUTLINE_FRACTION = 0.2
"""The minimum fraction of a region's perimeter that is ink."""
_MIN_DOT_AREA_PX = 8
_STROKE_GAP_PX = 6
_MIN_ARC_LENGTH_PX = 30
_MIN_RELATIVE_TISSUE = 0.04
"""A region with less tissue than this, relative to the largest, is a loop in handwriting."""


def find_pen_circles(pen: Mask, tissue: Mask) -> tuple[Mask, int]:
    """Find the regions that ink encloses, and that contain tissue.

    An outline may have gaps or be dotted, and the edge of the tissue or the image may close it.

    Args:
        pen: The ink mask of a whole slide, (height, width).
        tissue: The tissue mask, of the same shape.

    Returns:
        The mask of the regions, of the same shape, and their number.
    """
    height, width = pen.shape
    scale = _GRID_SIDE_PX / max(height, width)
    grid_size = (max(1, round(width * scale)), max(1, round(height * scale)))
    ink = remove_small_objects(_resize_mask(pen, grid_size), max_size=_MIN_DOT_AREA_PX - 1)
    tissue = _resize_mask(tissue, grid_size)
    regions, unused_ink = _find_enclosed_regions(ink)
    regions += _find_arc_regions(unused_ink, tissue)
    labels, _ = ndimage.label(np.any([np.zeros_like(ink), *regions], axis=0))
    tissue_areas = np.bincount(labels.ravel(), (tissue & (labels > 0)).ravel())
    is_circle = tissue_areas >= max(_MIN_RELATIVE_TISSUE * tissue_areas.max(), _MIN_RADIUS_PX**2)
    return _resize_mask(is_circle[labels], (width, height)), int(is_circle.sum())


def _find_enclosed_regions(ink: Mask) -> tuple[list[Mask], Mask]:
    """Bridge ever wider gaps in `ink`, and return the enclosed regions and the remaining ink.

    An outline is removed once it is closed, so that the space between circles is not enclosed.
    """
    regions = []
    for gap_radius_px in _GAP_RADII_PX:
        if not ink.any():
            break
        margin_px = int(gap_radius_px) + 2
        padded_ink = np.pad(ink, margin_px)
        distance = _compute_distance(padded_ink)
        cores, core_count = ndimage.label(distance > gap_radius_px)
        # The first core contains the corner of the margin, and so is the outside.
        labels = np.arange(2, core_count + 1)
        radii = np.array(ndimage.maximum(distance, cores, labels))
        labels = labels[radii >= max(_MIN_RADIUS_PX, gap_radius_px / _MAX_GAP_RATIO)]
        if not len(labels):
            continue
        cores[~np.isin(cores, [1, *labels])] = 0
        basins = watershed(-distance, cores, mask=~padded_ink)
        basins = basins[margin_px:-margin_px, margin_px:-margin_px]
        for region in (basins == label for label in labels):
            if _compute_contact_fraction(region, ink) >= _MIN_OUTLINE_FRACTION:
                regions.append(region)
        if regions:
            ink = ink & ~_select_outlines(ink, np.any(regions, axis=0))
    return regions, ink


def _select_outlines(ink: Mask, is_inside: Mask) -> Mask:
    """Select the pixels of `ink` that are within two stroke widths of the regions `is_inside`."""
    strokes, stroke_count = ndimage.label(ink, np.ones((3, 3)))
    edge_lengths = np.bincount(strokes[ink & _dilate_mask(~ink, 1)], minlength=stroke_count + 1)
    widths_px = 2 * np.bincount(strokes.ravel()) / np.maximum(edge_lengths, 1)
    return ink & (_compute_distance(is_inside) <= 2 * widths_px[strokes])


def _find_arc_regions(ink: Mask, tissue: Mask) -> Iterator[Mask]:
    """Yield the region on the concave side of each curved stroke of `ink` that delimits one."""
    strokes, stroke_count = ndimage.label(_dilate_mask(ink, _STROKE_GAP_PX))
    section = ndimage.binary_fill_holes(_dilate_mask(tissue | ink, 1))
    for label in range(1, stroke_count + 1):
        barrier = strokes == label
        stroke = barrier & ink
        hull_points = cv2.convexHull(cv2.findNonZero(stroke.view(np.uint8)))
        length_px = 2 * cv2.minEnclosingCircle(hull_points)[1]
        hull = cv2.fillConvexPoly(np.zeros(ink.shape, np.uint8), hull_points, 1).view(bool)
        concavity = hull & ~barrier
        # A straight line has no concave side, and handwriting fills most of its hull.
        min_concave_area = max(0.03 * length_px**2, 0.25 * hull.sum())
        if length_px < _MIN_ARC_LENGTH_PX or concavity.sum() < min_concave_area:
            continue
        for domain in (np.ones_like(ink), section):
            piece = _find_cut_piece(domain, barrier, concavity)
            if piece is not None:
                yield _dilate_mask(piece, _STROKE_GAP_PX) & ~ink
                break
        else:
            # A half circle covers 0.39 of the square of its diameter, and a right angle 0.25.
            if hull.sum() > 0.33 * length_px**2 and concavity.sum() > 0.4 * hull.sum():
                yield hull & ~ink


def _find_cut_piece(domain: Mask, barrier: Mask, concavity: Mask) -> Mask | None:
    """Return the piece that `barrier` cuts from `domain` on the side of `concavity`, if any."""
    pieces, piece_count = ndimage.label(domain & ~barrier)
    overlaps = np.bincount(pieces[concavity], minlength=piece_count + 1)
    overlaps[0] = 0
    if not overlaps.any():
        return None
    piece = pieces == overlaps.argmax()
    # A piece that surrounds the stroke's end runs along both of its sides.
    is_one_sided = _compute_contact_fraction(barrier, piece) < 0.55
    is_outlined = _compute_contact_fraction(piece, barrier) >= _MIN_OUTLINE_FRACTION
    holds_concavity = piece[concavity].mean() > 0.4
    return piece if is_one_sided and is_outlined and holds_concavity else None


def _compute_contact_fraction(region: Mask, neighbour: Mask) -> float:
    """Compute the fraction of the pixels around `region` that belong to `neighbour`."""
    region = np.pad(region, 1)
    return float(np.pad(neighbour, 1)[_dilate_mask(region, 1) & ~region].mean())


def _compute_distance(mask: Mask) -> np.ndarray:
    """Compute each pixel's distance to the nearest pixel of `mask`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def _dilate_mask(mask: Mask, radius_px: float) -> Mask:
    return _compute_distance(mask) <= radius_px


def _resize_mask(mask: Mask, size: tuple[int, int]) -> Mask:
    return cv2.resize(mask.view(np.uint8) * 255, size, interpolation=cv2.INTER_AREA) > 100
