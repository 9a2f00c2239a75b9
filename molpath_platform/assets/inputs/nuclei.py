"""Build the `nuclei` asset: measurements of all nuclei of each slide, or of a sample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from molpath_platform.assets.cohorts.slide_listing import find_nucleus_label_files
from molpath_platform.assets.input_specs import NucleusSpec
from molpath_platform.assets.inputs.signature import InputSignature
from molpath_platform.assets.inputs.tiled_slides import get_input_parents, iterate_tiled_slides
from molpath_platform.config.tiles import Tiles
from molpath_platform.devices import list_accelerators
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.shards import SlideRows, store_slide_rows
from molpath_platform.engine.steps import Asset, Step, StepOutput
from molpath_platform.errors import SlideFailure
from molpath_platform.files import compute_digest
from molpath_platform.nuclei.columns import (
    BUNDLED_WEIGHTS_PATH,
    MORPHOMETRIC_COLUMNS,
    NUCLEUS_COLUMNS,
)
from molpath_platform.nuclei.label_images import LABEL_SUFFIXES
from molpath_platform.nuclei.storage import load_nucleus_file, sample_row_indices
from molpath_platform.tasks import nuclei as nucleus_tasks
from molpath_platform.tasks.results import NucleusResult
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import describe_set_aside_slides

_VERSION = "1"
_ROWS_PER_FRAME = 50_000


def build_nuclei_step(project: Project, input_spec: NucleusSpec, tiles: Tiles, cohort: str) -> Step:
    """Build the step that segments and measures the nuclei of a cohort's slides.

    Args:
        project: The project.
        input_spec: The tiling, and any settings that override the project's `nuclei`.
        tiles: The tiling's configuration.
        cohort: The cohort's name.
    """
    per_slide = (input_spec.nuclei_override or project.config.nuclei).per_slide
    asset = Asset(
        input_spec.key,
        f"The shape, intensity and texture of {per_slide} nuclei of each slide.",
        f"tiles/{input_spec.tiling}",
        ("slide_nuclei", "nuclei"),
        _VERSION,
        ("pytorch",),
    )

    def fingerprint_sources() -> dict[str, str]:
        weights_path = _get_weights_path(project, input_spec, cohort)
        return project.fingerprint_sources(weights_path, *find_nucleus_label_files(project, cohort))

    return Step(
        asset,
        cohort,
        partial(materialize_nuclei, input_spec, tiles),
        get_input_parents(input_spec, cohort),
        {"per_slide": per_slide},
        fingerprint_sources,
        estimate=lambda context: context.estimate_work(
            build_nucleus_jobs(input_spec, tiles, context)
        ),
    )


def build_nucleus_jobs(
    input_spec: NucleusSpec, tiles: Tiles, context: StepContext
) -> list[SlideJob[NucleusResult]]:
    """Build a measurement job for each slide that a study uses with `input_spec` and `tiles`."""
    project = context.project
    weights_path = _get_weights_path(project, input_spec, context.cohort)
    tiled_slides = list(iterate_tiled_slides(context, input_spec, tiles))
    label_paths = [tiled.slide.nucleus_labels_path for tiled in tiled_slides]
    fingerprints = project.fingerprints.get_fingerprints(filter(None, (weights_path, *label_paths)))
    jobs = []
    for slide, stain_cache_key, arguments in tiled_slides:
        label_path = slide.nucleus_labels_path
        segmentation_path = label_path or weights_path
        fingerprint = fingerprints[segmentation_path] if segmentation_path else None
        cache_key = compute_digest(_VERSION, stain_cache_key, arguments["patches"].key, fingerprint)
        entry = project.get_cache_entry("nuclei", cache_key)
        arguments |= {"weights": weights_path, "labels": label_path}
        jobs.append(
            SlideJob(slide.slide_id, slide.path, entry, nucleus_tasks.find_nuclei, arguments)
        )
    return jobs


def _get_weights_path(project: Project, input_spec: NucleusSpec, cohort: str) -> Path | None:
    """Get the segmentation weights, or None if the cohort has `nucleus_labels`."""
    if project.config.cohorts[cohort].nucleus_labels:
        return None
    return (input_spec.nuclei_override or project.config.nuclei).weights or BUNDLED_WEIGHTS_PATH


def materialize_nuclei(input_spec: NucleusSpec, tiles: Tiles, context: StepContext) -> StepOutput:
    """Write `slide_nuclei` and `nuclei` for `input_spec`, whose tiling is `tiles`."""
    project = context.project
    if project.config.cohorts[context.cohort].nucleus_labels:
        context.guard_source_files("nucleus label images are missing", LABEL_SUFFIXES)
    per_slide = (input_spec.nuclei_override or project.config.nuclei).per_slide
    jobs = build_nucleus_jobs(input_spec, tiles, context)
    # Without an accelerator, one worker per core is faster than one network on all cores.
    is_segmented = not project.config.cohorts[context.cohort].nucleus_labels
    uses_accelerator = is_segmented and bool(list_accelerators())
    results = context.process_slides(jobs, NucleusResult, uses_network=uses_accelerator)
    rows: list[Row] = []
    for job, result in zip(jobs, results, strict=True):
        row: Row = {"cohort": context.cohort, "tiling": input_spec.name, "slide_id": job.slide_id}
        if isinstance(result, SlideFailure):
            row |= result.to_columns()
        else:
            row |= result.to_summary()
            del row["files"]
            row["n_kept"] = result.n_found if per_slide == "all" else min(result.n_found, per_slide)
            row["file"] = project.store.get_relative_path(job.entry.get_path(".f32"))
            row["content"] = job.entry.key
        rows.append(row)
    measured_rows = [row for row in rows if "file" in row]
    weights_sources = project.fingerprint_sources(
        _get_weights_path(project, input_spec, context.cohort)
    )
    signature = replace(
        InputSignature.from_tiles(project, tiles),
        segmentation=next(iter(weights_sources.values()), "label images"),
        n_features=len(MORPHOMETRIC_COLUMNS) if measured_rows else None,
    )
    slide_rows = [
        SlideRows(
            row["slide_id"],
            (row["content"], row["tiling"], row["n_kept"]),
            row["n_kept"],
            partial(_iterate_nucleus_frames, project.root, [row]),
        )
        for row in measured_rows
    ]
    return StepOutput(
        {"slide_nuclei": rows, "nuclei": store_slide_rows(context, "nuclei", slide_rows)},
        signature.to_json(),
        files=[project.root / row["file"] for row in measured_rows],
        unused=describe_set_aside_slides(rows),
    )


def _iterate_nucleus_frames(root: Path, slide_rows: list[Row]) -> Iterator[pl.DataFrame]:
    """Yield the rows of `nuclei` in frames of at most `_ROWS_PER_FRAME` rows."""
    for row in slide_rows:
        key_columns = [pl.lit(row[key]).alias(key) for key in ("cohort", "tiling", "slide_id")]
        indices = np.sort(sample_row_indices(row["n_found"], row["n_kept"]))
        for start in range(0, len(indices), _ROWS_PER_FRAME):
            # Memory-map the file again for each frame, which releases the pages already read.
            values = load_nucleus_file(root / row["file"])[indices[start : start + _ROWS_PER_FRAME]]
            yield pl.DataFrame(values, list(NUCLEUS_COLUMNS), orient="row").with_columns(
                key_columns
            )
