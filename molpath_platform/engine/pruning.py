"""Delete unreferenced files. Models, history and input files are never deleted."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from molpath_platform.engine.history import History, load_history
from molpath_platform.engine.store import Store
from molpath_platform.files import PARTIAL_SUFFIX
from molpath_platform.paths import WAREHOUSE_NAME

GRACE_S = 24 * 3600
"""How long an unreferenced table file is kept, for connections to an earlier catalog."""


def list_table_files(store: Store, files: Iterable[str]) -> set[str]:
    """Return `files`, with the shards of those that are indexes in `store`.

    Raises:
        DamagedFileError: An index is missing or damaged.
    """
    return {name for file in files for name in (file, *store.list_parquet_files(file))}


def list_referenced_files(store: Store, history: History) -> set[str]:
    """Return the files under `tables/` that `history` or a record of `store` needs."""
    files = {entry.file for entry in history.values()}
    for record in store.iterate_records():
        files.update(record.stored_files)
    return list_table_files(store, files)


def find_unused_tables(store: Store, *, immediately: bool = False) -> Iterator[Path]:
    """Yield the unreferenced table files that are past the grace period, or `immediately` all."""
    referenced_files = list_referenced_files(store, load_history(store.state))
    for record in store.iterate_records():
        referenced_files.update(record.data.get("reads", ()))
    for path in (store.state / "tables").glob("*"):
        is_expired = store.get_relative_path(path) not in referenced_files and (
            immediately or path.stat().st_mtime < time.time() - GRACE_S
        )
        if is_expired or path.name.endswith(PARTIAL_SUFFIX):
            yield path


def find_unused_cache_files(store: Store) -> Iterator[Path]:
    """Yield the cache files that no record in `store` references, and superseded catalogs."""
    referenced_keys = {key for record in store.iterate_records() for key in record.cached}
    for path in store.cache.glob("*/*/*"):
        if path.name.partition(".")[0] not in referenced_keys:
            yield path
    current_catalog = (store.root / WAREHOUSE_NAME).resolve()
    yield from (path for path in store.state.glob("catalogs/*/*") if path != current_catalog)


def delete_files(paths: Iterable[Path], *, dry_run: bool = False) -> tuple[int, int]:
    """Delete `paths`, unless `dry_run`. Return the file count and the total size in bytes."""
    sizes_bytes = []
    for path in list(paths):
        sizes_bytes.append(path.lstat().st_size)
        if not dry_run:
            path.unlink()
    return len(sizes_bytes), sum(sizes_bytes)
