"""Decode a slide's tiles once, for quality control and for all jobs that take its kept tiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Any

from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import CacheEntry, JobOutcome, SlideJob, complete_job
from molpath_platform.slides.patches import BatchQuality
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.spool import MAX_SPOOL_BYTES, RegionSpool
from molpath_platform.slides.tiles import CornerArray, TileBatch, TileReader
from molpath_platform.tasks.embeddings import TileEmbedder, embed_tiles
from molpath_platform.tasks.gates import GateScorer, apply_trained_gate
from molpath_platform.tasks.pixels import SUMMARY_TILE_COUNT, load_kept_tiles, store_tile_sample
from molpath_platform.tasks.slides import tile_slide
from molpath_platform.tasks.tile_inference import (
    TileInference,
    compute_job_extent_px,
    feed_missing_tiles,
    feed_tiles,
)

INFERENCE_TYPES: dict[Callable[..., Any], Callable[..., TileInference]] = {
    embed_tiles: TileEmbedder,
    apply_trained_gate: GateScorer,
}
"""The class that does the work of each job function that runs a network."""
CONSUMER_FUNCTIONS = (*INFERENCE_TYPES, store_tile_sample)
"""The job functions that can take their tiles from a shared read."""

# A store's sample is known only after quality control. Spooling every candidate is cheaper than
# decoding the sample again, up to these numbers of candidates for each stored tile.
_MAX_SPOOL_RATIO = 16
_MAX_RESIZED_SPOOL_RATIO = 2


def run_shared_read(
    jobs: Sequence[SlideJob], resources: WorkerResources
) -> dict[CacheEntry, JobOutcome]:
    """Run the jobs of one slide and one tile grid, each with the result that it has alone.

    Args:
        jobs: The `tile_slide` job first, unless it is cached; jobs of `CONSUMER_FUNCTIONS`, whose
            `stain` may be the cache entry of a fit; and the jobs of the fits that are not cached.
        resources: The worker's device and thread count.

    Returns:
        The outcomes by cache entry. A job whose tiling or stain fit failed has none.
    """
    with ExitStack() as stack:
        return _SharedRead(jobs, resources, stack).run_jobs()


class _SharedRead:
    def __init__(
        self, jobs: Sequence[SlideJob], resources: WorkerResources, stack: ExitStack
    ) -> None:
        self._jobs = jobs
        self._resources = resources
        self._stack = stack
        self._outcomes: dict[CacheEntry, JobOutcome] = {}
        self._spool = stack.enter_context(closing(RegionSpool(jobs[0].entry.directory.parent)))
        self._inferences: list[TileInference] | None = None
        self._has_scanned = False

    def run_jobs(self) -> dict[CacheEntry, JobOutcome]:
        first_job = self._jobs[0]
        if first_job.function is tile_slide:
            arguments = first_job.arguments | {"scan_tiles": self._scan_tiles}
            if self._run_job(first_job, arguments) is None:
                return self._outcomes
            patches = first_job.entry
        else:
            patches = first_job.arguments["patches"]
        if self._inferences is None:
            (xy,) = load_kept_tiles(patches.get_path(".npz"))
            self._inferences = self._start_inferences(xy)
            self._spool.sizes_px = () if self._has_scanned else self._select_store_sizes(len(xy))
            feed_missing_tiles(self._inferences, self._resources, self._spool, self._spool.sizes_px)
        self._spool.sizes_px = ()
        for job, arguments in self._consumers:
            if job.function is store_tile_sample:
                self._run_job(job, arguments | {"spool": self._spool})
        for inference in self._inferences:
            job = inference.job
            self._outcomes[job.entry] = complete_job(job, inference.write_result)
        return self._outcomes

    def _scan_tiles(
        self, slide: Slide, xy: CornerArray, assess_batch: Callable[[TileBatch], BatchQuality]
    ) -> Iterator[BatchQuality]:
        """Implement `TileScan`."""
        arguments = self._jobs[0].arguments
        extent_px = compute_job_extent_px(self._jobs[0])
        if not self._has_scanned:
            self._has_scanned = True
            self._drop_other_levels(slide)
            sizes_px = self._select_store_sizes(len(xy))
            if len(xy) != arguments.get("max_tiles"):
                self._inferences = self._start_inferences(xy)
            else:
                # Rejected tiles will be replaced, so the networks wait for the final sample.
                sizes_px |= {
                    _get_input_px(job)
                    for job, _ in self._consumers
                    if job.function in INFERENCE_TYPES
                }
            self._spool.sizes_px = sizes_px
        inferences = self._inferences or []
        reader = TileReader(
            slide,
            extent_px,
            arguments["size_px"],
            extra_sizes_px={*self._spool.sizes_px, *(item.input_px for item in inferences)},
            spool=self._spool,
        )
        return feed_tiles(reader, xy, inferences, self._resources, assess_batch)

    @cached_property
    def _consumers(self) -> list[tuple[SlideJob, dict[str, Any]]]:
        """Fit the stains, and return each consumer that has its fit with its final arguments."""
        jobs_by_entry = {job.entry: job for job in self._jobs}
        consumers = []
        for job in self._jobs:
            if job.function not in CONSUMER_FUNCTIONS:
                continue
            stain_entry = job.arguments.get("stain")
            if not isinstance(stain_entry, CacheEntry):
                consumers.append((job, job.arguments))
                continue
            stain_job = jobs_by_entry.pop(stain_entry, None)
            if stain_job and stain_entry.read_result() is None:
                self._run_job(stain_job, stain_job.arguments)
            if fit := (stain_entry.read_result() or {}).get("fit"):
                consumers.append((job, job.arguments | {"stain": fit}))
        return consumers

    def _drop_other_levels(self, slide: Slide) -> None:
        """Leave out the networks that read another pyramid level, since they share nothing."""
        extent_px = compute_job_extent_px(self._jobs[0])
        downsample = slide.select_level(extent_px / self._jobs[0].arguments["size_px"]).downsample
        self._consumers[:] = [
            (job, arguments)
            for job, arguments in self._consumers
            if job.function not in INFERENCE_TYPES
            or slide.select_level(extent_px / _get_input_px(job)).downsample == downsample
        ]

    def _start_inferences(self, xy: CornerArray) -> list[TileInference]:
        return [
            self._stack.enter_context(closing(create(job, self._resources, xy, **arguments)))
            for job, arguments in self._consumers
            if (create := INFERENCE_TYPES.get(job.function))
        ]

    def _select_store_sizes(self, tile_count: int) -> set[int]:
        """Return the sides of the stores for which spooling `tile_count` tiles is worthwhile."""
        sizes_px = set()
        for job, arguments in self._consumers:
            if job.function is not store_tile_sample:
                continue
            input_px = arguments["input_px"]
            is_resized = input_px != arguments["size_px"]
            max_ratio = _MAX_RESIZED_SPOOL_RATIO if is_resized else _MAX_SPOOL_RATIO
            max_count = max_ratio * max(arguments["stored_tiles"], SUMMARY_TILE_COUNT)
            if tile_count <= min(max_count, MAX_SPOOL_BYTES // (3 * input_px**2)):
                sizes_px.add(input_px)
        return sizes_px

    def _run_job(self, job: SlideJob, arguments: dict[str, Any]) -> JobOutcome | None:
        """Run `job` with `arguments`, and return its outcome unless that is a failure."""
        outcome = complete_job(job, partial(job.function, job, self._resources, **arguments))
        self._outcomes[job.entry] = outcome
        return outcome if isinstance(outcome, dict) and "reason" not in outcome else None


def _get_input_px(job: SlideJob) -> int:
    return int(job.arguments.get("input_px", job.arguments["size_px"]))
