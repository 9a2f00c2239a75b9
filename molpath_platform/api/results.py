"""Read-only access to the stored results of a project."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import polars as pl

from molpath_platform.assets.graph import build_analysis_steps, load_results
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.freshness import describe_causes, include_ancestors, make_plan
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import format_step_id
from molpath_platform.engine.store import MaterializationRecord


class ProjectResults:
    """Read the last output of each step, without executing any.

    Args:
        project: The project to read.
        step_ids: If set, all other steps count as not materialized.
    """

    def __init__(self, project: Project, step_ids: Collection[str] | None = None) -> None:
        self.project = project
        self.config = project.config
        self.context = load_results(project)
        """The argument for the loading functions of `assets`."""
        if step_ids is not None:
            records = {
                step_id: record if step_id in step_ids else None
                for step_id, record in self.context.records.items()
            }
            self.context = replace(self.context, records=records)

    @cached_property
    def asset_plan(self) -> AssetPlan:
        """Return the tilings, encoders and inputs of the project's config."""
        return AssetPlan(self.project)

    def get_record(self, asset_key: str, cohort: str | None) -> MaterializationRecord | None:
        """Return the record of `asset_key` for `cohort`, or None if it is not materialized."""
        return self.context.records.get(format_step_id(asset_key, cohort))

    def get_step_context(self, asset_key: str, cohort: str) -> StepContext:
        """Return the inputs of the step for `asset_key` and `cohort`, to rebuild its jobs."""
        return load_results(self.project, format_step_id(asset_key, cohort))

    def read_table(
        self, asset_key: str, cohort: str, table_name: str, /, **column_values: object
    ) -> pl.DataFrame:
        """Read the rows of a materialized table.

        Args:
            asset_key: The asset that holds the table.
            cohort: The asset's partition.
            table_name: The table to read.
            column_values: Equality filters, by column name.
        """
        step_id = format_step_id(asset_key, cohort)
        return self.context.read_table(step_id, table_name, **column_values)

    def list_staleness_warnings(self, step_ids: Sequence[str]) -> list[str]:
        """Return a warning, with the cause, for each of `step_ids` that is not current."""
        steps = {step.id: step for step in build_analysis_steps(self.project)}
        ancestor_ids = include_ancestors(steps, step_ids)
        ancestors = {step.id: step for step in steps.values() if step.id in ancestor_ids}
        plan = make_plan(ancestors, self.project.store)
        return [
            f"{step_id} is not current, so its last result is used. {cause}"
            for step_id in step_ids
            if (cause := describe_causes(steps, plan, step_id))
        ]
