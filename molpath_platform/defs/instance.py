"""Dagster's instance storage, the tags of a project's runs, and cleanup after a crash."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import dagster as dg
from dagster._core.storage.event_log import SqliteEventLogStorage
from dagster._core.storage.sqlite import SQLITE_BUSY_TIMEOUT_SECONDS
from dagster._core.storage.sqlite_storage import DagsterSqliteStorage
from sqlalchemy import Connection, Engine, NullPool, create_engine

from molpath_platform.defs.home import prepare_dagster_home
from molpath_platform.engine.freshness import compute_external_digest
from molpath_platform.engine.locks import try_lock_project
from molpath_platform.engine.progress import log_message
from molpath_platform.engine.steps import Step
from molpath_platform.errors import ConfigError
from molpath_platform.files import compute_digest
from molpath_platform.paths import PROJECT_VARIABLE, STATE_NAME, resolve_project_root

USER_VALUES_NAME = "asset_values"
"""The store's directory for the values of users' assets and ops that are not frames."""
QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# The UI hides tags with this prefix.
_PROJECT_TAG = ".dagster/molpath_project"
_LOCK_TAG = ".dagster/molpath_lock"
_INPUTS_TAG = ".dagster/molpath_inputs"
_EARLIER_LOCK_TAG = "molpath/held_lock"
_RUN_START_TIMEOUT_S = 120
_ENGINE_CACHE_SIZE = 8
_NO_OP_COMPUTE_LOGS = {
    "module": "dagster.core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}
UNFINISHED_STATUSES = [
    dg.DagsterRunStatus[name]
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]


class _EventLogStorage(SqliteEventLogStorage):
    """Reuse SQLAlchemy's engines. Dagster creates one for each query, and so compiles it again."""

    @cached_property
    def _get_engine(self) -> Callable[[str], Engine]:
        @lru_cache(_ENGINE_CACHE_SIZE)
        def get_engine(shard: str) -> Engine:
            # Without a pool no file stays open, so another process can delete or vacuum it.
            return create_engine(
                self.conn_string_for_shard(shard),
                poolclass=NullPool,
                connect_args={"timeout": SQLITE_BUSY_TIMEOUT_SECONDS},
            )

        return get_engine

    @contextmanager
    def _connect(self, shard: str) -> Iterator[Connection]:
        with self._db_lock:
            engine = self._get_engine(shard)
            if shard not in self._initialized_dbs:
                self._initdb(engine)
                self._initialized_dbs.add(shard)
            with engine.begin() as connection:
                yield connection


class ProjectStorage(DagsterSqliteStorage):
    """Store runs in SQLite inside the project, so that `dagster dev` needs no DAGSTER_HOME."""

    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        super().__init__(base_dir, inst_data)
        self._event_log_storage = _EventLogStorage(self._event_log_storage._base_dir)

    @classmethod
    def config_type(cls) -> Any:
        return {}

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Any:
        return cls.from_local(str(resolve_project_root() / STATE_NAME / "dagster"), inst_data)


def open_instance(root: Path, *, captures_output: bool = True) -> dg.DagsterInstance:
    """Open the Dagster instance of the project at `root`. DAGSTER_HOME takes precedence.

    Args:
        root: The project directory.
        captures_output: Whether runs redirect stdout and stderr to files. Dagster echoes those
            from subprocesses, which print a traceback on Ctrl-C.
    """
    overrides = None if captures_output else {"compute_logs": _NO_OP_COMPUTE_LOGS}
    prepare_dagster_home(root)
    # ProjectStorage has no config, and reads the variable while the instance is constructed.
    previous_value = os.environ.get(PROJECT_VARIABLE)
    os.environ[PROJECT_VARIABLE] = str(root)
    try:
        return dg.DagsterInstance.local_temp(str(get_instance_directory(root)), overrides)
    except dg.DagsterInvalidConfigError as error:  # Such as an unset environment variable.
        problems = " ".join(
            problem.message.partition("Stack Trace:")[0].strip() for problem in error.errors
        )
        raise ConfigError(f"dagster.yaml: {problems}") from None
    finally:
        if previous_value is None:
            del os.environ[PROJECT_VARIABLE]
        else:
            os.environ[PROJECT_VARIABLE] = previous_value


def get_instance_directory(root: Path) -> Path:
    """Return Dagster's home for the project at `root`."""
    return Path(os.environ.get("DAGSTER_HOME") or root / STATE_NAME / "dagster")


def delete_damaged_run_log(root: Path) -> bool:
    """Delete the damaged SQLite files of the project at `root`. Return whether there were any."""
    directory = root / STATE_NAME / "dagster"
    paths = list(directory.rglob("*.db"))
    damaged_paths = [path for path in paths if not _is_database_intact(path)]
    for path in damaged_paths:
        log_message(f"{path} is damaged, and is replaced. It held only Dagster's run log.")
        for suffix in ("", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
    return bool(damaged_paths)


def _is_database_intact(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as database:
            return database.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.OperationalError:  # Locked or unreadable, which is not damage.
        return True
    except sqlite3.DatabaseError:
        return False


def build_project_tags(root: Path) -> dict[str, str]:
    """Return the tags of every run of the project at `root`."""
    return {_PROJECT_TAG: compute_digest(root)}


def build_lock_tags(root: Path) -> dict[str, str]:
    """Return the tags of a run that holds the lock of the project at `root`."""
    return build_project_tags(root) | {_LOCK_TAG: compute_digest(root)}


def build_inputs_tags(steps: Mapping[str, Step]) -> dict[str, str]:
    """Return the tags that identify the files, settings and code of `steps` that a run saw."""
    return {_INPUTS_TAG: compute_external_digest(steps)}


def list_project_runs(instance: dg.DagsterInstance, root: Path) -> list[dg.DagsterRun]:
    """Return the runs in `instance` of the project at `root`."""
    return _list_tagged_runs(instance, root, _PROJECT_TAG)


def is_run_in_progress(instance: dg.DagsterInstance, root: Path) -> bool:
    """Return whether a run holds the lock of the project at `root`, or is about to."""
    with try_lock_project(root) as is_free:
        if not is_free:
            return True
    runs_filter = dg.RunsFilter(statuses=UNFINISHED_STATUSES, tags=build_project_tags(root))
    # A run that has not acquired the free lock by the timeout was killed while it started.
    return any(
        record.dagster_run.status == dg.DagsterRunStatus.QUEUED
        or record.update_timestamp.timestamp() > time.time() - _RUN_START_TIMEOUT_S
        for record in instance.get_run_records(runs_filter)
        if _LOCK_TAG not in record.dagster_run.tags
    )


def fail_orphaned_runs(
    instance: dg.DagsterInstance, root: Path, current_run_id: str | None = None
) -> bool:
    """End the unfinished runs that acquired the project's lock. Return whether one had crashed.

    The caller must hold the lock, which proves that their processes have exited.

    Args:
        instance: The Dagster instance.
        root: The project directory.
        current_run_id: The caller's run, which is skipped.
    """
    has_crashed_run = False
    for run in _list_tagged_runs(instance, root, _LOCK_TAG, UNFINISHED_STATUSES):
        if run.run_id == current_run_id:
            continue
        if run.status == dg.DagsterRunStatus.CANCELING:
            instance.report_run_canceled(run)
        else:
            instance.report_run_failed(
                run, "The run's process exited. Finished work is kept for the next run."
            )
            has_crashed_run = True
    return has_crashed_run


def _list_tagged_runs(
    instance: dg.DagsterInstance,
    root: Path,
    tag: str,
    statuses: list[dg.DagsterRunStatus] | None = None,
) -> list[dg.DagsterRun]:
    return [
        record.dagster_run
        for name in (tag, _EARLIER_LOCK_TAG)
        for record in instance.get_run_records(
            dg.RunsFilter(statuses=statuses, tags={name: compute_digest(root)})
        )
    ]
