"""The index of every table that was ever published for a model version."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from molpath_platform.engine.store import StoredTable
from molpath_platform.errors import DamagedFileError
from molpath_platform.integrity import read_checked_json, write_checked_json

type History = dict[str, StoredTable]
"""By the text of a `HistoryKey`."""

_REPLACED_SUFFIX = " replaced"


class HistoryKey(NamedTuple):
    """Identify the rows that one step published in one table for one model version."""

    table: str
    step_id: str
    model_version: str

    @classmethod
    def parse_text(cls, text: str) -> HistoryKey:
        """Parse the result of `format_text`."""
        table, _, remainder = text.removesuffix(_REPLACED_SUFFIX).partition(" ")
        step_id, _, model_version = remainder.rpartition(" ")
        return cls(table, step_id, model_version)

    def format_text(self, *, is_replaced: bool = False) -> str:
        """Return the key of the latest rows or, with `is_replaced`, of those that they replaced."""
        return " ".join(self) + (_REPLACED_SUFFIX if is_replaced else "")


def get_history_paths(state_directory: Path) -> tuple[Path, Path]:
    """Return the backup and the primary copy. The index cannot be rebuilt, so there are two."""
    return state_directory / "history.backup.json", state_directory / "history.json"


def load_history(state_directory: Path) -> History:
    """Return the entries of each intact copy of the index in `state_directory`.

    Raises:
        DamagedFileError: A copy is damaged, and no other is intact.
    """
    copies = {
        path: _read_copy(path) for path in get_history_paths(state_directory) if path.exists()
    }
    if copies and all(copy is None for copy in copies.values()):
        raise DamagedFileError(
            list(copies)[-1],
            "Restore it from a backup, or delete it to start a new history of predictions.",
        )
    return {key: entry for copy in copies.values() for key, entry in (copy or {}).items()}


def save_history(state_directory: Path, history: History) -> None:
    """Write `history` to each copy of the index in `state_directory` that differs from it."""
    for path in get_history_paths(state_directory):
        if _read_copy(path) != history:
            write_checked_json(path, {key: asdict(entry) for key, entry in history.items()})


def _read_copy(path: Path) -> History | None:
    try:
        value = read_checked_json(path)
        if value is None:
            return None
        return {key: StoredTable(**fields) for key, fields in value.items()}
    except DamagedFileError, TypeError:
        return None
