"""Add up the estimates of everything that a run would do."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from molpath_platform.api.estimation.costs import Cost
from molpath_platform.api.estimation.slide_work import (
    SlideBatch,
    SlideSampler,
    SlideWork,
    list_slide_batches,
)
from molpath_platform.api.estimation.study_work import StudySampler
from molpath_platform.assets.plan import WAREHOUSE, format_study_key
from molpath_platform.engine.preview import Preview
from molpath_platform.engine.progress import log_message
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import MolPathError, format_list
from molpath_platform.interrupts import raise_if_interrupted

_SECONDS_PER_HOUR = 3600
# The steps that are not timed cost about the same in every project.
_START_S = 4.0
_STEP_S = 0.15
_SECONDS_BY_STEP_NAME = {"metrics": 1.5, "report": 2.5, "comparisons": 0.5, WAREHOUSE: 1.0}
_BYTES_BY_STEP_NAME = {"report": 1e6, WAREHOUSE: 5e6}
_FIRST_RUN_BYTES = 6e6
_SLIDE_STEP_S = 0.002


@dataclass(frozen=True)
class StageEstimate:
    """Estimate some steps that are timed together."""

    step_ids: list[str]
    slide_count: int
    tile_count: int
    """The tiles that the steps process or score."""
    hours: float
    cpu_hours: float
    disk_bytes: int


@dataclass(frozen=True)
class RunEstimate:
    """Estimate the work of a run on this machine, with nothing else running."""

    tile_count: int
    """The tissue tiles of the slides to process. A slide counts once for each tiling."""
    hours: float
    max_hours: float
    """`hours` if every network trains for all of its epochs, without stopping early."""
    cpu_hours: float
    disk_bytes: int
    """The growth of the project's directory."""
    free_disk_bytes: int
    stages: list[StageEstimate]
    notes: list[str]
    """What the totals leave out or assume."""


@dataclass
class _Totals:
    stages: list[StageEstimate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tile_count: int = 0
    early_stopping_s: float = 0

    def add_stage(
        self, step_ids: Sequence[str], cost: Cost, slide_count: int = 0, tile_count: int = 0
    ) -> None:
        hours = (cost.wall_s / _SECONDS_PER_HOUR, cost.cpu_s / _SECONDS_PER_HOUR)
        self.stages.append(
            StageEstimate(list(step_ids), slide_count, tile_count, *hours, round(cost.disk_bytes))
        )

    @contextmanager
    def note_failure(self, step_ids: Sequence[str]) -> Iterator[None]:
        """Note an error in the block, which times `step_ids`, so that the others are estimated."""
        log_message(f"Timing a sample of {format_list(step_ids, 3)}")
        try:
            yield
        except Exception as error:  # A method, which may be a plugin, can fail on a small sample.
            raise_if_interrupted()
            reason = error if isinstance(error, MolPathError) else f"Its sample raised {error!r}."
            self.notes.append(f"Not included: {format_list(step_ids, 3)}. {reason}")


def estimate_preview(preview: Preview) -> RunEstimate:
    """Time samples of the work that the dry run `preview` found, in a temporary directory."""
    project = preview.runner.project
    pending_ids = [step_id for step_id, status in preview.statuses.items() if status.is_pending]
    totals = _Totals()
    with tempfile.TemporaryDirectory(prefix="molpath-") as directory:
        slide_work = _estimate_slides(preview, Path(directory), totals)
        for study_name in project.config.studies:
            sampler = StudySampler(preview, study_name, slide_work, Path(directory))
            _estimate_study(sampler, pending_ids, totals)
    if pending_ids:
        timed_ids = {step_id for stage in totals.stages for step_id in stage.step_ids}
        other_ids = [step_id for step_id in pending_ids if step_id not in timed_ids]
        totals.add_stage(other_ids, _estimate_fixed_cost(preview, pending_ids))
        totals.notes += _list_assumptions(preview, pending_ids)
    hours = sum(stage.hours for stage in totals.stages)
    return RunEstimate(
        totals.tile_count,
        hours,
        hours + totals.early_stopping_s / _SECONDS_PER_HOUR,
        sum(stage.cpu_hours for stage in totals.stages),
        sum(stage.disk_bytes for stage in totals.stages),
        shutil.disk_usage(project.root).free,
        totals.stages,
        totals.notes,
    )


def _estimate_slides(
    preview: Preview, directory: Path, totals: _Totals
) -> list[tuple[SlideBatch, SlideWork]]:
    sampler = SlideSampler(preview, directory)
    slide_work = []
    for batch in list_slide_batches(preview):
        step_ids = [step.id for step in batch.steps]
        with totals.note_failure(step_ids):
            work = sampler.estimate_batch(batch)
            totals.add_stage(step_ids, work.cost, len(batch.paths), work.tile_count)
            if not all("gate_scores" in step.asset.tables for step in batch.steps):
                totals.tile_count += work.tile_count
            slide_work.append((batch, work))
    return slide_work


def _estimate_study(sampler: StudySampler, pending_ids: Sequence[str], totals: _Totals) -> None:
    model_id = format_study_key(sampler.study_name, "model")
    work = sampler.preview.estimates.get(model_id)
    if work and work.training_count:
        with totals.note_failure([model_id]):
            training = sampler.estimate_training()
            totals.add_stage([model_id], training.cost)
            totals.early_stopping_s += (training.max_cost - training.cost).wall_s
    for cohort in sampler.preview.runner.project.config.studies[sampler.study_name].cohorts:
        step_id = format_step_id(format_study_key(sampler.study_name, "predictions"), cohort)
        if step_id in pending_ids:
            with totals.note_failure([step_id]):
                slide_count, tile_count, cost = sampler.estimate_scoring(cohort)
                totals.add_stage([step_id], cost, slide_count, tile_count)


def _estimate_fixed_cost(preview: Preview, pending_ids: Sequence[str]) -> Cost:
    """Estimate starting up, recording each step, and the statistics, reports and warehouse."""
    names = [step_id.rpartition("/")[2] for step_id in pending_ids]
    job_count = sum(len(work.slide_paths) for work in preview.estimates.values())
    time_s = _START_S + _SLIDE_STEP_S * job_count
    time_s += sum(_STEP_S + _SECONDS_BY_STEP_NAME.get(name, 0) for name in names)
    disk_bytes = sum(_BYTES_BY_STEP_NAME.get(name, 0) for name in names)
    if preview.runner.project.store.get_record(WAREHOUSE) is None:
        disk_bytes += _FIRST_RUN_BYTES
    return Cost(time_s, time_s, disk_bytes)


def _list_assumptions(preview: Preview, pending_ids: Sequence[str]) -> Iterator[str]:
    config = preview.runner.project.config
    tables_by_step = {key: preview.runner.steps[key].asset.tables for key in pending_ids}
    gate_ids = [
        step_id
        for step_id, work in preview.estimates.items()
        if work.training_count and "gates" in tables_by_step.get(step_id, ())
    ]
    if gate_ids:
        yield f"Not included: the training of {format_list(gate_ids, 3)}."
    if any("gate_scores" in tables for tables in tables_by_step.values()):
        yield "Every tile is assumed to pass the gates."
    if config.compute.scheduler:
        yield "The hours are those of this machine alone, without the Dask workers."
