"""Run a network from a per-slide job: in this process, or on its GPU's server."""

import socket
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from molpath_platform.devices import WorkerResources, configure_device, resolve_device
from molpath_platform.errors import MolPathError
from molpath_platform.streaming.messages import (
    ChunkHeader,
    receive_array,
    receive_message,
    send_message,
)
from molpath_platform.streaming.network import Network, NetworkSpec, TensorFunction, map_in_order

_MAX_LOADED_NETWORK_COUNT = 4


class NetworkClient:
    """Apply a network to chunks of images, as a context manager.

    If `resources` names a server, this process never imports torch, and the chunks share batches
    with those of the other workers.

    Args:
        spec: Identifies the network, which is loaded once for each process.
        resources: The worker's device, thread count and server.

    Attributes:
        is_accelerated: Whether the network runs on a GPU, so that the cores are free to read.
        max_pending_count: The number of chunks to submit before waiting for the first.
    """

    def __init__(self, spec: NetworkSpec, resources: WorkerResources) -> None:
        self._spec = spec
        self._address = resources.server_address
        self._resources = resources
        self._device = resolve_device(resources)
        self.is_accelerated = self._device != "cpu"
        self.max_pending_count = min(16, 2 + 2 * resources.thread_count)
        self._executor = ThreadPoolExecutor(self.max_pending_count, "client")
        self._connections: dict[int, socket.socket] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for the submitted chunks, and close the connections."""
        self._executor.shutdown()
        for connection in self._connections.values():
            connection.close()

    def submit_chunk(
        self,
        images: np.ndarray,
        transform: TensorFunction | None = None,
        slide_image_count: int = 0,
    ) -> Future[np.ndarray]:
        """Start to compute the network's output, with one row for each image.

        Args:
            images: As in `DeviceFeeder.submit_chunk`.
            transform: As in `DeviceFeeder.submit_chunk`. It must be picklable.
            slide_image_count: The number of images of this slide, from which the size of the whole
                job is estimated.
        """
        expected_image_count = slide_image_count * self._resources.job_count
        if self._address:
            header = ChunkHeader(self._spec, images.shape, transform, expected_image_count)
            return self._executor.submit(self._call_server, header, images)
        from molpath_platform.streaming.feeder import get_feeder

        feeder = get_feeder(self._device)
        return feeder.submit_chunk(self._network, images, transform, expected_image_count)

    def map_chunks[K](
        self, chunks: Iterable[tuple[K, np.ndarray]]
    ) -> Iterator[tuple[K, np.ndarray]]:
        """Yield (key, output) for each (key, images) of `chunks`, in their order."""
        return map_in_order(self.submit_chunk, chunks, self.max_pending_count)

    @cached_property
    def _network(self) -> Network:
        return _load_network(self._spec, configure_device(self._resources))

    def _call_server(self, header: ChunkHeader, images: np.ndarray) -> np.ndarray:
        assert self._address is not None
        try:
            connection = self._connections.get(threading.get_ident())
            if connection is None:
                connection = socket.socket(socket.AF_UNIX)
                self._connections[threading.get_ident()] = connection
                connection.connect(self._address)
            send_message(connection, header, images)
            reply = receive_message(connection)
            if not isinstance(reply, Exception):
                return receive_array(connection, np.empty(*reply))
        except (EOFError, OSError) as error:
            raise MolPathError(
                f"The process that runs the network on {self._device} exited, perhaps for lack of "
                "memory. Finished slides are kept. Run again."
            ) from error
        raise reply


@lru_cache(maxsize=_MAX_LOADED_NETWORK_COUNT)
def _load_network(spec: NetworkSpec, device: str) -> Network:
    """Load the network of `spec` on `device`, once for each process."""
    return spec.load_network(device)
