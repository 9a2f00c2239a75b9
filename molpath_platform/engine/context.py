"""A running step's access to its parents' outputs, the cache and the workers."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import (
    CacheEntry,
    JobGroup,
    JobOutcome,
    JobResult,
    SlideJob,
    run_job,
    run_job_group,
)
from molpath_platform.engine.declarations import StepDeclaration, WorkEstimate
from molpath_platform.engine.fingerprints import ContentBaseline
from molpath_platform.engine.loss import check_loss, get_allowed_loss
from molpath_platform.engine.progress import log_message, track_progress
from molpath_platform.engine.project import Project
from molpath_platform.engine.resources import has_multicore_workers, reserve_resources
from molpath_platform.engine.store import MaterializationRecord
from molpath_platform.engine.workers import Crash, Workers
from molpath_platform.errors import MolPathError, SlideFailure, SlideFailureCode
from molpath_platform.files import compute_digest
from molpath_platform.integrity import get_stamp
from molpath_platform.interrupts import raise_if_interrupted

_WORKER_CRASHED = SlideFailure(
    SlideFailureCode.WORKER_CRASHED,
    "The worker crashed on this slide in every attempt. The file may be damaged, or the worker "
    "out of memory.",
    is_transient=True,
)
_FILE_CHANGING = SlideFailure(
    SlideFailureCode.CHANGED,
    "The file is being replaced. It will be read once it stops changing.",
    is_transient=True,
)


@dataclass
class StepContext:
    """Provide the inputs of one step execution, and accumulate the work that it does."""

    project: Project
    step: StepDeclaration
    records: Mapping[str, MaterializationRecord | None]
    workers: Workers
    accepts_loss: bool = False
    slides_processed: set[str] = field(default_factory=set)
    trained_models: set[str] = field(default_factory=set)
    """The models with at least one fit that was not cached."""
    cache_entries: list[CacheEntry] = field(default_factory=list)
    is_partial: bool = False
    loss_scopes: dict[str, str] = field(default_factory=dict)
    preview_step: Callable[[str, Collection[str]], StepContext | None] = lambda *_: None
    """Maps the id of a step of this run, and some of its parents, to a context with only their
    records. It returns None if the run excludes the step, or one of them is not current."""
    group_jobs: Callable[[Sequence[SlideJob]], Sequence[JobGroup]] | None = None
    """Combines the pending jobs of `process_slides` with those of later steps. Each group starts
    with one of these jobs."""

    @property
    def cohort(self) -> str:
        """Return the cohort of a partitioned step."""
        assert self.step.cohort is not None
        return self.step.cohort

    def get_record(self, parent_id: str) -> MaterializationRecord:
        """Return the record of the step `parent_id`, which must be materialized."""
        record = self.records[parent_id]
        assert record is not None
        return record

    def get_data(self, parent_id: str) -> dict[str, Any]:
        """Return the JSON data of the step `parent_id`."""
        return self.get_record(parent_id).data

    def scan_table(self, parent_id: str, table_name: str) -> pl.LazyFrame:
        """Lazily scan the table `table_name` of the step `parent_id`."""
        return self.project.store.scan_table(self.get_record(parent_id), table_name)

    def read_table(self, parent_id: str, table_name: str, **column_values: object) -> pl.DataFrame:
        """Read the rows of a parent's table.

        Args:
            parent_id: The step that wrote the table.
            table_name: The table to read.
            column_values: Equality filters, by column name.
        """
        record = self.get_record(parent_id)
        rows = self.project.store.scan_table(record, table_name, column_values.get("slide_id"))
        return rows.filter(True, **column_values).collect()

    def get_table_paths(self) -> dict[str, list[Path]]:
        """Return the Parquet paths of the parents' tables, by table name."""
        paths_by_table: dict[str, list[Path]] = {}
        for record in filter(None, self.records.values()):
            for name, file in record.tables.items():
                paths_by_table.setdefault(name, []).extend(self.project.store.get_table_paths(file))
        return paths_by_table

    def read_previous_table(self, table: str, step_id: str | None = None) -> pl.DataFrame | None:
        """Return `table` as this step, or `step_id`, last wrote it, if that file is intact."""
        store = self.project.store
        record = store.get_record(step_id or self.step.id)
        file = record.tables.get(table) if record else None
        if file is None or not store.digests.is_table_intact(file):
            return None
        return pl.read_parquet(store.root / file, glob=False)

    def guard_against_loss(
        self, lost_ids: Collection[str], previous_count: int, description: str, scope: object = None
    ) -> None:
        """Fail the step if many inputs have disappeared, unless the user has accepted that.

        Args:
            lost_ids: The inputs that the step's last output had and this one lacks.
            previous_count: How many the last output had.
            description: What they are and what happened, as in "slides are missing".
            scope: The settings that select the inputs. A loss that comes with a change of these
                settings is intended.
        """
        self.loss_scopes[description] = scope_digest = compute_digest(scope)
        record = self.project.store.get_record(self.step.id)
        previous_digest = record.loss_scopes.get(description, scope_digest) if record else None
        if previous_digest == scope_digest and not self.accepts_loss:
            check_loss(lost_ids, previous_count, description)

    def guard_source_files(self, description: str, suffixes: tuple[str, ...]) -> None:
        """Fail the step if many of its source files with these `suffixes` have disappeared."""
        record = self.project.store.get_record(self.step.id)
        previous_sources = {
            name: fingerprint
            for name, fingerprint in (record.sources if record else {}).items()
            if name.lower().endswith(suffixes)
        }
        sources = self.step.sources()
        fingerprints = set(sources.values())
        lost_names = [
            name
            for name, fingerprint in previous_sources.items()
            if name not in sources and fingerprint not in fingerprints
        ]
        self.guard_against_loss(lost_names, len(previous_sources), description)

    def estimate_work(self, jobs: Sequence[SlideJob]) -> WorkEstimate:
        """Estimate the work of `jobs`: the slides that have no cached result."""
        pending_jobs = (job for job in jobs if self.project.read_result(job.entry) is None)
        return WorkEstimate(frozenset(str(job.path) for job in pending_jobs))

    def process_slides[R: JobResult](
        self, jobs: Sequence[SlideJob[R]], result_type: type[R], *, uses_network: bool = False
    ) -> list[R | SlideFailure]:
        """Return the result or the failure of each job, running those that are not cached.

        Args:
            jobs: The per-slide jobs. Jobs with the same cache entry run once.
            result_type: The class that the jobs' function returns.
            uses_network: Whether the jobs run a neural network, and so use a GPU if there is one.

        Raises:
            MolPathError: Transient failures exceed the allowed loss.
        """
        self.cache_entries += [job.entry for job in jobs]
        outcomes: dict[CacheEntry, JobOutcome] = {}
        pending_jobs = []
        for entry, job in {job.entry: job for job in jobs}.items():
            if summary := self.project.read_result(entry):
                outcomes[entry] = summary
                continue
            stamped_job = replace(job, stamp=get_stamp(job.path), baseline=self._get_baseline(job))
            if self.project.fingerprints.is_unchanged(job.path):
                pending_jobs.append(stamped_job)
            else:
                outcomes[entry] = _FILE_CHANGING
        # The largest slides start first, so that none is left to run alone at the end.
        pending_jobs.sort(key=lambda job: job.stamp[:1], reverse=True)
        if pending_jobs and self.group_jobs:
            outcomes |= self._run_job_groups(self.group_jobs(pending_jobs))
            pending_jobs = [job for job in pending_jobs if job.entry not in outcomes]
        if pending_jobs:
            outcomes |= self._run_jobs(pending_jobs, uses_network)
        results = [
            outcome if isinstance(outcome, SlideFailure) else result_type.from_summary(outcome)
            for outcome in (outcomes[job.entry] for job in jobs)
        ]
        transient_failures = [
            result for result in results if isinstance(result, SlideFailure) and result.is_transient
        ]
        if len(transient_failures) > get_allowed_loss(len(jobs)) and not self.accepts_loss:
            raise MolPathError(
                f"{len(transient_failures):,} of {len(jobs):,} slides could not be read in this "
                f"run. The first reason: {transient_failures[0].message} The last results are "
                "kept. Run again once the cause is fixed, or continue without these slides with "
                "`molpath run --accept-loss`."
            )
        self.is_partial |= bool(transient_failures)
        return results

    def _run_jobs(
        self, jobs: Sequence[SlideJob], uses_network: bool
    ) -> dict[CacheEntry, JobOutcome]:
        outcomes: dict[CacheEntry, JobOutcome] = {}
        for job, outcome in self._map_on_workers(run_job, jobs, uses_network, self.step.id):
            outcomes[job.entry] = _WORKER_CRASHED if isinstance(outcome, Crash) else outcome
            self._record_outcome(job, outcomes[job.entry])
        return outcomes

    def _run_job_groups(self, groups: Sequence[JobGroup]) -> dict[CacheEntry, JobOutcome]:
        """Return the summaries that `groups` cached.

        A failure may be another step's. So its jobs are left to run alone, which reports it there.
        """
        outcomes: dict[CacheEntry, JobOutcome] = {}
        if not groups:
            return outcomes
        uses_network = any(group.uses_network for group in groups)
        label = f"{self.step.id}, and the steps that read the same tiles"
        try:
            if len(groups) > 1 and uses_network:
                self._prepare_groups(groups)
            for group, completed in self._map_on_workers(
                run_job_group, groups, uses_network, label
            ):
                for job in () if isinstance(completed, Crash) else group.jobs:
                    if isinstance(completed.get(job.entry), dict):
                        outcomes[job.entry] = completed[job.entry]
                        self._record_outcome(job, completed[job.entry])
        except Exception as error:
            raise_if_interrupted()
            log_message(f"{self.step.id} continues without the later steps' work: {error}")
            for job in (group.jobs[0] for group in groups):
                if summary := self.project.read_result(job.entry):
                    outcomes[job.entry] = summary
                    self._record_outcome(job, summary)
        return outcomes

    def _prepare_groups(self, groups: Sequence[JobGroup]) -> None:
        """Run the preparations with a worker on each core, if the groups will have fewer."""
        jobs = [job for group in groups for job in group.preparations]
        if jobs and has_multicore_workers(self.workers, self.project.config.compute.workers):
            label = f"{self.step.id}, preparatory jobs"
            deque(self._map_on_workers(run_job, jobs, False, label), maxlen=0)

    def _map_on_workers[J](
        self,
        function: Callable[[J, WorkerResources], Any],
        jobs: Sequence[J],
        uses_network: bool,
        label: str,
    ) -> Iterator[tuple[J, Any]]:
        self.project.store.cache.mkdir(parents=True, exist_ok=True)
        max_workers = self.project.config.compute.workers
        with reserve_resources(self.workers, len(jobs), max_workers, uses_network) as resources:
            completed_jobs = self.workers.map(function, jobs, resources)
            for index, outcome in track_progress(completed_jobs, label, len(jobs)):
                yield jobs[index], outcome

    def _record_outcome(self, job: SlideJob, outcome: JobOutcome) -> None:
        if isinstance(outcome, dict):
            for suffix, file_digest in outcome["digests"].items():
                self.project.store.digests.add_digest(job.entry.get_path(suffix), file_digest)
        self.slides_processed.add(str(job.path))

    def _get_baseline(self, job: SlideJob) -> ContentBaseline | None:
        """Quick steps read only headers, so they do not hash whole slides."""
        if self.step.is_quick:
            return None
        return self.project.fingerprints.get_baseline(job.path)
