"""Select the steps of a run, and execute them until none is stale."""

from collections import Counter
from collections.abc import Callable, Mapping

from molpath_platform.engine.freshness import Plan, StepState, include_ancestors, read_sources
from molpath_platform.engine.runner import Runner
from molpath_platform.engine.steps import Step
from molpath_platform.engine.store import Store
from molpath_platform.errors import MolPathError
from molpath_platform.interrupts import raise_if_interrupted

type Launch = Callable[[list[Step]], None]
"""Executes pending steps in order. It may stop early, as it must at a failure."""
_MAX_ATTEMPTS_PER_STEP = 8


def execute_stale_steps(runner: Runner, steps: Mapping[str, Step], launch: Launch) -> None:
    """Pass the pending steps among `steps` to `launch`, until none is left or `runner` halts."""
    runner.selected_ids.update(steps)
    attempt_counts = Counter[str]()
    while not runner.is_halted:
        plan = runner.make_plan(steps)
        batch = [steps[step_id] for step_id, status in plan.items() if status.is_pending]
        if not batch:
            return
        step_id = batch[0].id
        attempt_counts[step_id] += 1
        if attempt_counts[step_id] > _MAX_ATTEMPTS_PER_STEP:
            raise MolPathError(
                f"Step {step_id} is still stale after {_MAX_ATTEMPTS_PER_STEP} attempts: "
                f"{plan[step_id].reason}."
            )
        launch(batch)
        raise_if_interrupted()


def select_scheduled_steps(
    steps: Mapping[str, Step], plan: Plan, store: Store, cohort: str
) -> dict[str, Step]:
    """Select the stale steps, all that they affect, and all that those require.

    Changed files of other cohorts are left to their own schedules, unless a selected step
    requires them.

    Args:
        steps: All steps by id, in dependency order.
        plan: Their statuses.
        store: The project's store.
        cohort: The cohort whose schedule selects the steps.
    """
    affected_ids = set[str]()
    for step in steps.values():
        is_stale = plan[step.id].state == StepState.STALE
        if is_stale and step.cohort not in (None, cohort):
            is_stale = not _has_changed_sources(step, store)
        if is_stale or not affected_ids.isdisjoint(step.parents):
            affected_ids.add(step.id)
    selected_ids = include_ancestors(steps, affected_ids)
    # What the required ancestors affect must also reach the warehouse.
    while follower_ids := {
        step.id
        for step in steps.values()
        if step.id not in selected_ids
        and any(parent in selected_ids and plan[parent].is_pending for parent in step.parents)
    }:
        selected_ids = include_ancestors(steps, selected_ids | follower_ids)
    return {step_id: step for step_id, step in steps.items() if step_id in selected_ids}


def _has_changed_sources(step: Step, store: Store) -> bool:
    record = store.get_record(step.id)
    return not step.asset.is_user_defined and read_sources(step) != (
        record.sources if record else {}
    )
