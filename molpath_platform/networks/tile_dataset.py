"""Read batches of labelled tiles from arrays and from the tile store."""

import os
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from molpath_platform.files import read_exactly
from molpath_platform.slides.tile_store import StoredTiles

type BatchReader = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps tile indices to their uint8 pixels and labels. It is thread-safe."""

_SPARE_DESCRIPTOR_COUNT = 512


class TileDataset:
    """Index labelled tiles that are spread over several arrays or files.

    Args:
        stores: Tiles of one size, each uint8 (n, size, size, 3).
        labels: The class index of each tile, in the order of `stores`.
    """

    def __init__(self, stores: Sequence[np.ndarray | StoredTiles], labels: np.ndarray) -> None:
        self.labels = labels
        self._stores = stores
        self._offsets = np.cumsum([0, *map(len, stores)])

    @contextmanager
    def open_reader(self) -> Iterator[BatchReader]:
        """Open the files, as far as the process's limit allows, and yield a reader of batches."""
        paths = {
            index: store.path
            for index, store in enumerate(self._stores)
            if isinstance(store, StoredTiles)
        }
        tile_shape = next(store[0].shape for store in self._stores if len(store))
        descriptors: dict[int, int] = {}

        def read_batch(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            store_indices = self._offsets.searchsorted(indices, "right") - 1
            rows = indices - self._offsets[store_indices]
            tiles = np.empty((len(indices), *tile_shape), np.uint8)
            for tile, store_index, row in zip(
                tiles, store_indices.tolist(), rows.tolist(), strict=True
            ):
                if store_index in descriptors:
                    read_exactly(descriptors[store_index], tile.data, row * tile.nbytes)
                else:
                    tile[:] = self._stores[store_index][row]
            return tiles, self.labels[indices]

        with ExitStack() as stack:
            for index in list(paths)[: _raise_descriptor_limit(len(paths))]:
                descriptors[index] = os.open(paths[index], os.O_RDONLY)
                stack.callback(os.close, descriptors[index])
            yield read_batch


def _raise_descriptor_limit(file_count: int) -> int:
    """Raise the soft limit of open files to fit `file_count`, and return how many do fit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = min(file_count + _SPARE_DESCRIPTOR_COUNT, hard_limit)
    if soft_limit < required_limit:
        with suppress(ValueError):  # The true maximum of macOS is below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))
            soft_limit = required_limit
    return max(0, soft_limit - _SPARE_DESCRIPTOR_COUNT)
