"""Keep decoded regions in a temporary file, for a reader that needs them later or reordered."""

import os
import tempfile
import threading
from collections.abc import Collection
from pathlib import Path

import numpy as np

from molpath_platform.slides.levels import Level, PixelArray

MAX_SPOOL_BYTES = 2 << 30

type _RegionKey = tuple[float, int, int, int, int]


class RegionSpool:
    """Store up to `MAX_SPOOL_BYTES` of the regions that are read from one slide. It is thread-safe.

    Args:
        directory: Holds the file, which has no name and so cannot outlive the process.

    Attributes:
        sizes_px: The sides of the regions to store from now on.
    """

    def __init__(self, directory: Path) -> None:
        self.sizes_px: Collection[int] = ()
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._offsets: dict[_RegionKey, int] = {}
        self._byte_count = 0
        self._lock = threading.Lock()

    def close(self) -> None:
        """Delete the file."""
        self._file.close()

    def read_region(self, level: Level, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        """Return `level.read_region(x, y, side_px, size_px)`, from the file if it is there."""
        key = (level.downsample, x, y, side_px, size_px)
        if key in self._offsets:
            region = np.empty((size_px, size_px, 3), np.uint8)
            os.preadv(self._file.fileno(), [region.data], self._offsets[key])
            return region
        region = level.read_region(x, y, side_px, size_px)
        if size_px in self.sizes_px:
            self._store_region(key, np.ascontiguousarray(region))
        return region

    def _store_region(self, key: _RegionKey, region: PixelArray) -> None:
        with self._lock:
            offset = self._byte_count
            self._byte_count += region.nbytes
        is_within_limit = offset + region.nbytes <= MAX_SPOOL_BYTES
        if is_within_limit and os.pwrite(self._file.fileno(), region.data, offset) == region.nbytes:
            self._offsets[key] = offset
