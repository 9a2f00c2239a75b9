"""Read a slide's nucleus file: raw float32 rows, in the order of NUCLEUS_COLUMNS."""

from pathlib import Path

import numpy as np

from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS

MAX_NUCLEUS_SAMPLE_SIZE = 10_000
"""The maximum number of nuclei per slide that a method receives at once."""


def load_nucleus_file(path: Path) -> np.ndarray:
    """Memory-map the nucleus file at `path`, as (nucleus_count, len(NUCLEUS_COLUMNS))."""
    return np.asarray(np.memmap(path, np.float32, "r")).reshape(-1, len(NUCLEUS_COLUMNS))


def sample_row_indices(row_count: int, sample_size: int) -> np.ndarray:
    """Sample row indices without replacement, with a fixed seed.

    The indices are in random order, so any slice of them is also a random sample.

    Args:
        row_count: Number of rows to sample from.
        sample_size: Maximum number of indices to return.
    """
    return np.random.default_rng(0).choice(row_count, min(row_count, sample_size), replace=False)


def load_nucleus_sample(path: Path, sample_size: int) -> np.ndarray:
    """Load a deterministic random sample of a slide's nuclei.

    Args:
        path: The slide's nucleus file.
        sample_size: Maximum number of rows to return, capped at MAX_NUCLEUS_SAMPLE_SIZE.
    """
    measurements = load_nucleus_file(path)
    return measurements[
        sample_row_indices(len(measurements), min(sample_size, MAX_NUCLEUS_SAMPLE_SIZE))
    ]


def load_nuclei_by_tile(
    path: Path, grid_origin: list[int], extent_px: int
) -> dict[tuple[int, int], np.ndarray]:
    """Load a slide's nuclei, grouped by the tile that contains each centroid.

    Args:
        path: The slide's nucleus file.
        grid_origin: Level-0 (x, y) of the corner of any tile on the grid.
        extent_px: Side length of a tile in level-0 pixels.

    Returns:
        The rows of each non-empty tile, keyed by the level-0 (x, y) of its corner.
    """
    measurements = load_nucleus_file(path)
    grid_xy = ((measurements[:, :2] - grid_origin) // extent_px).astype(np.int64)
    tile_corners = grid_xy * extent_px + grid_origin
    tile_keys = tile_corners[:, 1] << 32 | tile_corners[:, 0]
    return {
        (int(key & 0xFFFFFFFF), int(key >> 32)): measurements[tile_keys == key]
        for key in np.unique(tile_keys)
    }
