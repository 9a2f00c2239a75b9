"""Let the first step that reads a slide's tiles also do the work of the run's later ones.

The steps stay separate in the graph. A later step finds its results in the cache, under the keys
that it would have written itself.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from molpath_platform.assets.cohorts.slides import load_usable_slides
from molpath_platform.assets.input_specs import EmbeddingSpec, PixelSpec
from molpath_platform.assets.inputs.embeddings import build_embedding_jobs
from molpath_platform.assets.inputs.tile_store import build_tile_store_jobs
from molpath_platform.assets.plan import (
    LABELS,
    SLIDES,
    AssetPlan,
    format_encoder_key,
    format_gate_key,
)
from molpath_platform.assets.tiles.gates import build_scoring_jobs
from molpath_platform.assets.tiles.patches import format_patches_key
from molpath_platform.assets.tiles.stain import build_stain_jobs
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.cache import CacheEntry, JobGroup, SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import Step, StepOutput, format_step_id
from molpath_platform.errors import MolPathError
from molpath_platform.tasks.shared_read import CONSUMER_FUNCTIONS, INFERENCE_TYPES, run_shared_read
from molpath_platform.tasks.slides import build_candidates_job, tile_slide

_STAIN_SETTINGS = {"stain", "stain_reference", "white_balance"}


@dataclass(frozen=True)
class _Consumer:
    """Describe an asset whose jobs read the kept tiles of the tiling `tiles`."""

    key: str
    tiles: Tiles
    build_jobs: Callable[[StepContext], Sequence[SlideJob]]
    model_keys: tuple[str, ...] = ()
    """The encoder or the gate that the jobs apply."""


def share_tile_reads(steps: Iterable[Step], asset_plan: AssetPlan) -> Iterator[Step]:
    """Yield `steps`, of which those that read the same tiles of `asset_plan` now share reads."""
    consumers = list(_list_consumers(asset_plan))
    tiles_by_key = {format_patches_key(name): tiles for name, tiles in asset_plan.tilings.items()}
    tiles_by_key |= {consumer.key: consumer.tiles for consumer in consumers}
    for step in steps:
        tiles = tiles_by_key.get(step.asset.key)
        others = [
            consumer
            for consumer in consumers
            if tiles and consumer.key != step.asset.key and _has_same_grid(consumer.tiles, tiles)
        ]
        yield replace(step, run=partial(_run_step, step.run, others)) if others else step


def _list_consumers(asset_plan: AssetPlan) -> Iterator[_Consumer]:
    for key, spec in asset_plan.input_specs.items():
        tiles = asset_plan.tilings[spec.tiling]
        if isinstance(spec, EmbeddingSpec):
            build_jobs = partial(build_embedding_jobs, asset_plan, spec)
            yield _Consumer(key, tiles, build_jobs, (format_encoder_key(spec.encoder),))
        elif isinstance(spec, PixelSpec):
            yield _Consumer(key, tiles, partial(build_tile_store_jobs, spec, tiles))
    for gate, tiling in asset_plan.gate_tilings.items():
        yield _Consumer(
            format_gate_key(gate, "scores"),
            asset_plan.tilings[tiling],
            partial(_build_gate_jobs, gate, asset_plan),
            (format_gate_key(gate, "model"),),
        )


def _build_gate_jobs(gate: str, asset_plan: AssetPlan, context: StepContext) -> list[SlideJob]:
    jobs, _ = build_scoring_jobs(gate, asset_plan, context)
    return jobs


def _has_same_grid(tiles: Tiles, other_tiles: Tiles) -> bool:
    """Return whether two tilings differ at most in their stain normalisation."""
    settings, other_settings = (
        item.model_dump(exclude=_STAIN_SETTINGS) for item in (tiles, other_tiles)
    )
    return settings == other_settings


def _run_step(
    run: Callable[[StepContext], StepOutput], consumers: Sequence[_Consumer], context: StepContext
) -> StepOutput:
    context.group_jobs = partial(_group_jobs, consumers, context)
    return run(context)


def _group_jobs(
    consumers: Sequence[_Consumer], context: StepContext, pending_jobs: Sequence[SlideJob]
) -> list[JobGroup]:
    """Add to each of `pending_jobs` the uncached jobs of `consumers` that read the same tiles."""
    first_jobs = {
        job.arguments.get("patches", job.entry): job
        for job in pending_jobs
        if job.function in (tile_slide, *CONSUMER_FUNCTIONS)
    }
    groups = {grid: {job.entry: job} for grid, job in first_jobs.items()}
    for consumer in consumers if groups else ():
        with suppress(MolPathError, OSError):  # The consumer's own step will report it.
            for grid, job in _list_consumer_jobs(consumer, context, first_jobs):
                if context.project.read_result(job.entry) is None:
                    first_job = first_jobs[grid]
                    groups[grid].setdefault(
                        job.entry, replace(job, path=first_job.path, stamp=first_job.stamp)
                    )
    return [_build_group(list(jobs.values())) for jobs in groups.values() if len(jobs) > 1]


def _build_group(jobs: list[SlideJob]) -> JobGroup:
    return JobGroup(
        jobs,
        run_shared_read,
        uses_network=any(job.function in INFERENCE_TYPES for job in jobs),
        preparations=[
            build_candidates_job(job) if job.function is tile_slide else job
            for job in jobs
            if job.function not in CONSUMER_FUNCTIONS
        ],
    )


def _list_consumer_jobs(
    consumer: _Consumer, context: StepContext, first_jobs: dict[CacheEntry, SlideJob]
) -> Iterator[tuple[CacheEntry, SlideJob]]:
    """Yield the jobs of `consumer` on the grids in `first_jobs`, and those of their stain fits."""
    cohort = context.cohort
    parent_ids = (format_step_id(SLIDES, cohort), format_step_id(LABELS, cohort))
    preview = context.preview_step(
        format_step_id(consumer.key, cohort), (*parent_ids, *consumer.model_keys)
    )
    if preview is None:
        return
    jobs = [
        job
        for job in consumer.build_jobs(preview)
        if job.function in CONSUMER_FUNCTIONS
        and job.arguments["patches"] in first_jobs
        and context.project.read_result(job.entry) is None
    ]
    if not jobs or consumer.tiles.stain == "none":
        yield from ((job.arguments["patches"], job) for job in jobs)
        return
    slides = {slide.slide_id: slide for slide in load_usable_slides(preview, cohort)}
    stain_jobs = build_stain_jobs(preview, consumer.tiles, [slides[job.slide_id] for job in jobs])
    for job, stain_job in zip(jobs, stain_jobs, strict=True):
        grid = job.arguments["patches"]
        yield grid, replace(job, arguments=job.arguments | {"stain": stain_job.entry})
        yield grid, stain_job
