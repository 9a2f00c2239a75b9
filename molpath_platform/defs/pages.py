"""The web server of the project's own pages: the viewer and the reports."""

import os
import socket

import uvicorn
from starlette.types import ASGIApp

from molpath_platform.errors import ConfigError
from molpath_platform.paths import HOST

_SHUTDOWN_TIMEOUT_S = 2


def open_listener(port: int, option: str) -> socket.socket:
    """Listen on `port` of the loopback interface, or on any free port if it is 0.

    Raises:
        ConfigError: The port is in use. The message names the command's `option`.
    """
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise ConfigError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Pass another {option}."
        ) from None
    # Connections inherit this. Without it, a response's body can wait 40 ms for its header's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_page_server(app: ASGIApp) -> uvicorn.Server:
    """Create a server of `app`. It logs no requests, since their URLs contain patient ids."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    return uvicorn.Server(config)
