"""Export of a query result as CSV or Parquet through DuckDB."""

from pathlib import Path

import duckdb

from molpath_platform.errors import ConfigError
from molpath_platform.warehouse.quoting import quote_identifier, quote_literal

# Prefix a quote to text that a spreadsheet would evaluate as a formula. Numbers are exempt.
_ESCAPE_FORMULA_SQL = r"""if(
    regexp_matches({0}, '^\s*[=@+-]|^[\t\r]') AND NOT regexp_full_match({0}, '[+-]\d*\.?\d*'),
    '''' || {0},
    {0}
)"""
_TEXT_TYPE_IDS = ("varchar", "enum", "blob", "union", "variant")


def write_query_result(
    database: duckdb.DuckDBPyConnection,
    sql: str,
    path: Path,
    *,
    as_csv: bool,
    has_header: bool = True,
) -> None:
    """Execute a query and write its result.

    Args:
        database: The connection on which to execute `sql`.
        sql: The query.
        path: The output file.
        as_csv: Write CSV with spreadsheet formulas escaped, instead of Parquet.
        has_header: Whether a CSV file starts with the column names.

    Raises:
        ConfigError: If `sql` produces no result set.
    """
    result = database.sql(sql)
    if result is None:
        raise ConfigError("The SQL statement has no result set. Use a query such as SELECT.")
    if not as_csv:
        result.write_parquet(str(path), use_tmp_file=False)
        return
    columns = []
    for position, (name, column_type) in enumerate(
        zip(result.columns, result.types, strict=True), 1
    ):
        ((header,),) = database.sql(
            f"SELECT {_ESCAPE_FORMULA_SQL.format(quote_literal(name))}"
        ).fetchall()
        expression = f"#{position}"
        if column_type.id in _TEXT_TYPE_IDS:
            expression = _ESCAPE_FORMULA_SQL.format(f"{expression}::VARCHAR")
        columns.append(f"{expression} AS {quote_identifier(header)}")
    result.project(", ".join(columns)).write_csv(str(path), header=has_header, use_tmp_file=False)
