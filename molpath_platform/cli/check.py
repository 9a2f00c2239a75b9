"""`molpath check`: list the problems in a project's inputs."""

from pathlib import Path

import click

from molpath_platform.api.project import Project
from molpath_platform.cli.common import exit_with_status, project_option


@click.command("check")
@project_option
def check_command(root: Path) -> None:
    """List every problem in the config, tables and slide headers."""
    result = Project(root).check()
    summary = f"{len(result.problems)} problem(s):" if result.problems else "No problems."
    for heading, lines in (*result.notes.items(), (f"\n{summary}", list(result.problems))):
        print(heading)
        for line in lines:
            print(f"  {line}")
    exit_with_status(result.exit_status)
