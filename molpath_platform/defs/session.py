"""The state of one Dagster run: it executes the planner's steps, and reports them as events."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dagster as dg

from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.project import load_project
from molpath_platform.assets.user_definitions import compute_source_digest
from molpath_platform.defs import names
from molpath_platform.defs.checks import build_result, build_status_result
from molpath_platform.defs.event_log import EventLog
from molpath_platform.defs.instance import (
    USER_VALUES_NAME,
    build_inputs_tags,
    build_lock_tags,
    fail_orphaned_runs,
)
from molpath_platform.defs.io_manager import TableIOManager
from molpath_platform.defs.metadata import (
    COMPUTED,
    UNCHANGED,
    build_headline_metadata,
    get_study_name,
)
from molpath_platform.defs.resources import WarehouseResource
from molpath_platform.defs.status import StatusReporter, update_check
from molpath_platform.defs.user_code import ProjectCode, load_project_code
from molpath_platform.defs.user_steps import UserStepExecutor
from molpath_platform.engine.execution import execute_stale_steps
from molpath_platform.engine.freshness import (
    StepState,
    describe_causes,
    include_ancestors,
    make_plan,
)
from molpath_platform.engine.locks import lock_project, lock_statuses
from molpath_platform.engine.notifications import CRASHED_RUN, list_failure_ids, notify_failures
from molpath_platform.engine.progress import forward_progress
from molpath_platform.engine.project import Project
from molpath_platform.engine.runner import Runner, StepFailed
from molpath_platform.engine.steps import Step
from molpath_platform.engine.store import MaterializationRecord
from molpath_platform.errors import MolPathError
from molpath_platform.paths import STATE_NAME


class Session:
    """Execute the steps of `code` with `runner`, on behalf of `run` in `instance`."""

    def __init__(
        self, instance: dg.DagsterInstance, run: dg.DagsterRun, code: ProjectCode, runner: Runner
    ) -> None:
        self.runner = runner
        self.holds_lock = False
        """Whether the run holds the project's lock, without which it only reads."""
        self._log = EventLog(instance)
        self._run = run
        self._steps = code.steps
        self._reporter = StatusReporter(self._log, code.project, code.steps)
        self._user_executor = UserStepExecutor(code, instance)
        self._uncommitted_ids: list[str] = []
        self._has_unreported_changes = False

    @property
    def project(self) -> Project:
        """Return the project as it was when the run acquired the lock."""
        return self.runner.project

    def start_writing(self, selected_user_ids: list[str]) -> None:
        """Begin a run that holds the lock. Dagster itself will execute `selected_user_ids`."""
        self.holds_lock = True
        self._uncommitted_ids = selected_user_ids
        self._has_unreported_changes = True
        instance = self._log.instance
        instance.add_run_tags(self._run.run_id, build_lock_tags(self.project.root))
        if fail_orphaned_runs(instance, self.project.root, self._run.run_id):
            self.notify_failures(CRASHED_RUN)
        instance.add_run_tags(self._run.run_id, build_inputs_tags(self._steps))
        self._reporter.initialize_inputs()

    def update_steps(self, context: dg.OpExecutionContext, steps: Mapping[str, Step]) -> None:
        """Execute the stale ones among `steps`, within the op of `context`."""
        self._commit_user_results()
        self._update_steps(context.log, context.get_step_execution_context().step.key, steps)

    def materialize_step(
        self, context: dg.OpExecutionContext, step_id: str
    ) -> tuple[MaterializationRecord, bool]:
        """Update the ancestors of the step `step_id`, then execute it as the op of `context`.

        Returns:
            Its record, and whether it was computed.

        Raises:
            MolPathError: It or a required ancestor failed, or the project no longer has it.
        """
        step = self._get_step(step_id)
        was_computed = step_id in self.runner.materialized
        self.runner.selected_ids.add(step_id)
        self.update_steps(context, self._select_ancestors(step.parents))
        self._require_current(step.required)
        record, is_computed = self._execute_step(context.log, step)
        if is_computed:
            self._observe_headlines(self._log, step)
        return record, was_computed or is_computed

    def check_step(self, step_id: str) -> dg.AssetCheckResult:
        """Return the result of the check `is_current` for the step `step_id`."""
        self._commit_user_results()
        steps = self._select_ancestors([self._get_step(step_id).id])
        return build_status_result(steps, make_plan(steps, self.project.store), step_id)

    def report_statuses(self) -> None:
        """Show the status of every step in Dagster, and notify of failures, after any change."""
        self._commit_user_results()
        if self._has_unreported_changes:
            self._has_unreported_changes = False
            self.notify_failures()
            with lock_statuses(self.project.root):
                self._reporter.report_plan(make_plan(self._steps, self.project.store))

    def discard_report(self) -> None:
        """Leave the statuses to the status sensor, so that an interrupted run ends at once."""
        self._has_unreported_changes = False

    def notify_failures(self, *extra_ids: str) -> None:
        """Post the stored failures and `extra_ids` to the project's webhook, if it has one."""
        failure_ids = [*list_failure_ids(self._steps, self.project.store), *self.runner.failures]
        with lock_statuses(self.project.root):
            notify_failures(
                self.project.root,
                self.project.config.notifications,
                dict.fromkeys([*failure_ids, *extra_ids]),
            )

    def create_io_manager(self, file_manager: dg.IOManager) -> TableIOManager:
        """Create the run's IO manager, which leaves values other than frames to `file_manager`."""
        frames = self._user_executor.frames
        return TableIOManager(
            self.project.store, self._steps, file_manager, frames, self._prepare_input
        )

    def _prepare_input(self, context: dg.InputContext, step_ids: list[str]) -> None:
        if self.holds_lock and not self._user_executor.is_executing:
            self._commit_user_results()
            op_name = context.step_context.step.key
            self._update_steps(context.log, op_name, self._select_ancestors(step_ids))
            self._require_current(step_ids)

    def _update_steps(self, logger: Any, op_name: str, steps: Mapping[str, Step]) -> None:
        log = replace(self._log, run=self._run, op_name=op_name)

        def launch(batch: list[Step]) -> None:
            for step in batch:
                status = self.runner.make_plan({step.id: step})[step.id]
                if status.is_broken:
                    return
                if status.state == StepState.STALE:
                    logger.info(names.escape_unprintable(f"{step.id}: {status.reason}"))
                    if not self._execute_and_report(logger, log, step):
                        return

        execute_stale_steps(self.runner, steps, launch)

    def _execute_and_report(self, logger: Any, log: EventLog, step: Step) -> bool:
        """Return whether `step` succeeded. A user's step reports itself, in a run of its own."""
        is_builtin = not step.asset.is_user_defined
        if is_builtin:
            log.report_start(step)
        try:
            record, was_computed = self._execute_step(logger, step)
        except StepFailed as error:
            message = names.escape_unprintable(f"{step.id} failed: {error}")
            logger.error(message, exc_info=error.__cause__)
            if is_builtin:
                result = build_result(names.CURRENT_CHECK, message, is_error=True)
                update_check(log, step, result, log.fetch_materialization(step))
            return False
        if is_builtin:
            self._reporter.report_record(log, step, record, COMPUTED if was_computed else UNCHANGED)
        if was_computed:
            self._observe_headlines(log, step)
        return True

    def _execute_step(self, logger: Any, step: Step) -> tuple[MaterializationRecord, bool]:
        self._has_unreported_changes = True
        if step.asset.is_user_defined:
            resources = build_resources(self.project.root, self)
            step = replace(step, run=partial(self._user_executor.compute_output, resources))
        with forward_progress(logger.info):
            record, was_computed = self.runner.execute_step(step)
        for warning in record.warnings if was_computed else ():
            logger.warning(names.escape_unprintable(warning))
        return record, was_computed

    def _observe_headlines(self, log: EventLog, step: Step) -> None:
        """Repeat the headline numbers of a `metrics` step on the study's `model`."""
        study_name = get_study_name(step.asset, "metrics")
        if study_name and (metadata := build_headline_metadata(self.project, step.asset)):
            key = names.build_asset_key(format_study_key(study_name, "model"))
            log.report_observation(dg.AssetObservation(key, metadata=metadata))

    def _commit_user_results(self) -> None:
        """Commit records for the users' assets that Dagster has executed as ops of this run."""
        for step in [self._steps[step_id] for step_id in self._uncommitted_ids]:
            materialization = self._log.fetch_materialization(step)
            if materialization and materialization.run_id == self._run.run_id:
                self._uncommitted_ids.remove(step.id)
                output = self._user_executor.collect_output(step)
                self._has_unreported_changes = True
                # If a parent that it did not load is stale, the step stays stale.
                with suppress(StepFailed):
                    self.runner.execute_step(
                        replace(step, run=lambda _, output=output: output),  # type: ignore[misc]
                        force=True,
                    )

    def _get_step(self, step_id: str) -> Step:
        if step_id not in self._steps:
            raise MolPathError(f"The project no longer has {step_id}. Reload the definitions.")
        return self._steps[step_id]

    def _select_ancestors(self, step_ids: Collection[str]) -> dict[str, Step]:
        selected_ids = include_ancestors(self._steps, step_ids, include_optional=True)
        return {step_id: step for step_id, step in self._steps.items() if step_id in selected_ids}

    def _require_current(self, step_ids: Collection[str]) -> None:
        steps = self._select_ancestors(step_ids)
        plan = make_plan(steps, self.project.store) if self.runner.failures else {}
        for step_id in step_ids:
            if step_id in plan and plan[step_id].state != StepState.CURRENT:
                raise StepFailed(describe_causes(steps, plan, step_id) or plan[step_id].reason)


def build_resources(root: Path, session: Session | dg.ResourceDefinition) -> dict[str, Any]:
    """Return the built-in resources of the project at `root`, around `session` or its provider."""

    @dg.io_manager(
        required_resource_keys={names.SESSION_RESOURCE, names.FILE_IO_MANAGER},
        description="Loads the project's tables as Polars frames, and stores users' frames.",
    )
    def provide_io_manager(context: dg.InitResourceContext) -> TableIOManager:
        run_session: Session = getattr(context.resources, names.SESSION_RESOURCE)
        return run_session.create_io_manager(getattr(context.resources, names.FILE_IO_MANAGER))

    values_directory = root / STATE_NAME / USER_VALUES_NAME
    return {
        names.SESSION_RESOURCE: session,
        names.TABLE_IO_MANAGER: provide_io_manager,
        names.DEFAULT_IO_MANAGER: provide_io_manager,
        names.FILE_IO_MANAGER: dg.FilesystemIOManager(base_dir=str(values_directory)),
        names.WAREHOUSE_RESOURCE: WarehouseResource(project_directory=str(root)),
    }


def build_session_provider(root: Path, steps: Mapping[str, Step]) -> dg.ResourceDefinition:
    """Build the resource that opens a session in the project at `root`, which has `steps`."""
    step_keys = {names.build_asset_key(step.asset.key) for step in steps.values()}
    loaded_source_digest = compute_source_digest(root)

    @dg.resource(description="Holds the project's lock during a run, and executes its steps.")
    def provide_session(context: dg.InitResourceContext) -> Iterator[Session]:
        instance = context.instance
        run = context.run
        assert instance is not None and run is not None
        planned_keys = EventLog(instance).fetch_planned_keys(run.run_id)
        needs_lock = run.job_name == names.JOB_NAME or not step_keys.isdisjoint(planned_keys)
        with ExitStack() as stack:
            if needs_lock:
                stack.enter_context(lock_project(root))
            # The project may have changed while this run waited.
            try:
                code = load_project_code(load_project(root))
            except MolPathError as error:
                raise dg.Failure(str(error), allow_retries=False) from None
            runner = stack.enter_context(Runner(code.project, code.steps))
            session = Session(instance, run, code, runner)
            if needs_lock:
                is_same_code = compute_source_digest(root) == loaded_source_digest
                session.start_writing(
                    [
                        step.id
                        for step in code.steps.values()
                        if step.asset.is_user_defined
                        and is_same_code
                        and names.build_asset_key(step.asset.key) in planned_keys
                    ]
                )
            yield session
            session.report_statuses()

    return provide_session
