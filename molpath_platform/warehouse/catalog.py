"""Build a DuckDB catalog from Parquet files, and publish it in one atomic step."""

import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path

import duckdb

from molpath_platform.paths import STATE_NAME, WAREHOUSE_NAME
from molpath_platform.warehouse.lineage import extract_table_names
from molpath_platform.warehouse.quoting import escape_glob, quote_identifier, quote_literal
from molpath_platform.warehouse.schema import Table
from molpath_platform.warehouse.tables import HISTORY_TABLES

FORMAT_VERSION = 1
REPLACED_AT = "replaced_at"
HISTORY_LAYOUT = f"""
    is_current BOOLEAN Whether the row belongs to the current model version and was not replaced.
    {REPLACED_AT} TIMESTAMP When the row was changed or removed under one model version, in UTC."""
HISTORY_COMMENTS = Table("", HISTORY_LAYOUT).comments
_BLOCK_BYTES = 16_384
_RETAINED_CATALOG_COUNT = 3
_METADATA_TABLE = Table(
    "Metadata of this warehouse.",
    """
    format_version INTEGER The version of the warehouse format.
    project_dir VARCHAR The project directory at the time of publication.
    simulated BOOLEAN Whether its data is simulated.""",
)
_VIEWS_TABLE = Table(
    "Definitions of the views of Parquet files, used to redefine them after the project is moved.",
    """
    name VARCHAR The view name.
    query VARCHAR The SELECT statement that defines the view.""",
)

type TableFiles = Mapping[str, Sequence[Path]]


def resolve_stored_tables(names: Iterable[str], tables: Mapping[str, Table]) -> set[str]:
    """Return `names`, with each derived table in `tables` replaced by those that it reads."""
    stored_names: set[str] = set()
    for name in names:
        query = tables[name].query if name in tables else None
        stored_names |= extract_table_names(query) if query else {name}
    return stored_names


def build_scan_query(table: Table | None, files: Sequence[Path]) -> str:
    """Return a query that selects all rows of a table.

    Args:
        table: The table's declaration, required only if `files` is empty.
        files: The table's Parquet files. Without any, the query returns zero rows.
    """
    queries = []
    if table is not None:
        nulls = (
            f"NULL::{column.sql_type} AS {quote_identifier(column.name)}"
            for column in table.columns
        )
        queries.append(f"(SELECT {', '.join(nulls)} LIMIT 0)")
    if files:
        paths = ", ".join(quote_literal(escape_glob(file)) for file in files)
        queries.append(
            f"SELECT * FROM read_parquet([{paths}], union_by_name = true, "
            "hive_partitioning = false)"
        )
    # Joining by name fills the columns that files from earlier releases lack with nulls.
    return " UNION ALL BY NAME ".join(queries)


def add_history_columns(history_query: str, database: duckdb.DuckDBPyConnection) -> str:
    """Return a query that adds the columns `is_current` and `replaced_at` to a history table.

    Args:
        history_query: Query that selects the rows of the history table.
        database: Connection whose `models` table lists the current model versions.
    """
    versions = database.sql("SELECT DISTINCT study || ' ' || model_version FROM models ORDER BY 1")
    current_versions = ", ".join(
        ["''", *(quote_literal(version) for (version,) in versions.fetchall())]
    )
    return f"""
        SELECT
            * EXCLUDE ({REPLACED_AT}),
            {REPLACED_AT} IS NULL
                AND study || ' ' || model_version IN ({current_versions}) AS is_current,
            {REPLACED_AT}
        FROM (({history_query}) UNION ALL BY NAME (SELECT NULL::TIMESTAMP AS {REPLACED_AT} LIMIT 0))
    """


def connect_temporary(root: Path) -> duckdb.DuckDBPyConnection:
    """Return an in-memory database that spills to the store of the project at `root`."""
    return duckdb.connect(config={"temp_directory": str(root / STATE_NAME / "spill")})


@contextmanager
def open_workspace(
    names: Iterable[str],
    tables: Mapping[str, Table],
    files: TableFiles,
    root: Path,
    extra_directories: Iterable[Path] = (),
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a temporary database whose file access is restricted to the project's store.

    Args:
        names: Tables to define as views.
        tables: The project's declared tables by name.
        files: Parquet files by table name.
        root: The project directory.
        extra_directories: Further accessible directories, such as the store of a dry run.
    """
    names = set(names)
    source_names = resolve_stored_tables(names - HISTORY_TABLES.keys(), tables)
    if names & HISTORY_TABLES.keys():
        source_names.add("models")
    with connect_temporary(root) as database:
        for name in sorted(source_names):
            if name in tables or files.get(name):
                query = build_scan_query(tables.get(name), files.get(name, ()))
                database.execute(f"CREATE VIEW {quote_identifier(name)} AS {query}")
        for name in names - resolve_stored_tables(names, tables):
            database.execute(f"CREATE VIEW {quote_identifier(name)} AS {tables[name].query}")
        for name in names & HISTORY_TABLES.keys():
            query = add_history_columns(
                build_scan_query(tables[HISTORY_TABLES[name]], files[name]), database
            )
            database.execute(f"CREATE VIEW {quote_identifier(name)} AS {query}")
        allowed_directories = [
            spelling
            for directory in {root / STATE_NAME, *extra_directories}
            for spelling in (str(directory), escape_glob(directory))
        ]
        database.execute("SET allowed_directories = ?", [allowed_directories])
        database.execute("SET enable_external_access = false")
        yield database


class Catalog:
    """A writable DuckDB catalog that is not published yet."""

    def __init__(self, database: duckdb.DuckDBPyConnection) -> None:
        self.database = database

    def fill_table(self, name: str, query: str, table: Table, *, is_large: bool) -> None:
        """Give rows to a table that the catalog's template declared.

        Args:
            name: The table name.
            query: SELECT statement that returns the rows.
            table: The table's declaration.
            is_large: Whether to replace the table by a view.
        """
        if not is_large:
            rows = self.database.sql(query)
            empty_rows = self.database.table(quote_identifier(name))
            if (rows.columns, rows.types) == (empty_rows.columns, empty_rows.types):
                self.database.execute(f"INSERT INTO {quote_identifier(name)} {query}")
                return
        self.drop_table(name)
        self.add_table(name, query, table.description, table.comments, is_large=is_large)

    def add_table(
        self,
        name: str,
        query: str,
        description: str,
        comments: Mapping[str, str],
        *,
        is_large: bool = False,
    ) -> None:
        """Add a table with its comments.

        Args:
            name: The table name.
            query: SELECT statement that returns the rows.
            description: The table comment.
            comments: Column comments by column name.
            is_large: Whether to create a view. Otherwise the rows are copied into the catalog,
                so that they remain readable if the file is moved.
        """
        kind = "VIEW" if is_large else "TABLE"
        self.database.execute(f"CREATE {kind} {quote_identifier(name)} AS {query}")
        if is_large:
            self.database.execute("INSERT INTO molpath_views VALUES (?, ?)", [name, query])
        statements = [f"COMMENT ON {kind} {quote_identifier(name)} IS {quote_literal(description)}"]
        statements += (
            f"COMMENT ON COLUMN {quote_identifier(name)}.{quote_identifier(column)} IS "
            f"{quote_literal(text)}"
            for column, text in comments.items()
        )
        self.database.execute(";".join(statements))

    def drop_table(self, name: str) -> None:
        """Drop the table or view `name`."""
        is_view = self.database.execute(
            "DELETE FROM molpath_views WHERE name = ? RETURNING name", [name]
        ).fetchall()
        self.database.execute(f"DROP {'VIEW' if is_view else 'TABLE'} {quote_identifier(name)}")


@lru_cache(4)
def build_template(tables: tuple[tuple[str, Table], ...]) -> bytes:
    """Return the content of a catalog file that has these (name, declaration) `tables`, empty."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, WAREHOUSE_NAME)
        with _open_for_writing(path) as catalog:
            for name, table in tables:
                _add_empty_table(catalog, name, table)
        return path.read_bytes()


@contextmanager
def publish_catalog(
    root: Path, *, simulated: bool, template_path: Path | None = None
) -> Iterator[Catalog]:
    """Yield a new catalog, and publish it atomically if the block succeeds.

    Each catalog has a separate directory, so that open connections keep their snapshot.

    Args:
        root: The project directory.
        simulated: The value of `molpath_meta.simulated`.
        template_path: A file from `build_template`, whose tables the catalog starts with.
    """
    with _write_catalog(root) as catalog:
        if template_path:
            # A copy of the file itself would keep the template's blocks as free space.
            catalog.database.execute(
                f"ATTACH {quote_literal(template_path)} AS template (READ_ONLY); "
                "COPY FROM DATABASE template TO warehouse (SCHEMA)"
            )
        for name, table in {"molpath_views": _VIEWS_TABLE, "molpath_meta": _METADATA_TABLE}.items():
            _add_empty_table(catalog, name, table)
        catalog.database.execute(
            "INSERT INTO molpath_meta VALUES (?, ?, ?)", [FORMAT_VERSION, str(root), simulated]
        )
        yield catalog


def amend_catalog(root: Path, retained_path: Path | None) -> AbstractContextManager[Catalog]:
    """Yield a copy of the published catalog, and publish it atomically if the block succeeds.

    Args:
        root: The project directory.
        retained_path: An earlier catalog that must not be deleted.
    """
    return _write_catalog(root, root / WAREHOUSE_NAME, retained_path)


def list_catalogs(root: Path) -> list[Path]:
    """Return the paths of the retained catalogs of the project at `root`."""
    return list((root / STATE_NAME / "catalogs").glob(f"*/{WAREHOUSE_NAME}"))


def link_catalog(root: Path, path: Path) -> None:
    """Atomically make the catalog at `path` the warehouse of the project at `root`."""
    link_path = path.with_name("link")
    link_path.unlink(missing_ok=True)
    link_path.symlink_to(path.relative_to(root))
    link_path.replace(root / WAREHOUSE_NAME)


def _add_empty_table(catalog: Catalog, name: str, table: Table) -> None:
    catalog.add_table(name, build_scan_query(table, ()), table.description, table.comments)


@contextmanager
def _open_for_writing(path: Path) -> Iterator[Catalog]:
    """Yield the catalog at `path`, which is created if missing, in one transaction."""
    # Clients from DuckDB 1.1 on read this format. Each table takes at least one block.
    block_option = "" if path.exists() else f", BLOCK_SIZE {_BLOCK_BYTES}"
    with duckdb.connect() as database:
        database.execute(
            f"ATTACH {quote_literal(path)} AS warehouse (STORAGE_VERSION 'v1.0.0'{block_option}); "
            "USE warehouse; SET enable_progress_bar = false; BEGIN"
        )
        yield Catalog(database)
        database.execute("COMMIT; CHECKPOINT warehouse")


@contextmanager
def _write_catalog(
    root: Path, source_path: Path | None = None, retained_path: Path | None = None
) -> Iterator[Catalog]:
    catalogs_directory = root / STATE_NAME / "catalogs"
    directory = catalogs_directory / uuid.uuid4().hex[:12]
    directory.mkdir(parents=True)
    path = directory / WAREHOUSE_NAME
    try:
        if source_path:
            shutil.copyfile(source_path, path)
        with _open_for_writing(path) as catalog:
            yield catalog
        link_catalog(root, path)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    previous_directories = sorted(
        set(catalogs_directory.iterdir()) - {directory, (retained_path or path).parent},
        key=lambda previous_directory: previous_directory.stat().st_mtime,
    )
    for previous_directory in previous_directories[: 1 - _RETAINED_CATALOG_COUNT]:
        shutil.rmtree(previous_directory, ignore_errors=True)
