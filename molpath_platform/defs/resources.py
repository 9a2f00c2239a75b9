"""The read-only warehouse resource, which users' definitions can request."""

from collections.abc import Sequence
from typing import Any

import dagster as dg
import duckdb
import polars as pl

from molpath_platform.warehouse.connection import connect


class WarehouseResource(dg.ConfigurableResource):
    """Read-only access to a project's published warehouse. Its resource key is `warehouse`."""

    project_directory: str

    def connect(self) -> duckdb.DuckDBPyConnection:
        """Return a read-only connection, for use in a `with` statement."""
        return connect(self.project_directory)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> pl.DataFrame:
        """Return the result of `sql`, with `parameters` bound to its `?` placeholders."""
        with self.connect() as database:
            return database.sql(sql, params=list(parameters)).pl()
