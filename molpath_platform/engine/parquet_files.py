"""Write frames to Parquet files, in row groups that DuckDB scans efficiently."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from molpath_platform.warehouse.schema import Row, Table

if TYPE_CHECKING:
    import pyarrow as pa

type Frames = pl.DataFrame | list[Row] | Iterable[pl.DataFrame]
"""A frame, row dictionaries, or a stream of frames."""

ROW_GROUP_SIZE = 122_880


def iterate_row_groups(table: Table | None, rows: Any) -> Iterator[pl.DataFrame]:
    """Conform `rows` to `table`, in multiples of `ROW_GROUP_SIZE`. Yield at least one frame."""
    if (
        isinstance(rows, list)
        and table is not None
        and all(isinstance(row, dict) for row in rows[:1])
    ):
        rows = table.build_frame(rows)
    buffered_parts = []
    row_count = 0
    has_yielded = False
    parts = [rows] if isinstance(rows, pl.DataFrame) else rows
    for part in parts:
        buffered_parts.append(table.conform_frame(part) if table else part)
        row_count += len(part)
        if row_count >= ROW_GROUP_SIZE:
            buffered_rows = pl.concat(buffered_parts, rechunk=True)
            row_count %= ROW_GROUP_SIZE
            yield buffered_rows.head(len(buffered_rows) - row_count)
            buffered_parts = [buffered_rows.tail(row_count)]
            has_yielded = True
    if not buffered_parts:
        yield pl.DataFrame(schema=table.schema if table else None)
    elif row_count or not has_yielded:
        yield pl.concat(buffered_parts, rechunk=True)


def write_row_groups(
    path: Path, groups: Iterable[pl.DataFrame], *, is_tile_level: bool = False
) -> None:
    """Write a Parquet file, and delete it if that fails.

    Args:
        path: The file to write.
        groups: At least one frame. All have the same schema.
        is_tile_level: Whether to use the lossless encodings that suit rows of tiles or nuclei.
    """
    import pyarrow.parquet as pq

    tables = (group.to_arrow() for group in groups)
    try:
        first_table = next(tables)
        schema = first_table.schema
        options = _select_tile_encodings(schema) if is_tile_level else _select_encodings(schema)
        with pq.ParquetWriter(path, schema, **options) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table, ROW_GROUP_SIZE)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _select_encodings(schema: pa.Schema) -> dict[str, Any]:
    # Floats rarely repeat, so compressing them as they are saves little and slows every scan.
    names = [
        column.name
        for column in schema
        if "float" not in str(column.type) and column.type != "double"
    ]
    return {"compression": dict.fromkeys(names, "snappy"), "use_dictionary": names}


def _select_tile_encodings(schema: pa.Schema) -> dict[str, Any]:
    """Store integers as differences, which are constant along a grid, and floats byte by byte."""
    import pyarrow as pa

    encodings = {}
    dictionary_names = []
    for column in schema:
        is_list = pa.types.is_large_list(column.type)
        value_type = column.type.value_type if is_list else column.type
        name = f"{column.name}.list.element" if is_list else column.name
        if pa.types.is_integer(value_type):
            encodings[name] = "DELTA_BINARY_PACKED"
        elif pa.types.is_floating(value_type):
            encodings[name] = "BYTE_STREAM_SPLIT"
        else:
            dictionary_names.append(name)
    return {"compression": "zstd", "column_encoding": encodings, "use_dictionary": dictionary_names}
