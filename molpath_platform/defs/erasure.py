"""Erase a project's runs and events from Dagster's storage, since they can show patients."""

import json
import shutil
import sqlite3
import time
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path

import dagster as dg
from dagster._core.instance.utils import RUNLESS_RUN_ID
from dagster._core.storage.event_log import schema
from sqlalchemy import or_

from molpath_platform.defs import names
from molpath_platform.defs.event_log import EventLog
from molpath_platform.defs.instance import (
    USER_VALUES_NAME,
    get_instance_directory,
    list_project_runs,
    open_instance,
)
from molpath_platform.engine.steps import Step
from molpath_platform.paths import STATE_NAME

_POSTGRES_TEXT_COLUMN_BY_TABLE = {
    "asset_check_executions": "evaluation_event",
    "asset_event_tags": "value",
    "asset_keys": "last_materialization",
    "event_logs": "event",
    "job_ticks": "tick_body",
    "run_tags": "value",
    "runs": "run_body",
}


def erase_run_log(root: Path, steps: Mapping[str, Step]) -> None:
    """Delete the runs, asset events and ticks of the project at `root`, which has `steps`.

    In a DAGSTER_HOME outside the project, other runs and assets are kept. Whether sensors and
    schedules are running is kept everywhere.
    """
    directory = get_instance_directory(root)
    is_shared = not directory.is_relative_to(root)
    with open_instance(root) as instance:
        runs = list_project_runs(instance, root) if is_shared else instance.get_runs()
        keys = {
            names.INPUTS_KEY,
            *(names.build_asset_key(step.asset.key) for step in steps.values()),
        }
        for run in runs:
            keys |= EventLog(instance).fetch_planned_keys(run.run_id)
        _delete_asset_events(instance, keys if is_shared else {*keys, *instance.get_asset_keys()})
        for run in runs:
            instance.delete_run(run.run_id)
            instance.compute_log_manager.delete_logs(prefix=[run.run_id])
        if not is_shared:
            instance.wipe()
        own_names = (names.REFRESH_SENSOR_NAME, names.STATUS_SENSOR_NAME, "ingest_")
        for state in instance.all_instigator_state():
            if not is_shared or state.instigator_name.startswith(own_names):
                instance.purge_ticks(state.instigator_origin_id, state.selector_id, time.time())
        _vacuum_postgres(instance)
    shutil.rmtree(root / STATE_NAME / USER_VALUES_NAME, ignore_errors=True)
    for path in {*directory.rglob("*.db"), *(root / STATE_NAME / "dagster").rglob("*.db")}:
        # SQLite keeps the bytes of deleted rows until the file is rewritten.
        with closing(sqlite3.connect(path, timeout=60, autocommit=True)) as database:
            database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def _delete_asset_events(instance: dg.DagsterInstance, keys: Collection[dg.AssetKey]) -> None:
    """Wiping only hides events, and those that were reported outside a run outlive all runs."""
    instance.wipe_assets(list(keys))
    storage = EventLog(instance).storage
    events = schema.SqlEventLogStorageTable
    tags = schema.AssetEventTagsTable
    key_strings = [key.to_string() for key in keys]
    is_check = events.c.dagster_event_type == dg.DagsterEventType.ASSET_CHECK_EVALUATION.value
    # The row of a check's event does not have the asset's key in a column.
    is_own_check = is_check & or_(
        *(events.c.event.contains(json.dumps(key.path), autoescape=True) for key in keys)
    )
    delete_events = events.delete().where(events.c.asset_key.in_(key_strings) | is_own_check)
    with storage.index_connection() as connection:
        connection.execute(tags.delete().where(tags.c.asset_key.in_(key_strings)))
        connection.execute(delete_events)
    with storage.run_connection(RUNLESS_RUN_ID) as connection:
        connection.execute(delete_events)


def _vacuum_postgres(instance: dg.DagsterInstance) -> None:
    """Rewrite the tables and their statistics, which keep the bytes of deleted rows."""
    storage = EventLog(instance).storage
    with storage.index_connection() as connection:
        if connection.dialect.name != "postgresql":
            return
        for table, column in _POSTGRES_TEXT_COLUMN_BY_TABLE.items():
            # Setting a column's type, even to the same one, drops the values that ANALYZE sampled.
            connection.exec_driver_sql(f"ALTER TABLE {table} ALTER COLUMN {column} TYPE text")
        tables = ", ".join(_POSTGRES_TEXT_COLUMN_BY_TABLE)
        connection.exec_driver_sql(f"VACUUM FULL {tables}, pg_statistic")
