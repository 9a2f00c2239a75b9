"""Query time on 50 million tile rows, in the warehouse and in a native DuckDB table."""

import time
from typing import NamedTuple

import duckdb
import numpy as np
import polars as pl

from benchmarks.common import BenchmarkContext, TableRows, measure_min_time
from molpath_platform import connect
from molpath_platform.engine.shards import partition_members, write_shard
from molpath_platform.engine.store import Store
from molpath_platform.warehouse.catalog import build_scan_query, publish_catalog
from molpath_platform.warehouse.tables import TABLES

_TABLE_NAME = "tile_predictions"
_SLIDE_COUNT = 5000
_TILES_PER_SLIDE = 10_000
_COHORT_COUNT = 2


class _Query(NamedTuple):
    title: str
    sql: str
    max_time_ratio: str


_QUERIES = (
    _Query(
        "One slide's rows",
        "SELECT * FROM tile_predictions WHERE slide_id = 'TCGA-SIMULATED-03210'",
        "2x",
    ),
    _Query(
        "Mean per slide",
        "SELECT slide_id, avg(confidence) FROM tile_predictions GROUP BY slide_id",
        "1.5x",
    ),
)


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with one row per query."""
    project_root = context.create_project("warehouse")
    store = Store(project_root, TABLES)
    table = TABLES[_TABLE_NAME]
    slide_ids = [f"TCGA-SIMULATED-{index:05}" for index in range(_SLIDE_COUNT)]
    files = []
    for group in partition_members(table, slide_ids, [_TILES_PER_SLIDE] * _SLIDE_COUNT):
        frames = map(_simulate_tile_predictions, range(group.start, group.stop))
        files.append(project_root / write_shard(store, table, frames, ["confidence"]).file)
    scan_sql = build_scan_query(table, files)
    with publish_catalog(project_root, simulated=True) as catalog:
        catalog.add_table(_TABLE_NAME, scan_sql, table.description, table.comments, is_large=True)
    native_path = str(project_root / "native.duckdb")
    with duckdb.connect(native_path) as native:
        native.execute(f"CREATE TABLE {_TABLE_NAME} AS {scan_sql}")

    yield ["Query", "Warehouse (ms)", "Native table (ms)", "Ratio", "Target"]
    with connect(project_root) as warehouse, duckdb.connect(native_path, read_only=True) as native:
        for query in _QUERIES:
            warehouse_s = _measure_query(warehouse, query.sql)
            native_s = _measure_query(native, query.sql)
            yield [
                query.title,
                f"{1000 * warehouse_s:.0f}",
                f"{1000 * native_s:.0f}",
                f"{warehouse_s / native_s:.2f}x",
                f"at most {query.max_time_ratio}",
            ]


def _simulate_tile_predictions(slide_index: int) -> pl.DataFrame:
    """Return the `tile_predictions` rows of one slide."""
    scores = np.random.default_rng(slide_index).random(_TILES_PER_SLIDE, np.float32)
    tile_indices = np.arange(_TILES_PER_SLIDE)
    return pl.DataFrame(
        {
            "study": "s",
            "target": "t",
            "model_version": "v",
            "cohort": f"c{slide_index * _COHORT_COUNT // _SLIDE_COUNT}",
            "split": "cv",
            "patient_id": f"{slide_index:05}",
            "slide_id": f"TCGA-SIMULATED-{slide_index:05}",
            "fold": slide_index % 5,
            "tile": tile_indices,
            "x": tile_indices % 100 * 448,
            "y": tile_indices // 100 * 448,
            "label": "a",
            "predicted": pl.Series(["a", "b"]).gather((scores > 0.5).astype(int)),
            "confidence": np.maximum(scores, 1 - scores),
            "scores": np.column_stack([1 - scores, scores]),
        }
    )


def _measure_query(database: duckdb.DuckDBPyConnection, sql: str) -> float:
    """Return the shortest wall time of seven executions of `sql`, in seconds."""
    return measure_min_time(
        lambda: database.execute(sql).fetchall(), repeat_count=7, clock=time.perf_counter
    )
