"""Options and output functions that the commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import click

DIRECTORY = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
project_option = click.option(
    "--project",
    "root",
    type=DIRECTORY,
    metavar="DIR",
    help="The directory of molpath.yaml. [default: .]",
    callback=lambda context, _, value: value or context.obj or Path(),
)
group_project_option = click.option("--project", "root", type=DIRECTORY, hidden=True)
"""Accepts `--project` before the command's name. The group stores it in `context.obj`."""


def print_message(message: str) -> None:
    """Print `message` to standard error, which keeps standard output parseable."""
    click.echo(message, err=True)


def print_warnings(warnings: Iterable[str]) -> None:
    """Print each of `warnings` to standard error, with a prefix."""
    for warning in warnings:
        print_message(f"Warning: {warning}")


def exit_with_status(status: int) -> NoReturn:
    """End the command with the exit status `status`."""
    raise click.exceptions.Exit(status)
