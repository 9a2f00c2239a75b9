"""Stream the result of a query to standard output, as a table, CSV or JSON."""

import json
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from molpath_platform.cli.common import print_message
from molpath_platform.exports.query import write_query_result

type Rows = Iterator[Sequence[Any]]
_MAX_TABLE_ROW_COUNT = 1000
_ROWS_PER_FETCH = 10_000


def print_query_result(database: duckdb.DuckDBPyConnection, sql: str, output_format: str) -> None:
    """Execute a query and print its result.

    Args:
        database: The connection.
        sql: The query.
        output_format: `table`, `csv` or `json`.
    """
    if output_format == "csv":
        with tempfile.NamedTemporaryFile() as temporary_file:
            write_query_result(database, sql, Path(temporary_file.name), as_csv=True)
            shutil.copyfileobj(temporary_file, sys.stdout.buffer)
        return
    result = database.execute(sql)
    description = result.description if result else None
    column_names = [column[0] for column in description or ()]
    batches = iter(lambda: result.fetchmany(_ROWS_PER_FETCH), []) if column_names else ()
    print_rows = _print_json if output_format == "json" else _print_table
    print_rows(column_names, (row for batch in batches for row in batch))


def _print_table(column_names: list[str], rows: Rows) -> None:
    first_rows = list(islice(rows, _MAX_TABLE_ROW_COUNT))
    lines = [column_names, *([_format_cell(value) for value in row] for row in first_rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric_flags = [
        any(isinstance(row[index], int | float | Decimal) for row in first_rows)
        for index in range(len(column_names))
    ]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        cells = (
            text.rjust(width) if is_numeric else text.ljust(width)
            for text, width, is_numeric in zip(line, widths, numeric_flags, strict=True)
        )
        print("  ".join(cells).rstrip())
    if next(rows, None) is not None:
        print_message(
            f"Only the first {_MAX_TABLE_ROW_COUNT:,} rows are shown. Use --format csv for all."
        )


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}"
    return "" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))


def _print_json(column_names: list[str], rows: Rows) -> None:
    keys = [
        f"{name}_{index}" if name in column_names[:index] else name
        for index, name in enumerate(column_names)
    ]
    sys.stdout.write("[")
    separator = ""
    for row in rows:
        values = dict(zip(keys, map(_convert_to_json_value, row), strict=True))
        sys.stdout.write(separator + json.dumps(values, default=str))
        separator = ", "
    print("]")


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value
