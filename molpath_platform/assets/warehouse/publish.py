"""The `warehouse` step, which atomically publishes all tables as one DuckDB file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from molpath_platform.assets.plan import WAREHOUSE
from molpath_platform.assets.user_definitions import DefinitionIndex, build_user_steps
from molpath_platform.assets.warehouse.history import update_history
from molpath_platform.assets.warehouse.sql import run_sql_tests
from molpath_platform.assets.warehouse.status import add_status_table, update_report_notices
from molpath_platform.assets.warehouse.template import (
    declare_history_table,
    get_template_path,
    prepare_template,
)
from molpath_platform.engine import pruning
from molpath_platform.engine.cache import CacheEntry
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.freshness import Plan, StepState, StepStatus, make_plan
from molpath_platform.engine.history import History, get_history_paths
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole
from molpath_platform.engine.store import MaterializationRecord, Store, StoredTable
from molpath_platform.errors import MolPathError
from molpath_platform.files import compute_digest
from molpath_platform.paths import REPORTS_NAME, WAREHOUSE_NAME
from molpath_platform.warehouse.catalog import (
    Catalog,
    add_history_columns,
    build_scan_query,
    publish_catalog,
)
from molpath_platform.warehouse.connection import connect
from molpath_platform.warehouse.sql_models import SqlFile
from molpath_platform.warehouse.tables import HISTORY_TABLES

_MAX_COPIED_ROWS = 300_000


def append_final_steps(
    project: Project,
    steps: Mapping[str, Step],
    tests: Mapping[str, SqlFile],
    index: DefinitionIndex | None,
) -> dict[str, Step]:
    """Return `steps`, followed by the project's own definitions and the warehouse step.

    Args:
        project: The project to publish.
        steps: The built-in steps and the SQL models by id, parents first.
        tests: The SQL tests to run on the published warehouse, by name.
        index: The project's own definitions, or None for the stored index.
    """
    early_steps, late_steps = build_user_steps(project.root, steps, index)
    published_steps = {**steps, **{step.id: step for step in early_steps}}
    late_ids = [step.id for step in late_steps]
    warehouse = _build_warehouse_step(project, published_steps, tests, late_ids)
    return published_steps | {step.id: step for step in (warehouse, *late_steps)}


def _build_warehouse_step(
    project: Project,
    steps: Mapping[str, Step],
    tests: Mapping[str, SqlFile],
    late_ids: Sequence[str],
) -> Step:
    """Build the step that publishes `steps`, and the failures of its descendants `late_ids`."""
    asset = Asset(
        WAREHOUSE,
        f"{WAREHOUSE_NAME}: every table, published together. Query it with `molpath sql`.",
        "results",
        kinds=("duckdb",),
        checks=tuple((name, test.description) for name, test in tests.items()),
    )

    def list_sources() -> dict[str, str]:
        sources = {test.label: compute_digest(test.query) for test in tests.values()}
        # A read-write client's edits stay in the write-ahead log until it closes the file.
        if (project.root / WAREHOUSE_NAME).resolve().with_suffix(".duckdb.wal").exists():
            sources["edits by a client"] = "present"
        for step_id, status in _list_failed_statuses(project.store, late_ids).items():
            sources[f"the failure of {step_id}"] = compute_digest(status.reason)
        return sources

    settings = {
        "the project's directory": project.root,
        "simulated": project.config.simulated,
        "tables": compute_digest(list(project.store.tables.items())),
    }
    return Step(
        asset,
        None,
        partial(_materialize_warehouse, steps, late_ids, tests),
        depend_on_whole(*steps),
        settings,
        list_sources,
        frozenset(steps),
        observed_steps=steps,
    )


def publish_empty_warehouse(project: Project) -> None:
    """Publish empty tables if `project` has no warehouse, so that it opens during the first run."""
    has_link = os.path.lexists(project.root / WAREHOUSE_NAME)
    if not has_link and project.store.get_record(WAREHOUSE) is None:
        with _publish_from_template(project, prepare_template(project)) as catalog:
            _fill_catalog(catalog, project.store, [], {}, {}, {})


def _publish_from_template(
    project: Project, template: CacheEntry
) -> AbstractContextManager[Catalog]:
    return publish_catalog(
        project.root, simulated=project.config.simulated, template_path=get_template_path(template)
    )


def _materialize_warehouse(
    steps: Mapping[str, Step],
    late_ids: Sequence[str],
    tests: Mapping[str, SqlFile],
    context: StepContext,
) -> StepOutput:
    """Publish the latest output of every step, and its staleness in `asset_status`."""
    project = context.project
    store = project.store
    link_path = project.root / WAREHOUSE_NAME
    previous_record = store.get_record(WAREHOUSE)
    if link_path.is_file() and not link_path.is_symlink() and previous_record is None:
        raise MolPathError(
            f"{link_path} was not created by this project. Move it, so that it is not replaced."
        )
    for failure in filter(None, map(store.get_failure, steps)):
        if failure.is_fatal:
            raise MolPathError(f"The last state stays published. {failure.message}")

    records = {step_id: record for step_id, record in context.records.items() if record}
    current_tables = []
    table_metadata = {}
    for record in records.values():
        for name, file in record.tables.items():
            if not name.startswith("_"):
                store.get_table_paths(file)
                current_tables.append(StoredTable(name, file, record.rows[name]))
                table_metadata[name] = record.data
    history = update_history(context, HISTORY_TABLES.values())
    plan = make_plan(steps, store)
    history_files = pruning.list_table_files(store, (entry.file for entry in history.values()))
    read_files = history_files | pruning.list_table_files(
        store, (entry.file for entry in current_tables)
    )
    template = prepare_template(project)
    context.cache_entries.append(template)
    with _publish_from_template(project, template) as catalog:
        statuses = plan | _list_failed_statuses(store, late_ids)
        _fill_catalog(catalog, store, current_tables, history, statuses, table_metadata)
        # The grace period of the files that only the outgoing catalog reads starts now.
        if previous_record:
            for file in set(previous_record.data["reads"]) - read_files:
                store.restart_grace_period(file)
    update_report_notices(store, steps, plan)
    delete_reports(store, store.retain_steps([*steps, WAREHOUSE, *late_ids]))
    pruning.delete_files(pruning.find_unused_tables(store))
    with connect(project.root) as database:
        checks = run_sql_tests(database, tests)
    return StepOutput(
        data={
            "reads": sorted(read_files),
            "total_rows": sum(entry.rows for entry in current_tables),
        },
        files=[
            link_path,
            *get_history_paths(store.state),
            *(project.root / file for file in sorted(history_files)),
        ],
        checks=checks,
    )


def delete_reports(store: Store, records: Iterable[MaterializationRecord]) -> None:
    """Delete the pages and figures that `records` wrote, and any directories left empty."""
    for record in records:
        for file in record.files:
            if file.startswith(f"{REPORTS_NAME}/"):
                path = store.root / file
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    path.parent.rmdir()


def _list_failed_statuses(store: Store, step_ids: Iterable[str]) -> Plan:
    return {
        step_id: StepStatus(StepState.FAILED, failure.message)
        for step_id in step_ids
        if (failure := store.get_failure(step_id))
    }


def replace_history_table(catalog: Catalog, store: Store, name: str, history: History) -> None:
    """Replace the history table `name` of `catalog` by the rows that `history` has in `store`."""
    source = HISTORY_TABLES[name]
    table = declare_history_table(name, store.tables[source])
    query, is_large = _build_table_query(store, source, history.values())
    catalog.drop_table(name)
    query = add_history_columns(query, catalog.database)
    catalog.add_table(name, query, table.description, table.comments, is_large=is_large)


def _build_table_query(
    store: Store, name: str, candidates: Iterable[StoredTable]
) -> tuple[str, bool]:
    """Return a query for the rows of the table `name`, and whether they are too many to copy."""
    entries = [entry for entry in candidates if entry.table == name]
    paths = [
        store.root / file for entry in entries for file in store.list_parquet_files(entry.file)
    ]
    is_large = sum(entry.rows for entry in entries) > _MAX_COPIED_ROWS
    return build_scan_query(store.tables.get(name), paths), is_large


def _fill_catalog(
    catalog: Catalog,
    store: Store,
    current_tables: Sequence[StoredTable],
    history: History,
    statuses: Plan,
    table_metadata: Mapping[str, Mapping[str, Any]],
) -> None:
    """Fill the tables of the template of `catalog`, and add the derived and undeclared ones."""
    for name, table in store.tables.items():
        if table.query is None and name in table_metadata:
            query, is_large = _build_table_query(store, name, current_tables)
            catalog.fill_table(name, query, table, is_large=is_large)
    for name, table in store.tables.items():
        if table.query is not None:
            catalog.add_table(name, table.query, table.description, table.comments)
    for name in sorted(table_metadata.keys() - store.tables.keys()):
        query, is_large = _build_table_query(store, name, current_tables)
        metadata = table_metadata[name]
        comments = metadata.get("comments", {})
        catalog.add_table(name, query, metadata["description"], comments, is_large=is_large)
    for name, source in HISTORY_TABLES.items():
        if any(entry.table == source for entry in history.values()):
            query, is_large = _build_table_query(store, source, history.values())
            table = declare_history_table(name, store.tables[source])
            query = add_history_columns(query, catalog.database)
            catalog.fill_table(name, query, table, is_large=is_large)
    add_status_table(catalog, store, statuses)
