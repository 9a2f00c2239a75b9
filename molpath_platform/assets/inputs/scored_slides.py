"""Find the slides on which a study's tile scores can be drawn."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import polars as pl

from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.slides.header import compute_extent_px


class ScoredSlide(NamedTuple):
    """Pair a slide with the size of its scored tiles."""

    slide: UsableSlide
    extent_px: int
    """A tile's side in level-0 pixels."""


def load_scored_slides(
    context: StepContext, cohort_name: str, input_key: str, signature: Mapping[str, Any]
) -> dict[str, ScoredSlide]:
    """Load a cohort's slides by id. Of linked feature files, only those that fit their slide count.

    Args:
        context: A context with the cohort's `slides` and `input_key` steps.
        cohort_name: The cohort's name.
        input_key: The key of the study's input asset.
        signature: The input signature of the study's model.
    """
    if not context.project.config.cohorts[cohort_name].slides:
        return {}
    slides = load_usable_slides(context, cohort_name)
    input_step_id = format_step_id(input_key, cohort_name)
    if "mpp" in signature:
        extents_px = {
            slide.slide_id: compute_extent_px(signature["size_px"], signature["mpp"], slide.mpp)
            for slide in slides
        }
    elif context.records.get(input_step_id):
        rows = context.scan_table(input_step_id, "embeddings").filter(pl.col("reason").is_null())
        extents_px = dict(rows.select("slide_id", "extent_px").collect().iter_rows())
    else:
        return {}
    return {
        slide.slide_id: ScoredSlide(slide, extent_px)
        for slide in slides
        if (extent_px := extents_px.get(slide.slide_id))
    }
