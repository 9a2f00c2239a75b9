"""`molpath view`: serve the slide viewer until a signal arrives."""

from pathlib import Path

import click

from molpath_platform.cli.common import print_message, project_option
from molpath_platform.errors import MolPathError
from molpath_platform.interrupts import replace_interrupt_handlers
from molpath_platform.paths import DEFAULT_PAGES_PORT, HOST, VIEWER_PATH


@click.command("view")
@project_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PAGES_PORT,
    show_default=True,
    metavar="N",
    help="The port on 127.0.0.1. With 0, any free one.",
)
def view_command(root: Path, port: int) -> None:
    """Serve the slide viewer and the reports."""
    from molpath_platform.defs.pages import create_page_server, open_listener
    from molpath_platform.viewer.app import build_app
    from molpath_platform.viewer.static_files import get_setup_error

    server = create_page_server(build_app(root, preload=True))
    if error := get_setup_error():
        raise MolPathError(error)
    with open_listener(port, "--port") as listener:
        replace_interrupt_handlers(lambda: setattr(server, "should_exit", True))
        port = listener.getsockname()[1]
        click.echo(f"http://{HOST}:{port}{VIEWER_PATH}")
        print_message(
            "Open this address in a browser. Ctrl-C stops the viewer. From another machine, first "
            f"run `ssh -L {port}:{HOST}:{port} THIS_MACHINE` there."
        )
        server.run([listener])
