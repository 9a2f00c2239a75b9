"""The messages between a worker and a device server: an object, then an array's raw bytes.

Objects are serialised as `multiprocessing` does. The socket is in a directory that only this user
can enter, and nothing is stored.
"""

import socket
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np

from molpath_platform.streaming.network import NetworkSpec, TensorFunction

_LENGTH_BYTES = 8


class ChunkHeader(NamedTuple):
    """Precede a chunk's uint8 pixels. The reply is an exception, or (shape, dtype) and an array."""

    spec: NetworkSpec
    shape: tuple[int, ...]
    transform: TensorFunction | None
    expected_image_count: int


def send_message(connection: socket.socket, message: object, array: np.ndarray | None) -> None:
    """Send `message` on `connection`, followed by the bytes of `array` if there is one."""
    payload = ForkingPickler.dumps(message)
    connection.sendall(len(payload).to_bytes(_LENGTH_BYTES) + payload)
    if array is not None:
        connection.sendall(np.ascontiguousarray(array).data.cast("B"))


def receive_message(connection: socket.socket) -> Any:
    """Receive an object from `connection`. Raise `EOFError` if the peer has closed it."""
    length = int.from_bytes(receive_array(connection, np.empty(_LENGTH_BYTES, np.uint8)).tobytes())
    return ForkingPickler.loads(receive_array(connection, np.empty(length, np.uint8)).data)


def receive_array(connection: socket.socket, destination: np.ndarray) -> np.ndarray:
    """Fill the C-contiguous array `destination` from `connection`, and return it."""
    remaining = destination.data.cast("B")
    while remaining:
        byte_count = connection.recv_into(remaining, len(remaining), socket.MSG_WAITALL)
        if not byte_count:
            raise EOFError
        remaining = remaining[byte_count:]
    return destination
