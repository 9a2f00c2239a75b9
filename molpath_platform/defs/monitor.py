"""The sensor that shows the planner's statuses and reloads the definitions. It launches no run."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dagster as dg
import duckdb

from molpath_platform.assets.plan import WAREHOUSE
from molpath_platform.assets.project import load_project
from molpath_platform.assets.user_definitions import compute_source_digest, load_index
from molpath_platform.assets.warehouse.status import (
    publish_pending_statuses,
    restore_recorded_catalog,
    update_report_notices,
)
from molpath_platform.config.notifications import Notifications
from molpath_platform.defs.automation import load_current_steps
from molpath_platform.defs.checks import build_result
from molpath_platform.defs.event_log import EventLog
from molpath_platform.defs.instance import fail_orphaned_runs, is_run_in_progress
from molpath_platform.defs.names import CONFIG_CHECK, CURRENT_CHECK, INPUTS_KEY, STATUS_SENSOR_NAME
from molpath_platform.defs.nodes import build_nodes
from molpath_platform.defs.status import StatusReporter, update_check
from molpath_platform.engine.freshness import (
    Plan,
    StepState,
    StepStatus,
    compute_external_digest,
    make_plan,
)
from molpath_platform.engine.locks import try_lock_project, try_lock_statuses
from molpath_platform.engine.notifications import CRASHED_RUN, list_failure_ids, notify_failures
from molpath_platform.engine.preview import preview_statuses
from molpath_platform.engine.progress import log_warning
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Step
from molpath_platform.errors import MolPathError
from molpath_platform.files import compute_digest
from molpath_platform.paths import CONFIG_NAME

_SENSOR_INTERVAL_S = 15
_RELOAD_TIMEOUT_S = 120


def compute_definitions_digest(project: Project, steps: Mapping[str, Step]) -> str:
    """Hash what the definitions depend on: the schedules and code of `project`, and `steps`."""
    schedules = {name: cohort.schedule for name, cohort in project.config.cohorts.items()}
    graph = [(step.id, step.asset, list(step.parents)) for step in steps.values()]
    error_message = load_index(project.root).error
    return compute_digest(schedules, compute_source_digest(project.root), error_message, graph)


@dataclass
class Monitor:
    """Compare the project at `root` with what Dagster shows."""

    root: Path
    loaded_digest: str | None
    """The digest of the loaded definitions. None if the config was invalid."""
    steps: Mapping[str, Step]
    notifications: Notifications
    """These and `steps` are from the last valid config."""

    def build_sensor(self) -> dg.SensorDefinition:
        """Build the sensor. Its cursor is a digest of the state that it last reported."""

        @dg.sensor(
            name=STATUS_SENSOR_NAME,
            minimum_interval_seconds=_SENSOR_INTERVAL_S,
            default_status=dg.DefaultSensorStatus.RUNNING,
        )
        def report_status(context: dg.SensorEvaluationContext) -> dg.SkipReason:
            """Show what is stale and why, and reload changed definitions. It launches no run."""
            with try_lock_statuses(self.root) as is_free:
                message = (
                    self._evaluate_tick(context) if is_free else "Another update is in progress."
                )
            return dg.SkipReason(message)

        return report_status

    def build_config_check(self) -> dg.AssetChecksDefinition:
        """Build the check on `inputs` that the sensor also reports."""

        @dg.asset_check(asset=INPUTS_KEY, name=CONFIG_CHECK, description=f"{CONFIG_NAME} is valid.")
        def check_config() -> dg.AssetCheckResult:
            try:
                load_project(self.root)
            except MolPathError as error:
                return build_result(CONFIG_CHECK, str(error), is_error=True)
            return build_result(CONFIG_CHECK, None, is_error=True)

        return check_config

    def _evaluate_tick(self, context: dg.SensorEvaluationContext) -> str:
        log = EventLog(context.instance)
        try:
            project, self.steps = load_current_steps(self.root)
        except MolPathError as error:
            self._report_config_error(context, log, str(error))
            return str(error)
        self.notifications = project.config.notifications
        failure_ids = list_failure_ids(self.steps, project.store)
        with try_lock_project(self.root) as is_free:
            if is_free and fail_orphaned_runs(context.instance, self.root):
                failure_ids.append(CRASHED_RUN)
        notify_failures(self.root, self.notifications, failure_ids)
        message = self._report_statuses(context, log, project)
        if compute_definitions_digest(project, self.steps) != self.loaded_digest:
            threading.Thread(target=_reload_code_location, args=[context], daemon=True).start()
            return "The definitions have changed, and are being reloaded."
        return message

    def _report_config_error(
        self, context: dg.SensorEvaluationContext, log: EventLog, message: str
    ) -> None:
        notify_failures(self.root, self.notifications, [CONFIG_NAME])
        digest = compute_digest(message)
        if context.cursor == digest:
            return
        log_warning(f"Error: {message}\nNothing is updated until this is fixed.")
        update_check(log, None, build_result(CONFIG_CHECK, message, is_error=True), None)
        result = build_result(CURRENT_CHECK, f"Nothing is updated. {message}", is_error=True)
        for node in build_nodes(self.steps).values():
            for step in node.steps:
                update_check(log, step, result, log.fetch_materialization(step))
        context.update_cursor(digest)

    def _report_statuses(
        self, context: dg.SensorEvaluationContext, log: EventLog, project: Project
    ) -> str:
        steps = self.steps
        is_running = is_run_in_progress(context.instance, self.root)
        published_record = project.store.get_record(WAREHOUSE)
        plan = make_plan(steps, project.store)
        nodes = build_nodes(steps).values()
        keys = [node.key for node in nodes]
        event_ids = [record.storage_id for record in log.fetch_last_materializations(keys).values()]
        last_run_ids = [
            record.dagster_run.run_id for record in log.instance.get_run_records(limit=1)
        ]
        digest = compute_digest(
            plan, compute_external_digest(steps), sorted(event_ids), last_run_ids, is_running
        )
        if context.cursor == digest:
            return "No status has changed."
        update_check(log, None, build_result(CONFIG_CHECK, None, is_error=True), None)
        log.fill_input_partitions([step.id for node in nodes for step in node.steps])
        reporter = StatusReporter(log, project, steps)
        if is_running:
            reporter.report_newly_stale(plan, steps)
        else:
            plan = self._refine_plan(project, reporter, plan)
            with try_lock_project(self.root) as is_free:
                if not is_free or project.store.get_record(WAREHOUSE) != published_record:
                    return "A run has started."
                plan = self._publish_statuses(project, plan)
            reporter.report_plan(plan)
        context.update_cursor(digest)
        count = sum(status.state != StepState.CURRENT for status in plan.values())
        return f"{count:,} of {len(plan):,} steps are not current."

    def _refine_plan(self, project: Project, reporter: StatusReporter, plan: Plan) -> Plan:
        """Return the statuses of a dry run, which finds the steps that a change does not reach."""
        stale_steps = [
            step for step in self.steps.values() if plan[step.id].state == StepState.STALE
        ]
        if not any(step.is_quick for step in stale_steps):
            return plan
        # The dry run reads the header of each new slide, which can take minutes.
        reporter.report_newly_stale(plan, (step.id for step in stale_steps))
        return preview_statuses(project, self.steps)

    def _publish_statuses(self, project: Project, plan: Plan) -> Plan:
        """Update `asset_status` and the reports. Return `plan`, amended for the warehouse."""
        store = project.store
        step_ids = list(self.steps)
        late_ids = step_ids[step_ids.index(WAREHOUSE) :]
        has_pending_parent = any(
            plan[parent].is_pending for parent in self.steps[WAREHOUSE].parents
        )
        if not has_pending_parent and restore_recorded_catalog(store):
            plan = make_plan(self.steps, store)
            update_report_notices(store, self.steps, plan)
        if any(status.is_pending for status in plan.values()):
            plan = plan | _mark_pending(plan, late_ids)
            with suppress(duckdb.Error, OSError):  # The next run replaces a damaged catalog.
                publish_pending_statuses(store, self.steps, plan)
        return plan


def _mark_pending(plan: Plan, step_ids: list[str]) -> Plan:
    """Return the statuses of the warehouse and its descendants once `asset_status` is amended."""
    return {
        step_id: StepStatus(StepState.WAITING, "after the statuses in asset_status are published")
        for step_id in step_ids
        if plan[step_id].state == StepState.CURRENT
    }


def _reload_code_location(context: dg.SensorEvaluationContext) -> None:
    # The server that runs this thread is the one being replaced, so the reply may never come.
    with suppress(Exception):
        origin: Any = context.code_location_origin
        origin.create_client().reload_code(timeout=_RELOAD_TIMEOUT_S)
