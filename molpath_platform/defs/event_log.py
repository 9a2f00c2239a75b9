"""Read and write the asset events of Dagster's event log.

Dagster's public API cannot attach an event to a run from outside an op's own outputs, give a
reported materialization its provenance, or read a partition's last check. This module holds the
internals that those need.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import dagster as dg
from dagster._core.definitions import data_version
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.event_api import PartitionKeyFilter
from dagster._core.events import (
    AssetMaterializationPlannedData,
    AssetObservationData,
    StepMaterializationData,
)
from dagster._core.instance.utils import RUNLESS_RUN_ID
from dagster._core.storage.event_log import SqlEventLogStorage
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable
from sqlalchemy.exc import IntegrityError

from molpath_platform.defs.names import INPUTS_KEY, build_asset_key, escape_unprintable
from molpath_platform.defs.nodes import Node
from molpath_platform.engine.steps import Step


@dataclass(frozen=True)
class EventLog:
    """Access the events of `instance`. New ones belong to the op `op_name` of `run`, if set."""

    instance: dg.DagsterInstance
    run: dg.DagsterRun | None = None
    op_name: str = ""

    def fetch_materialization(
        self, step: Step, max_storage_id: int | None = None
    ) -> dg.EventLogRecord | None:
        """Return the last materialization of `step`, among those up to `max_storage_id` if set."""
        records_filter = _build_filter(build_asset_key(step.asset.key), step.cohort, max_storage_id)
        return next(iter(self.instance.fetch_materializations(records_filter, 1).records), None)

    def fetch_input_observation(
        self, step_id: str | None, max_storage_id: int | None = None
    ) -> dg.EventLogRecord | None:
        """Like `fetch_materialization`, for the partition `step_id` of `inputs`, or for any."""
        records_filter = _build_filter(INPUTS_KEY, step_id, max_storage_id)
        return next(iter(self.instance.fetch_observations(records_filter, 1).records), None)

    def fetch_last_materializations(
        self, keys: Collection[dg.AssetKey]
    ) -> dict[dg.AssetKey, dg.EventLogRecord]:
        """Return the last materialization, of any partition, of each of `keys` that has one."""
        entries = (record.asset_entry for record in self.instance.get_asset_records(list(keys)))
        return {
            entry.asset_key: entry.last_materialization_record
            for entry in entries
            if entry.last_materialization_record
        }

    def fetch_planned_keys(self, run_id: str) -> set[dg.AssetKey]:
        """Return the assets that the run `run_id` was to materialize, or has started to."""
        event_type = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED
        records = self.instance.get_records_for_run(run_id, of_type=event_type).records
        return {record.asset_key for record in records if record.asset_key}

    def fetch_check(
        self, key: dg.AssetKey, partition: str | None, name: str
    ) -> dg.AssetCheckEvaluation | None:
        """Return the last result of the check `name` of a `partition` of the asset `key`."""
        executions = self.storage.get_asset_check_execution_history(
            dg.AssetCheckKey(key, name), 1, partition_filter=PartitionKeyFilter(key=partition)
        )
        event = executions[0].event.dagster_event if executions and executions[0].event else None
        evaluation = event.event_specific_data if event else None
        return evaluation if isinstance(evaluation, dg.AssetCheckEvaluation) else None

    def has_failed_since(self, step: Step, materialization: dg.EventLogRecord) -> bool:
        """Return whether a run planned `step` after `materialization`, and failed."""
        planned = self.storage.get_latest_planned_materialization_info(
            build_asset_key(step.asset.key), step.cohort
        )
        if planned is None or planned.storage_id < materialization.storage_id:
            return False
        run = self.instance.get_run_by_id(planned.run_id)
        return run is not None and run.is_failure

    def report_start(self, step: Step) -> None:
        """Show `step` as being materialized by the run, and as failed if the run fails first."""
        data = AssetMaterializationPlannedData(build_asset_key(step.asset.key), step.cohort)
        event_type = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED
        self._report_in_run(event_type, data, f"Started {step.id}.")

    def build_provenance_tags(self, node: Node) -> dict[str, str]:
        """Return the tags of a materialization of `node` from its parents' present versions."""
        tags = {}
        parents: dict[dg.AssetKey, dg.EventLogRecord | None] = {
            **self.fetch_last_materializations(node.parent_keys),
            INPUTS_KEY: self.fetch_input_observation(None),
        }
        for key in node.parent_keys:
            parent = parents.get(key)
            tags[data_version.get_input_data_version_tag(key)] = (
                get_version(parent) or data_version.DEFAULT_DATA_VERSION.value
            )
            tags[data_version.get_input_event_pointer_tag(key)] = (
                str(parent.storage_id) if parent else data_version.NULL_EVENT_POINTER
            )
        return tags

    def report_materialization(
        self, node: Node, step: Step, version: str, metadata: Mapping[str, Any]
    ) -> dg.EventLogRecord | None:
        """Record that `step` of `node` has `version`, from its parents' present versions."""
        tags = self.build_provenance_tags(node) | {
            data_version.DATA_VERSION_TAG: version,
            data_version.DATA_VERSION_IS_USER_PROVIDED_TAG: "true",
            data_version.CODE_VERSION_TAG: node.asset.code_version or version,
        }
        event = dg.AssetMaterialization(node.key, None, metadata, step.cohort, tags)
        if self.run is None:
            self.instance.report_runless_asset_event(event)
        else:
            event_type = dg.DagsterEventType.ASSET_MATERIALIZATION
            self._report_in_run(event_type, StepMaterializationData(event), f"Built {step.id}.")
        return self.fetch_materialization(step)

    def report_observation(self, observation: dg.AssetObservation) -> None:
        """Record `observation`."""
        if self.run is None:
            self.instance.report_runless_asset_event(observation)
        else:
            event_type = dg.DagsterEventType.ASSET_OBSERVATION
            message = f"Observed {observation.asset_key.to_user_string()}."
            self._report_in_run(event_type, AssetObservationData(observation), message)

    def report_input_version(self, step_id: str, version: str, description: str) -> None:
        """Observe `version` in the partition `step_id` of `inputs`."""
        metadata = {"status": escape_unprintable(description)}
        tags = {data_version.DATA_VERSION_TAG: version}
        self.report_observation(dg.AssetObservation(INPUTS_KEY, None, metadata, step_id, tags))

    def fill_input_partitions(self, step_ids: Sequence[str]) -> None:
        """Materialize each of `step_ids` in `inputs` once, so that the UI calls none missing."""
        partitions = dg.StaticPartitionsDefinition(step_ids)
        statuses = self.instance.get_status_by_partition(INPUTS_KEY, step_ids, partitions) or {}
        tags = {data_version.DATA_VERSION_TAG: data_version.DEFAULT_DATA_VERSION.value}
        for step_id in step_ids:
            if statuses.get(step_id) is None:
                event = dg.AssetMaterialization(INPUTS_KEY, partition=step_id, tags=tags)
                self.instance.report_runless_asset_event(event)

    def report_check(
        self,
        key: dg.AssetKey,
        partition: str | None,
        result: dg.AssetCheckResult,
        materialization: dg.EventLogRecord | None,
    ) -> None:
        """Record the `result` of a check on `materialization`, of a `partition` of `key`."""
        target = None
        if materialization is not None:
            target = AssetCheckEvaluationTargetMaterializationData(
                storage_id=materialization.storage_id,
                run_id=materialization.run_id,
                timestamp=materialization.timestamp,
            )
        evaluation = dg.AssetCheckEvaluation(
            asset_key=key,
            check_name=str(result.check_name),
            passed=result.passed,
            metadata=result.metadata,
            target_materialization_data=target,
            severity=result.severity,
            description=result.description,
            partition=partition,
        )
        if self.run is not None:
            outcome = "passed" if result.passed else "failed"
            message = f"Check {result.check_name} on {key.to_user_string()} {outcome}."
            self._report_in_run(dg.DagsterEventType.ASSET_CHECK_EVALUATION, evaluation, message)
            return
        if partition is not None:
            self._delete_runless_check(evaluation)
        with suppress(IntegrityError):  # Another process reported it since the deletion.
            self.instance.report_runless_asset_event(evaluation)

    @property
    def storage(self) -> SqlEventLogStorage:
        """Return the instance's event log storage."""
        return cast(SqlEventLogStorage, self.instance.event_log_storage)

    def _delete_runless_check(self, evaluation: dg.AssetCheckEvaluation) -> None:
        """Dagster's unique index admits one result for a partition outside any run."""
        table = AssetCheckExecutionsTable
        statement = table.delete().filter_by(
            asset_key=evaluation.asset_key.to_string(),
            check_name=evaluation.check_name,
            partition=evaluation.partition,
            run_id=RUNLESS_RUN_ID,
        )
        with self.storage.index_connection() as connection:
            connection.execute(statement)

    def _report_in_run(self, event_type: dg.DagsterEventType, data: Any, message: str) -> None:
        assert self.run is not None
        event = dg.DagsterEvent(
            event_type.value,
            self.run.job_name,
            event_specific_data=data,
            message=message,
            step_key=self.op_name,
        )
        self.instance.report_dagster_event(event, self.run.run_id)


def get_version(record: dg.EventLogRecord | None) -> str | None:
    """Return the data version of the event `record`, if there is one."""
    return (
        (record.event_log_entry.tags or {}).get(data_version.DATA_VERSION_TAG) if record else None
    )


def get_provenance(record: dg.EventLogRecord) -> dg.DataProvenance | None:
    """Return the code version and the parents' events that the materialization `record` used."""
    return data_version.extract_data_provenance_from_entry(record.event_log_entry)


def _build_filter(
    key: dg.AssetKey, partition: str | None, max_storage_id: int | None
) -> dg.AssetRecordsFilter:
    return dg.AssetRecordsFilter(
        key,
        asset_partitions=[partition] if partition else None,
        before_storage_id=None if max_storage_id is None else max_storage_id + 1,
    )
