"""`molpath ui`: serve the Dagster UI until a signal arrives."""

from pathlib import Path

import click

from molpath_platform.cli.common import exit_with_status, print_message, project_option
from molpath_platform.interrupts import replace_interrupt_handlers
from molpath_platform.paths import REPORTS_NAME, VIEWER_PATH


@click.command("ui")
@project_option
@click.option("--port", type=click.IntRange(1, 65535), default=3000, show_default=True, metavar="N")
@click.option(
    "--reports-port",
    type=click.IntRange(1, 65535),
    metavar="N",
    help="The port of the viewer and the reports. [default: --port plus 100]",
)
def ui_command(root: Path, port: int, reports_port: int | None) -> None:
    """Serve the Dagster UI. While it runs, it keeps the project current."""
    from molpath_platform.defs.server import start_ui_server
    from molpath_platform.viewer.app import build_app

    server = start_ui_server(root, build_app(root), port, reports_port)
    replace_interrupt_handlers(server.request_shutdown)
    print_message(
        f"Starting at {server.url}, with the viewer at {server.pages_url}{VIEWER_PATH} and reports "
        f"at {server.pages_url}/{REPORTS_NAME}/. Ctrl-C stops it."
    )
    exit_with_status(server.wait_for_exit())
