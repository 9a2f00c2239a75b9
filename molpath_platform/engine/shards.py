"""Store a tile-level table in shards, so that a change to one slide rewrites only its shard."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate, chain

import polars as pl

from molpath_platform.engine.context import StepContext
from molpath_platform.engine.parquet_files import (
    ROW_GROUP_SIZE,
    iterate_row_groups,
    write_row_groups,
)
from molpath_platform.engine.shard_index import Shard
from molpath_platform.engine.store import Store, StoredTable
from molpath_platform.files import compute_digest
from molpath_platform.warehouse.schema import Table

MAX_SHARD_ROW_COUNT = 3 * ROW_GROUP_SIZE
_MAX_SHARD_FLOAT_COUNT = 3_000_000
_MAX_SHARD_MEMBER_COUNT = 128
_ENCODING_VERSION = "1"

type FrameLoader = Callable[[], Iterable[pl.DataFrame]]


@dataclass(frozen=True)
class SlideRows:
    """Describe one slide's rows of a tile-level table, without loading them."""

    slide_id: str
    key: object
    """A JSON value that changes whenever the rows do, such as the key of a cache entry."""
    row_count: int
    """It only sets the size of the shards, so an approximation is enough."""
    load_frames: FrameLoader


def store_slide_rows(
    context: StepContext, table_name: str, slides: Sequence[SlideRows]
) -> StoredTable:
    """Store a table of a step's output, and load only the slides of the shards that changed.

    Args:
        context: The running step's context.
        table_name: The name of a declared table.
        slides: The rows of each slide, in an order that does not depend on earlier runs.
    """
    store = context.project.store
    groups = partition_members(
        store.tables[table_name],
        [slide.slide_id for slide in slides],
        [slide.row_count for slide in slides],
    )
    shards = []
    for group in groups:
        members = slides[group]
        keys = [(slide.slide_id, slide.key) for slide in members]
        load_frames = partial(_chain_frames, members)
        shards.append(ShardCache(context, table_name, keys).load_or_write(load_frames))
    return store.put_shards(table_name, shards)


def partition_members(table: Table, ids: Sequence[str], row_counts: Sequence[int]) -> list[slice]:
    """Divide slides or patients into consecutive groups, each of which becomes a shard.

    A group that is too large is split before the member whose id has the lowest hash. So the groups
    do not depend on the order of arrival, and a new member changes only those next to it.

    Args:
        table: The table's declaration. One with many float columns has fewer rows in a shard.
        ids: The members' ids, in the order of the table's rows.
        row_counts: The number of rows of each member.

    Returns:
        At least one slice of `ids`.
    """
    float_column_count = sum(dtype.is_float() for dtype in table.schema.values())
    max_row_count = min(MAX_SHARD_ROW_COUNT, _MAX_SHARD_FLOAT_COUNT // max(1, float_column_count))
    hashes = [compute_digest(member_id) for member_id in ids]
    row_offsets = [0, *accumulate(row_counts)]

    def split_range(start: int, stop: int) -> Iterator[slice]:
        is_small = (
            row_offsets[stop] - row_offsets[start] <= max_row_count
            and stop - start <= _MAX_SHARD_MEMBER_COUNT
        )
        if is_small or stop - start == 1:
            yield slice(start, stop)
        else:
            boundary = min(range(start + 1, stop), key=hashes.__getitem__)
            yield from split_range(start, boundary)
            yield from split_range(boundary, stop)

    return list(split_range(0, len(ids)))


class ShardCache:
    """Map the inputs of one shard to its stored file, through a cache entry.

    Args:
        context: The running step's context.
        table_name: The name of a declared table.
        key: A JSON value that covers the shard's inputs, apart from the step's id and version.
    """

    def __init__(self, context: StepContext, table_name: str, key: object) -> None:
        self._project = context.project
        self._table = context.project.store.tables[table_name]
        step = context.step
        cache_key = compute_digest(
            _ENCODING_VERSION, step.id, step.asset.code_version, table_name, self._table.schema, key
        )
        self.entry = context.project.get_cache_entry("shards", cache_key)
        context.cache_entries.append(self.entry)

    def load_shard(self) -> Shard | None:
        """Return the cached shard, or None if it or any file of the entry is missing or damaged."""
        summary = self._project.read_result(self.entry)
        if summary and self._project.store.digests.is_table_intact(summary["shard"]["file"]):
            return Shard(**summary["shard"])
        return None

    def commit_shard(self, shard: Shard, suffixes: Sequence[str] = ()) -> None:
        """Complete the entry with `shard`, and the further files that have these `suffixes`."""
        self.entry.commit_result({"shard": asdict(shard), "files": list(suffixes)})

    def load_or_write(self, load_frames: FrameLoader) -> Shard:
        """Return the cached shard. If there is none, write the rows from `load_frames`."""
        shard = self.load_shard()
        if shard is None:
            shard = write_shard(self._project.store, self._table, load_frames())
            self.commit_shard(shard)
        return shard


def write_shard(
    store: Store,
    table: Table,
    frames: Iterable[pl.DataFrame],
    float32_columns: Collection[str] = (),
) -> Shard:
    """Store `frames` as one shard.

    Args:
        store: The project's store.
        table: The table's declaration.
        frames: The rows.
        float32_columns: DOUBLE columns whose values were computed as float32. They are stored as
            that, and widened when they are read.
    """
    narrowed_columns = [pl.col(name).cast(pl.Float32) for name in float32_columns]
    groups = (
        group.with_columns(narrowed_columns) for group in iterate_row_groups(table, iter(frames))
    )
    temporary_path = store.create_temporary_path()
    write_row_groups(temporary_path, groups, is_tile_level=True)
    return store.put_shard(temporary_path)


def _chain_frames(slides: Sequence[SlideRows]) -> Iterator[pl.DataFrame]:
    return chain.from_iterable(slide.load_frames() for slide in slides)
