"""Execute steps, and store their records and failures."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from molpath_platform.engine.context import StepContext
from molpath_platform.engine.freshness import (
    Plan,
    StepState,
    collect_inputs,
    evaluate_staleness,
    find_stale_parents,
    include_ancestors,
    make_plan,
)
from molpath_platform.engine.progress import log_message, log_warning
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import WHOLE, Step, StepOutput
from molpath_platform.engine.store import Failure, MaterializationRecord
from molpath_platform.engine.workers import DaskWorkers, LocalWorkers, Workers
from molpath_platform.errors import DamagedFileError, MolPathError, format_list, is_disk_full_error
from molpath_platform.files import compute_digest
from molpath_platform.interrupts import raise_if_interrupted
from molpath_platform.warehouse import unused_inputs

TRANSIENT_RETRY_DELAY_S = 900
"""How long a run that does not retry failures waits before it retries a transient one."""


class StepFailed(MolPathError):
    """Report that a step failed or could not start."""


@dataclass
class Runner:
    """Execute the steps of a project. The caller must hold the project's lock."""

    project: Project
    steps: Mapping[str, Step]
    is_quiet: bool = False
    accepts_loss: bool = False
    """Whether steps proceed although many of their inputs have disappeared."""
    retries_failures: bool = True
    """Whether the steps that failed in earlier runs are stale."""
    selected_ids: set[str] = field(default_factory=set)
    """The steps that this run will update. An earlier step may do some of their work."""
    started_at: float = field(default_factory=time.time)
    materialized: list[str] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)
    slides_processed: set[str] = field(default_factory=set)
    models_trained: int = 0

    def __post_init__(self) -> None:
        address = self.project.config.compute.scheduler
        self.workers: Workers = DaskWorkers(address) if address else LocalWorkers()

    def __enter__(self) -> Runner:
        self.project.store.initialize_files()
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.close()
        self.project.store.digests.save_digests()

    @property
    def is_halted(self) -> bool:
        """Return whether a fatal failure prevents further steps."""
        return any(failure.is_fatal for failure in self.failures.values())

    def make_plan(self, steps: Mapping[str, Step]) -> Plan:
        """Evaluate the status of each of `steps`, with this run's policy on retries."""
        return make_plan(
            steps,
            self.project.store,
            retry_before=self.started_at if self.retries_failures else 0,
            retry_transient_before=self.started_at - TRANSIENT_RETRY_DELAY_S,
        )

    def create_context(self, step: Step) -> StepContext:
        """Create the context for `step`, with its parents' current records."""
        records = {parent: self.project.store.get_record(parent) for parent in step.parents}
        return StepContext(
            self.project,
            step,
            records,
            self.workers,
            self.accepts_loss,
            preview_step=self._preview_step,
        )

    def _preview_step(self, step_id: str, parent_ids: Collection[str]) -> StepContext | None:
        """Implement `StepContext.preview_step`. Ids that are not parents are ignored."""
        if step_id not in self.selected_ids or step_id in self.failures:
            return None
        context = self.create_context(self.steps[step_id])
        required_ids = include_ancestors(self.steps, context.records.keys() & set(parent_ids))
        plan = self.make_plan({key: self.steps[key] for key in self.steps if key in required_ids})
        if any(status.state != StepState.CURRENT for status in plan.values()):
            return None
        context.records = {
            parent_id: record if parent_id in parent_ids else None
            for parent_id, record in context.records.items()
        }
        return context

    def execute_step(
        self, step: Step, *, force: bool = False
    ) -> tuple[MaterializationRecord, bool]:
        """Run `step` unless it is current and `force` is false.

        Returns:
            Its record, and whether it was computed.

        Raises:
            StepFailed: The step raised an exception, a parent is stale, or the run is halted.
        """
        store = self.project.store
        context = self.create_context(step)
        start_s = time.monotonic()
        if self.is_halted:
            raise StepFailed("The run was halted.")
        self._require_parents(step, context)
        # Collected first, so that an input that changes during the step makes it stale.
        inputs = collect_inputs(step, context.records, store)
        record = store.get_record(step.id)
        if (
            record
            and not force
            and evaluate_staleness(inputs, record, None, store, 0, self.started_at).state
            == StepState.CURRENT
        ):
            store.clear_failure(step.id)
            return record, False
        try:
            output = _add_unused_table(step.run(context), step)
            record = self._store_output(output, inputs, context)
            store.commit_outcome(step.id, record)
        except Exception as error:
            raise_if_interrupted()
            failure = _build_failure(error, inputs)
            self.failures[step.id] = failure
            with suppress(OSError):
                store.commit_outcome(step.id, failure)
            if not self.is_quiet:
                log_warning(f"✗ {step.id}")
            cause = None if isinstance(error, MolPathError) else error
            raise StepFailed(failure.message) from cause
        finally:
            self.slides_processed |= context.slides_processed
            self.models_trained += len(context.trained_models)
        self.failures.pop(step.id, None)
        self.materialized.append(step.id)
        if not self.is_quiet:
            log_message(f"✓ {step.id} ({time.monotonic() - start_s:.1f} s)")
            for warning in record.warnings:
                log_warning(f"    {warning}")
        return record, True

    def _require_parents(self, step: Step, context: StepContext) -> None:
        """Raise StepFailed if a required parent is stale."""
        stale_parents = []
        for parent in step.required:
            record = context.records[parent]
            grandparent_records = self.create_context(self.steps[parent]).records
            if (
                record is None
                or not self.project.store.is_complete(record)
                or find_stale_parents(self.steps[parent], record, grandparent_records)
            ):
                stale_parents.append(parent)
        if stale_parents:
            raise StepFailed(f"Materialize {format_list(stale_parents)} first.")

    def _store_output(
        self, output: StepOutput, inputs: dict[str, str], context: StepContext
    ) -> MaterializationRecord:
        store = self.project.store
        assert output.tables.keys() >= set(context.step.asset.tables), "a declared table is missing"
        previous_record = store.get_record(context.step.id)
        previous_files = previous_record.tables if previous_record else {}
        stored_tables = {
            name: store.put_table(name, rows, previous_files.get(name))
            for name, rows in output.tables.items()
        }
        tables = {name: path for name, (path, _) in stored_tables.items()}
        return MaterializationRecord(
            inputs=inputs,
            versions={WHOLE: compute_digest(tables, output.data)} | output.facets,
            tables=tables,
            rows={name: row_count for name, (_, row_count) in stored_tables.items()},
            data=output.data,
            files=[store.get_relative_path(path) for path in output.files],
            pictures={
                title: store.put_bytes(content, ".picture")
                for title, content in output.pictures.items()
            },
            checks=output.checks,
            warnings=output.warnings,
            cached=sorted({entry.key for entry in context.cache_entries}),
            is_partial=context.is_partial,
            digests=store.compute_digests(output.files),
            loss_scopes=context.loss_scopes,
        )


def _add_unused_table(output: StepOutput, step: Step) -> StepOutput:
    """Add any `unused` entries of `output` to its tables, facets and warnings."""
    frame = unused_inputs.build_unused_frame(output.unused, step.id, step.cohort)
    if frame.is_empty():
        return output
    return replace(
        output,
        tables={**output.tables, unused_inputs.TABLE_NAME: frame},
        facets=output.facets | {unused_inputs.TABLE_NAME: compute_digest(frame.rows())},
        warnings=[*output.warnings, *unused_inputs.format_unused_warnings(frame)],
    )


def _build_failure(error: Exception, inputs: dict[str, str]) -> Failure:
    if is_disk_full_error(error):
        message = (
            f"The project's disk is full or read-only ({error}). Nothing is lost: free space, "
            "perhaps with `molpath prune`, and run again."
        )
        return Failure(inputs, message, 1, is_transient=True, is_fatal=True)
    if isinstance(error, MolPathError):
        is_transient = type(error) in (MolPathError, DamagedFileError)
        return Failure(inputs, str(error), error.exit_status, is_transient=is_transient)
    message = f"{type(error).__name__}: {error}. The run's page in `molpath ui` has the details."
    return Failure(inputs, message, 1, is_transient=True)
