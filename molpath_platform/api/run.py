"""Materialize the stale steps of a project, or list them in a dry run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from molpath_platform.api.parameters import Names, parse_names, require_name
from molpath_platform.api.process_state import isolate_process_state
from molpath_platform.assets.graph import build_steps, select_steps
from molpath_platform.assets.project import load_project
from molpath_platform.assets.user_definitions import is_index_outdated
from molpath_platform.assets.warehouse.publish import publish_empty_warehouse
from molpath_platform.config.loading import build_config_error, check_input_paths
from molpath_platform.engine.execution import Launch, execute_stale_steps
from molpath_platform.engine.freshness import StepState, make_plan
from molpath_platform.engine.locks import lock_project
from molpath_platform.engine.preview import preview_run
from molpath_platform.engine.project import Project
from molpath_platform.engine.runner import Runner
from molpath_platform.engine.steps import Step, WorkEstimate
from molpath_platform.errors import format_list

if TYPE_CHECKING:
    from molpath_platform.api.estimation.run_estimate import RunEstimate


@dataclass(frozen=True)
class PlannedStep:
    """Describe a step that a dry run found not to be current."""

    step_id: str
    state: StepState
    reason: str
    slide_count: int
    training_count: int


@dataclass(frozen=True)
class RunResult:
    """Describe what a run did or, for a dry run, what it would do."""

    materialized: list[str]
    """The ids of the steps that were computed."""
    slides_processed: int
    models_trained: int
    errors: dict[str, str]
    """The message of each failed step or data test, by id."""
    exit_status: int
    """0 on success, 2 if a failure's cause is in the config, and otherwise 1."""
    is_halted: bool = False
    """Whether a fatal error, such as a full disk, stopped the run."""
    warnings: list[str] = field(default_factory=list)
    """Blocked steps and failed quality checks."""
    step_warnings: dict[str, list[str]] = field(default_factory=dict)
    """The warnings of the computed steps, such as slides that were set aside, by step id."""
    planned_steps: list[PlannedStep] = field(default_factory=list)
    """Set only by a dry run."""
    estimate: RunEstimate | None = None
    """Set only by a dry run that was asked for it."""

    @property
    def failed(self) -> list[str]:
        """Return the ids of the failed steps and data tests."""
        return list(self.errors)

    @property
    def is_success(self) -> bool:
        """Return whether nothing failed."""
        return not self.errors


def run_project(
    root: Path,
    studies: Names = (),
    cohorts: Names = (),
    launcher: Callable[[Runner], Launch] | None = None,
    *,
    accept_loss: bool = False,
) -> RunResult:
    """Materialize the stale steps, under the project's lock.

    Args:
        root: The project directory.
        studies: If not empty, run only these studies and their ancestors.
        cohorts: If not empty, run only these cohorts and their ancestors.
        launcher: Creates the function that executes a batch of steps. The default uses Dagster.
        accept_loss: Whether to proceed although many slides or labels have disappeared.
    """
    _load_runnable_project(root)  # Before the lock, which would create directories.
    with lock_project(root.resolve()), isolate_process_state():
        project = _load_runnable_project(root)
        all_steps = _build_current_steps(project)
        steps = _select_steps(project, all_steps, studies, cohorts)
        with Runner(project, all_steps, accepts_loss=accept_loss) as runner:
            publish_empty_warehouse(project)
            if launcher:
                execute_stale_steps(runner, steps, launcher(runner))
            elif any(status.is_pending for status in runner.make_plan(steps).values()):
                from molpath_platform.defs.launch import launch_refresh  # Imports Dagster.

                launch_refresh(runner, steps)
        return _build_result(runner, steps)


def plan_run(
    root: Path,
    studies: Names = (),
    cohorts: Names = (),
    *,
    accept_loss: bool = False,
    estimate: bool = False,
) -> RunResult:
    """Return what `run_project` would do with the same arguments, and change no result.

    With `estimate`, also time a sample of that work.
    """
    project = _load_runnable_project(root)
    with isolate_process_state():
        all_steps = _build_current_steps(project)
    steps = _select_steps(project, all_steps, studies, cohorts)
    with (
        isolate_process_state(),
        preview_run(project, all_steps, steps, accept_loss=accept_loss) as preview,
    ):
        planned_steps = []
        for step_id, status in preview.statuses.items():
            work = preview.estimates.get(step_id, WorkEstimate())
            planned_steps.append(
                PlannedStep(
                    step_id, status.state, status.reason, len(work.slide_paths), work.training_count
                )
            )
        failures = preview.failures
        result = RunResult(
            [step_id for step_id, status in preview.statuses.items() if status.is_pending],
            preview.slide_count,
            preview.training_count,
            {step_id: failure.message for step_id, failure in failures.items()},
            max((failure.exit_status for failure in failures.values()), default=0),
            planned_steps=planned_steps,
        )
        if not estimate:
            return result
        from molpath_platform.api.estimation.run_estimate import estimate_preview

        return replace(result, estimate=estimate_preview(preview))


def _load_runnable_project(root: Path) -> Project:
    project = load_project(root)
    if problems := list(check_input_paths(project.config)):
        raise build_config_error(project.root, problems)
    return project


def _select_steps(
    project: Project, steps: dict[str, Step], studies: Names, cohorts: Names
) -> dict[str, Step]:
    study_names = parse_names(studies)
    cohort_names = parse_names(cohorts)
    for name in study_names:
        require_name("studies", name, project.config.studies, "study")
    for name in cohort_names:
        require_name("cohorts", name, project.config.cohorts, "cohort")
    return select_steps(project, steps, study_names, cohort_names)


def _build_current_steps(project: Project) -> dict[str, Step]:
    """Build the steps. The project's `defs/`, and so Dagster, is imported only if it changed."""
    steps = build_steps(project)
    if not is_index_outdated(project.root, steps):
        return steps
    from molpath_platform.defs.user_code import load_project_code

    return load_project_code(project, steps).steps


def _build_result(runner: Runner, steps: Mapping[str, Step]) -> RunResult:
    store = runner.project.store
    errors = {step_id: failure.message for step_id, failure in runner.failures.items()}
    warnings = []
    if errors and not runner.is_halted:
        plan = make_plan(steps, store)
        blocked_ids = [
            step_id for step_id, status in plan.items() if status.state == StepState.BLOCKED
        ]
        if blocked_ids:
            warnings.append(f"Not run, for lack of an input: {format_list(blocked_ids)}.")
    for step in steps.values():
        has_checks = step.asset.checks or step.asset.is_user_defined
        record = store.get_record(step.id) if has_checks and step.id not in errors else None
        for check_name, message in record.checks.items() if record else ():
            if message and step.asset.has_sql_tests:
                errors[f"{step.id}:{check_name}"] = message
            elif message and step.id in runner.materialized:
                warnings.append(f"Check {check_name} on {step.id}: {message}")
    records = {step_id: store.get_record(step_id) for step_id in runner.materialized}
    step_warnings = {
        step_id: record.warnings
        for step_id, record in records.items()
        if record and record.warnings
    }
    exit_statuses = [failure.exit_status for failure in runner.failures.values()]
    return RunResult(
        list(records),
        len(runner.slides_processed),
        runner.models_trained,
        errors,
        max([1 if errors else 0, *exit_statuses]),
        runner.is_halted,
        warnings,
        step_warnings,
    )
