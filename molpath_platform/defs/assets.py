"""Convert the graph's nodes to Dagster assets and checks."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import dagster as dg

from molpath_platform.defs.checks import build_record_results, list_record_checks
from molpath_platform.defs.event_log import EventLog
from molpath_platform.defs.metadata import (
    COMPUTED,
    UNCHANGED,
    build_definition_metadata,
    build_record_metadata,
    get_study_name,
)
from molpath_platform.defs.names import (
    CURRENT_CHECK,
    INPUTS_KEY,
    SESSION_RESOURCE,
    TABLE_IO_MANAGER,
    escape_unprintable,
    format_dagster_name,
)
from molpath_platform.defs.nodes import Node
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import WHOLE, format_step_id
from molpath_platform.engine.store import MaterializationRecord
from molpath_platform.errors import MolPathError


class StepExecutor(Protocol):
    """What assets and checks use of the run's `Session`, which documents it."""

    @property
    def project(self) -> Project: ...
    def materialize_step(
        self, context: dg.OpExecutionContext, step_id: str
    ) -> tuple[MaterializationRecord, bool]: ...
    def check_step(self, step_id: str) -> dg.AssetCheckResult: ...


def build_inputs_spec(nodes: Mapping[str, Node]) -> dg.AssetSpec:
    """Build the external asset `inputs`, with a partition for each step of `nodes`."""
    step_ids = [step.id for node in nodes.values() for step in node.steps]
    return dg.AssetSpec(
        INPUTS_KEY,
        description="The files, settings and code of the project. An event here marks a step as "
        "stale or current, and gives the cause.",
        group_name="project",
        partitions_def=dg.StaticPartitionsDefinition(step_ids) if step_ids else None,
    )


def build_asset(project: Project, node: Node) -> dg.AssetsDefinition:
    """Build the asset of `node` in `project`, which first updates any stale ancestors."""
    asset = node.asset
    study_name = get_study_name(asset, "report")
    # The graph labels a node with the last part of its key, which all reports share.
    group = f"studies/{study_name}" if study_name else asset.group
    spec = dg.AssetSpec(
        node.key,
        deps=[*node.build_dependencies(), node.build_inputs_dependency()],
        description=asset.description,
        metadata=build_definition_metadata(asset, project.store.tables),
        group_name="/".join(map(format_dagster_name, group.split("/"))),
        code_version=asset.code_version or None,
        kinds=set(asset.kinds),
        partitions_def=node.partitions,
    ).with_io_manager_key(TABLE_IO_MANAGER)
    checks = [
        dg.AssetCheckSpec(
            name, asset=spec.key, description=description, partitions_def=node.partitions
        )
        for name, description in list_record_checks(project.store, asset)
    ]

    @dg.multi_asset(
        name=f"build_{format_dagster_name(asset.key)}",
        specs=[spec],
        check_specs=checks,
        required_resource_keys={SESSION_RESOURCE},
        # Quick steps go first, so that an error in a table is reported before hours of tiling.
        op_tags={"dagster/priority": int(node.steps[0].is_quick)},
    )
    def materialize_asset(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult]:
        session: StepExecutor = getattr(context.resources, SESSION_RESOURCE)
        step_id = format_step_id(asset.key, context.partition_key if node.partitions else None)
        try:
            record, was_computed = session.materialize_step(context.op_execution_context, step_id)
        except MolPathError as error:
            message = escape_unprintable(str(error))
            raise dg.Failure(message, allow_retries=False) from error.__cause__
        outcome = COMPUTED if was_computed else UNCHANGED
        yield dg.MaterializeResult(
            metadata=build_record_metadata(session.project, asset, record, outcome),
            data_version=dg.DataVersion(record.versions[WHOLE]),
            check_results=build_record_results(session.project.store, asset, record),
            # Dagster noted the parents' versions before the ancestors were updated.
            tags=EventLog(context.instance).build_provenance_tags(node),
        )

    return materialize_asset


def build_current_check(node: Node) -> dg.AssetChecksDefinition:
    """Build the check `is_current` of `node`. Runs and the status sensor also report it."""

    @dg.asset_check(
        asset=node.key,
        name=CURRENT_CHECK,
        description="Its files, settings, code and ancestors are unchanged since it was built.",
        required_resource_keys={SESSION_RESOURCE},
        partitions_def=node.partitions,
    )
    def check_status(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        session: StepExecutor = getattr(context.resources, SESSION_RESOURCE)
        cohort = context.partition_key if node.partitions else None
        return session.check_step(format_step_id(node.asset.key, cohort))

    return check_status
