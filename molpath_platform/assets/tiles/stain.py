"""Build the `normalized_tiles` asset: each slide's stain normalisation parameters."""

import json
from functools import partial
from typing import Any

import numpy as np

from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.assets.plan import FILES_FACET, SLIDES
from molpath_platform.assets.tiles.patches import build_patch_jobs, format_patches_key
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.cache import SlideJob, parse_failure
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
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
from molpath_platform.tasks import slides as slide_tasks
from molpath_platform.tasks.results import StainResult
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import describe_set_aside_slides

_VERSION = "2"
_FIT_VERSION = "1"
"""The version in the cache keys of the fits, on which those of the embeddings depend."""
_OUTLIER_Z_SCORE = 5
_MIN_STD = 0.05
_MIN_SLIDE_COUNT = 5
_MAD_TO_STD = 1.4826
_FIT_COLUMNS = ("haematoxylin", "eosin", "max_concentrations", "note", "white_point")


def format_stain_key(tiling: str) -> str:
    """Format the key of the `normalized_tiles` asset of the tiling named `tiling`."""
    return f"tiles/{tiling}/normalized_tiles"


def build_stain_step(project: Project, tiling: str, tiles: Tiles, cohort: str) -> Step:
    """Build the step that fits stain normalisation to each slide of a cohort.

    Args:
        project: The project.
        tiling: The tiling's name.
        tiles: The tiling's configuration.
        cohort: The cohort's name.
    """
    asset = Asset(
        format_stain_key(tiling),
        f"Stain normalisation ({tiles.stain}), fitted per slide and applied as tiles are read.",
        f"tiles/{tiling}",
        ("normalized_tiles",),
        _VERSION,
        ("numpy",),
        (("stain_is_typical", "No slide's stain is an outlier in its cohort."),),
    )

    def estimate_stain_work(context: StepContext) -> WorkEstimate:
        if context.records[format_step_id(SLIDES, cohort)] is None or tiles.stain == "none":
            return WorkEstimate()
        return context.estimate_work(
            build_stain_jobs(context, tiles, load_tileable_slides(context, tiles))
        )

    return Step(
        asset,
        cohort,
        partial(materialize_stain, tiling, tiles),
        {format_step_id(SLIDES, cohort): (FILES_FACET,)}
        | depend_on_whole(format_step_id(format_patches_key(tiling), cohort)),
        sources=partial(project.fingerprint_sources, tiles.stain_reference),
        estimate=estimate_stain_work,
    )


def parse_stain_fields(row: Row) -> dict[str, Any] | None:
    """Return the fields of the `StainFit` in a `row` of `normalized_tiles`, or None without one."""
    if not row["transform"]:
        return None
    return {
        "method": row["stain"],
        "transform": json.loads(row["transform"]),
        "white_point": row.get("white_point"),
    }


def load_tileable_slides(
    context: StepContext, tiles: Tiles, cohort: str | None = None
) -> list[UsableSlide]:
    """Load the usable slides, except those whose cached tiling result is a failure.

    Args:
        context: The running step's context.
        tiles: The tiling's configuration.
        cohort: The cohort's name. Defaults to the step's cohort.
    """
    slides = load_usable_slides(context, cohort or context.cohort)
    tileable_slides = []
    for slide, job in zip(slides, build_patch_jobs(context, tiles, slides, cohort), strict=True):
        summary = context.project.read_result(job.entry)
        if summary is None or not parse_failure(summary):
            tileable_slides.append(slide)
    return tileable_slides


def build_stain_jobs(
    context: StepContext, tiles: Tiles, slides: list[UsableSlide]
) -> list[SlideJob[StainResult]]:
    """Build a job for each of `slides` that fits the method `tiles.stain`."""
    reference_fingerprints = list(
        context.project.fingerprint_sources(tiles.stain_reference).values()
    )
    jobs = []
    for slide in slides:
        cache_key = compute_digest(
            _FIT_VERSION, slide.fingerprint, slide.mpp, tiles.stain, reference_fingerprints
        )
        if tiles.has_white_balance:
            cache_key = compute_digest(cache_key, "white_balance")
        if tiles.apply_icc:
            cache_key = compute_digest(cache_key, "apply_icc")
        entry = context.project.get_cache_entry("stains", cache_key)
        arguments = {
            "slide_mpp": slide.mpp,
            "method": tiles.stain,
            "reference": tiles.stain_reference,
            "white_balance": tiles.white_balance,
            "apply_icc": tiles.apply_icc,
        }
        jobs.append(SlideJob(slide.slide_id, slide.path, entry, slide_tasks.fit_stain, arguments))
    return jobs


def materialize_stain(tiling: str, tiles: Tiles, context: StepContext) -> StepOutput:
    """Write `normalized_tiles` for `tiling`, whose configuration is `tiles`."""
    quality = context.read_table(
        format_step_id(format_patches_key(tiling), context.cohort), "slide_quality"
    )
    tile_counts = dict(quality.select("slide_id", "kept").iter_rows())
    slides = [
        slide
        for slide in load_usable_slides(context, context.cohort)
        if tile_counts[slide.slide_id]
    ]
    common_columns = {"cohort": context.cohort, "tiling": tiling, "stain": tiles.stain}
    rows = [
        common_columns | {"slide_id": slide.slide_id, "n_tiles": tile_counts[slide.slide_id]}
        for slide in slides
    ]
    if tiles.stain == "none":
        return StepOutput({"normalized_tiles": rows}, checks={"stain_is_typical": None})
    jobs = build_stain_jobs(context, tiles, slides)
    results = context.process_slides(jobs, StainResult)
    for row, result in zip(rows, results, strict=True):
        if isinstance(result, SlideFailure):
            row |= result.to_columns()
        else:
            row |= {column: result.fit.get(column) for column in _FIT_COLUMNS}
            row["transform"] = json.dumps(result.fit["transform"])
    outlier_ids = _find_outliers([row for row in rows if "transform" in row])
    check_failure = f"Unusual stain: {format_list(outlier_ids, 20)}." if outlier_ids else None
    previews = [
        (job.slide_id, job.entry.get_path(".jpg"))
        for job, result in zip(jobs, results, strict=True)
        if isinstance(result, StainResult) and result.files
    ]
    previews = sorted(previews, key=lambda pair: pair[0] not in outlier_ids)[:MAX_THUMBNAIL_COUNT]
    return StepOutput(
        {"normalized_tiles": rows},
        pictures={"before (top) and after": render_contact_sheet(previews)} if previews else {},
        checks={"stain_is_typical": check_failure},
        unused=describe_set_aside_slides(rows),
    )


def _find_outliers(rows: list[Row]) -> list[str]:
    """Return the ids of slides whose fit has a `note` or an extreme robust z-score."""
    unfitted_ids = [row["slide_id"] for row in rows if row["note"]]
    fitted_rows = [row for row in rows if not row["note"]]
    if len(fitted_rows) < _MIN_SLIDE_COUNT:
        return unfitted_ids
    features = np.array([_compute_stain_features(row) for row in fitted_rows])
    deviations = np.abs(features - np.median(features, axis=0))
    robust_std = np.maximum(_MAD_TO_STD * np.median(deviations, axis=0), _MIN_STD)
    outlier_mask = (deviations > _OUTLIER_Z_SCORE * robust_std).any(axis=1)
    return unfitted_ids + [fitted_rows[index]["slide_id"] for index in np.flatnonzero(outlier_mask)]


def _compute_stain_features(row: Row) -> np.ndarray:
    """Compute a fit's hues and intensities, scaled so that `_MIN_STD` is about 10% in intensity."""
    if row["haematoxylin"] is None:
        gain, offset = np.array(json.loads(row["transform"])).T
        return np.r_[np.log(gain) / 2, (offset + 128 * (gain - 1)) / gain / 100]
    return np.r_[row["haematoxylin"], row["eosin"], np.log(row["max_concentrations"]) / 2]
