"""Maintain the append-only history tables, which keep replaced rows with a timestamp."""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime

import duckdb

from molpath_platform.engine.context import StepContext
from molpath_platform.engine.history import History, HistoryKey, load_history, save_history
from molpath_platform.engine.parquet_files import ROW_GROUP_SIZE
from molpath_platform.engine.shard_index import Shard
from molpath_platform.engine.store import MaterializationRecord, Store, StoredTable
from molpath_platform.errors import DamagedFileError
from molpath_platform.warehouse.catalog import REPLACED_AT, build_scan_query, connect_temporary
from molpath_platform.warehouse.quoting import quote_identifier, quote_literal

_RESTORE_HINT = (
    "It holds earlier results, which cannot be rebuilt. Restore it from a backup, or remove it "
    "from the history with `molpath run --accept-loss`."
)


def update_history(context: StepContext, tables: Collection[str]) -> History:
    """Append the parent steps' rows to the stored history, and return the complete history.

    Args:
        context: Context of the running step, whose parent records supply the rows.
        tables: Names of the tables to update, each declared with `has_history`.

    Raises:
        DamagedFileError: A history file of one of `tables` is missing or damaged.
    """
    store = context.project.store
    history = load_history(store.state)
    latest_entries = _list_latest_entries(context.records, tables)
    for entry in latest_entries.values():
        store.get_table_paths(entry.file)
    for text, entry in list(history.items()):
        if entry.table in tables and (damaged_file := store.find_damaged_table_file(entry.file)):
            if not context.accepts_loss:
                raise DamagedFileError(store.root / damaged_file, _RESTORE_HINT)
            del history[text]
            if intact_entry := _drop_damaged_shards(store, entry):
                history[text] = intact_entry
    changed_entries = {
        key: entry
        for key, entry in latest_entries.items()
        if history.get(key.format_text(), entry) != entry
    }
    if changed_entries:
        with connect_temporary(store.root) as database:
            for key, entry in changed_entries.items():
                _record_replaced_rows(store, database, history, key, entry)
    history |= {key.format_text(): entry for key, entry in latest_entries.items()}
    save_history(store.state, history)
    return history


def _list_latest_entries(
    records: Mapping[str, MaterializationRecord | None], tables: Collection[str]
) -> dict[HistoryKey, StoredTable]:
    return {
        HistoryKey(table, step_id, record.data["model_version"]): StoredTable(
            table, file, record.rows[table]
        )
        for step_id, record in records.items()
        if record is not None
        for table, file in record.tables.items()
        if table in tables
    }


def _drop_damaged_shards(store: Store, entry: StoredTable) -> StoredTable | None:
    """Return the intact part of `entry`, or None if there is none."""
    is_intact = store.digests.is_table_intact
    if not is_intact(entry.file):
        return None
    shards = [shard for shard in store.read_shards(entry.file) if is_intact(shard.file)]
    return store.put_shards(entry.table, shards) if shards else None


def _record_replaced_rows(
    store: Store,
    database: duckdb.DuckDBPyConnection,
    history: History,
    key: HistoryKey,
    latest: StoredTable,
) -> None:
    """Update the replaced rows of `key` in `history`: all that were published and `latest` lacks.

    Only the shards that differ between `latest` and its predecessor are read.
    """
    previous_files = store.list_parquet_files(history[key.format_text()].file)
    latest_files = store.list_parquet_files(latest.file)
    shared_files = set(previous_files) & set(latest_files)
    for name, files in {"previous": previous_files, "latest": latest_files}.items():
        _define_view(store, database, name, files, shared_files)
    latest_columns = database.table("latest").columns
    columns = [name for name in database.table("previous").columns if name in latest_columns]
    # A hash depends on the type, and a column can be stored with a narrower one than declared.
    types = {column.name: column.sql_type for column in store.tables[latest.table].columns}
    values = (
        quote_identifier(name) + ("::DOUBLE" if types.get(name) == "DOUBLE" else "")
        for name in columns
    )
    row_hash = f"hash({', '.join(values)})"
    # Per-patient checksums identify the changed patients without a join of all tile rows.
    key_column = "patient_id" if "patient_id" in columns else "study"
    database.execute(f"""
        CREATE OR REPLACE TABLE changed AS
        SELECT {key_column}
        FROM (SELECT {key_column}, sum({row_hash}) AS old_checksum FROM previous GROUP BY 1)
        FULL JOIN (SELECT {key_column}, sum({row_hash}) AS new_checksum FROM latest GROUP BY 1)
        USING ({key_column})
        WHERE old_checksum IS DISTINCT FROM new_checksum
    """)
    replaced_text = key.format_text(is_replaced=True)
    replaced_shards: Sequence[Shard] = []
    if replaced_text in history:
        replaced_shards = store.read_shards(history[replaced_text].file)
    has_changed_rows = f"SEMI JOIN changed USING ({key_column})"

    def has_changed_keys(shard: Shard) -> bool:
        scan_query = build_scan_query(None, [store.root / shard.file])
        return bool(database.execute(f"FROM ({scan_query}) {has_changed_rows} LIMIT 1").fetchall())

    # A replaced row can return, so the shards with a changed patient are written again.
    rewritten_shards = [shard for shard in replaced_shards if has_changed_keys(shard)]
    has_new_rows = database.execute(f"FROM previous {has_changed_rows} LIMIT 1").fetchall()
    if not rewritten_shards and not has_new_rows:
        return
    kept_shards = [
        shard
        for shard in replaced_shards
        if shard not in rewritten_shards and shard.rows >= ROW_GROUP_SIZE
    ]
    merged_paths = [
        store.root / shard.file for shard in replaced_shards if shard not in kept_shards
    ]
    now = quote_literal(datetime.now(UTC).replace(tzinfo=None))
    candidate_query = f"SELECT *, TIMESTAMP {now} AS {REPLACED_AT} FROM previous {has_changed_rows}"
    if merged_paths:
        candidate_query += f" UNION ALL BY NAME {build_scan_query(None, merged_paths)}"
    temporary_path = store.create_temporary_path()
    database.execute(f"""
        COPY (
            FROM ({candidate_query})
            WHERE {row_hash} NOT IN (SELECT {row_hash} FROM latest {has_changed_rows})
        ) TO {quote_literal(temporary_path)} (FORMAT parquet, COMPRESSION zstd)
    """)
    replaced = store.put_shards(latest.table, [*kept_shards, store.put_shard(temporary_path)])
    if replaced.rows or replaced_text in history:
        history[replaced_text] = replaced


def _define_view(
    store: Store,
    database: duckdb.DuckDBPyConnection,
    name: str,
    files: Sequence[str],
    skipped_files: Collection[str],
) -> None:
    """Define the view `name` of `files` without `skipped_files`. It has columns even if empty."""
    paths = [store.root / file for file in files if file not in skipped_files]
    query = build_scan_query(None, paths or [store.root / files[0]])
    database.execute(f"CREATE OR REPLACE VIEW {name} AS {query}{'' if paths else ' LIMIT 0'}")
