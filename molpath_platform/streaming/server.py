"""Run the networks of all workers on one device, so that their chunks share batches."""

import socket
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from molpath_platform.devices import WorkerResources, configure_device
from molpath_platform.errors import MolPathError
from molpath_platform.streaming.feeder import DeviceFeeder
from molpath_platform.streaming.messages import (
    ChunkHeader,
    receive_array,
    receive_message,
    send_message,
)
from molpath_platform.streaming.network import Network, NetworkSpec

_SWITCH_INTERVAL_S = 0.0005
"""The thread that queues kernels would otherwise wait up to 5 ms for the interpreter lock."""


def serve_device(listener: socket.socket, device: str) -> None:
    """Dedicate this process to `device`, and serve the clients of `listener` until it is killed."""
    configure_device(WorkerResources(device))
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    DeviceServer(device).accept_clients(listener)


class DeviceServer:
    """Answer `NetworkClient`s with the networks on the torch device `device`."""

    def __init__(self, device: str) -> None:
        self._feeder = DeviceFeeder(device, is_asynchronous=True)
        self._networks: dict[NetworkSpec, Future[Network]] = {}
        self._loader = ThreadPoolExecutor(1)
        self._loading_lock = threading.Lock()

    def accept_clients(self, listener: socket.socket) -> None:
        """Serve each connection to `listener` in a thread, until `listener` is shut down."""
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                threading.Thread(target=self._serve_client, args=(connection,), daemon=True).start()

    def _serve_client(self, connection: socket.socket) -> None:
        """Answer one chunk at a time, until the client disconnects or is killed."""
        with connection, suppress(EOFError, ConnectionError):
            while True:
                self._answer_chunk(connection, receive_message(connection))

    def _answer_chunk(self, connection: socket.socket, header: ChunkHeader) -> None:
        images = self._feeder.allocate_buffer(header.shape)
        receive_array(connection, images.numpy())
        try:
            output = self._feeder.submit_chunk(
                self._get_network(header.spec),
                images,
                header.transform,
                header.expected_image_count,
            ).result()
        except MolPathError as error:
            send_message(connection, error, None)
        except Exception as error:  # Its own class would make the client import torch.
            send_message(connection, RuntimeError(f"{type(error).__name__}: {error}"), None)
        else:
            send_message(connection, (output.shape, output.dtype), output)

    def _get_network(self, spec: NetworkSpec) -> Network:
        """Load a network in the first call. If that fails, every call raises its exception."""
        with self._loading_lock:
            if spec not in self._networks:
                self._networks[spec] = self._loader.submit(
                    spec.load_network, str(self._feeder.device)
                )
        return self._networks[spec].result()
