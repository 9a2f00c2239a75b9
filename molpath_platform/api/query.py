"""Query the warehouse. This module imports neither Polars nor the config at start-up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from molpath_platform.api.parameters import ParameterError
from molpath_platform.errors import ConfigError, DamagedFileError, format_list, is_disk_full_error
from molpath_platform.exports.query import write_query_result
from molpath_platform.files import write_atomically
from molpath_platform.paths import WAREHOUSE_NAME
from molpath_platform.warehouse.connection import connect

if TYPE_CHECKING:
    import polars as pl


@contextmanager
def open_warehouse(root: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Connect to the project at `root`, and convert DuckDB's errors to MolPathError."""
    with connect(root) as database:
        try:
            yield database
        except duckdb.Error as error:
            if is_disk_full_error(error):
                raise
            if "Corrupt database file" in str(error):  # DuckDB has no exception class for it.
                raise DamagedFileError((root / WAREHOUSE_NAME).resolve()) from None
            raise ConfigError(str(error)) from None
        finally:
            # After Ctrl-C, DuckDB's threads continue the query, and closing would wait for them.
            database.interrupt()


def execute_query(
    root: Path, sql: str, parameters: Sequence[object] | Mapping[str, object] | None
) -> pl.DataFrame:
    """Return the result of `sql`, with `parameters` bound, in the project at `root`."""
    with open_warehouse(root) as database:
        relation = database.sql(sql, params=parameters)
        if relation is None:
            raise ParameterError("sql", "has no result set. Use a query such as SELECT.")
        return relation.pl()


def list_warehouse_warnings(database: duckdb.DuckDBPyConnection) -> list[str]:
    """Return the caveats of every query on `database`: stale assets and simulated data."""
    warnings = []
    rows = database.execute("SELECT asset FROM asset_status WHERE status != 'current'").fetchall()
    if rows:
        assets = format_list((asset for (asset,) in rows), 3)
        warnings.append(f"Not current: {assets}. See the table asset_status.")
    if database.execute("SELECT simulated FROM molpath_meta").fetchall()[0][0]:
        warnings.append("Simulated data.")
    return warnings


def export_query(root: Path, sql: str, path: Path) -> list[str]:
    """Write the result of a query to a file, and return the warehouse's warnings.

    Args:
        root: The project directory.
        sql: The query.
        path: The output file, whose suffix is `.csv` or `.parquet`.
    """
    from molpath_platform.assets.project import load_project
    from molpath_platform.exports.destination import require_not_input

    suffix = path.suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise ParameterError("path", f"{path} must end with .csv or .parquet.")
    require_not_input(root, load_project(root).config, path)
    with open_warehouse(root) as database, write_atomically(path) as temporary_path:
        warnings = list_warehouse_warnings(database)
        write_query_result(database, sql, temporary_path, as_csv=suffix == ".csv")
    return warnings
