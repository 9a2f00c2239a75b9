"""SQL models as assets, and SQL tests as their checks."""

from collections.abc import Iterable, Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import duckdb

from molpath_platform.assets.warehouse.history import update_history
from molpath_platform.assets.warehouse.tile_history import TILE_HISTORY_TABLE, get_pruning_sources
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import WHOLE, Asset, Step, StepOutput
from molpath_platform.engine.store import Store
from molpath_platform.errors import InputError, format_list, format_suggestion, is_disk_full_error
from molpath_platform.files import compute_digest
from molpath_platform.warehouse import unused_inputs
from molpath_platform.warehouse.catalog import (
    HISTORY_COMMENTS,
    open_workspace,
    resolve_stored_tables,
)
from molpath_platform.warehouse.quoting import quote_identifier, quote_literal
from molpath_platform.warehouse.schema import Table
from molpath_platform.warehouse.sql_models import SqlFile, load_sql_files
from molpath_platform.warehouse.tables import HISTORY_TABLES, RESERVED_NAMES

SQL_GROUP = "sql"


def build_sql_steps(
    project: Project, upstream_steps: Iterable[Step]
) -> tuple[list[Step], dict[str, SqlFile]]:
    """Build a step for each SQL model.

    Args:
        project: The project whose SQL files extend the built-in ones.
        upstream_steps: The steps that produce the built-in tables.

    Returns:
        The steps in topological order, and the tests that read no SQL model, by name. The
        warehouse step runs those tests.
    """
    models, tests = load_sql_files(project.root)
    tables = project.store.tables
    model_order, errors = _sort_models(models, tables)
    producers: dict[str, list[str]] = {}
    for step in upstream_steps:
        # Any step may add rows to `unused_inputs`.
        for table in (*step.asset.tables, unused_inputs.TABLE_NAME):
            producers.setdefault(table, []).append(step.id)
    model_names = models.keys() - tables.keys() - RESERVED_NAMES
    # A test runs with the last model that it reads.
    tests_by_model: dict[str | None, dict[str, SqlFile]] = {}
    for name, test in tests.items():
        last_model = max(test.source_tables & model_names, key=model_order.index, default=None)
        tests_by_model.setdefault(last_model, {})[name] = test
    steps = [
        _build_sql_step(
            name,
            models[name],
            tests_by_model.get(name, {}),
            errors.get(name),
            producers,
            model_names,
            project.store,
        )
        for name in model_order
    ]
    return steps, tests_by_model.get(None, {})


def _build_sql_step(
    name: str,
    model: SqlFile,
    tests: Mapping[str, SqlFile],
    error_message: str | None,
    producers: Mapping[str, list[str]],
    model_names: set[str],
    store: Store,
) -> Step:
    tables = store.tables
    source_tables = model.source_tables.union(
        *(test.source_tables - {name} for test in tests.values())
    )
    builtin_tables = {HISTORY_TABLES.get(table, table) for table in source_tables} & tables.keys()
    if source_tables & HISTORY_TABLES.keys():
        builtin_tables.add("models")
    optional_parents = [
        step_id
        for table in sorted(resolve_stored_tables(builtin_tables, tables))
        for step_id in producers.get(table, ())
    ]
    is_valid = error_message is None
    parent_models = sorted(source_tables & model_names) if is_valid else []
    required_parents = [f"sql/{parent}" for parent in parent_models]
    asset = Asset(
        f"sql/{name}",
        model.description,
        f"{SQL_GROUP}/{model.layer or 'models'}",
        (name,) if is_valid else (),
        code_version="2",
        kinds=("duckdb", "sql"),
        checks=tuple((test_name, test.description) for test_name, test in tests.items()),
    )
    sources = {file.label: compute_digest(file.query) for file in (model, *tests.values())}
    if TILE_HISTORY_TABLE in source_tables:
        sources |= get_pruning_sources(store)
    return Step(
        asset,
        None,
        partial(_materialize_sql_model, name, model, tests, source_tables, error_message),
        dict.fromkeys([*optional_parents, *required_parents], (WHOLE,)),
        {"problem": error_message},
        partial(dict, sources),
        frozenset(optional_parents),
    )


def run_sql_tests(
    database: duckdb.DuckDBPyConnection, tests: Mapping[str, SqlFile]
) -> dict[str, str | None]:
    """Run SQL tests. A test passes if its query returns no rows.

    Args:
        database: Connection with the tables that the tests read.
        tests: The tests by name.

    Returns:
        The failure message of each test, or None if it passed.
    """
    return {name: _run_test(database, test) for name, test in tests.items()}


def _run_test(database: duckdb.DuckDBPyConnection, test: SqlFile) -> str | None:
    if test.error_message:
        return f"{test.label}: {test.error_message}."
    try:
        rows = database.sql(test.query).limit(4).fetchall()
    except duckdb.Error as error:
        return f"{test.label}: {str(error).splitlines()[0]}"
    return f"{test.label} returns rows, such as {format_list(rows[:3])}." if rows else None


def _sort_models(
    models: Mapping[str, SqlFile], tables: Mapping[str, Table]
) -> tuple[list[str], dict[str, str]]:
    """Return the model names in topological order, and the error message of each invalid model."""
    valid_names = sorted({*models, *tables, *HISTORY_TABLES})
    errors = {}
    for name, model in models.items():
        if name in tables or name in RESERVED_NAMES:
            errors[name] = "a built-in table has this name. Rename the file"
        elif model.error_message:
            errors[name] = model.error_message
        elif unknown_tables := model.source_tables.difference(valid_names):
            table = min(unknown_tables)
            errors[name] = (
                f"there is no table {table!r} to read. {format_suggestion(table, valid_names)[:-1]}"
            )
    while True:
        graph = {
            name: () if name in errors else sorted(model.source_tables & models.keys())
            for name, model in models.items()
        }
        try:
            return list(TopologicalSorter(graph).static_order()), errors
        except CycleError as error:
            cycle = error.args[1]
            errors |= dict.fromkeys(cycle, f"it reads itself through the cycle {' → '.join(cycle)}")


def _materialize_sql_model(
    name: str,
    model: SqlFile,
    tests: Mapping[str, SqlFile],
    source_tables: frozenset[str],
    error_message: str | None,
    context: StepContext,
) -> StepOutput:
    if error_message:
        raise InputError(f"{model.label}: {error_message}.")
    project = context.project
    temporary_path = project.store.create_temporary_path()
    try:
        files = _list_table_files(context, source_tables)
        store = project.store
        with open_workspace(
            source_tables, store.tables, files, project.root, [store.state]
        ) as database:
            database.execute(f"CREATE TABLE {quote_identifier(name)} AS {model.query}")
            database.execute(
                f"COPY {quote_identifier(name)} TO {quote_literal(temporary_path)} (FORMAT parquet)"
            )
            comments = _collect_comments(model, database.table(name).columns, context)
            return StepOutput(
                {name: temporary_path},
                {"description": model.description, "comments": comments},
                checks=run_sql_tests(database, tests),
            )
    except duckdb.Error as error:
        if is_disk_full_error(error):
            raise
        raise InputError(f"{model.label}: {error}") from None


def _list_table_files(context: StepContext, source_tables: frozenset[str]) -> dict[str, list[Path]]:
    """Return the files of each table, with the history as it is about to be published."""
    store = context.project.store
    files: dict[str, list[Path]] = {}
    for record in filter(None, context.records.values()):
        for name, file in record.tables.items():
            files.setdefault(name, []).extend(store.get_table_paths(file))
    histories = {name: table for name, table in HISTORY_TABLES.items() if name in source_tables}
    entries = update_history(context, histories.values()).values() if histories else ()
    for name, table in histories.items():
        files[name] = [
            path
            for entry in entries
            if entry.table == table
            for path in store.get_table_paths(entry.file)
        ]
    return files


def _collect_comments(model: SqlFile, columns: list[str], context: StepContext) -> dict[str, str]:
    """Return each column's comment, inherited by name from a source table if `model` has none."""
    comments: dict[str, str] = {}
    for source in sorted(model.source_tables, reverse=True):
        if table := context.project.store.tables.get(HISTORY_TABLES.get(source, source)):
            comments |= table.comments | (HISTORY_COMMENTS if source in HISTORY_TABLES else {})
        elif record := context.records.get(f"sql/{source}"):
            comments |= record.data.get("comments", {})
    comments |= model.comments
    return {column: comments[column] for column in columns if column in comments}
