"""Radius and radial intensity features, from each nucleus's distance transform."""

import math

import numpy as np

from molpath_platform.nuclei.kernels import Float64Array, Int32Array, jit_kernel
from molpath_platform.slides.levels import PixelArray

_RING_COUNT = 4
_WEDGE_COUNT = 8


@jit_kernel
def measure_radial_features(
    grey: PixelArray, labels: Int32Array, boxes: Int32Array, mpp: float
) -> Float64Array:
    """Measure the columns from `max_radius_um` to `wedge_cv_ring4`.

    Args:
        grey: uint8 greyscale image of the shape of `labels`.
        labels: Label image with a 1 px border of background.
        boxes: Non-empty rows from `find_bounding_boxes`.
        mpp: Pixel size in microns.

    Returns:
        An array of shape (len(boxes), 15).
    """
    features = np.empty((len(boxes), 3 + 3 * _RING_COUNT))
    for index in range(len(boxes)):
        label, top, bottom, left, right = boxes[index]
        label_window = labels[top - 1 : bottom + 1, left - 1 : right + 1]
        grey_window = grey[top - 1 : bottom + 1, left - 1 : right + 1]
        squared_depths = _compute_squared_depths(label_window, label)
        centre_x, centre_y = _measure_radii(squared_depths, mpp, features[index])
        _measure_rings(grey_window, squared_depths, centre_x, centre_y, features[index, 3:])
    return features


@jit_kernel
def _compute_squared_depths(window: Int32Array, label: int) -> Int32Array:
    """Compute the exact squared Euclidean distance transform: by column, then by row."""
    height, width = window.shape
    column_depths = np.zeros((height, width), np.int32)
    for y in range(1, height):
        row = column_depths[y]
        row_above = column_depths[y - 1]
        label_row = window[y]
        for x in range(width):
            row[x] = (row_above[x] + 1) * (label_row[x] == label)
    for y in range(height - 2, 0, -1):
        row = column_depths[y]
        row_below = column_depths[y + 1]
        for x in range(width):
            row[x] = min(row[x], row_below[x] + 1)

    column_squares = column_depths.ravel()
    max_depth = 0
    for i in range(len(column_squares)):
        max_depth = max(max_depth, column_squares[i])
        column_squares[i] *= column_squares[i]
    # A shift that wraps onto another row crosses the background border, so it is never the minimum.
    minima = column_squares.copy()
    for shift in range(1, min(max_depth, width // 2 + 1)):
        squared_shift = np.int32(shift * shift)
        shifted_minima = minima[shift:]
        shifted_squares = column_squares[shift:]
        for i in range(len(shifted_minima)):
            minima[i] = min(minima[i], np.int32(shifted_squares[i] + squared_shift))
        for i in range(len(shifted_minima)):
            shifted_minima[i] = min(shifted_minima[i], np.int32(column_squares[i] + squared_shift))
    return minima.reshape(height, width)


@jit_kernel
def _measure_radii(squared_depths: Int32Array, mpp: float, out: Float64Array) -> tuple[int, int]:
    """Write the maximum, mean and median depth to `out[:3]`, in microns.

    Returns:
        The centre (x, y): the pixel of maximum depth that is nearest the middle of the window.
    """
    height, width = squared_depths.shape
    max_square = squared_depths.max()
    histogram = np.zeros(max_square + 1, np.int64)
    centre_x = centre_y = 0
    min_squared_offset = 1 << 62
    for y in range(height):
        for x in range(width):
            histogram[squared_depths[y, x]] += 1
            if squared_depths[y, x] == max_square:
                squared_offset = (2 * x + 1 - width) ** 2 + (2 * y + 1 - height) ** 2
                if squared_offset < min_squared_offset:
                    centre_x = x
                    centre_y = y
                    min_squared_offset = squared_offset

    area_px = squared_depths.size - histogram[0]
    cumulative_count = 0
    depth_sum = median_depth = 0.0
    for square in range(1, max_square + 1):
        for median_rank in ((area_px - 1) // 2, area_px // 2):
            if cumulative_count <= median_rank < cumulative_count + histogram[square]:
                median_depth += math.sqrt(square) / 2
        cumulative_count += histogram[square]
        depth_sum += histogram[square] * math.sqrt(square)
    out[0] = math.sqrt(max_square) * mpp
    out[1] = depth_sum / area_px * mpp
    out[2] = median_depth * mpp
    return centre_x, centre_y


@jit_kernel
def _measure_rings(
    grey: PixelArray, squared_depths: Int32Array, centre_x: int, centre_y: int, out: Float64Array
) -> None:
    """Write the three RADIAL_FEATURES of each ring to `out[:12]`.

    A pixel at distance r from the centre is binned by r / (r + depth), into four equal intervals.
    """
    intensity_sums = np.zeros(_RING_COUNT * _WEDGE_COUNT, np.int64)
    pixel_counts = np.zeros(_RING_COUNT * _WEDGE_COUNT, np.int64)
    for y in range(1, squared_depths.shape[0] - 1):
        for x in range(1, squared_depths.shape[1] - 1):
            squared_depth = squared_depths[y, x]
            if squared_depth:
                dx = x - centre_x
                dy = y - centre_y
                squared_radius = dx * dx + dy * dy
                ring = (
                    int(9 * squared_radius > squared_depth)
                    + int(squared_radius > squared_depth)
                    + int(squared_radius > 9 * squared_depth)
                )
                wedge = 4 * int(abs(dy) > abs(dx)) + 2 * int(dx > 0) + int(dy > 0)
                sector = _WEDGE_COUNT * ring + wedge
                intensity_sums[sector] += grey[y, x]
                pixel_counts[sector] += 1

    total_intensity = intensity_sums.sum()
    area_px = pixel_counts.sum()
    for ring in range(_RING_COUNT):
        ring_intensity = ring_area_px = 0.0
        wedge_count = mean_sum = mean_square_sum = 0.0
        for sector in range(_WEDGE_COUNT * ring, _WEDGE_COUNT * (ring + 1)):
            if pixel_counts[sector]:
                wedge_mean = intensity_sums[sector] / pixel_counts[sector]
                ring_intensity += intensity_sums[sector]
                ring_area_px += pixel_counts[sector]
                wedge_count += 1
                mean_sum += wedge_mean
                mean_square_sum += wedge_mean**2
        scaled_variance = max(mean_square_sum * wedge_count - mean_sum**2, 0)
        out[ring] = ring_intensity / total_intensity
        out[_RING_COUNT + ring] = out[ring] * area_px / ring_area_px
        out[2 * _RING_COUNT + ring] = math.sqrt(scaled_variance) / mean_sum
