"""`molpath sql`: print the result of a query."""

from pathlib import Path

import click

from molpath_platform.cli.common import print_message, project_option


@click.command("sql")
@click.argument("sql", metavar="QUERY")
@project_option
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
)
def sql_command(sql: str, root: Path, output_format: str) -> None:
    """Query the warehouse."""
    from molpath_platform.api.query import list_warehouse_warnings, open_warehouse
    from molpath_platform.cli.query_output import print_query_result

    with open_warehouse(root) as database:
        for warning in list_warehouse_warnings(database):
            print_message(warning)
        print_query_result(database, sql, output_format)
