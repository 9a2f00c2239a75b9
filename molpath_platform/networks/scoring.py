"""Score streams of tiles with stored classifiers, while reading and computing overlap."""

import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

import numpy as np

from molpath_platform.devices import get_default_device
from molpath_platform.networks.classifier import SPEC_KEY, Arrays, deserialize_classifier
from molpath_platform.streaming.feeder import get_feeder
from molpath_platform.streaming.network import Network

_MAX_PENDING_BATCH_COUNT = 16

_networks_by_spec_id: dict[int, Network] = {}


def compute_streamed_logits(
    models: Sequence[Arrays], batches: Iterable[np.ndarray]
) -> list[np.ndarray]:
    """Return the (tiles, outputs) logits of each model on the default device.

    Args:
        models: Results of `TileClassifier.to_arrays`, which may have further arrays.
        batches: uint8 (n, size, size, 3) tiles. Each batch is read once for all models.
    """
    feeder = get_feeder(get_default_device())
    networks = [_load_network(arrays) for arrays in models]
    futures_by_batch: list[list[Future[np.ndarray]]] = []
    for tiles in batches:
        buffer = feeder.allocate_buffer(tiles.shape)
        buffer.numpy()[:] = tiles
        futures_by_batch.append([feeder.submit_chunk(network, buffer) for network in networks])
        if len(futures_by_batch) > _MAX_PENDING_BATCH_COUNT:
            for future in futures_by_batch[-_MAX_PENDING_BATCH_COUNT - 1]:
                future.result()
    return [
        np.vstack([future.result() for future in futures])
        for futures in zip(*futures_by_batch, strict=True)
    ]


def _load_network(arrays: Arrays) -> Network:
    """Load a classifier on the default device, and keep it there for as long as `arrays` exist."""
    spec_array = arrays[SPEC_KEY]  # A dict has no weak references.
    key = id(spec_array)
    if key not in _networks_by_spec_id:
        _networks_by_spec_id[key] = deserialize_classifier(arrays).move_to_device().build_network()
        weakref.finalize(spec_array, _networks_by_spec_id.pop, key)
    return _networks_by_spec_id[key]
