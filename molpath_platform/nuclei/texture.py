"""Intensity, gradient, background and Haralick texture features of nuclei."""

import math

import numpy as np

from molpath_platform.nuclei.columns import BACKGROUND_RADIUS_UM, TEXTURE_OFFSET_UM
from molpath_platform.nuclei.kernels import Float64Array, Int32Array, jit_kernel
from molpath_platform.slides.levels import PixelArray

LEVEL_COUNT = 8
_ANGLE_COUNT = 4
_X_LOG2_X_TABLE = np.r_[0, np.arange(1, 4096) * np.log2(np.arange(1, 4096))]


@jit_kernel
def measure_textures(
    grey: PixelArray, labels: Int32Array, boxes: Int32Array, mpp: float
) -> Float64Array:
    """Measure the columns from `intensity_mean` to `information_2_135`.

    Args:
        grey: uint8 greyscale image of the shape of `labels`.
        labels: Label image with a 1 px border of background.
        boxes: Non-empty rows from `find_bounding_boxes`.
        mpp: Pixel size in microns.

    Returns:
        An array of shape (len(boxes), 58).
    """
    features = np.empty((len(boxes), 6 + 13 * _ANGLE_COUNT))
    offset_px = max(1, round(TEXTURE_OFFSET_UM / mpp))
    radius_px = max(1, round(BACKGROUND_RADIUS_UM / mpp))
    for index in range(len(boxes)):
        box = boxes[index]
        out = features[index]
        min_grey, max_grey = _measure_intensity_and_gradient(grey, labels, box, mpp, out)
        _measure_background(grey, labels, box, radius_px, out[4:])
        pair_counts = _count_level_pairs(grey, labels, box, min_grey, max_grey, offset_px)
        for angle_index in range(_ANGLE_COUNT):
            _measure_haralick(pair_counts[angle_index], out[6 + angle_index :: _ANGLE_COUNT])
    return features


@jit_kernel
def _compute_mean_and_std(
    count: float, value_sum: float, square_sum: float, scale: float
) -> tuple[float, float]:
    mean = value_sum / count
    std = math.sqrt(max(square_sum * count - value_sum**2, 0)) / count
    return mean * scale, std * scale


@jit_kernel
def _measure_intensity_and_gradient(
    grey: PixelArray, labels: Int32Array, box: Int32Array, mpp: float, out: Float64Array
) -> tuple[int, int]:
    """Write the mean and standard deviation of intensity, then of gradient, to `out[:4]`.

    Returns:
        The minimum and maximum grey value in the nucleus.
    """
    label, top, bottom, left, right = box
    pixel_count = grey_sum = grey_square_sum = gradient_square_sum = 0
    gradient_sum = 0.0
    min_grey = 255
    max_grey = 0
    for y in range(top, bottom):
        label_row = labels[y, left:right]
        row = grey[y, left - 1 :]
        row_above = grey[y - 1, left:]
        row_below = grey[y + 1, left:]
        for x in range(len(label_row)):
            if label_row[x] == label:
                value = int(np.int64(row[x + 1]))
                pixel_count += 1
                grey_sum += value
                grey_square_sum += value * value
                min_grey = min(min_grey, value)
                max_grey = max(max_grey, value)
                dx = np.int64(row[x + 2]) - row[x]
                dy = np.int64(row_below[x]) - row_above[x]
                gradient_sum += math.sqrt(dx * dx + dy * dy)
                gradient_square_sum += dx * dx + dy * dy
    out[0], out[1] = _compute_mean_and_std(
        float(pixel_count), float(grey_sum), float(grey_square_sum), 1 / 255
    )
    # A central difference spans 2 px, so the scale is 1 / (2 * 255 * mpp).
    out[2], out[3] = _compute_mean_and_std(
        float(pixel_count), gradient_sum, float(gradient_square_sum), 1 / (510 * mpp)
    )
    return min_grey, max_grey


@jit_kernel
def _measure_background(
    grey: PixelArray, labels: Int32Array, box: Int32Array, radius_px: int, out: Float64Array
) -> None:
    """Write the mean and standard deviation of the surrounding background to `out[:2]`.

    The neighbourhood is the nucleus's span in each row, dilated by a disc of `radius_px`.
    """
    label, top, bottom, left, right = box
    height, width = labels.shape
    row_count = bottom - top + 2 * radius_px
    span_starts = np.full(row_count, width)
    span_stops = np.zeros(row_count, np.int64)
    half_chords = np.empty(2 * radius_px + 1, np.int64)
    for i in range(len(half_chords)):
        half_chords[i] = int(math.sqrt(radius_px**2 - (i - radius_px) ** 2))
    for y in range(top, bottom):
        first_x = left
        last_x = right - 1
        while first_x < right and labels[y, first_x] != label:
            first_x += 1
        if first_x == right:
            continue
        while last_x > first_x and labels[y, last_x] != label:
            last_x -= 1
        disc_starts = span_starts[y - top :]
        disc_stops = span_stops[y - top :]
        for i in range(len(half_chords)):
            disc_starts[i] = min(disc_starts[i], first_x - half_chords[i])
            disc_stops[i] = max(disc_stops[i], last_x + half_chords[i] + 1)

    pixel_count = grey_sum = grey_square_sum = 0
    for y in range(max(top - radius_px, 1), min(bottom + radius_px, height - 1)):
        start = max(span_starts[y - top + radius_px], 1)
        stop = min(span_stops[y - top + radius_px], width - 1)
        label_row = labels[y, start:stop]
        row = grey[y, start:stop]
        for x in range(len(label_row)):  # Branch-free, so that it vectorises.
            is_background = label_row[x] == 0
            value = np.int64(row[x]) * is_background
            pixel_count += is_background
            grey_sum += value
            grey_square_sum += value * value
    out[0], out[1] = _compute_mean_and_std(
        float(pixel_count), float(grey_sum), float(grey_square_sum), 1 / 255
    )


@jit_kernel
def _count_level_pairs(
    grey: PixelArray,
    labels: Int32Array,
    box: Int32Array,
    min_grey: int,
    max_grey: int,
    offset_px: int,
) -> Int32Array:
    """Count pairs of quantised levels at `offset_px`, for each angle.

    Returns:
        An array of shape (4, LEVEL_COUNT, LEVEL_COUNT + 1). The last column counts the pairs
        whose second pixel is outside the nucleus.
    """
    label, top, bottom, left, right = box
    row_stride = right - left + offset_px
    levels = np.full((bottom - top + offset_px + 1) * row_stride, LEVEL_COUNT, np.uint8)
    scale = np.float32(LEVEL_COUNT / (max_grey - min_grey + 1))
    for y in range(top, bottom):
        label_row = labels[y, left:right]
        row = grey[y, left:]
        level_row = levels[(y - top) * row_stride :]
        for x in range(len(label_row)):
            level = np.uint8((np.float32(row[x] - min_grey) + np.float32(0.001)) * scale)
            level_row[x] = level if label_row[x] == label else LEVEL_COUNT

    pair_counts = np.zeros((_ANGLE_COUNT, LEVEL_COUNT, LEVEL_COUNT + 1), np.int32)
    neighbours_0 = levels[offset_px:]
    neighbours_45 = levels[offset_px * row_stride - offset_px :]
    neighbours_90 = levels[offset_px * row_stride :]
    neighbours_135 = levels[offset_px * row_stride + offset_px :]
    for index in range((bottom - top) * row_stride):
        level = levels[index]
        if level < LEVEL_COUNT:
            pair_counts[0, level, neighbours_0[index]] += 1
            pair_counts[1, level, neighbours_45[index]] += 1
            pair_counts[2, level, neighbours_90[index]] += 1
            pair_counts[3, level, neighbours_135[index]] += 1
    return pair_counts


@jit_kernel
def _compute_x_log2_x(count: int) -> float:
    return _X_LOG2_X_TABLE[count] if count < len(_X_LOG2_X_TABLE) else count * math.log2(count)


@jit_kernel
def _measure_haralick(pair_counts: Int32Array, out: Float64Array) -> None:
    """Write the 13 HARALICK_FEATURES of the symmetrised `pair_counts` to `out`.

    Entropies are in bits. All features are NaN if there are no pairs.
    """
    # The rows are histograms of i, i + j and |i - j|.
    histograms = np.zeros((3, 2 * LEVEL_COUNT), np.int64)
    total_count = square_sum = 0
    x_log2_x_sum = 0.0
    for i in range(LEVEL_COUNT):
        for j in range(LEVEL_COUNT):
            count = int(pair_counts[i, j] + pair_counts[j, i])
            histograms[0, i] += count
            histograms[1, i + j] += count
            histograms[2, abs(i - j)] += count
            total_count += count
            square_sum += count * count
            x_log2_x_sum += _compute_x_log2_x(count)
    if not total_count:
        out[:] = np.nan
        return

    _, variance, marginal_entropy = _summarise_histogram(histograms[0], total_count)
    sum_average, sum_variance, sum_entropy = _summarise_histogram(histograms[1], total_count)
    difference_mean, difference_variance, difference_entropy = _summarise_histogram(
        histograms[2], total_count
    )
    contrast = difference_variance + difference_mean**2
    inverse_difference_moment = 0.0
    for difference in range(LEVEL_COUNT):
        inverse_difference_moment += histograms[2, difference] / (total_count * (1 + difference**2))
    joint_entropy = math.log2(total_count) - x_log2_x_sum / total_count
    mutual_information = max(2 * marginal_entropy - joint_entropy, 0)
    has_variance = variance > 1e-12
    out[0] = square_sum / total_count**2  # angular_second_moment
    out[1] = contrast
    out[2] = 1 - contrast / (2 * variance) if has_variance else 1  # correlation
    out[3] = variance
    out[4] = inverse_difference_moment
    out[5] = sum_average
    out[6] = sum_variance
    out[7] = sum_entropy
    out[8] = joint_entropy
    out[9] = difference_variance
    out[10] = difference_entropy
    out[11] = -mutual_information / marginal_entropy if has_variance else 0  # information_1
    out[12] = math.sqrt(1 - math.exp(-2 * mutual_information))  # information_2


@jit_kernel
def _summarise_histogram(counts: np.ndarray, total_count: int) -> tuple[float, float, float]:
    """Return the mean, variance and entropy in bits of a histogram over 0, 1, 2, ..."""
    value_sum = square_sum = 0
    x_log2_x_sum = 0.0
    for value in range(len(counts)):
        value_sum += value * counts[value]
        square_sum += value * value * counts[value]
        x_log2_x_sum += _compute_x_log2_x(counts[value])
    mean = value_sum / total_count
    variance = square_sum / total_count - mean**2
    entropy = math.log2(total_count) - x_log2_x_sum / total_count
    return mean, variance, entropy
