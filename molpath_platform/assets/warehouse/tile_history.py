"""Drop the tile scores of superseded model versions from the history."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from molpath_platform.assets.plan import format_study_key
from molpath_platform.engine import pruning
from molpath_platform.engine.history import History, HistoryKey, load_history
from molpath_platform.engine.store import Store
from molpath_platform.files import write_bytes

TILE_TABLE = "tile_predictions"
TILE_HISTORY_TABLE = f"{TILE_TABLE}_history"


@dataclass(frozen=True)
class SupersededTileScores:
    """Describe the tile scores of the model versions that no study uses any more."""

    model_count: int
    remaining_history: History
    """The history without these scores."""
    files: set[str]
    """The stored files that hold nothing else."""


def find_superseded_tile_scores(store: Store) -> SupersededTileScores:
    """Find the tile scores in the history of `store` that belong to no current output."""
    history = load_history(store.state)
    keys = {text: HistoryKey.parse_text(text) for text in history}
    superseded = {
        text: key
        for text, key in keys.items()
        if key.table == TILE_TABLE and not _is_current(store, key)
    }
    remaining_history = {text: entry for text, entry in history.items() if text not in superseded}
    files = (history[text].file for text in superseded)
    intact_files = filter(store.digests.is_table_intact, files)
    return SupersededTileScores(
        len({(_get_study_name(key), key.model_version) for key in superseded.values()}),
        remaining_history,
        pruning.list_table_files(store, intact_files)
        - pruning.list_referenced_files(store, remaining_history),
    )


def mark_tile_history_pruned(store: Store) -> None:
    """Change the result of `get_pruning_sources` for `store`."""
    write_bytes(_get_marker_path(store), datetime.now(UTC).isoformat().encode())


def get_pruning_sources(store: Store) -> dict[str, str]:
    """Return the source that makes a reader of the tile history in `store` stale after pruning."""
    path = _get_marker_path(store)
    return (
        {"the pruning of tile history": path.read_text(errors="replace")} if path.exists() else {}
    )


def _get_marker_path(store: Store) -> Path:
    return store.state / "tile_history_pruned_at"


def _get_study_name(key: HistoryKey) -> str:
    return key.step_id.split("/")[1]


def _is_current(store: Store, key: HistoryKey) -> bool:
    """Return whether `key` has its study's version, or that of its step's last output."""
    records = map(store.get_record, (key.step_id, format_study_key(_get_study_name(key), "model")))
    return any(record and record.data["model_version"] == key.model_version for record in records)
