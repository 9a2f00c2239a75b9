"""Build the `patches` asset: each slide's tile grid, with quality control results."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from molpath_platform.assets.cohorts.slide_listing import fingerprint_annotations, guard_annotations
from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.assets.plan import FILES_FACET, SLIDES, format_gate_key
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.shards import SlideRows, store_slide_rows
from molpath_platform.engine.steps import (
    Asset,
    Step,
    StepOutput,
    WorkEstimate,
    depend_on_whole,
    format_step_id,
)
from molpath_platform.errors import SlideFailure, format_list
from molpath_platform.files import compute_digest
from molpath_platform.reports.figures.contact_sheet import MAX_THUMBNAIL_COUNT, render_contact_sheet
from molpath_platform.slides.patches import KEPT, REASONS
from molpath_platform.tasks import slides as slide_tasks
from molpath_platform.tasks.results import TilingResult
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import describe_set_aside_slides

_VERSION = "3"
_ARTEFACT_CATEGORIES = ("pen", "blur", "unreadable")
_INTACT_CATEGORIES = ("kept", "not_sampled", "outside_region", "gate", "few_cells")
_MAX_ARTEFACT_FRACTION = 0.5
_QUALITY_SETTINGS = {
    "size_px",
    "mpp",
    "min_tissue",
    "min_nuclei_per_mm2",
    "min_colour_variance",
    "require_he",
    "pen_circles",
}
_RESULT_COLUMNS = ("colour_mean", "colour_std", "white_point", "pen_circles")


def format_patches_key(tiling: str) -> str:
    """Format the key of the `patches` asset of the tiling named `tiling`."""
    return f"tiles/{tiling}/patches"


def build_patches_step(project: Project, tiling: str, tiles: Tiles, cohort: str) -> Step:
    """Build the step that divides a cohort's slides into tiles.

    Args:
        project: The project.
        tiling: The tiling's name.
        tiles: The tiling's configuration.
        cohort: The cohort's name.
    """
    asset = Asset(
        format_patches_key(tiling),
        f"Tiles of {tiles.size_px} px at {tiles.mpp:g} µm/px, each kept or rejected with a reason. "
        "In the masks, kept tiles have their colour, pen is orange, blur blue and damage red.",
        f"tiles/{tiling}",
        ("patches", "slide_quality"),
        _VERSION,
        ("openslide",),
        (("tissue_is_kept", "No slide lost most of its tissue to pen, blur or damage."),),
    )

    def estimate_patch_work(context: StepContext) -> WorkEstimate:
        if context.records[format_step_id(SLIDES, cohort)] is None:
            return WorkEstimate()
        return context.estimate_work(
            build_patch_jobs(context, tiles, load_usable_slides(context, cohort))
        )

    parents = depend_on_whole(
        *(format_step_id(format_gate_key(gate, "scores"), cohort) for gate in tiles.gates)
    )
    parents[format_step_id(SLIDES, cohort)] = (FILES_FACET,)
    return Step(
        asset,
        cohort,
        partial(materialize_patches, tiling, tiles),
        parents,
        _build_settings(project, tiles, cohort),
        partial(fingerprint_annotations, project, cohort),
        estimate=estimate_patch_work,
    )


def build_patch_jobs(
    context: StepContext, tiles: Tiles, slides: list[UsableSlide], cohort: str | None = None
) -> list[SlideJob[TilingResult]]:
    """Build the tiling job of each slide, in the order of `slides`.

    Args:
        context: The running step's context.
        tiles: The tiling's configuration.
        slides: The slides to tile.
        cohort: The name of the slides' cohort. Defaults to the step's cohort.
    """
    project = context.project
    cohort = cohort or context.cohort
    settings = _build_settings(project, tiles, cohort)
    fingerprints = project.fingerprints.get_fingerprints(
        slide.annotation_path for slide in slides if slide.annotation_path
    )
    # Downstream steps also build these jobs. They run after the gates but do not have them as
    # parents, so the gates' records are read from the store and not from `context`.
    data_by_gate: dict[str, dict[str, Any]] = {}
    for gate in tiles.gates:
        record = project.store.get_record(format_step_id(format_gate_key(gate, "scores"), cohort))
        data_by_gate[gate] = record.data if record else {"keys": {}, "reasons": {}}
    jobs = []
    for slide in slides:
        annotation_path = slide.annotation_path
        score_keys = [data["keys"].get(slide.slide_id) for data in data_by_gate.values()]
        gate_failures = [
            f"Gate {gate}: {reason}."
            for gate, data in data_by_gate.items()
            if (reason := data["reasons"].get(slide.slide_id))
        ]
        cache_key = compute_digest(
            _VERSION,
            slide.fingerprint,
            slide.mpp,
            settings,
            fingerprints[annotation_path] if annotation_path else None,
            score_keys,
            gate_failures,
            *slide.review_regions,
        )
        arguments = settings | {
            "slide_mpp": slide.mpp,
            "annotations": annotation_path,
            "review_regions": slide.review_regions,
            "refusals": gate_failures,
            "gates": [project.get_cache_entry("gates", key) for key in score_keys if key],
        }
        entry = project.get_cache_entry("patches", cache_key)
        jobs.append(SlideJob(slide.slide_id, slide.path, entry, slide_tasks.tile_slide, arguments))
    return jobs


def _build_settings(project: Project, tiles: Tiles, cohort: str) -> dict[str, Any]:
    settings = tiles.model_dump(include=_QUALITY_SETTINGS)
    settings["regions"] = tiles.regions if project.config.cohorts[cohort].annotations else ()
    if tiles.apply_icc:
        settings["apply_icc"] = True
    if tiles.max_per_slide:
        settings |= {"max_tiles": tiles.max_per_slide, "seed": project.config.seed}
    return settings


def materialize_patches(tiling: str, tiles: Tiles, context: StepContext) -> StepOutput:
    """Write `patches` and `slide_quality` for `tiling`, whose configuration is `tiles`."""
    guard_annotations(context)
    slides = load_usable_slides(context, context.cohort)
    jobs = build_patch_jobs(context, tiles, slides)
    results = context.process_slides(jobs, TilingResult)
    common_columns = {"cohort": context.cohort, "tiling": tiling}
    quality_rows = []
    tiled: list[tuple[SlideJob, TilingResult]] = []
    for slide, job, result in zip(slides, jobs, results, strict=True):
        row: Row = {"slide_id": slide.slide_id, "enlargement": slide.mpp / tiles.mpp}
        if isinstance(result, SlideFailure):
            row |= result.to_columns()
        else:
            tiled.append((job, result))
            row |= result.counts
            row |= {column: getattr(result, column) for column in _RESULT_COLUMNS}
            if result.failure:
                row |= result.failure.to_columns()
        quality_rows.append(common_columns | row)
    artefact_fractions = [(job, _compute_artefact_fraction(result)) for job, result in tiled]
    artefact_fractions.sort(key=lambda pair: -pair[1])
    degraded_slides = [
        f"{job.slide_id} ({fraction:.0%})"
        for job, fraction in artefact_fractions
        if fraction > _MAX_ARTEFACT_FRACTION
    ]
    check_failure = None
    if degraded_slides:
        check_failure = f"Most tissue lost: {format_list(degraded_slides, 20)}."
    constant_columns = common_columns | {"size_px": tiles.size_px, "mpp": tiles.mpp}
    masks = [
        (job.slide_id, job.entry.get_path(".jpg"))
        for job, _ in artefact_fractions[:MAX_THUMBNAIL_COUNT]
    ]
    slide_rows = [
        SlideRows(
            job.slide_id,
            (job.entry.key, constant_columns),
            sum(result.counts.values()),
            partial(_iterate_patch_frames, [(job, result)], constant_columns),
        )
        for job, result in tiled
    ]
    patches = store_slide_rows(context, "patches", slide_rows)
    return StepOutput(
        {"patches": patches, "slide_quality": quality_rows},
        files=[
            job.entry.get_path(suffix) for job, _ in tiled for suffix in (".json", ".npz", ".jpg")
        ],
        pictures={"masks, worst first": render_contact_sheet(masks)} if masks else {},
        checks={"tissue_is_kept": check_failure},
        unused=describe_set_aside_slides(quality_rows),
    )


def _compute_artefact_fraction(result: TilingResult) -> float:
    """Compute the fraction of tissue tiles that were rejected as pen, blur or unreadable."""
    artefact_count = sum(result.counts[category] for category in _ARTEFACT_CATEGORIES)
    intact_count = sum(result.counts[category] for category in _INTACT_CATEGORIES)
    return artefact_count / max(1, artefact_count + intact_count)


def _iterate_patch_frames(
    tiled: list[tuple[SlideJob, TilingResult]], constant_columns: Row
) -> Iterator[pl.DataFrame]:
    """Yield the rows of `patches`, one frame for each slide that has tiles."""
    reasons = pl.Series([None, *REASONS])
    for job, result in tiled:
        with np.load(job.entry.get_path(".npz")) as grid:
            x, y = grid["xy"].T
            columns = {
                "x": x,
                "y": y,
                "tissue": grid["tissue"],
                "sharpness": grid["sharpness"],
                "nuclei_per_mm2": grid["nuclei_per_mm2"],
                "rejected": reasons.gather(grid["reason"].astype(int) - KEPT),
                "region": pl.Series(result.regions, dtype=pl.String).gather(grid["region"]),
            }
        if len(x):
            slide_columns = {"slide_id": job.slide_id, "extent_px": result.extent_px}
            yield pl.DataFrame(columns | constant_columns | slide_columns)
