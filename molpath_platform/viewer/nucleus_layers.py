"""The layers of a slide's nuclei: a density map, and ellipses at a bounded level of detail."""

import math
from pathlib import Path

import numpy as np

from molpath_platform.errors import DamagedFileError
from molpath_platform.integrity import get_stamp
from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS, get_column_indices
from molpath_platform.nuclei.storage import load_nucleus_file
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.memory_cache import MemoryCache
from molpath_platform.viewer.responses import PackedArrays
from molpath_platform.viewer.selection import find_nucleus_row
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.warehouse.schema import Row

type Box = tuple[float, float, float, float]
"""(left, top, right, bottom) in level-0 pixels. The right and bottom edges are excluded."""

_STORED_COLUMNS = ("x", "y", "major_axis_um", "minor_axis_um", "orientation_degrees")
_ARRAY_NAMES = ("x", "y", "major", "minor", "angle")
_CACHED_SLIDE_COUNT = 2
_ROWS_PER_READ = 100_000
_MAX_CELL_UM = 100
_MAX_CELLS_PER_SIDE = 1024
_MAX_DENSITY_PER_MM2 = 12_000


class NucleusLayers:
    """Build the layers from all nuclei of the segmented tiles, not from their sample in SQL."""

    def __init__(self) -> None:
        self._ellipses = MemoryCache[np.ndarray](_CACHED_SLIDE_COUNT)

    def build_ellipse_layer(
        self, snapshot: Snapshot, study: str | None, slide: Row, box: Box, limit: int
    ) -> PackedArrays:
        """Return at most `limit` nuclei whose centres are in `box`.

        The sample is uniform. Nuclei have a fixed priority, so that it is stable under panning.
        """
        row, ellipses = self._load_ellipses(snapshot, study, slide)
        left, top, right, bottom = box
        x, y = ellipses[:2]
        indices = np.flatnonzero((x >= left) & (x < right) & (y >= top) & (y < bottom))
        header = {
            "count": min(len(indices), limit),
            "box_count": len(indices),
            "total_count": len(x),
            "tile_count": row["n_tiles"],
            "types": [],
        }
        return header, dict(zip(_ARRAY_NAMES, ellipses[:, indices[:limit]], strict=True))

    def build_density_layer(
        self, snapshot: Snapshot, study: str | None, slide: Row
    ) -> PackedArrays:
        """Return the nuclei per mm² on a grid that is aligned with the segmented tiles."""
        row, ellipses = self._load_ellipses(snapshot, study, slide)
        xy = ellipses[:2]
        cell_px = row["extent_px"] / math.ceil(row["extent_px"] * slide["mpp"] / _MAX_CELL_UM)
        cell_px *= math.ceil(
            max(1, float(np.ptp(xy, axis=1).max()) / cell_px / _MAX_CELLS_PER_SIDE)
        )
        corner = np.array(row["corner"], np.float32)[:, None]
        cells = np.floor((xy - corner) / np.float32(cell_px)).astype(np.int32)
        first_cell = cells.min(axis=1, keepdims=True)
        columns, rows = cells - first_cell
        shape = (int(rows.max()) + 1, int(columns.max()) + 1)
        counts = np.bincount(rows * shape[1] + columns, minlength=math.prod(shape)).reshape(shape)
        left, top = (corner + first_cell * cell_px).ravel().tolist()
        header = {
            "left": left,
            "top": top,
            "cell_px": cell_px,
            "tile_count": row["n_tiles"],
            "types": [],
            "max_per_mm2": _MAX_DENSITY_PER_MM2,
        }
        cell_area_mm2 = (cell_px * slide["mpp"] / 1000) ** 2
        return header, {"per_mm2": (counts / cell_area_mm2).astype(np.float32)}

    def _load_ellipses(
        self, snapshot: Snapshot, study: str | None, slide: Row
    ) -> tuple[Row, np.ndarray]:
        row = find_nucleus_row(snapshot, study, slide)
        if row is None:
            raise ViewerError(
                ErrorCode.UNAVAILABLE,
                "The nuclei of this slide have not been measured. Set "
                f"`nuclei: {{cohorts: [{slide['cohort']}]}}`, and run.",
            )
        path = snapshot.project.root / row["file"]
        return row, self._ellipses.get_or_compute(
            (path, slide["mpp"]), lambda: read_ellipses(path, row["n_found"], slide["mpp"])
        )


def read_ellipses(path: Path, nucleus_count: int, slide_mpp: float) -> np.ndarray:
    """Read the ellipse with the moments of each nucleus, in a fixed random order.

    Args:
        path: The slide's nucleus file.
        nucleus_count: The number of rows that it must have.
        slide_mpp: The level-0 resolution in µm/px.

    Returns:
        (5, nuclei): the centre and the semi-axes in level-0 pixels, and the clockwise angle of the
        major axis in radians.

    Raises:
        DamagedFileError: The file is missing or truncated.
    """
    column_indices = get_column_indices(*_STORED_COLUMNS)
    ellipses = np.empty((len(column_indices), nucleus_count), np.float32)
    if get_stamp(path)[:1] != [nucleus_count * len(NUCLEUS_COLUMNS) * ellipses.itemsize]:
        raise DamagedFileError(path)
    for start in range(0, nucleus_count, _ROWS_PER_READ):
        # Memory-map the file again for each block, which releases the pages already read.
        rows = slice(start, start + _ROWS_PER_READ)
        ellipses[:, rows] = load_nucleus_file(path)[rows, column_indices].T
    ellipses[2:4] /= 2 * slide_mpp
    ellipses[4] = -np.radians(ellipses[4])
    return ellipses.take(np.random.default_rng(0).permutation(nucleus_count), axis=1)
