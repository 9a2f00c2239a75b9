"""Run slide jobs in this process on a few of each slide's tiles, and time them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from molpath_platform.api.estimation.costs import Cost, measure_time
from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import CacheEntry, JobGroup, SlideJob
from molpath_platform.engine.workers import InlineWorkers
from molpath_platform.files import write_arrays
from molpath_platform.slides.patches import KEPT, NOT_SAMPLED
from molpath_platform.tasks.slides import tile_slide


@dataclass(frozen=True)
class TileGrid:
    """Describe the tissue tiles of one slide and tiling."""

    xy: np.ndarray
    """The corners of the tiles that were kept or not read, (tiles, 2)."""
    extent_px: int
    max_tile_count: int | None
    """The config's `max_per_slide`."""

    @property
    def tile_count(self) -> int:
        """Return the number of tiles that a run keeps, if none fails quality control."""
        return min(len(self.xy), self.max_tile_count or len(self.xy))

    def select_block(self, tile_count: int) -> np.ndarray:
        """Return the corners of `tile_count` tiles in a square around a tile deep in the tissue."""
        centres = self.xy[:: math.ceil(len(self.xy) / 32)]
        distances = abs(self.xy - centres[:, None]).max(axis=2)
        radii = np.sort(distances, axis=1)[:, tile_count - 1]
        return self.xy[np.argsort(distances[radii.argmin()], kind="stable")[:tile_count]]


@dataclass
class SampleWorkers(InlineWorkers):
    """Limit each slide to `tile_limit` tiles, and add the time of its jobs to `costs`."""

    tile_limit: int
    grids: dict[str, TileGrid]
    """By the cache key of the tiling job. A slide that is seen for the first time is added."""
    costs: dict[Path, Cost] = field(default_factory=lambda: defaultdict(Cost))

    def map[J](
        self,
        function: Callable[[J, WorkerResources], Any],
        jobs: Sequence[J],
        worker_resources: list[WorkerResources],
    ) -> Iterator[tuple[int, Any]]:
        """Run `jobs` in order. The parameters and results are those of `LocalWorkers.map`."""
        return super().map(partial(self._run_limited, function), jobs, worker_resources)

    def _run_limited(
        self, function: Callable[[Any, WorkerResources], Any], work: Any, resources: WorkerResources
    ) -> Any:
        jobs = work.jobs if isinstance(work, JobGroup) else [work]
        limited_jobs = [self._limit_job(job) for job in jobs]
        work = replace(work, jobs=limited_jobs) if isinstance(work, JobGroup) else limited_jobs[0]
        outcome, cost = measure_time(partial(function, work, resources))
        self.costs[jobs[0].path] += cost
        if jobs[0].function is tile_slide:
            self._record_grid(jobs[0])
        return outcome

    def _limit_job(self, job: SlideJob) -> SlideJob:
        arguments = dict(job.arguments)
        patches_entry = arguments.get("patches", job.entry)
        grid = self.grids.get(patches_entry.key)
        if job.function is tile_slide:
            arguments |= {"gates": [], "refusals": []}
            # Scattered tiles decode more slowly than a whole slide, so a gate selects a block.
            if grid and self.tile_limit < grid.tile_count == len(grid.xy):
                arguments["gates"] = [self._write_block_gate(job.entry, grid)]
            elif not grid or self.tile_limit < grid.tile_count:
                max_tile_count = arguments.get("max_tiles") or self.tile_limit
                arguments["max_tiles"] = min(max_tile_count, self.tile_limit)
        if grid and arguments.get("stored_tiles"):
            fraction = min(1, self.tile_limit / max(grid.tile_count, 1))
            arguments["stored_tiles"] = math.ceil(fraction * arguments["stored_tiles"])
        return replace(job, arguments=arguments, baseline=None)

    def _write_block_gate(self, patches_entry: CacheEntry, grid: TileGrid) -> CacheEntry:
        entry = replace(patches_entry, key=f"{patches_entry.key}block")
        xy = grid.select_block(self.tile_limit)
        passed = np.ones(len(xy), bool)
        write_arrays(entry.get_path(".npz"), xy=xy, passed=passed, extent=grid.extent_px)
        return entry

    def _record_grid(self, job: SlideJob) -> None:
        summary = job.entry.read_result() or {}
        if job.entry.key not in self.grids and "extent_px" in summary:
            with np.load(job.entry.get_path(".npz")) as patches:
                xy = patches["xy"][np.isin(patches["reason"], (KEPT, NOT_SAMPLED))]
            max_tile_count = job.arguments.get("max_tiles")
            self.grids[job.entry.key] = TileGrid(xy, summary["extent_px"], max_tile_count)
