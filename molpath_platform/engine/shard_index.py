"""The index of a table that is stored as several Parquet files, which are called shards.

An index is a write-once file that is named by its digest, as the shards are. So a record or the
history refers to a table by one file name, whether that is an index or the table's only shard.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import polars as pl

INDEX_SUFFIX = ".shards"


@dataclass(frozen=True)
class Shard:
    """Describe one Parquet file of a table. Fields are stored by name."""

    file: str
    """The path in the project."""
    rows: int
    slide_ids: Sequence[str]
    """The slides that have rows in the file. Empty for a table without `slide_id`."""


def describe_shard(root: Path, file: str) -> Shard:
    """Read the row count and the slides of the Parquet `file` of the project at `root`."""
    rows = pl.scan_parquet(root / file, glob=False)
    slide_ids = []
    if "slide_id" in rows.collect_schema():
        unique_ids = rows.select(pl.col("slide_id").drop_nulls().unique().sort())
        slide_ids = unique_ids.collect().to_series().to_list()
    return Shard(file, rows.select(pl.len()).collect().item(), slide_ids)


def format_index(shards: Sequence[Shard]) -> bytes:
    """Serialise the index of `shards`, whose order is that of the table's rows."""
    return json.dumps([asdict(shard) for shard in shards]).encode()


@lru_cache(1024)
def read_index(path: Path) -> Sequence[Shard]:
    """Return the shards in the index at `path`, whose digest the caller has verified."""
    return tuple(Shard(**fields) for fields in json.loads(path.read_bytes()))
