"""The sensor and the schedules that launch `refresh`. They use the planner of `molpath run`."""

import time
from collections.abc import Mapping
from pathlib import Path

import dagster as dg

from molpath_platform.assets.graph import build_steps
from molpath_platform.assets.project import load_project
from molpath_platform.assets.user_definitions import is_index_outdated
from molpath_platform.defs.instance import (
    UNFINISHED_STATUSES,
    build_inputs_tags,
    build_project_tags,
    is_run_in_progress,
)
from molpath_platform.defs.names import (
    REFRESH_SENSOR_NAME,
    escape_unprintable,
    format_schedule_name,
)
from molpath_platform.defs.refresh import RefreshConfig, build_run_config
from molpath_platform.defs.user_code import load_project_code
from molpath_platform.engine.execution import select_scheduled_steps
from molpath_platform.engine.freshness import Plan, StepState, make_plan
from molpath_platform.engine.project import Project
from molpath_platform.engine.runner import TRANSIENT_RETRY_DELAY_S
from molpath_platform.engine.steps import Step
from molpath_platform.errors import MolPathError, format_list

_SENSOR_INTERVAL_S = 10
_MAX_REASON_CHARS = 200
_IN_PROGRESS = dg.SkipReason("A run is in progress.")
_TERMINATED = dg.SkipReason(
    "The last run was terminated. Runs resume when an input changes, when you launch one, or when "
    f"you restart {REFRESH_SENSOR_NAME}."
)


def load_current_steps(root: Path) -> tuple[Project, dict[str, Step]]:
    """Load the project at `root` and its steps. Its `defs/` is imported only if it changed."""
    project = load_project(root)
    steps = build_steps(project)
    if is_index_outdated(root, steps):
        steps = load_project_code(project, steps).steps
    return project, steps


def build_refresh_sensor(root: Path, job: dg.JobDefinition) -> dg.SensorDefinition:
    """Build the sensor that launches `job` when a step of the project at `root` is stale."""

    @dg.sensor(
        name=REFRESH_SENSOR_NAME,
        job=job,
        minimum_interval_seconds=_SENSOR_INTERVAL_S,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def request_refresh(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Materialize the assets whose slides, tables, settings, models or queries changed."""
        if is_run_in_progress(context.instance, root):
            return _IN_PROGRESS
        try:
            project, steps = load_current_steps(root)
        except MolPathError as error:  # The status sensor reports it as a failed check.
            return dg.SkipReason(str(error))
        plan = make_plan(
            steps, project.store, retry_transient_before=time.time() - TRANSIENT_RETRY_DELAY_S
        )
        if not _list_pending_ids(plan):
            return _describe_idle_plan(plan)
        if _is_terminated(context.instance, root, steps, context.last_sensor_start_time):
            return _TERMINATED
        return _build_run_request(root, steps, plan, RefreshConfig(retry_failures=False))

    return request_refresh


def build_ingestion_schedule(
    root: Path, cohort: str, cron: str, job: dg.JobDefinition
) -> dg.ScheduleDefinition:
    """Build the schedule that ingests a cohort's new slides and retries failed steps.

    Args:
        root: The project directory.
        cohort: The cohort name.
        cron: The cron expression.
        job: The job to launch.
    """
    name = format_schedule_name(cohort)

    @dg.schedule(
        cron,
        name=name,
        job=job,
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description=f"Carry the changes in {cohort} to the warehouse, and retry failed steps.",
    )
    def ingest(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        own_runs = dg.RunsFilter(statuses=UNFINISHED_STATUSES, tags={"dagster/schedule_name": name})
        if context.instance.get_run_records(own_runs, 1) and is_run_in_progress(
            context.instance, root
        ):
            return _IN_PROGRESS
        project, steps = load_current_steps(root)
        plan = make_plan(steps, project.store, retry_before=time.time())
        selected_steps = select_scheduled_steps(steps, plan, project.store, cohort)
        if not selected_steps:
            return _describe_idle_plan(plan)
        if _is_terminated(context.instance, root, steps):
            return _TERMINATED
        selected_plan = {step_id: plan[step_id] for step_id in selected_steps}
        return _build_run_request(root, steps, selected_plan, RefreshConfig(cohort=cohort))

    return ingest


def _list_pending_ids(plan: Plan) -> list[str]:
    return [step_id for step_id, status in plan.items() if status.is_pending]


def _describe_idle_plan(plan: Plan) -> dg.SkipReason:
    stale_ids = [step_id for step_id, status in plan.items() if status.state == StepState.STALE]
    failed_ids = [step_id for step_id, status in plan.items() if status.state == StepState.FAILED]
    if stale_ids:
        return dg.SkipReason(f"Left to other cohorts' schedules: {format_list(stale_ids)}.")
    if failed_ids:
        return dg.SkipReason(f"Waiting for a fix to {format_list(failed_ids)}.")
    return dg.SkipReason("Nothing is stale.")


def _is_terminated(
    instance: dg.DagsterInstance,
    root: Path,
    steps: Mapping[str, Step],
    restarted_at_s: float | None = None,
) -> bool:
    """Return whether a run with the present inputs was terminated, and none was asked for since."""
    project_tags = build_project_tags(root)
    runs_filter = dg.RunsFilter(statuses=[dg.DagsterRunStatus.CANCELED], tags=project_tags)
    for record in instance.get_run_records(runs_filter, 1):
        later_runs = dg.RunsFilter(tags=project_tags, created_after=record.update_timestamp)
        return (
            record.dagster_run.tags.items() >= build_inputs_tags(steps).items()
            and (restarted_at_s or 0) < record.update_timestamp.timestamp()
            and not instance.get_run_records(later_runs, 1)
        )
    return False


def _build_run_request(
    root: Path, steps: Mapping[str, Step], plan: Plan, config: RefreshConfig
) -> dg.RunRequest:
    step_id = _list_pending_ids(plan)[0]
    reason = escape_unprintable(f"{step_id}: {plan[step_id].reason}")[:_MAX_REASON_CHARS]
    return dg.RunRequest(
        run_config=build_run_config(config),
        tags={"molpath/why": reason} | build_project_tags(root) | build_inputs_tags(steps),
    )
