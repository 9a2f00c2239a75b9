"""`molpath demo`: simulate a small project, run it and print the results."""

import sys
from pathlib import Path

import click

from molpath_platform.cli.common import DIRECTORY, exit_with_status, project_option
from molpath_platform.cli.run import print_run_summary
from molpath_platform.paths import DEMO_NAME, REPORTS_NAME


@click.command("demo")
@click.argument("directory", metavar="[DIR]", type=DIRECTORY, required=False)
@project_option
@click.option("--all", "all_methods", is_flag=True, help="Run every method, with small settings.")
def demo_command(directory: Path | None, root: Path, all_methods: bool) -> None:
    """Make a small simulated project, run it and print the results."""
    from molpath_platform.api.query import open_warehouse
    from molpath_platform.api.run import run_project
    from molpath_platform.cli.query_output import print_query_result
    from molpath_platform.demo.project import write_demo
    from molpath_platform.demo.queries import get_demo_queries

    root = directory or (Path(DEMO_NAME) if root == Path() else root)
    write_demo(root, all_methods=all_methods)
    result = run_project(root)
    print_run_summary(result)
    if result.exit_status:
        exit_with_status(result.exit_status)
    with open_warehouse(root) as database:
        for title, sql in get_demo_queries(all_methods=all_methods).items():
            print(f"\n{title} (simulated data)")
            print_query_result(database, sql, "table")
    _print_next_commands(root)


def _print_next_commands(root: Path) -> None:
    import shlex
    import shutil

    executable = "molpath"
    if not shutil.which(executable):
        executable = shlex.quote(str(Path(sys.executable).with_name(executable)))
    option = f"--project {shlex.quote(str(root))}"
    print(
        f"\nThe report is {root / REPORTS_NAME / 'subtype.html'}. Try next:\n"
        f"  {executable} ui {option}\n"
        f'  {executable} sql {option} "SELECT * FROM patient_calls LIMIT 10"\n'
        f"  {executable} init --project my-study"
    )
