"""Start Dagster's web server and daemon, and a server for the pages that it links to."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from molpath_platform.assets.project import load_project
from molpath_platform.assets.warehouse.publish import publish_empty_warehouse
from molpath_platform.defs.home import prepare_dagster_home
from molpath_platform.defs.pages import create_page_server, open_listener
from molpath_platform.engine.locks import try_lock_project
from molpath_platform.errors import ConfigError
from molpath_platform.paths import (
    HOST,
    PROJECT_VARIABLE,
    REPORTS_NAME,
    REPORTS_URL_VARIABLE,
)

_REPORTS_PORT_OFFSET = 100
_MAX_PORT = 65535
# Dagster shuts down cleanly when it reads SHUTDOWN from a pipe. This script writes that once its
# standard input closes, which happens even if the parent process is killed.
_SHUTDOWN_SCRIPT = 'trap "" HUP INT TERM; read _; echo SHUTDOWN'


@dataclass(frozen=True)
class UiServer:
    """Control a running `dagster dev` process."""

    url: str
    pages_url: str
    """The origin of the viewer and the reports."""
    process: subprocess.Popen[bytes]
    request_shutdown: Callable[[], None]
    page_server: uvicorn.Server
    page_thread: threading.Thread

    def wait_for_exit(self) -> int:
        """Wait until Dagster exits, stop the page server, and return Dagster's exit status."""
        status = self.process.wait()
        # A thread that runs while the interpreter is finalised can crash the process.
        self.page_server.should_exit = True
        self.page_thread.join()
        return status


def start_ui_server(
    root: Path, pages: ASGIApp, port: int, reports_port: int | None = None
) -> UiServer:
    """Start the UI of a project on the loopback interface.

    Args:
        root: The project directory.
        pages: The application of the viewer and the reports.
        port: The port of Dagster's UI.
        reports_port: The port of `pages`. The default is derived from `port`, so that links
            stay valid after a restart.
    """
    project = load_project(root)
    open_listener(port, "--port").close()
    if reports_port is None:
        reports_port = port + _REPORTS_PORT_OFFSET
        if reports_port > _MAX_PORT:
            reports_port = port - _REPORTS_PORT_OFFSET
    if reports_port == port:
        raise ConfigError(f"--port and --reports-port must differ, but both are {port}.")
    reports_listener = open_listener(reports_port, "--reports-port")
    project.store.initialize_files()
    home = prepare_dagster_home(project.root)
    with try_lock_project(project.root) as is_locked:
        if is_locked:
            publish_empty_warehouse(project)
    page_server = create_page_server(pages)
    page_thread = threading.Thread(target=page_server.run, args=[[reports_listener]], daemon=True)
    page_thread.start()
    pages_url = f"http://{HOST}:{reports_port}"
    environment = {
        "DAGSTER_HOME": str(home),
        **os.environ,
        PROJECT_VARIABLE: str(project.root),
        REPORTS_URL_VARIABLE: f"{pages_url}/{REPORTS_NAME}",
    }
    watchdog = subprocess.Popen(
        ["sh", "-c", _SHUTDOWN_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert watchdog.stdin and watchdog.stdout
    shutdown_descriptor = watchdog.stdout.fileno()
    command = [sys.executable, "-W", "ignore", "-m", "dagster", "dev"]
    command += ["-w", str(project.root / "workspace.yaml"), "--log-level", "warning"]
    command += ["--host", HOST, "--port", str(port), "--shutdown-pipe", str(shutdown_descriptor)]
    # In a session of its own, Ctrl-C does not interrupt each of Dagster's processes separately.
    process = subprocess.Popen(
        command, cwd=home, env=environment, pass_fds=[shutdown_descriptor], start_new_session=True
    )
    return UiServer(
        f"http://{HOST}:{port}", pages_url, process, watchdog.stdin.close, page_server, page_thread
    )
