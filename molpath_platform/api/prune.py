"""Delete the cached files that no current result uses and, on request, superseded tile scores."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from molpath_platform.assets.project import load_project
from molpath_platform.assets.warehouse.publish import replace_history_table
from molpath_platform.assets.warehouse.tile_history import (
    TILE_HISTORY_TABLE,
    SupersededTileScores,
    find_superseded_tile_scores,
    mark_tile_history_pruned,
)
from molpath_platform.engine import pruning
from molpath_platform.engine.history import save_history
from molpath_platform.engine.locks import lock_project
from molpath_platform.engine.store import Store
from molpath_platform.warehouse.catalog import amend_catalog
from molpath_platform.warehouse.connection import connect, list_view_files


@dataclass(frozen=True)
class PruneResult:
    """Count the files that were deleted or, in a dry run, would be."""

    file_count: int
    size_bytes: int
    tile_history_bytes: int = 0
    """The size of superseded models' tile scores. `size_bytes` has it only with `tile_history`."""
    superseded_model_count: int = 0
    """The number of model versions that those scores belong to."""


def prune_project(root: Path, *, dry_run: bool = False, tile_history: bool = False) -> PruneResult:
    """Delete the unused files of a project.

    Args:
        root: The project directory.
        dry_run: Whether to only count the files.
        tile_history: Whether to also drop the tile scores of superseded model versions.
    """
    store = load_project(root).store
    with lock_project(store.root):
        superseded = find_superseded_tile_scores(store)
        files = superseded.files
        if tile_history and superseded.model_count and not dry_run:
            files = files - _drop_from_history(store, superseded)
        history_paths = {store.root / file for file in files if (store.root / file).exists()}
        history_bytes = sum(path.stat().st_size for path in history_paths)
        paths = set(
            chain(pruning.find_unused_cache_files(store), pruning.find_unused_tables(store))
        )
        if tile_history:
            paths |= history_paths
        file_count, size_bytes = pruning.delete_files(paths, dry_run=dry_run)
        return PruneResult(file_count, size_bytes, history_bytes, superseded.model_count)


def _drop_from_history(store: Store, superseded: SupersededTileScores) -> set[str]:
    """Publish and store the remaining history. Return the files that the warehouse still reads."""
    connect(store.root).close()  # It raises a clear error if the warehouse is missing or damaged.
    mark_tile_history_pruned(store)
    with amend_catalog(store.root, None) as catalog:
        replace_history_table(catalog, store, TILE_HISTORY_TABLE, superseded.remaining_history)
        # After an interrupted run, the published predictions can be those of a superseded model.
        view_files = list_view_files(catalog.database)
    save_history(store.state, superseded.remaining_history)
    return view_files
