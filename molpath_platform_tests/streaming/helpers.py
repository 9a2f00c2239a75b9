"""A device server in a thread of the test process."""

import socket
import tempfile
import threading
from contextlib import contextmanager

from molpath_platform.devices import WorkerResources
from molpath_platform.streaming.server import DeviceServer


@contextmanager
def serve_cpu():
    """Yield the resources of a worker whose networks run on a server, which uses the CPU."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{directory}/server")
        listener.listen()
        threading.Thread(
            target=DeviceServer("cpu").accept_clients, args=[listener], daemon=True
        ).start()
        yield WorkerResources("cpu", 2, listener.getsockname())
        listener.shutdown(socket.SHUT_RDWR)
