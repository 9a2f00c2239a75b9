"""Open a read-only connection to the published warehouse."""

import re
import tempfile
from pathlib import Path

import duckdb

from molpath_platform.errors import ConfigError, DamagedFileError
from molpath_platform.integrity import DigestCache
from molpath_platform.paths import STATE_NAME, WAREHOUSE_NAME
from molpath_platform.warehouse.quoting import escape_glob, quote_identifier, quote_literal

_TABLE_FILE = re.compile(rf"{re.escape(STATE_NAME)}/tables/\w+\.parquet")


def connect(project_dir: str | Path = ".") -> duckdb.DuckDBPyConnection:
    """Return a read-only connection to the most recently published warehouse.

    The connection does not block runs, and keeps its snapshot when a run publishes.

    Args:
        project_dir: The directory of `molpath.yaml`.
    """
    root = Path(project_dir).resolve()
    link_path = root / WAREHOUSE_NAME
    if not link_path.exists(follow_symlinks=False):
        raise ConfigError(f"No {WAREHOUSE_NAME} in {root}. Run `molpath run`, or pass --project.")
    catalog_path = link_path.resolve()
    try:
        connection = _open_catalog(catalog_path)
        _redefine_views(connection, root)
    except (duckdb.Error, FileNotFoundError) as error:
        raise DamagedFileError(catalog_path) from error
    return connection


def list_view_files(database: duckdb.DuckDBPyConnection) -> set[str]:
    """Return the project's Parquet files that the views of the catalog `database` read."""
    queries = database.execute("SELECT query FROM molpath_views").fetchall()
    return {file for (query,) in queries for file in _TABLE_FILE.findall(query)}


def _open_catalog(path: Path) -> duckdb.DuckDBPyConnection:
    try:
        return duckdb.connect(path, read_only=True)
    except duckdb.IOException, duckdb.ConnectionException:
        # A read-write client holds an exclusive lock on the file, so open a copy.
        with tempfile.TemporaryDirectory(prefix="molpath-") as directory:
            return duckdb.connect(path.copy_into(directory), read_only=True)


def _redefine_views(connection: duckdb.DuckDBPyConnection, root: Path) -> None:
    """Update the absolute paths in views to `root`, and make views of damaged files raise."""
    views = connection.execute("SELECT name, query, project_dir FROM molpath_views, molpath_meta")
    rows = views.fetchall()
    if not rows:
        return
    # The files never change, and each query would otherwise parse the footer of every shard.
    connection.execute("SET parquet_metadata_cache = true")
    digests = DigestCache(root)
    for name, published_query, published_directory in rows:
        old_prefix = quote_literal(escape_glob(f"{published_directory}/"))[:-1]
        new_prefix = quote_literal(escape_glob(f"{root}/"))[:-1]
        query = published_query.replace(old_prefix, new_prefix)
        for file in _TABLE_FILE.findall(query):
            if not digests.is_table_intact(file):
                message = quote_literal(DamagedFileError(root / file))
                columns = connection.execute(
                    "SELECT column_name, data_type FROM duckdb_columns() WHERE table_name = ?",
                    [name],
                ).fetchall()
                nulls = ", ".join(
                    f"NULL::{type_} AS {quote_identifier(column)}" for column, type_ in columns
                )
                query = f"SELECT {nulls} FROM range(1) WHERE error({message})"
                break
        if query != published_query:
            connection.execute(f"CREATE TEMP VIEW {quote_identifier(name)} AS {query}")
    digests.save_digests()
