"""Cache an empty catalog of the declared tables, whose many column comments are slow to write."""

from dataclasses import replace
from pathlib import Path

import duckdb

from molpath_platform.engine.cache import CacheEntry
from molpath_platform.engine.project import Project
from molpath_platform.files import compute_digest, write_bytes
from molpath_platform.warehouse.catalog import HISTORY_LAYOUT, build_template
from molpath_platform.warehouse.schema import Table
from molpath_platform.warehouse.tables import HISTORY_TABLES

_VERSION = "1"
_SUFFIX = ".duckdb"


def declare_history_table(name: str, source: Table) -> Table:
    """Return the declaration of the history table `name`, whose rows are those of `source`."""
    description = f"Every row of {HISTORY_TABLES[name]} that was ever published."
    return replace(source, description=description, layout=source.layout + HISTORY_LAYOUT)


def prepare_template(project: Project) -> CacheEntry:
    """Return the complete cache entry of the template for the tables of `project`."""
    declared_tables = project.store.tables
    tables = {name: table for name, table in declared_tables.items() if table.query is None}
    for name, source in HISTORY_TABLES.items():
        tables[name] = declare_history_table(name, declared_tables[source])
    key = compute_digest(_VERSION, duckdb.__version__, tables)
    entry = project.get_cache_entry("templates", key)
    if project.read_result(entry) is None:
        write_bytes(get_template_path(entry), build_template(tuple(tables.items())))
        entry.commit_result({"files": [_SUFFIX]})
    return entry


def get_template_path(entry: CacheEntry) -> Path:
    """Return the DuckDB file of the template `entry`."""
    return entry.get_path(_SUFFIX)
