"""Make Dagster show the planner's statuses. An event is written only where the two differ.

Dagster calls an asset stale if a parent has a newer data version than its last materialization
used. That misses changed files and settings, stops at direct children, and ignores facets. So:

- Each step depends on its own partition of `inputs`, where a new version marks it as stale.
- The check `is_current` gives the cause, which Dagster's stale status cannot hold.
- A current step that Dagster would call stale, missing or failed is reported as materialized.
"""

from collections.abc import Iterable, Mapping

import dagster as dg

from molpath_platform.defs.checks import CURRENT_RESULT, build_record_results, build_status_result
from molpath_platform.defs.event_log import EventLog, get_provenance, get_version
from molpath_platform.defs.metadata import UNCHANGED, build_record_metadata
from molpath_platform.defs.names import CURRENT_CHECK, INPUTS_KEY, build_asset_key
from molpath_platform.defs.nodes import Node, build_nodes
from molpath_platform.engine.freshness import Plan, StepState
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import WHOLE, Step
from molpath_platform.engine.store import MaterializationRecord
from molpath_platform.files import compute_digest


class StatusReporter:
    """Report the statuses and records of the `steps` of `project` to `log`."""

    def __init__(self, log: EventLog, project: Project, steps: Mapping[str, Step]) -> None:
        self._log = log
        self._project = project
        self._steps = steps
        self._nodes = build_nodes(steps)
        self._last_materializations: dict[str, dg.EventLogRecord | None] = {}
        """Those of the steps that `report_plan` has visited, which are the parents of the next."""

    def initialize_inputs(self) -> None:
        """Observe `inputs` once. Dagster ignores a parent that had no event at materialization."""
        if self._log.fetch_input_observation(None) is None:
            self._log.report_input_version(next(iter(self._steps)), "initial", "No change yet.")

    def report_plan(self, plan: Plan) -> None:
        """Make Dagster's view of every step agree with `plan`. No run may be in progress."""
        self.initialize_inputs()
        for step in self._list_shown_steps(plan):
            materialization = self._log.fetch_materialization(step)
            result = build_status_result(self._steps, plan, step.id)
            if result.passed:
                materialization = self._mark_current(step, materialization)
            else:
                self._mark_stale(step, materialization, str(result.description))
            self._last_materializations[step.id] = materialization
            update_check(self._log, step, result, materialization)

    def report_newly_stale(self, plan: Plan, step_ids: Iterable[str]) -> None:
        """Mark those of `step_ids` that are shown as current, but are not in `plan`."""
        for step in self._list_shown_steps(step_ids):
            if plan[step.id].state == StepState.CURRENT:
                continue
            key = build_asset_key(step.asset.key)
            last_check = self._log.fetch_check(key, step.cohort, CURRENT_CHECK)
            if last_check is None or last_check.passed:
                materialization = self._log.fetch_materialization(step)
                result = build_status_result(self._steps, plan, step.id)
                self._mark_stale(step, materialization, str(result.description))
                self._log.report_check(key, step.cohort, result, materialization)

    def report_record(
        self, log: EventLog, step: Step, record: MaterializationRecord, outcome: str
    ) -> dg.EventLogRecord | None:
        """Write `record` of `step` to `log`, as a materialization with `outcome` and its checks."""
        node = self._nodes[step.asset.key]
        metadata = build_record_metadata(self._project, step.asset, record, outcome)
        materialization = log.report_materialization(node, step, record.versions[WHOLE], metadata)
        results = build_record_results(self._project.store, step.asset, record)
        for result in (*results, CURRENT_RESULT):
            log.report_check(node.key, step.cohort, result, materialization)
        return materialization

    def _list_shown_steps(self, step_ids: Iterable[str]) -> list[Step]:
        steps = (self._steps[step_id] for step_id in step_ids)
        return [step for step in steps if step.asset.key in self._nodes]

    def _mark_stale(
        self, step: Step, materialization: dg.EventLogRecord | None, description: str
    ) -> None:
        if materialization is None:  # Dagster shows it as missing.
            return
        version = compute_digest("changed after", materialization.storage_id)
        if get_version(self._log.fetch_input_observation(step.id)) != version:
            self._log.report_input_version(step.id, version, description)

    def _mark_current(
        self, step: Step, materialization: dg.EventLogRecord | None
    ) -> dg.EventLogRecord | None:
        """Undo `_mark_stale`, or else report the record again. Return the last materialization."""
        record = self._project.store.get_record(step.id)
        if record is None:
            return materialization
        node = self._nodes[step.asset.key]
        pointers = self._get_valid_pointers(node, step, record, materialization)
        if pointers is not None:
            pointer = pointers.get(INPUTS_KEY)
            observation = self._log.fetch_input_observation(step.id)
            if pointer is None or observation is None or observation.storage_id <= pointer:
                return materialization
            # Dagster compares the last version with the one that the materialization saw.
            if version := get_version(self._log.fetch_input_observation(step.id, pointer)):
                if version != get_version(observation):
                    self._log.report_input_version(step.id, version, "Current.")
                return materialization
        if step.asset.is_user_defined and materialization and materialization.asset_materialization:
            # The metadata and the data version came from the user's code.
            metadata = materialization.asset_materialization.metadata
            version = get_version(materialization) or record.versions[WHOLE]
            return self._log.report_materialization(node, step, version, metadata)
        return self.report_record(self._log, step, record, UNCHANGED)

    def _get_valid_pointers(
        self,
        node: Node,
        step: Step,
        record: MaterializationRecord,
        materialization: dg.EventLogRecord | None,
    ) -> Mapping[dg.AssetKey, int | None] | None:
        """Return the parents' storage ids in `materialization`, or None if it is out of date."""
        provenance = get_provenance(materialization) if materialization else None
        if materialization is None or provenance is None:
            return None
        pointers = provenance.input_storage_ids
        is_outdated = (
            pointers.keys() != node.parent_keys
            or (INPUTS_KEY in pointers and pointers[INPUTS_KEY] is None)
            or node.asset.code_version not in ("", provenance.code_version)
            or (
                not step.asset.is_user_defined
                and get_version(materialization) != record.versions[WHOLE]
            )
            or any(
                self._has_new_version(parent, pointers[key])
                for parent in self._list_shown_steps(step.parents)
                if (key := build_asset_key(parent.asset.key)) in pointers
            )
            or self._log.has_failed_since(step, materialization)
        )
        return None if is_outdated else pointers

    def _has_new_version(self, parent: Step, pointer: int | None) -> bool:
        latest = self._last_materializations[parent.id]
        if latest is None or latest.storage_id <= (pointer or 0):
            return False
        previous = self._log.fetch_materialization(parent, pointer or 0)
        return get_version(previous) != get_version(latest)


def update_check(
    log: EventLog,
    step: Step | None,
    result: dg.AssetCheckResult,
    materialization: dg.EventLogRecord | None,
) -> None:
    """Report the `result` of a check on `materialization`, unless it is the last one in `log`.

    Args:
        log: The event log.
        step: The checked step, or None for `inputs`.
        result: The result.
        materialization: The last materialization of `step`.
    """
    key = build_asset_key(step.asset.key) if step else INPUTS_KEY
    partition = step.cohort if step else None
    last_check = log.fetch_check(key, partition, str(result.check_name))
    if last_check is not None:
        target = last_check.target_materialization_data
        is_same_target = (target.storage_id if target else None) == (
            materialization.storage_id if materialization else None
        )
        if is_same_target and last_check.description == result.description:
            return
    log.report_check(key, partition, result, materialization)
