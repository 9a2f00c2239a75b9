"""Tests of the division of tables into shards, and of their encoding."""

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from molpath_platform.engine.shards import MAX_SHARD_ROW_COUNT, partition_members, write_shard
from molpath_platform.engine.store import MaterializationRecord, Store
from molpath_platform.errors import DamagedFileError
from molpath_platform.warehouse.catalog import build_scan_query
from molpath_platform.warehouse.tables import TABLES

TABLE = TABLES["tile_predictions"]


def list_groups(row_counts):
    ids = sorted(row_counts)
    groups = partition_members(TABLE, ids, [row_counts[member_id] for member_id in ids])
    assert [member_id for group in groups for member_id in ids[group]] == ids
    return {tuple(ids[group]) for group in groups}


def simulate_tiles(slide_id, seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.nonzero(rng.random((120, 140)) < 0.9)
    scores = rng.dirichlet([1, 1], len(rows)).astype(np.float32)
    values = {"tile": np.arange(len(rows)), "x": columns * 448, "y": rows * 448, "scores": scores}
    return TABLE.conform_frame(
        pl.DataFrame(values | {"slide_id": slide_id, "confidence": scores.max(axis=1)})
    )


@pytest.mark.parametrize("mean_row_count", [5, 15_000, 700_000])
def test_new_member_changes_only_neighbouring_shards(mean_row_count):
    rng = np.random.default_rng(0)
    row_counts = {f"P{index:05}": rng.integers(2 * mean_row_count) for index in range(0, 900, 3)}
    groups = list_groups(row_counts)
    for index in rng.permutation(range(1, 900, 3))[:30]:
        row_counts[f"P{index:05}"] = mean_row_count
        new_groups = list_groups(row_counts)
        rewritten_ids = [member_id for group in groups - new_groups for member_id in group]
        if mean_row_count < MAX_SHARD_ROW_COUNT:
            assert sum(map(row_counts.get, rewritten_ids)) <= 2 * MAX_SHARD_ROW_COUNT
        assert len(rewritten_ids) <= (256 if mean_row_count == 5 else 80)
        groups = new_groups
    for group in groups:
        assert len(group) == 1 or sum(map(row_counts.get, group)) <= MAX_SHARD_ROW_COUNT
    assert list_groups({}) == {()}


def test_shards_are_lossless_compact_and_verified(tmp_path):
    store = Store(tmp_path, TABLES)
    frames = [simulate_tiles(f"slide{index}", index) for index in range(3)]
    shards = [write_shard(store, TABLE, [frame], ["confidence"]) for frame in frames]
    empty_shard = write_shard(store, TABLE, [], ["confidence"])
    stored = store.put_shards("tile_predictions", [*shards, empty_shard])
    record = MaterializationRecord({}, {}, {"tile_predictions": stored.file}, {})
    expected = pl.concat(frames)
    assert stored.rows == len(expected)
    assert_frame_equal(
        store.scan_table(record, "tile_predictions").collect(), expected, check_exact=True
    )
    paths = store.get_table_paths(stored.file)
    assert_frame_equal(duckdb.sql(build_scan_query(TABLE, paths)).pl(), expected, check_exact=True)
    # Three float32 values are 12 bytes, so everything else must cost almost nothing.
    assert sum(path.stat().st_size for path in paths) < 11 * len(expected)
    assert store.get_table_paths(stored.file, "slide1") == [paths[1]]

    paths[2].write_bytes(paths[2].read_bytes()[:-1] + b"x")
    assert store.find_damaged_file(record) == shards[2].file
    with pytest.raises(DamagedFileError, match=paths[2].name):
        store.scan_table(record, "tile_predictions")
