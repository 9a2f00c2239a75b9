"""A project's published state, which is replaced when a run publishes or the config changes."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

from molpath_platform.assets.plan import AssetPlan
from molpath_platform.assets.project import load_project
from molpath_platform.engine.project import Project
from molpath_platform.errors import MolPathError
from molpath_platform.files import compute_digest
from molpath_platform.integrity import get_stamp
from molpath_platform.paths import CONFIG_NAME, WAREHOUSE_NAME
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.memory_cache import MemoryCache
from molpath_platform.warehouse.catalog import build_scan_query
from molpath_platform.warehouse.connection import connect
from molpath_platform.warehouse.quoting import quote_identifier
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.tables import ASSET_STATUS

_MAX_DERIVED_VALUE_COUNT = 32


class Snapshot:
    """Read one published warehouse, without the project's lock. The methods are thread-safe.

    Args:
        project: The project's config and store.
        version: Identifies the warehouse and the config.
        config_error: Set if `project` is an earlier one, because the config is invalid now.
    """

    def __init__(self, project: Project, version: str, config_error: str | None = None) -> None:
        self.project = project
        self.version = version
        self.config_error = config_error
        self.asset_plan = AssetPlan(project)
        # `connect` redefines views for its own connection only, so cursors cannot be used.
        self._database_lock = threading.Lock()
        self._database: duckdb.DuckDBPyConnection | None = None
        self._table_names: set[str] = set()
        self._derived_values = MemoryCache[Any](_MAX_DERIVED_VALUE_COUNT)
        if (project.root / WAREHOUSE_NAME).exists(follow_symlinks=False):
            self._database = connect(project.root)
            self._table_names = {name for (name,) in self._database.sql("SHOW TABLES").fetchall()}

    def read_table(
        self, name: str, columns: Sequence[str] = (), /, **column_values: object
    ) -> pl.DataFrame:
        """Read a declared table. What an earlier release did not publish is empty or null.

        Args:
            name: The table's name.
            columns: The columns to read. By default, all.
            column_values: Equality filters, by column name. None selects nulls.
        """
        table = ASSET_STATUS if name == "asset_status" else self.project.store.tables[name]
        if self._database is None or name not in self._table_names:
            return pl.DataFrame(schema=table.schema).select(columns or pl.all())
        source = f"{build_scan_query(table, ())} UNION ALL BY NAME FROM {quote_identifier(name)}"
        conditions = [
            f"{quote_identifier(column)} {'IS NULL' if value is None else '= ?'}"
            for column, value in column_values.items()
        ]
        query = (
            f"SELECT {', '.join(map(quote_identifier, columns)) or '*'} FROM ({source}) "
            f"WHERE {' AND '.join(conditions) or 'true'}"
        )
        parameters = [value for value in column_values.values() if value is not None]
        with self._database_lock:
            try:
                return self._database.sql(query, params=parameters).pl()
            except (duckdb.IOException, duckdb.InvalidInputException) as error:
                message = f"The table {name} cannot be read. Run `molpath run` to rebuild it."
                raise ViewerError(ErrorCode.DAMAGED, message) from error

    def read_row(
        self, name: str, columns: Sequence[str] = (), /, **column_values: object
    ) -> Row | None:
        """Return the first row that `read_table` finds with the same arguments, if any."""
        return next(self.read_table(name, columns, **column_values).iter_rows(named=True), None)

    def get_derived_value[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which is cached under `key` in this snapshot."""
        return self._derived_values.get_or_compute(key, compute)

    @cached_property
    def slides(self) -> pl.DataFrame:
        """Return a row of `slides` for each id, with `has_image` and `image_version`."""
        cohorts = self.project.config.cohorts
        sites = self.read_table("patients", ["cohort", "patient_id", "site"])
        has_image = (
            pl.col("cohort").is_in([name for name, cohort in cohorts.items() if cohort.slides])
            & pl.col("image_reason").is_null()
            # An image without a valid pixel size can be a photograph of the slide's label.
            & pl.all_horizontal(pl.col("path", "width_px", "mpp_source").is_not_null())
        )
        slides = (
            self.read_table("slides")
            .filter(pl.col("cohort").is_in(list(cohorts)))
            .sort("status", "path")
            .unique(["cohort", "slide_id"], keep="first")
            .join(sites, on=["cohort", "patient_id"], how="left", suffix="_of_patient")
            .with_columns(site=pl.coalesce("site_of_patient", "site"), has_image=has_image)
            .sort("cohort", "patient_id", "slide_id", nulls_last=True)
        )
        sources = slides.select("fingerprint", "decoding").iter_rows()
        versions = [compute_digest(*source) for source in sources]
        return slides.with_columns(image_version=pl.Series(versions, dtype=pl.String))

    @cached_property
    def _slide_indices(self) -> dict[tuple[str, str], int]:
        keys = self.slides.select("cohort", "slide_id").iter_rows()
        return {key: index for index, key in enumerate(keys)}

    def get_slide(self, cohort: str, slide_id: str) -> Row:
        """Return the row of `slides` with this `cohort` and `slide_id`."""
        self.require_results()
        index = self._slide_indices.get((cohort, slide_id))
        if index is None:
            raise ViewerError(ErrorCode.NOT_FOUND, f"Cohort {cohort} has no slide {slide_id}.")
        return self.slides.row(index, named=True)

    def require_results(self) -> None:
        """Raise ViewerError if no slide has been published."""
        if self.slides.is_empty():
            raise ViewerError(
                ErrorCode.NEVER_RUN, "This project has no results yet. Run `molpath run`."
            )


class SnapshotProvider:
    """Provide the latest snapshot of the project at `root`.

    Raises:
        ConfigError: The config is invalid at first. Later errors are reported by the snapshot.
    """

    def __init__(self, root: Path) -> None:
        self._project = load_project(root)
        self.root = self._project.root
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None

    def get_snapshot(self) -> Snapshot:
        """Return the current snapshot. Its predecessor is closed once no request uses it."""
        with self._lock:
            catalog_path = (self.root / WAREHOUSE_NAME).resolve()
            version = compute_digest(catalog_path, get_stamp(self.root / CONFIG_NAME))
            if self._snapshot is None or self._snapshot.version != version:
                self._snapshot = None
                self._snapshot = self._open_snapshot(version)
            return self._snapshot

    def _open_snapshot(self, version: str) -> Snapshot:
        try:
            snapshot = Snapshot(load_project(self.root), version)
        except MolPathError as error:
            # If the cause is in the warehouse and not in the config, this raises it again.
            return Snapshot(self._project, version, str(error))
        self._project = snapshot.project
        return snapshot
