"""Dry runs: compute what a run would do without modifying the project."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from molpath_platform.engine.freshness import Plan, StepState, StepStatus
from molpath_platform.engine.project import Project
from molpath_platform.engine.runner import Runner, StepFailed
from molpath_platform.engine.steps import Step, WorkEstimate
from molpath_platform.engine.store import Failure, MaterializationRecord, Store
from molpath_platform.errors import MolPathError


class OverlayStore(Store):
    """Write to `temporary_directory`, and fall back to `base_store` for reading records."""

    def __init__(self, base_store: Store, temporary_directory: Path) -> None:
        self.root = base_store.root
        self.tables = base_store.tables
        self.cache = base_store.cache
        self.models = base_store.models
        self.state = temporary_directory
        self._base_store = base_store
        self.digests = base_store.digests

    def initialize_files(self) -> None:
        """Write nothing: a temporary store needs no marker."""

    def get_record(self, step_id: str) -> MaterializationRecord | None:
        return super().get_record(step_id) or self._base_store.get_record(step_id)

    def get_failure(self, step_id: str) -> Failure | None:
        if super().get_record(step_id):
            return None
        return super().get_failure(step_id) or self._base_store.get_failure(step_id)

    def get_relative_path(self, path: Path) -> str:
        return str(path)


@dataclass(frozen=True)
class Preview:
    """Hold the result of a dry run."""

    runner: Runner
    statuses: dict[str, StepStatus]
    """The statuses of the steps that are not current, by step id."""
    estimates: dict[str, WorkEstimate]

    @property
    def failures(self) -> dict[str, Failure]:
        """Return the failures of the quick steps that were run, by step id."""
        return self.runner.failures

    @property
    def slide_count(self) -> int:
        """Return the number of distinct slides that a run would process."""
        return len(frozenset().union(*(work.slide_paths for work in self.estimates.values())))

    @property
    def training_count(self) -> int:
        """Return the number of models that a run would train."""
        return sum(work.training_count for work in self.estimates.values())


def preview_statuses(project: Project, steps: Mapping[str, Step]) -> Plan:
    """Return the status that a dry run gives each of `steps`, without retries or estimates."""
    steps = {
        step_id: replace(step, estimate=lambda context: WorkEstimate())
        for step_id, step in steps.items()
    }
    with preview_run(project, steps, steps, retry_failures=False) as preview:
        current = StepStatus(StepState.CURRENT)
        return {step_id: preview.statuses.get(step_id, current) for step_id in steps}


@contextmanager
def preview_run(
    project: Project,
    steps: Mapping[str, Step],
    step_ids: Iterable[str],
    *,
    accept_loss: bool = False,
    retry_failures: bool = True,
) -> Iterator[Preview]:
    """Yield a dry run. Quick steps run in a temporary store, to find what a change affects.

    Args:
        project: The project.
        steps: All of its steps, by id.
        step_ids: The steps to evaluate, in dependency order.
        accept_loss: Whether steps proceed although many of their inputs have disappeared.
        retry_failures: Whether the steps that failed in earlier runs are stale.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        overlay_project = replace(
            project, store=OverlayStore(project.store, Path(temporary_directory))
        )
        with Runner(
            overlay_project,
            steps,
            is_quiet=True,
            accepts_loss=accept_loss,
            retries_failures=retry_failures,
        ) as runner:
            result = Preview(runner, {}, {})
            for step_id in step_ids:
                _preview_step(steps[step_id], result)
            yield result


def _preview_step(step: Step, result: Preview) -> None:
    runner = result.runner
    parent_statuses = {
        parent: result.statuses[parent]
        for parent in step.parents
        if parent in result.statuses and parent not in runner.materialized
    }
    pending_parents = [parent for parent, status in parent_statuses.items() if status.is_pending]
    broken_parents = [
        parent
        for parent, status in parent_statuses.items()
        if parent in step.required and status.is_broken
    ]
    if broken_parents:
        result.statuses[step.id] = StepStatus(StepState.BLOCKED, f"needs {broken_parents[0]}")
        return
    status = runner.make_plan({step.id: step})[step.id]
    if status.state != StepState.STALE and pending_parents:
        status = StepStatus(StepState.WAITING, f"after {pending_parents[0]}")
    if status.state != StepState.CURRENT:
        result.statuses[step.id] = status
    if not status.is_pending:
        return
    if step.is_quick and not pending_parents:
        previous_slides = set(runner.slides_processed)
        try:
            runner.execute_step(step)
        except StepFailed as error:
            result.statuses[step.id] = StepStatus(StepState.FAILED, str(error))
        result.estimates[step.id] = WorkEstimate(
            frozenset(runner.slides_processed - previous_slides)
        )
    else:
        context = runner.create_context(step)
        context.records = {
            parent: None if parent in pending_parents else record
            for parent, record in context.records.items()
        }
        with suppress(MolPathError, OSError):  # The run itself will report it.
            result.estimates[step.id] = step.estimate(context)
