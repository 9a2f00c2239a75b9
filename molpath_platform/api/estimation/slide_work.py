"""Estimate the steps that process slides, by running them on a few slides in a temporary store."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from molpath_platform import devices
from molpath_platform.api.estimation.costs import (
    Cost,
    Measurement,
    grow_sample,
    measure_directory_bytes,
)
from molpath_platform.api.estimation.sample_workers import SampleWorkers, TileGrid
from molpath_platform.assets.plan import SLIDES
from molpath_platform.engine.freshness import include_ancestors
from molpath_platform.engine.preview import OverlayStore, Preview
from molpath_platform.engine.runner import Runner
from molpath_platform.engine.steps import Step, format_step_id
from molpath_platform.engine.store import MaterializationRecord
from molpath_platform.errors import MolPathError

_SURVEY_SLIDE_COUNT = 8
_TIMED_SLIDE_COUNT = 2
_SURVEY_TILE_LIMIT = 8
_QUALITY_TABLE = "slide_quality"
_REJECTED_WHEN_READ = ("blur", "flat", "few_cells")
_HASH_BYTES_PER_S = 1e9
_WORKER_START_S = 1.0


@dataclass(frozen=True)
class SlideBatch:
    """Describe the slides of one cohort that the same steps of one tiling have yet to process."""

    steps: Sequence[Step]
    paths: Sequence[Path]


@dataclass(frozen=True)
class SlideWork:
    """Hold the estimate of a `SlideBatch`."""

    tile_count: int
    cost: Cost
    sample_records: dict[str, MaterializationRecord]
    """The outputs of the batch's steps for the largest sample, by step id."""


def list_slide_batches(preview: Preview) -> Iterator[SlideBatch]:
    """Yield the per-slide work that the dry run `preview` found, apart from reading headers."""
    step_ids_by_slide: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for step_id, work in preview.estimates.items():
        step = preview.runner.steps[step_id]
        if step.cohort and not step.is_quick:
            for path in sorted(work.slide_paths):
                step_ids_by_slide[step.cohort, step.asset.group, path].append(step_id)
    paths_by_steps = defaultdict(list)
    for (_, _, path), step_ids in step_ids_by_slide.items():
        paths_by_steps[tuple(step_ids)].append(Path(path))
    for batch_ids, paths in paths_by_steps.items():
        yield SlideBatch([preview.runner.steps[step_id] for step_id in batch_ids], paths)


@dataclass(frozen=True)
class _Trial:
    """Hold the result of running a batch's steps on a sample."""

    cost_by_path: dict[Path, Cost]
    disk_bytes: int
    tile_counts: pl.DataFrame
    """For each slide: `path`, and its `kept` and `total` numbers of tiles."""
    records: dict[str, MaterializationRecord]

    def measure_slides(self, paths: Sequence[Path]) -> Measurement:
        """Return the kept tiles and the cost of those of the sample's slides that have `paths`."""
        cost = sum((self.cost_by_path.get(path, Cost()) for path in paths), Cost())
        disk_bytes = self.disk_bytes * len(paths) / len(self.tile_counts)
        kept_counts = self.tile_counts.filter(pl.col("path").is_in(list(map(str, paths))))["kept"]
        return Measurement(int(kept_counts.sum()), replace(cost, disk_bytes=disk_bytes))


@dataclass
class SlideSampler:
    """Estimate batches of the dry run `preview`. The samples' files stay in `directory`."""

    preview: Preview
    directory: Path
    _grids: dict[str, TileGrid] = field(default_factory=dict)

    def estimate_batch(self, batch: SlideBatch) -> SlideWork:
        """Time a sample of `batch`, and scale the result to all of its slides.

        A survey of slides of all sizes counts their tissue tiles, and times what a slide costs
        whatever its tiles. Ever more tiles of two of those slides then give the cost of a tile.

        Raises:
            MolPathError: A step failed on the sample, or needs a gate that is not trained yet.
        """
        sizes_bytes = {path: path.stat().st_size for path in batch.paths}
        paths = sorted(batch.paths, key=sizes_bytes.__getitem__)
        survey_paths = _select_evenly(paths, _SURVEY_SLIDE_COUNT)
        self._grids = {}
        warm_up = self._run_trial(batch, survey_paths[:1], _SURVEY_TILE_LIMIT)
        self._grids = {}
        survey = self._run_trial(batch, survey_paths, _SURVEY_TILE_LIMIT)
        start_cost = warm_up.measure_slides(survey_paths[:1]).cost
        start_cost -= survey.measure_slides(survey_paths[:1]).cost

        counts = survey.tile_counts
        total_bytes = sum(sizes_bytes.values())
        size_ratio = total_bytes / sum(map(sizes_bytes.__getitem__, survey_paths))
        tile_count = round(size_ratio * float(counts["total"].sum()))
        surveyed = survey.measure_slides(survey_paths)
        is_tiled = bool(self._grids)
        slide_cost = surveyed.cost * (len(paths) / len(survey_paths) if is_tiled else size_ratio)
        tile_cost = Cost()
        trials = [survey]
        unfinished = counts.filter(pl.col("total") > pl.col("kept")).sort("total")
        if len(unfinished):
            timed_paths = _select_evenly(list(map(Path, unfinished["path"])), _TIMED_SLIDE_COUNT)

            def measure_tiles(tile_limit: int) -> Measurement:
                trials.append(self._run_trial(batch, timed_paths, tile_limit))
                return trials[-1].measure_slides(timed_paths)

            smallest = survey.measure_slides(timed_paths)
            max_limit = math.ceil(unfinished["total"][-1])
            line = grow_sample(measure_tiles, smallest, _SURVEY_TILE_LIMIT, max_limit)
            surveyed_tile_count = surveyed.size * len(paths) / len(survey_paths)
            tile_cost = line.unit_cost * max(tile_count - surveyed_tile_count, 0)
        if any(_QUALITY_TABLE in step.asset.tables for step in batch.steps):
            slide_cost += Cost(total_bytes / _HASH_BYTES_PER_S)  # The first job hashes a slide.
        cost = self._distribute_work(batch, start_cost, slide_cost, tile_cost)
        return SlideWork(tile_count, cost, trials[-1].records)

    def _distribute_work(
        self, batch: SlideBatch, start_cost: Cost, slide_cost: Cost, tile_cost: Cost
    ) -> Cost:
        """Return the total cost, with the wall time of this machine's cores and accelerators."""
        max_workers = self.preview.runner.project.config.compute.workers
        workers = devices.allocate_cpu_workers(len(batch.paths), max_workers)
        core_count = sum(worker.thread_count for worker in workers)
        start_s = start_cost.cpu_s + _WORKER_START_S
        tile_s = tile_cost.cpu_s / core_count
        uses_network = any("pytorch" in step.asset.kinds for step in batch.steps)
        if uses_network and (accelerators := devices.list_accelerators()):
            tile_s = max(tile_s, tile_cost.wall_s / len(accelerators))
        return Cost(
            start_s * len(workers) + slide_cost.cpu_s + tile_cost.cpu_s,
            start_s + slide_cost.cpu_s / len(workers) + tile_s,
            slide_cost.disk_bytes + tile_cost.disk_bytes,
        )

    def _run_trial(self, batch: SlideBatch, paths: Sequence[Path], tile_limit: int) -> _Trial:
        """Run the steps of `batch`, after any that they need, on the slides at `paths`."""
        base_project = self.preview.runner.project
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        store = OverlayStore(base_project.store, directory)
        store.cache = directory / "cache"
        project = replace(base_project, store=store)
        steps = {
            key: _ignore_gates(step, self.preview)
            for key, step in self.preview.runner.steps.items()
        }
        timed_ids = [step.id for step in batch.steps]
        required_ids = include_ancestors(steps, timed_ids)
        self._run_shared_steps(required_ids)
        cohort = batch.steps[0].cohort
        assert cohort is not None
        path_by_slide = self._restrict_slides(store, cohort, paths)
        workers = SampleWorkers(tile_limit, self._grids)
        slide_steps = [
            step
            for step in steps.values()
            if step.id in required_ids and step.cohort == cohort and not step.is_quick
        ]
        runner = Runner(project, steps, is_quiet=True, accepts_loss=True)
        runner.workers = workers
        cost_by_path: dict[Path, Cost] = defaultdict(Cost)
        disk_bytes = 0
        records = {}
        for step in slide_steps:
            is_timed = step.id in timed_ids
            runner.selected_ids = set(timed_ids if is_timed else ())
            workers.costs = cost_by_path if is_timed else defaultdict(Cost)
            previous_bytes = _measure_output_bytes(directory)
            records[step.id], _ = runner.execute_step(step, force=True)
            disk_bytes += is_timed * (_measure_output_bytes(directory) - previous_bytes)
        tile_counts = _count_tiles(runner, batch, records, path_by_slide)
        return _Trial(cost_by_path, disk_bytes, tile_counts, records)

    def _run_shared_steps(self, required_ids: set[str]) -> None:
        """Run the pending steps of `required_ids` that belong to no cohort, such as an encoder."""
        runner = self.preview.runner
        for step_id, status in self.preview.statuses.items():
            step = runner.steps[step_id]
            if step_id in required_ids and status.is_pending and step.cohort is None:
                work = self.preview.estimates.get(step_id)
                if work and work.training_count:
                    raise MolPathError(f"It needs {step_id}, which is not trained yet.")
                runner.execute_step(step)

    def _restrict_slides(
        self, store: OverlayStore, cohort: str, paths: Sequence[Path]
    ) -> dict[str, str]:
        """Make `store` list only the files at `paths`, and return their paths by slide id."""
        config = self.preview.runner.project.config.cohorts[cohort]
        step_id = format_step_id(SLIDES, cohort)
        record = store.get_record(step_id)
        assert record is not None
        rows = store.scan_table(record, "slide_files").collect()
        path_by_slide = {}
        for slide_id, *files in rows.select("slide_id", "path", "feature_path").iter_rows():
            for directory, file in zip(
                (config.input_directory, config.features), files, strict=True
            ):
                if directory and file and directory / file in paths:
                    path_by_slide[slide_id] = str(directory / file)
        sample = rows.filter(pl.col("slide_id").is_in(list(path_by_slide)))
        file, _ = store.put_table("slide_files", sample)
        store.commit_outcome(step_id, replace(record, tables=record.tables | {"slide_files": file}))
        return path_by_slide


def _select_evenly(paths: Sequence[Path], count: int) -> list[Path]:
    """Return the middle one of each of `count` equal parts of `paths`, or all if they are fewer."""
    count = min(count, len(paths))
    return [paths[(2 * index + 1) * len(paths) // (2 * count)] for index in range(count)]


def _ignore_gates(step: Step, preview: Preview) -> Step:
    """Remove the gates' scores from the parents of a tiling step."""
    if _QUALITY_TABLE not in step.asset.tables:
        return step
    parents = {
        parent_id: facets
        for parent_id, facets in step.parents.items()
        if "gate_scores" not in preview.runner.steps[parent_id].asset.tables
    }
    return replace(step, parents=parents)


def _measure_output_bytes(directory: Path) -> int:
    """Return the size of the cache and the shards in the temporary store `directory`."""
    table_bytes = sum(path.stat().st_size for path in directory.glob("tables/*.parquet"))
    return measure_directory_bytes(directory / "cache") + table_bytes


def _count_tiles(
    runner: Runner,
    batch: SlideBatch,
    records: dict[str, MaterializationRecord],
    path_by_slide: dict[str, str],
) -> pl.DataFrame:
    """Return `_Trial.tile_counts`. `total` is what a run would keep, at the sample's pass rate."""
    store = runner.project.store
    own_ids = [step_id for step in batch.steps for step_id in (step.id, *step.parents)]
    tiling_id = next(
        (key for key in own_ids if key in records and _QUALITY_TABLE in records[key].tables), None
    )
    path = pl.col("slide_id").replace_strict(path_by_slide)
    if tiling_id is None:
        rows = store.scan_table(records[batch.steps[0].id], "embeddings")
        return rows.select(path=path, kept="n_tiles", total="n_tiles").fill_null(0).collect()
    kept = pl.col("kept")
    pass_rate = kept.sum() / (kept + pl.sum_horizontal(_REJECTED_WHEN_READ)).sum().clip(1)
    total = kept + pass_rate * pl.col("not_sampled")
    if max_tile_count := runner.steps[tiling_id].settings.get("max_tiles"):
        total = total.clip(upper_bound=pl.lit(max_tile_count))
    rows = store.scan_table(records[tiling_id], _QUALITY_TABLE)
    return rows.select(kept, path=path, total=total).fill_null(0).collect()
