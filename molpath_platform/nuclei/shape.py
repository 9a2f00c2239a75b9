"""Shape features of nuclei: moments, perimeter, convex hull and contour curvature."""

import math

import numpy as np

from molpath_platform.nuclei.columns import CONTOUR_SIGMA_UM
from molpath_platform.nuclei.kernels import Float64Array, Int32Array, jit_kernel

_CONTOUR_SPACING_PX = 0.85
"""The mean distance between consecutive contour points."""


@jit_kernel
def find_bounding_boxes(labels: Int32Array, max_label: int) -> Int32Array:
    """Find the bounding box of each label.

    Args:
        labels: Label image with a 1 px border of background.
        max_label: The largest label in `labels`.

    Returns:
        One row (label, top, bottom, left, right) per label from 0 to `max_label`. `bottom` and
        `right` are exclusive. The rows of the background and of absent labels are zero.
    """
    boxes = np.zeros((max_label + 1, 5), np.int32)
    for y in range(labels.shape[0]):
        row = labels[y]
        for x in range(1, len(row)):
            if row[x] != row[x - 1]:
                if row[x - 1]:
                    boxes[row[x - 1], 4] = max(boxes[row[x - 1], 4], x)
                if row[x]:
                    box = boxes[row[x]]
                    if not box[0]:
                        box[0] = row[x]
                        box[1] = y
                        box[3] = x
                    box[2] = y + 1
                    box[3] = min(box[3], x)
    return boxes


@jit_kernel
def measure_shapes(labels: Int32Array, boxes: Int32Array, mpp: float) -> Float64Array:
    """Measure the columns from `x` to `curvature_max_per_um`.

    Args:
        labels: Label image with a 1 px border of background. Centroids exclude the border.
        boxes: Non-empty rows from `find_bounding_boxes`.
        mpp: Pixel size in microns.

    Returns:
        An array of shape (len(boxes), 19).
    """
    features = np.empty((len(boxes), 19))
    smoothing_weights = _build_gaussian_weights(mpp)
    for index in range(len(boxes)):
        label, top, bottom, left, right = boxes[index]
        window = labels[top - 1 : bottom + 1, left - 1 : right + 1]
        out = features[index]
        area_px, edge_count = _measure_moments_and_perimeter(window, label, mpp, out)
        # Subtract the window's and the image's borders, and add 0.5 for the pixel centre.
        out[0] = out[0] + left - 1.5  # x
        out[1] = out[1] + top - 1.5  # y
        out[9] = area_px / ((bottom - top) * (right - left))  # extent
        _measure_convex_hull(window, label, area_px, mpp, out[13:])
        _measure_curvature(window, label, edge_count, smoothing_weights, mpp, out[16:])
    return features


@jit_kernel
def _build_gaussian_weights(mpp: float) -> Float64Array:
    """Return normalised weights over contour points, truncated at 3 * CONTOUR_SIGMA_UM."""
    radius = math.ceil(3 * CONTOUR_SIGMA_UM / mpp / _CONTOUR_SPACING_PX)
    weights = np.empty(2 * radius + 1)
    for i in range(len(weights)):
        distance_um = (i - radius) * _CONTOUR_SPACING_PX * mpp
        weights[i] = math.exp(-0.5 * (distance_um / CONTOUR_SIGMA_UM) ** 2)
    weights /= weights.sum()
    return weights


@jit_kernel
def _measure_moments_and_perimeter(
    window: Int32Array, label: int, mpp: float, out: Float64Array
) -> tuple[int, int]:
    """Write the columns from `x` to `euler_number`, except `extent`, to `out[:13]`.

    Returns:
        The area in pixels, and the number of pixel edges on the boundary.
    """
    area_px = sum_x = sum_y = sum_xx = sum_yy = sum_xy = 0
    axial_crossings = diagonal_crossings = quad_sum = 0
    for y in range(1, window.shape[0]):
        row_above = window[y - 1]
        row = window[y]
        # Each iteration reads the 2 × 2 quad whose lower right pixel is (x, y).
        upper_left = lower_left = 0
        for x in range(1, window.shape[1]):
            upper_right = int(row_above[x] == label)
            lower_right = int(row[x] == label)
            area_px += lower_right
            sum_x += lower_right * x
            sum_y += lower_right * y
            sum_xx += lower_right * x * x
            sum_yy += lower_right * y * y
            sum_xy += lower_right * x * y
            axial_crossings += (lower_left ^ lower_right) + (upper_right ^ lower_right)
            diagonal_crossings += (upper_left ^ lower_right) + (upper_right ^ lower_left)
            # Gray's bit-quad counts sum to four times the Euler number.
            filled_count = upper_left + upper_right + lower_left + lower_right
            is_diagonal = (filled_count == 2) & (upper_left == lower_right)
            quad_sum += (filled_count == 1) - (filled_count == 3) - 2 * is_diagonal
            upper_left = upper_right
            lower_left = lower_right

    mean_x = sum_x / area_px
    mean_y = sum_y / area_px
    variance_x = sum_xx / area_px - mean_x * mean_x
    variance_y = sum_yy / area_px - mean_y * mean_y
    covariance = sum_xy / area_px - mean_x * mean_y
    trace = variance_x + variance_y
    eigenvalue_gap = math.hypot(variance_x - variance_y, 2 * covariance)
    major_px = 4 * math.sqrt(max(trace + eigenvalue_gap, 0) / 2)
    minor_px = 4 * math.sqrt(max(trace - eigenvalue_gap, 0) / 2)
    perimeter_px = math.pi / 8 * (axial_crossings + diagonal_crossings / math.sqrt(2))
    out[0] = mean_x
    out[1] = mean_y
    out[2] = area_px * mpp**2
    out[3] = major_px * mpp
    out[4] = minor_px * mpp
    out[5] = max(major_px, 1) / max(minor_px, 1)  # aspect_ratio
    out[6] = math.sqrt(1 - (minor_px / major_px) ** 2) if major_px else 0  # eccentricity
    out[7] = math.degrees(math.atan2(-2 * covariance, variance_x - variance_y)) / 2  # orientation
    out[8] = 2 * math.pi * trace / area_px  # compactness
    out[10] = perimeter_px * mpp
    out[11] = 4 * math.pi * area_px / perimeter_px**2  # form_factor
    out[12] = quad_sum / 4  # euler_number
    return area_px, axial_crossings


@jit_kernel
def _measure_convex_hull(
    window: Int32Array, label: int, area_px: int, mpp: float, out: Float64Array
) -> None:
    """Write the solidity and the maximum and minimum Feret diameters to `out[:3]`.

    The hull encloses the midpoints of the pixel edges. Its vertices are in half pixels, and are
    built as a left and a right monotone chain.
    """
    height, width = window.shape
    xs = np.empty(4 * height)
    ys = np.empty(4 * height)
    vertex_count = hull_area_px = 0
    for side in (-1, 1):  # Down the left side, then up the right side.
        chain_start = vertex_count
        for step in range(1, height - 1):
            y = step if side < 0 else height - 1 - step
            x = 1 if side < 0 else width - 2
            while 0 < x < width - 1 and window[y, x] != label:
                x -= side
            if window[y, x] != label:
                continue
            for offset in range(-1, 2):  # The midpoints of the pixel's three outer edges.
                point_x = 2 * x + side * (offset == 0)
                point_y = 2 * y - side * offset
                while vertex_count - chain_start > 1:
                    last = vertex_count - 1
                    edge_dx = xs[last] - xs[last - 1]
                    edge_dy = ys[last] - ys[last - 1]
                    if edge_dx * (point_y - ys[last - 1]) < edge_dy * (point_x - xs[last - 1]):
                        break
                    vertex_count -= 1
                xs[vertex_count] = point_x
                ys[vertex_count] = point_y
                vertex_count += 1
        # Count the pixel centres inside the hull, as the difference of the two chains in each row.
        for i in range(chain_start, vertex_count - 1):
            min_y = int(min(ys[i], ys[i + 1]))
            max_y = int(max(ys[i], ys[i + 1]))
            for row_y in range(min_y + min_y % 2, max_y, 2):
                edge_x = (xs[i] + (xs[i + 1] - xs[i]) * (row_y - ys[i]) / (ys[i + 1] - ys[i])) / 2
                hull_area_px += math.floor(side * edge_x + 1e-9) + (side > 0)
    max_diameter, min_diameter = _compute_feret_diameters(xs, ys, vertex_count)
    out[0] = area_px / hull_area_px
    out[1] = max_diameter * mpp / 2
    out[2] = min_diameter * mpp / 2


@jit_kernel
def _compute_feret_diameters(
    xs: Float64Array, ys: Float64Array, vertex_count: int
) -> tuple[float, float]:
    """Return the maximum and minimum caliper width of a convex polygon."""
    max_squared_diameter = 0.0
    min_diameter = np.inf
    for i in range(vertex_count):
        previous = i - 1 if i else vertex_count - 1
        dx = xs[i] - xs[previous]
        dy = ys[i] - ys[previous]
        max_cross_product = 0.0
        for j in range(vertex_count):
            offset_x = xs[j] - xs[i]
            offset_y = ys[j] - ys[i]
            max_squared_diameter = max(max_squared_diameter, offset_x**2 + offset_y**2)
            max_cross_product = max(max_cross_product, abs(offset_x * dy - offset_y * dx))
        if dx or dy:
            min_diameter = min(min_diameter, max_cross_product / math.sqrt(dx * dx + dy * dy))
    return math.sqrt(max_squared_diameter), min_diameter


@jit_kernel
def _trace_contour(window: Int32Array, label: int, xs: Float64Array, ys: Float64Array) -> int:
    """Write the outer contour's edge midpoints to `xs` and `ys`, clockwise. Return their count."""
    x = 1
    y = 1
    while window[1, x] != label:
        x += 1
    start_x = x
    dx = 1
    dy = 0
    point_count = 0
    while not point_count or x != start_x or y != 1 or dx != 1:
        xs[point_count] = x + dy / 2
        ys[point_count] = y - dx / 2
        point_count += 1
        if window[y + dy - dx, x + dx + dy] == label:  # Turn left.
            x += dx + dy
            y += dy - dx
            dx, dy = dy, -dx
        elif window[y + dy, x + dx] == label:  # Continue straight.
            x += dx
            y += dy
        else:  # Turn right.
            dx, dy = -dy, dx
    return point_count


@jit_kernel
def _measure_curvature(
    window: Int32Array,
    label: int,
    max_point_count: int,
    smoothing_weights: Float64Array,
    mpp: float,
    out: Float64Array,
) -> None:
    """Write the mean square, standard deviation and maximum magnitude of curvature to `out[:3]`.

    They are NaN unless the contour is longer than half of `smoothing_weights`.
    """
    weight_count = len(smoothing_weights)
    xs, ys, smooth_xs, smooth_ys = np.zeros((4, max_point_count + weight_count + 2))
    point_count = _trace_contour(window, label, xs, ys)
    if 2 * point_count <= weight_count:
        out[:3] = np.nan
        return
    for i in range(weight_count + 2):  # Extend the closed contour periodically.
        xs[point_count + i] = xs[i]
        ys[point_count + i] = ys[i]
    for offset in range(weight_count):
        weight = smoothing_weights[offset] * mpp
        shifted_xs = xs[offset:]
        shifted_ys = ys[offset:]
        for i in range(point_count + 2):
            smooth_xs[i] += weight * shifted_xs[i]
            smooth_ys[i] += weight * shifted_ys[i]

    length_um = curvature_sum = square_sum = max_curvature = 0.0
    for i in range(point_count):
        dx = (smooth_xs[i + 2] - smooth_xs[i]) / 2
        dy = (smooth_ys[i + 2] - smooth_ys[i]) / 2
        ddx = smooth_xs[i + 2] - 2 * smooth_xs[i + 1] + smooth_xs[i]
        ddy = smooth_ys[i + 2] - 2 * smooth_ys[i + 1] + smooth_ys[i]
        step_um = math.sqrt(dx * dx + dy * dy)
        curvature = (dx * ddy - dy * ddx) / (step_um * step_um * step_um)
        length_um += step_um
        curvature_sum += curvature * step_um
        square_sum += curvature * curvature * step_um
        max_curvature = max(max_curvature, abs(curvature))
    out[0] = square_sum / length_um
    out[1] = math.sqrt(max(square_sum / length_um - (curvature_sum / length_um) ** 2, 0))
    out[2] = max_curvature
