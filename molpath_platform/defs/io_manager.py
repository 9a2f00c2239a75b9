"""The IO manager, which loads the store's tables as Polars frames and stores users' frames."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg
import polars as pl

from molpath_platform.defs.metadata import build_preview_value, get_main_table
from molpath_platform.defs.names import build_asset_key
from molpath_platform.engine.steps import Step
from molpath_platform.engine.store import Store
from molpath_platform.errors import InputError, MolPathError, format_suggestion


@dataclass
class TableIOManager(dg.IOManager):
    """Pass the tables of steps as frames, and leave any other value to `file_manager`."""

    store: Store
    steps: Mapping[str, Step]
    file_manager: dg.IOManager
    frames: dict[str, pl.DataFrame]
    """Receives the frames of users' assets by step id, until their records are committed."""
    update_steps: Callable[[dg.InputContext, list[str]], None]
    """Brings the steps with these ids up to date before they are loaded."""

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        """Keep `obj` for the store if it is the frame of a step."""
        steps = self._find_steps(context)
        if len(steps) == 1 and isinstance(obj, pl.DataFrame | pl.LazyFrame):
            frame = obj.lazy().collect()
            self.frames[steps[0].id] = frame
            context.add_output_metadata(
                {"dagster/row_count": len(frame), "preview": build_preview_value(frame.lazy())}
            )
        else:
            self.file_manager.handle_output(context, obj)

    def load_input(self, context: dg.InputContext) -> Any:
        """Return the rows of all the requested partitions: lazily, if the input is a LazyFrame."""
        steps = self._find_steps(context)
        try:
            self.update_steps(context, [step.id for step in steps])
            table_name = (context.definition_metadata or {}).get("table")
            frames = [self._scan_table(step, table_name) for step in steps]
        except MolPathError as error:
            raise dg.Failure(str(error), allow_retries=False) from None
        tables = [frame for frame in frames if frame is not None]
        if not tables:
            return self.file_manager.load_input(context)
        table = pl.concat(tables, how="diagonal_relaxed")
        return table if context.dagster_type.typing_type is pl.LazyFrame else table.collect()

    def _find_steps(self, context: dg.InputContext | dg.OutputContext) -> list[Step]:
        if not context.has_asset_key:
            return []
        cohorts = context.asset_partition_keys if context.has_asset_partitions else [None]
        return [
            step
            for step in self.steps.values()
            if step.cohort in cohorts and build_asset_key(step.asset.key) == context.asset_key
        ]

    def _scan_table(self, step: Step, table_name: str | None) -> pl.LazyFrame | None:
        """Return None for a user's asset whose value is not a frame."""
        record = self.store.get_record(step.id)
        if record is None:
            raise MolPathError(f"{step.id} has not been built yet. Materialize it first.")
        table_name = table_name or get_main_table(step.asset, record)
        if table_name is None and step.asset.is_user_defined:
            return None
        if table_name is None:
            raise InputError(f"{step.id} has no table to load. List it in `deps` instead.")
        if table_name not in record.tables:
            suggestion = format_suggestion(table_name, step.asset.tables)
            raise InputError(f"{step.id} has no table {table_name!r}. {suggestion}")
        rows = self.store.scan_table(record, table_name)
        if step.cohort and not step.asset.is_user_defined and "cohort" not in rows.collect_schema():
            return rows.select(pl.lit(step.cohort).alias("cohort"), pl.all())
        return rows
