"""Staleness evaluation, shared by `molpath run`, the sensor and the schedules.

A step is current if its code version, settings, sources and parent versions equal those in its
record, and the files of the record are intact.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum

from molpath_platform.engine.steps import Step
from molpath_platform.engine.store import SOURCE_PREFIX, Failure, MaterializationRecord, Store
from molpath_platform.errors import MolPathError, format_list
from molpath_platform.files import compute_digest

_CODE_KEY = "code"
_SETTING_PREFIX = "setting:"
_PARENT_PREFIX = "parent:"
_STATUS_PREFIX = "status:the status of "
_MAX_CAUSE_COUNT = 3


class StepState(StrEnum):
    """Classify a step by whether it needs to run, and whether it can."""

    CURRENT = "current"
    STALE = "stale"
    WAITING = "waiting"
    """An ancestor is stale, so this step may become stale."""
    FAILED = "failed"
    BLOCKED = "blocked"


@dataclass(frozen=True)
class StepStatus:
    """Describe a step's state and the reason for it."""

    state: StepState
    reason: str = ""

    @property
    def is_pending(self) -> bool:
        """Return whether the step is stale or has a stale ancestor."""
        return self.state in (StepState.STALE, StepState.WAITING)

    @property
    def is_broken(self) -> bool:
        """Return whether the step or a required ancestor failed."""
        return self.state in (StepState.FAILED, StepState.BLOCKED)


Plan = dict[str, StepStatus]
"""The status of each step, by step id."""


def collect_inputs(
    step: Step,
    records: Mapping[str, MaterializationRecord | None],
    store: Store,
    plan: Plan | None = None,
) -> dict[str, str]:
    """Collect the versions of everything that the output of `step` depends on.

    Args:
        step: The step to evaluate.
        records: Its parents' records, by step id.
        store: The project's store.
        plan: Known statuses, which avoid evaluating `step.observed_steps` again.
    """
    if plan is None or not plan.keys() >= step.observed_steps.keys():
        plan = make_plan(step.observed_steps, store) if step.observed_steps else {}
    statuses = {
        _STATUS_PREFIX + step_id: compute_digest(plan[step_id].state, plan[step_id].reason)
        for step_id in step.observed_steps
        if plan[step_id].state != StepState.CURRENT
    }
    return (
        {_CODE_KEY: step.asset.code_version}
        | {
            _SETTING_PREFIX + name: json.dumps(value, default=str)
            for name, value in step.settings.items()
        }
        | {SOURCE_PREFIX + name: fingerprint for name, fingerprint in read_sources(step).items()}
        | _compute_parent_versions(step, records)
        | statuses
    )


def read_sources(step: Step) -> Mapping[str, str]:
    """Return the fingerprints of the sources of `step`, or the error that prevents listing them."""
    try:
        return step.sources()
    except (OSError, MolPathError) as error:  # Running the step reports this error.
        return {"its files": str(error)}


def compute_external_digest(steps: Mapping[str, Step]) -> str:
    """Hash the code versions, settings and sources of `steps`: all that a user can change."""
    return compute_digest(
        [
            (step.id, step.asset.code_version, dict(step.settings), dict(read_sources(step)))
            for step in steps.values()
        ]
    )


def describe_causes(steps: Mapping[str, Step], plan: Plan, step_id: str) -> str | None:
    """Return the failures and changes that make `step_id` or a parent not current, if any do."""
    causes: dict[str, None] = {}
    affected_ids = {step_id}
    for step in reversed(list(steps.values())):
        if step.id not in affected_ids or step.id not in plan:
            continue
        status = plan[step.id]
        if step.id == step_id or status.state != StepState.CURRENT:
            affected_ids.update(step.parents)
        if status.state == StepState.FAILED:
            causes[f"{step.id} failed: {status.reason}"] = None
        elif status.state == StepState.STALE:
            causes[f"{step.id} is stale ({status.reason})."] = None
    return " ".join(list(reversed(causes))[:_MAX_CAUSE_COUNT]) or None


def find_stale_parents(
    step: Step, record: MaterializationRecord, records: Mapping[str, MaterializationRecord | None]
) -> list[str]:
    """Return the parents of `step` whose version in `records` differs from that in `record`."""
    versions = _compute_parent_versions(step, records).items()
    return [
        key.removeprefix(_PARENT_PREFIX)
        for key, version in versions
        if record.inputs.get(key) != version
    ]


def make_plan(
    steps: Mapping[str, Step],
    store: Store,
    *,
    retry_before: float = 0,
    retry_transient_before: float = 0,
) -> Plan:
    """Evaluate the status of each of `steps`.

    Args:
        steps: The steps by id, in dependency order. Parents that are not included count as current.
        store: The project's store.
        retry_before: A Unix time. Steps that failed before it are stale.
        retry_transient_before: The same, for transient failures and partial outputs only.
    """
    step_ids = {*steps, *(parent for step in steps.values() for parent in step.parents)}
    records = {step_id: store.get_record(step_id) for step_id in step_ids}
    retry_transient_before = max(retry_before, retry_transient_before)
    plan: Plan = {}
    for step in steps.values():
        broken_parents = [
            parent for parent in step.required if parent in plan and plan[parent].is_broken
        ]
        pending_parents = _find_pending_parents(step, plan)
        if broken_parents:
            plan[step.id] = StepStatus(StepState.BLOCKED, f"needs {format_list(broken_parents, 3)}")
        elif pending_parents:
            plan[step.id] = StepStatus(
                StepState.WAITING, f"after {format_list(pending_parents, 3)}"
            )
        else:
            inputs = collect_inputs(step, records, store, plan)
            failure = store.get_failure(step.id)
            plan[step.id] = evaluate_staleness(
                inputs, records[step.id], failure, store, retry_before, retry_transient_before
            )
    store.digests.save_digests()
    return plan


def evaluate_staleness(
    inputs: dict[str, str],
    record: MaterializationRecord | None,
    failure: Failure | None,
    store: Store,
    retry_before: float,
    retry_transient_before: float,
) -> StepStatus:
    """Evaluate the status of one step whose parents are not pending.

    Args:
        inputs: Its current inputs, from `collect_inputs`.
        record: Its last materialization, if any.
        failure: The failure of its last attempt, if any.
        store: The store that holds the record's files.
        retry_before: A Unix time. Earlier permanent failures are retried.
        retry_transient_before: A Unix time. Earlier transient failures and partial outputs are
            retried.
    """
    if record is not None and record.inputs == inputs and store.is_complete(record):
        if failure is not None and failure.inputs != inputs:
            return StepStatus(StepState.STALE, "the change that caused the failure was reverted")
        if failure is None and record.is_partial and record.at < retry_transient_before:
            return StepStatus(StepState.STALE, "some slides could not be processed last time")
        return StepStatus(StepState.CURRENT)
    if failure is not None and failure.inputs == inputs:
        cutoff_s = retry_transient_before if failure.is_transient else retry_before
        if failure.failed_at_s < cutoff_s:
            return StepStatus(StepState.STALE, "it failed last time")
        return StepStatus(StepState.FAILED, failure.message)
    if record is None:
        return StepStatus(StepState.STALE, "never built")
    changes = _describe_changes(record.inputs, inputs)
    return StepStatus(
        StepState.STALE, changes or f"{store.find_damaged_file(record)} is missing or changed"
    )


def include_ancestors(
    steps: Mapping[str, Step], requested_ids: Collection[str], *, include_optional: bool = False
) -> set[str]:
    """Return `requested_ids` and their ancestors.

    Args:
        steps: The steps by id, in dependency order.
        requested_ids: The steps to start from.
        include_optional: Whether to follow optional parents too.
    """
    step_ids = set(requested_ids)
    for step in reversed(list(steps.values())):
        if step.id in step_ids:
            step_ids.update(step.parents if include_optional else step.required)
    return step_ids


def _find_pending_parents(step: Step, plan: Plan) -> list[str]:
    return [parent for parent in step.parents if parent in plan and plan[parent].is_pending]


def _compute_parent_versions(
    step: Step, records: Mapping[str, MaterializationRecord | None]
) -> dict[str, str]:
    def compute_version(record: MaterializationRecord | None, facets: tuple[str, ...]) -> str:
        if record is None:
            return "absent"
        return compute_digest([record.versions.get(facet) for facet in facets])

    return {
        _PARENT_PREFIX + parent: compute_version(records[parent], facets)
        for parent, facets in step.parents.items()
    }


def _describe_changes(old_inputs: dict[str, str], new_inputs: dict[str, str]) -> str:
    names_by_heading: dict[str, list[str]] = {}
    for key in sorted(old_inputs.keys() | new_inputs.keys()):
        if old_inputs.get(key) == new_inputs.get(key):
            continue
        if key.startswith(_SETTING_PREFIX):
            heading = "setting changed"
        elif key.startswith(SOURCE_PREFIX) and key not in old_inputs:
            heading = "added"
        elif key.startswith(SOURCE_PREFIX) and key not in new_inputs:
            heading = "removed"
        else:
            heading = "changed"
        name = key.partition(":")[2] or "the code version"
        names_by_heading.setdefault(heading, []).append(name)
    return "; ".join(
        f"{heading}: {format_list(names, 3)}" for heading, names in names_by_heading.items()
    )
