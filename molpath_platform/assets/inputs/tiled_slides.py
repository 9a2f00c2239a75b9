"""Select the slides, and the parent steps, of the steps that compute a method's input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl

from molpath_platform.assets.cohorts.labels import format_slides_facet
from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.assets.input_specs import InputSpec
from molpath_platform.assets.plan import FILES_FACET, LABELS, SLIDES
from molpath_platform.assets.tiles.patches import build_patch_jobs, format_patches_key
from molpath_platform.assets.tiles.stain import (
    build_stain_jobs,
    format_stain_key,
    load_tileable_slides,
    parse_stain_fields,
)
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import depend_on_whole, format_step_id

type _StainFields = dict[str, Any]


class TiledSlide(NamedTuple):
    """Describe a slide with the inputs that every job on its tiles needs."""

    slide: UsableSlide
    stain_cache_key: str
    arguments: dict[str, Any]
    """The job arguments `slide_mpp`, `size_px`, `mpp`, `patches`, `stain` and `apply_icc`."""


def get_input_parents(input_spec: InputSpec, cohort: str) -> dict[str, tuple[str, ...]]:
    """Get the parent step ids and facets of the step that produces `input_spec` for `cohort`."""
    parents = depend_on_whole(
        format_step_id(format_patches_key(input_spec.tiling), cohort),
        format_step_id(format_stain_key(input_spec.tiling), cohort),
    )
    parents[format_step_id(SLIDES, cohort)] = (FILES_FACET,)
    if studies := input_spec.studies_by_cohort[cohort]:
        parents[format_step_id(LABELS, cohort)] = tuple(map(format_slides_facet, studies))
    return parents


def iterate_tiled_slides(
    context: StepContext, input_spec: InputSpec, tiles: Tiles
) -> Iterator[TiledSlide]:
    """Yield the slides that a study uses with `input_spec`, whose tiling is `tiles`."""
    selected = _select_study_slides(context, input_spec, tiles)
    slides = [slide for slide, _ in selected]
    patch_jobs = build_patch_jobs(context, tiles, slides)
    stain_jobs = build_stain_jobs(context, tiles, slides)
    for (slide, fit), patch_job, stain_job in zip(selected, patch_jobs, stain_jobs, strict=True):
        arguments = {
            "slide_mpp": slide.mpp,
            "size_px": tiles.size_px,
            "mpp": tiles.mpp,
            "patches": patch_job.entry,
            "stain": fit,
            "apply_icc": tiles.apply_icc,
        }
        yield TiledSlide(slide, stain_job.entry.key, arguments)


def _select_study_slides(
    context: StepContext, input_spec: InputSpec, tiles: Tiles
) -> list[tuple[UsableSlide, _StainFields | None]]:
    """Select the slides that a study uses, each with its stain fit if one is materialised."""
    cohort = context.cohort
    if context.records[format_step_id(SLIDES, cohort)] is None:
        return []
    stain_step_id = format_step_id(format_stain_key(input_spec.tiling), cohort)
    candidates: list[tuple[UsableSlide, _StainFields | None]]
    if context.records[stain_step_id] is None:
        candidates = [(slide, None) for slide in load_tileable_slides(context, tiles)]
    else:
        fitted = context.read_table(stain_step_id, "normalized_tiles").filter(
            pl.col("reason").is_null()
        )
        fits = {row["slide_id"]: parse_stain_fields(row) for row in fitted.iter_rows(named=True)}
        candidates = [
            (slide, fits[slide.slide_id])
            for slide in load_usable_slides(context, cohort)
            if slide.slide_id in fits
        ]
    labels_step_id = format_step_id(LABELS, cohort)
    if context.records.get(labels_step_id) is None:
        return candidates
    study_slides = context.read_table(labels_step_id, "study_slides").filter(
        pl.col("study").is_in(input_spec.studies_by_cohort[cohort]), pl.col("left_out").is_null()
    )
    study_slide_ids = set(study_slides["slide_id"])
    return [(slide, fit) for slide, fit in candidates if slide.slide_id in study_slide_ids]
