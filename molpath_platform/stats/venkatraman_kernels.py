"""Compiled loops for the statistics of Venkatraman's tests, in linear time a permutation."""

import numba
import numpy as np
from numpy.typing import NDArray

from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray


@numba.njit(cache=True, nogil=True)
def compute_paired_statistics(
    is_case: BoolArray, orders: IndexArray, flags: NDArray[np.uint8]
) -> FloatArray:
    """Sum the absolute differences between two markers' error counts, for each permutation.

    Args:
        is_case: (samples,) true for a case.
        orders: (2, samples) the samples by ascending score of each marker.
        flags: (permutations, samples) Bit 0 swaps a sample's two ranks. That can give a marker
            two samples of one rank, and bit 1 of the column with that index orders them.
    """
    sample_count = len(is_case)
    statistics = np.empty(len(flags))
    # Each row of labels is one marker's, by ascending permuted rank.
    labels = np.zeros((2, sample_count + 1), np.int8)
    for index, row_flags in enumerate(flags):
        count_a = np.int64(0)
        count_b = np.int64(0)
        for rank in range(sample_count):
            for position in range(2):
                marker = position ^ (np.int64(row_flags[rank]) >> 1)
                sample = orders[marker, rank]
                goes_to_b = marker ^ (np.int64(row_flags[sample]) & 1)
                # Both are written, and one is kept, since a branch here cannot be predicted.
                labels[0, count_a] = is_case[sample]
                labels[1, count_b] = is_case[sample]
                count_a += 1 - goes_to_b
                count_b += goes_to_b
        difference = 0
        total = 0
        for rank in range(sample_count):
            difference += labels[0, rank] - labels[1, rank]
            total += abs(difference)
        statistics[index] = 2 * total
    return statistics


@numba.njit(cache=True, nogil=True)
def divide_samples(
    pooled_cases: BoolArray,
    case_count_a: int,
    control_count_a: int,
    random_bits: NDArray[np.uint32],
) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    """Divide the cases and the controls at random between two samples, keeping their order.

    Args:
        pooled_cases: (samples,) true for a case.
        case_count_a: The number of cases that the first sample draws.
        control_count_a: The number of controls that it draws.
        random_bits: (samples, permutations) uniform random integers.

    Returns:
        The labels of each sample, (its size, permutations).
    """
    sample_count, permutation_count = random_bits.shape
    count_a = case_count_a + control_count_a
    labels = np.zeros((sample_count, permutation_count), np.int8)
    needed_counts = np.empty((2, permutation_count), np.int64)
    needed_counts[0] = control_count_a
    needed_counts[1] = case_count_a
    available_counts = np.array([(~pooled_cases).sum(), pooled_cases.sum()])
    # Selection sampling: a sample is drawn with the probability (still needed) / (still available).
    for rank in range(sample_count):
        label = np.int64(pooled_cases[rank])
        available_count = available_counts[label]
        available_counts[label] -= 1
        needed = needed_counts[label]
        for index in range(permutation_count):
            is_drawn = np.int64(random_bits[rank, index]) * available_count >> 32 < needed[index]
            if label:
                drawn_count = count_a - needed[index] - needed_counts[0, index]
                row = drawn_count if is_drawn else count_a + rank - drawn_count
                labels[np.uint64(row), index] = 1
            needed[index] -= is_drawn
    return labels[:count_a], labels[count_a:]


@numba.njit(cache=True, nogil=True)
def integrate_error_differences(
    labels_a: NDArray[np.int8], labels_b: NDArray[np.int8], prevalence: float
) -> FloatArray:
    """Return the area between the error curves of two samples, for each permutation.

    A curve is the error rate against the quantile of the threshold. It rises by a case's weight
    over that case, and falls by a control's weight over a control.

    Args:
        labels_a: (samples, permutations) 1 for a case and 0 for a control, by ascending score.
            Each column has the same number of cases.
        labels_b: The same for the second sample.
        prevalence: The total weight of a sample's cases.
    """
    weights_a = _compute_weights(labels_a[:, 0], prevalence)
    weights_b = _compute_weights(labels_b[:, 0], prevalence)
    permutation_count = labels_a.shape[1]
    # The two curves' points are merged by quantile. A row is the next point of a curve.
    rows_a = np.zeros(permutation_count, np.int64)
    starts = np.zeros((2, permutation_count))
    differences = np.zeros(permutation_count)
    areas = np.zeros(permutation_count)
    # The last points of the curves coincide. The inner loop has no dependencies or branches.
    for step in range(len(labels_a) + len(labels_b) - 1):
        for index in range(permutation_count):
            row_a = rows_a[index]
            label_a = labels_a[np.uint64(row_a), index]
            label_b = labels_b[np.uint64(step - row_a), index]
            start_a = starts[0, index]
            start_b = starts[1, index]
            end_a = start_a + weights_a[np.uint8(label_a)]
            end_b = start_b + weights_b[np.uint8(label_b)]
            width = min(end_a, end_b) - max(start_a, start_b)
            previous_difference = differences[index]
            differences[index] += 2 * (label_a - label_b) * width
            # As in pROC, the area starts where both curves have a point.
            has_started = (row_a > 0) & (row_a < step)
            heights = abs(previous_difference) + abs(differences[index])
            areas[index] += has_started * heights * width / 2
            is_a_next = np.int64(end_a <= end_b)
            starts[np.uint64(1 - is_a_next), index] = min(end_a, end_b)
            rows_a[index] += is_a_next
    return areas


@numba.njit(cache=True, nogil=True)
def _compute_weights(labels: NDArray[np.int8], prevalence: float) -> FloatArray:
    """Return the weight of a control and that of a case."""
    case_count = labels.sum()
    return np.array([(1 - prevalence) / (len(labels) - case_count), prevalence / case_count])
