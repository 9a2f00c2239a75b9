"""`molpath init`: write the config of a new project."""

from pathlib import Path

import click

from molpath_platform.cli.common import DIRECTORY, project_option


@click.command("init")
@click.argument("directory", metavar="[DIR]", type=DIRECTORY, required=False)
@project_option
def init_command(directory: Path | None, root: Path) -> None:
    """Write a commented molpath.yaml."""
    from molpath_platform.api.scaffold import create_project

    config_path = create_project(directory or root)
    print(f"Wrote {config_path}. Edit it, then run `molpath check` and `molpath run`.")
