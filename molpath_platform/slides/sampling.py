"""Sample tiles evenly, and compute the overlap between tile grids."""

import numpy as np
from numpy.typing import NDArray

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def compute_sampling_order(cells: NDArray[np.int64], seed: int) -> NDArray[np.intp]:
    """Order grid cells so that every prefix is a spatially even sample.

    The order follows a golden-ratio sequence along a Hilbert curve through the cells.

    Args:
        cells: The non-negative (column, row) of each cell, (cells, 2).
        seed: The random seed of the sequence's offset.

    Returns:
        A permutation of the indices of `cells`.
    """
    curve_order = np.argsort(_compute_hilbert_distance(cells), kind="stable")
    offset = np.random.default_rng(seed).random()
    sequence = (offset + np.arange(len(cells)) * _INVERSE_GOLDEN_RATIO) % 1
    return curve_order[np.argsort(sequence)]


def _compute_hilbert_distance(cells: NDArray[np.int64]) -> NDArray[np.int64]:
    x, y = cells.T
    distance = np.zeros(len(cells), np.int64)
    bit_count = int(cells.max(initial=0)).bit_length()
    for bit in reversed(range(bit_count)):
        x_bit = (x >> bit) & 1
        y_bit = (y >> bit) & 1
        distance = (distance << 2) | ((3 * x_bit) ^ y_bit)
        # Reflect and transpose the remaining bits into the quadrant's orientation.
        low_bits_mask = (1 << bit) - 1
        reflection = (x_bit & ~y_bit) * low_bits_mask
        reflected_x = (x & low_bits_mask) ^ reflection
        reflected_y = (y & low_bits_mask) ^ reflection
        x = np.where(y_bit, reflected_x, reflected_y)
        y = np.where(y_bit, reflected_y, reflected_x)
    return distance


def is_in_tiles(points: np.ndarray, tiles: NDArray[np.int64], extent_px: int) -> NDArray[np.bool_]:
    """Return whether each point is inside one of the tiles.

    Args:
        points: Level-0 (x, y) coordinates, (..., 2).
        tiles: The top-left corners of tiles on one regular grid, (tiles, 2).
        extent_px: The tiles' side length in level-0 pixels.
    """
    origin = tiles[0] % extent_px if len(tiles) else 0

    def compute_cell_keys(xy: np.ndarray) -> NDArray[np.int64]:
        cells = ((xy - origin) // extent_px).astype(np.int64)
        return (cells[..., 0] << 32) + cells[..., 1]

    return np.isin(compute_cell_keys(points), compute_cell_keys(tiles))


def compute_overlap_fraction(
    xy: NDArray[np.int64], extent_px: int, other_xy: NDArray[np.int64], other_extent_px: int
) -> NDArray[np.float64]:
    """Estimate the fraction of each tile that another grid's tiles cover, from 4 by 4 points.

    Args:
        xy: The tiles' top-left corners in level-0 pixels, (tiles, 2).
        extent_px: The tiles' side length in level-0 pixels.
        other_xy: The top-left corners of the covering tiles, on one regular grid.
        other_extent_px: The side length of the covering tiles in level-0 pixels.
    """
    offsets = ((np.arange(4) + 0.5) / 4 * extent_px).astype(int)
    points = xy[:, None] + [(dx, dy) for dy in offsets for dx in offsets]
    return is_in_tiles(points, other_xy, other_extent_px).mean(axis=1)
