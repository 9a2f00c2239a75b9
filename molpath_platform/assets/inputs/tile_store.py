"""Build the `tile_store` asset: normalised training tiles at a network's input size."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from molpath_platform.assets.input_loaders import TileSource
from molpath_platform.assets.input_specs import PixelSpec, RegionSpec
from molpath_platform.assets.inputs.signature import InputSignature
from molpath_platform.assets.inputs.tiled_slides import get_input_parents, iterate_tiled_slides
from molpath_platform.assets.plan import format_gate_key
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import SlideFailure
from molpath_platform.files import compute_digest
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.tasks import pixels as pixel_tasks
from molpath_platform.tasks.results import TileSampleResult
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import describe_set_aside_slides

_VERSION = "2"


def build_tile_store_step(
    project: Project, input_spec: PixelSpec, tiles: Tiles, cohort: str
) -> Step:
    """Build the step that summarises a cohort's tiles, and stores them if a study trains on it.

    Args:
        project: The project.
        input_spec: The tiling, the input size and the number of tiles to store.
        tiles: The tiling's configuration.
        cohort: The cohort's name.
    """
    studies = [project.config.studies[name] for name in input_spec.studies_by_cohort[cohort]]
    is_training_cohort = any(cohort in study.train and not study.model for study in studies)
    max_tile_count = input_spec.max_stored_tiles if is_training_cohort else 0
    parents = get_input_parents(input_spec, cohort)
    gates: tuple[str, ...] = ()
    if isinstance(input_spec, RegionSpec):
        gates = input_spec.cancer_gates if is_training_cohort else ()
        asset_keys = (input_spec.nuclei_key, *(format_gate_key(gate, "scores") for gate in gates))
        parents |= depend_on_whole(*(format_step_id(key, cohort) for key in asset_keys))
    asset = Asset(
        input_spec.key,
        f"Up to {input_spec.max_stored_tiles:,} normalised tiles of each training slide, at "
        f"{input_spec.input_px} px.",
        f"tiles/{input_spec.tiling}",
        ("tile_stores",),
        _VERSION,
        ("numpy",),
    )
    return Step(
        asset,
        cohort,
        partial(materialize_tile_store, input_spec, tiles, gates),
        parents,
        {"input_px": input_spec.input_px, "stored_tiles": max_tile_count},
        estimate=lambda context: context.estimate_work(
            build_tile_store_jobs(input_spec, tiles, context)
        ),
    )


def build_tile_store_jobs(
    input_spec: PixelSpec, tiles: Tiles, context: StepContext
) -> list[SlideJob[TileSampleResult]]:
    """Build the jobs of the step of `context`, which stores `input_spec` of the tiling `tiles`."""
    settings = dict(context.step.settings)
    jobs = []
    for slide, stain_cache_key, arguments in iterate_tiled_slides(context, input_spec, tiles):
        cache_key = compute_digest(_VERSION, arguments["patches"].key, stain_cache_key, settings)
        entry = context.project.get_cache_entry("tiles", cache_key)
        arguments |= settings
        jobs.append(
            SlideJob(slide.slide_id, slide.path, entry, pixel_tasks.store_tile_sample, arguments)
        )
    return jobs


def materialize_tile_store(
    input_spec: PixelSpec, tiles: Tiles, gates: tuple[str, ...], context: StepContext
) -> StepOutput:
    """Write `tile_stores`, whose `source` column describes how to read all tiles of a slide.

    Args:
        input_spec: The tiling and the input size.
        tiles: The tiling's configuration.
        gates: The names of the gates that locate cancer in slides without annotations.
        context: The running step's context.
    """
    project = context.project
    cohort = context.cohort
    jobs = build_tile_store_jobs(input_spec, tiles, context)
    results = context.process_slides(jobs, TileSampleResult)
    signature = replace(InputSignature.from_tiles(project, tiles), input_px=input_spec.input_px)
    biopsy_sources = {}
    if isinstance(input_spec, RegionSpec):
        biopsy_sources = _collect_biopsy_sources(context, input_spec, gates, jobs)
        nucleus_signature = InputSignature.from_json(
            context.get_data(format_step_id(input_spec.nuclei_key, cohort))
        )
        signature = replace(
            signature,
            region_size_px=nucleus_signature.size_px,
            region_mpp=nucleus_signature.mpp,
            region_segmentation=nucleus_signature.segmentation,
        )
    rows: list[Row] = []
    for job, result in zip(jobs, results, strict=True):
        biopsy_source = biopsy_sources.get(job.slide_id, {})
        source = biopsy_source | {
            "path": str(job.path.relative_to(project.config.cohorts[cohort].slides or "")),
            "patches": project.store.get_relative_path(job.arguments["patches"].get_path(".npz")),
            "extent_px": compute_extent_px(tiles.size_px, tiles.mpp, job.arguments["slide_mpp"]),
            "stain": job.arguments["stain"],
        }
        if tiles.apply_icc:
            source["apply_icc"] = True
        row: Row = {
            "cohort": cohort,
            "tiling": input_spec.tiling,
            "slide_id": job.slide_id,
            "input_px": input_spec.input_px,
            "content": compute_digest(job.entry.key, biopsy_source),
            "source": json.dumps(source),
        }
        if isinstance(result, SlideFailure):
            row |= result.to_columns()
        else:
            row |= {"n_tiles": result.n_tiles, "n_stored": result.n_stored, "mean": result.mean}
            if result.files:
                row["file"] = project.store.get_relative_path(job.entry.get_path(".rgb"))
        rows.append(row)
    feature_count = next((len(row["mean"]) for row in rows if "mean" in row), None)
    paths = [project.root / row["file"] for row in rows if "file" in row]
    paths += [path.with_suffix(".npz") for path in paths]
    return StepOutput(
        {"tile_stores": rows},
        replace(signature, n_features=feature_count).to_json(),
        files=paths,
        unused=describe_set_aside_slides(rows),
    )


def _collect_biopsy_sources(
    context: StepContext, input_spec: RegionSpec, gates: tuple[str, ...], jobs: Sequence[SlideJob]
) -> dict[str, TileSource]:
    """Collect what `load_biopsy` reads, by slide id. The first gate that scored a slide is used."""
    sources: dict[str, TileSource] = defaultdict(dict)
    nuclei_step_id = format_step_id(input_spec.nuclei_key, context.cohort)
    summaries = context.read_table(nuclei_step_id, "slide_nuclei")
    for row in summaries.drop_nulls("file").iter_rows(named=True):
        sources[row["slide_id"]]["nuclei"] = [row["file"], row["corner"], row["extent_px"]]
    for gate in gates:
        scores_step_id = format_step_id(format_gate_key(gate, "scores"), context.cohort)
        for slide_id, cache_key in context.get_data(scores_step_id)["keys"].items():
            path = context.project.get_cache_entry("gates", cache_key).get_path(".npz")
            sources[slide_id].setdefault("gate", context.project.store.get_relative_path(path))
    for job in jobs:
        sources[job.slide_id]["cancer"] = input_spec.cancer_regions
        sources[job.slide_id]["mpp"] = job.arguments["slide_mpp"]
    return sources
