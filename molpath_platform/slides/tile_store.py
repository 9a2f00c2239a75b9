"""Store tiles as uncompressed RGB, for training that reads them repeatedly."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from molpath_platform.files import write_atomically
from molpath_platform.slides.levels import PixelArray


@dataclass(frozen=True)
class StoredTiles:
    """Read tiles by index from a file that `store_tiles` wrote.

    Each access opens the file, because memory maps would need one file descriptor per slide.

    Attributes:
        path: The file.
        size_px: The side length of a tile.
    """

    path: Path
    size_px: int

    def __len__(self) -> int:
        return self.path.stat().st_size // self._bytes_per_tile

    def __getitem__(self, index: int) -> PixelArray:
        offset = int(index) * self._bytes_per_tile
        pixels = np.fromfile(self.path, np.uint8, self._bytes_per_tile, offset=offset)
        return pixels.reshape(self.size_px, self.size_px, 3)

    @property
    def _bytes_per_tile(self) -> int:
        return 3 * self.size_px**2


def store_tiles(path: Path, batches: Iterable[PixelArray]) -> None:
    """Write tiles to one file atomically, without a header.

    Args:
        path: The destination file.
        batches: C-contiguous arrays, each (tiles, size_px, size_px, 3).
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for batch in batches:
            file.write(batch.data)
