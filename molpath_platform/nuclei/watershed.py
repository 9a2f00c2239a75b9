"""Watershed transform that separates touching nuclei in a depth map."""

import numba
import numpy as np
from numpy.typing import NDArray


@numba.njit(cache=True, nogil=True)
def compute_watershed(
    levels: NDArray[np.uint8], min_prominence: float, min_peak: float, min_area_px: float
) -> NDArray[np.int32]:
    """Label the basins of a depth map, visiting pixels in descending order of level.

    Args:
        levels: Quantised depth map of shape (height, width). Level 0 is background.
        min_prominence: Two adjacent basins are merged unless both peaks are at least this many
            levels above the saddle between them.
        min_peak: Basins whose peak level is lower are discarded.
        min_area_px: Basins with fewer pixels are discarded.

    Returns:
        A label image of the shape of `levels`, with labels assigned in row-major order.
    """
    height, width = levels.shape
    flat_levels = levels.ravel()
    pixel_order = _argsort_foreground_descending(flat_levels)
    basins = np.zeros(len(flat_levels), np.int32)
    parents, peaks, areas = np.zeros((3, len(pixel_order) + 1), np.int32)
    basin_count = 0
    for index in pixel_order:
        level = flat_levels[index]
        x = index % width
        neighbours = (
            index - 1 if x else index,
            index + 1 if x < width - 1 else index,
            index - width if index >= width else index,
            index + width if index < len(flat_levels) - width else index,
        )
        basin = 0
        max_neighbour_level = 0
        for neighbour in neighbours:
            if basins[neighbour] and flat_levels[neighbour] > max_neighbour_level:
                basin = basins[neighbour]
                max_neighbour_level = flat_levels[neighbour]
        if not basin:
            basin_count += 1
            basin = basin_count
            parents[basin] = basin
            peaks[basin] = level
        basin = _find_root(parents, basin)
        for neighbour in neighbours:
            if basins[neighbour] and basins[neighbour] != basin:
                adjacent_basin = _find_root(parents, basins[neighbour])
                # Basin IDs increase as peak levels decrease.
                higher_basin = min(basin, adjacent_basin)
                lower_basin = max(basin, adjacent_basin)
                if higher_basin != lower_basin and peaks[lower_basin] - level < min_prominence:
                    parents[lower_basin] = higher_basin
                    areas[higher_basin] += areas[lower_basin]
                    basin = higher_basin
        basins[index] = basin
        areas[basin] += 1

    basin_labels = np.zeros(basin_count + 1, np.int32)
    label_count = 0
    for index in range(len(flat_levels)):
        if basins[index]:
            root = _find_root(parents, basins[index])
            if not basin_labels[root] and peaks[root] >= min_peak and areas[root] >= min_area_px:
                label_count += 1
                basin_labels[root] = label_count
            basins[index] = basin_labels[root]
    return basins.reshape(height, width)


@numba.njit(cache=True)
def _argsort_foreground_descending(levels: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return the indices of the non-zero `levels`, highest level first, by counting sort."""
    offsets = np.zeros(257, np.int64)
    for level in levels:
        if level:
            offsets[256 - level] += 1
    for rank in range(256):
        offsets[rank + 1] += offsets[rank]
    order = np.empty(offsets[256], np.int64)
    for index in range(len(levels)):
        if levels[index]:
            order[offsets[255 - levels[index]]] = index
            offsets[255 - levels[index]] += 1
    return order


@numba.njit(cache=True, inline="always")
def _find_root(parents: NDArray[np.int32], basin: int) -> int:
    """Return the union-find root of `basin`, with path halving."""
    while parents[basin] != basin:
        parents[basin] = parents[parents[basin]]
        basin = parents[basin]
    return basin
