"""Build a gate's `model` asset, and its `scores` asset for each cohort that it filters."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.assets.plan import (
    FILES_FACET,
    SLIDES,
    AssetPlan,
    format_encoder_key,
    format_gate_key,
)
from molpath_platform.assets.tiles.gate_training import (
    fingerprint_gate_sources,
    train_gate,
    write_builtin_gate,
)
from molpath_platform.assets.tiles.patches import build_patch_jobs, format_patches_key
from molpath_platform.assets.tiles.stain import load_tileable_slides
from molpath_platform.config.manifest import TrainedGate
from molpath_platform.engine.cache import SlideJob, parse_failure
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
from molpath_platform.errors import SlideFailure, SlideFailureCode
from molpath_platform.files import compute_digest
from molpath_platform.methods.common.tile_gate import (
    get_gate_threshold,
    parse_gate_options,
)
from molpath_platform.slides.tissue_gate import is_builtin_gate
from molpath_platform.tasks.gates import apply_builtin_gate, apply_trained_gate
from molpath_platform.tasks.results import GateScoresResult

_VERSION = "1"
_MODEL_VERSION = "3"


def build_gate_steps(project: Project, asset_plan: AssetPlan, gate_name: str) -> Iterator[Step]:
    """Yield the model step of the gate `gate_name`, then a scoring step for each gated cohort."""
    yield _build_gate_model_step(project, asset_plan, gate_name)

    threshold = get_gate_threshold(project.config.gates[gate_name])
    tiling = asset_plan.gate_tilings[gate_name]
    asset = Asset(
        format_gate_key(gate_name, "scores"),
        f"Each tile's probability by the gate. Those above {threshold:g} pass.",
        f"gates/{gate_name}",
        ("gate_scores",),
        _VERSION,
        ("pytorch",),
    )

    def estimate_scoring_work(context: StepContext) -> WorkEstimate:
        jobs, _ = build_scoring_jobs(gate_name, asset_plan, context)
        return context.estimate_work(jobs)

    for cohort in asset_plan.gated_cohorts[gate_name]:
        parents = depend_on_whole(
            format_gate_key(gate_name, "model"), format_step_id(format_patches_key(tiling), cohort)
        )
        parents[format_step_id(SLIDES, cohort)] = (FILES_FACET,)
        yield Step(
            asset,
            cohort,
            partial(materialize_gate_scores, gate_name, asset_plan),
            parents,
            {"threshold": threshold},
            estimate=estimate_scoring_work,
        )


def _build_gate_model_step(project: Project, asset_plan: AssetPlan, gate_name: str) -> Step:
    """Build the step that trains a gate, or that records the files of an already trained one."""
    gate = project.config.gates[gate_name]
    model_asset_key = format_gate_key(gate_name, "model")
    is_builtin = not gate.train and not isinstance(gate, TrainedGate)
    asset = Asset(
        model_asset_key,
        "The built-in gate, which keeps tiles of tissue that is in focus."
        if is_builtin
        else f"A {parse_gate_options(gate).architecture} that keeps {gate.kind} tiles, for each "
        "preparation.",
        f"gates/{gate_name}",
        ("gates",),
        _MODEL_VERSION,
        ("pytorch",),
    )
    if is_builtin:
        return Step(asset, None, partial(write_builtin_gate, gate_name), is_quick=True)
    if isinstance(gate, TrainedGate):
        model_paths = {preparation: str(path) for preparation, path in gate.files.items()}
        return Step(
            asset,
            None,
            lambda _: StepOutput({"gates": []}, {"models": model_paths}),
            settings=model_paths,
            is_quick=True,
        )

    tiling = asset_plan.gate_tilings[gate_name]
    parents: dict[str, tuple[str, ...]] = {}
    settings = gate.model_dump(exclude={"threshold"}) | {"seed": project.config.seed}
    for cohort_name in gate.train:
        cohort = project.config.cohorts[cohort_name]
        if cohort.slides:
            parents |= depend_on_whole(
                format_step_id(SLIDES, cohort_name),
                format_step_id(format_patches_key(tiling), cohort_name),
            )
        settings[cohort_name] = cohort.model_dump(
            include={"mpp", "patient_column", "patient_pattern"}
        )
    if model_asset_key in asset_plan.pretrained_encoders:
        parents |= depend_on_whole(
            format_encoder_key(asset_plan.pretrained_encoders[model_asset_key])
        )
    return Step(
        asset,
        None,
        partial(train_gate, gate_name, asset_plan),
        parents,
        settings,
        partial(fingerprint_gate_sources, project, gate_name),
        estimate=lambda _: WorkEstimate(training_count=1),
    )


def build_scoring_jobs(
    gate_name: str, asset_plan: AssetPlan, context: StepContext
) -> tuple[list[SlideJob[GateScoresResult]], list[UsableSlide]]:
    """Return the scoring jobs, and the slides for whose preparation the gate has no model."""
    if context.records[format_step_id(SLIDES, context.cohort)] is None:
        return [], []
    gate = context.project.config.gates[gate_name]
    tiles = asset_plan.tilings[asset_plan.gate_tilings[gate_name]]
    model_asset_key = format_gate_key(gate_name, "model")
    model_paths = {"": "untrained"}
    is_builtin = False
    if context.records[model_asset_key]:
        model_paths = context.get_data(model_asset_key)["models"]
        is_builtin = all(
            is_builtin_gate(context.project.root / path) for path in model_paths.values()
        )
    function = apply_builtin_gate if is_builtin else apply_trained_gate
    settings = {
        "input_px": parse_gate_options(gate).input_px,
        "threshold": get_gate_threshold(gate),
    }
    slides = load_tileable_slides(context, tiles)
    jobs = []
    slides_without_model = []
    for slide, patch_job in zip(slides, build_patch_jobs(context, tiles, slides), strict=True):
        # A slide with no preparation falls back to the model for FFPE, the most common one.
        model_path = (
            model_paths.get(slide.preparation or "")
            or model_paths.get("")
            or model_paths.get(slide.preparation or "ffpe")
        )
        if not model_path:
            slides_without_model.append(slide)
            continue
        cache_key = compute_digest(_VERSION, patch_job.entry.key, Path(model_path).name, settings)
        entry = context.project.get_cache_entry("gates", cache_key)
        arguments = settings | {
            "patches": patch_job.entry,
            "model": context.project.root / model_path,
            "slide_mpp": slide.mpp,
            "size_px": tiles.size_px,
            "mpp": tiles.mpp,
        }
        jobs.append(SlideJob(slide.slide_id, slide.path, entry, function, arguments))
    return jobs, slides_without_model


def materialize_gate_scores(
    gate_name: str, asset_plan: AssetPlan, context: StepContext
) -> StepOutput:
    """Write `gate_scores` for the gate `gate_name`.

    Returns:
        An output whose data maps each slide id to the cache key of its scores (`keys`), or to
        the reason that it has none (`reasons`).
    """
    jobs, slides_without_model = build_scoring_jobs(gate_name, asset_plan, context)
    uses_network = any(job.function is apply_trained_gate for job in jobs)
    results = context.process_slides(jobs, GateScoresResult, uses_network=uses_network)
    scored_jobs = [
        job
        for job, result in zip(jobs, results, strict=True)
        if isinstance(result, GateScoresResult)
    ]
    cache_keys = {job.slide_id: job.entry.key for job in scored_jobs}

    # These reasons are part of the cache keys of the tiling jobs.
    slides = load_usable_slides(context, context.cohort)
    tiles = asset_plan.tilings[asset_plan.gate_tilings[gate_name]]
    reasons = {
        job.slide_id: _describe_tiling_failure(context, job)
        for job in build_patch_jobs(context, tiles, slides)
        if job.slide_id not in cache_keys
    }
    for slide in slides_without_model:
        reasons[slide.slide_id] = f"it has no model for {slide.preparation or 'these'} slides"
    for job, result in zip(jobs, results, strict=True):
        if isinstance(result, SlideFailure) and job.slide_id not in cache_keys:
            reasons[job.slide_id] = result.message
    slide_rows = [_describe_score_rows(job, gate_name, context.cohort) for job in scored_jobs]
    return StepOutput(
        {"gate_scores": store_slide_rows(context, "gate_scores", slide_rows)},
        {"keys": cache_keys, "reasons": reasons},
        files=[job.entry.get_path(".npz") for job in scored_jobs],
    )


def _describe_tiling_failure(context: StepContext, patch_job: SlideJob) -> str:
    """Return why the gate's own tiling of a slide gave it nothing to score."""
    failure = parse_failure(context.project.read_result(patch_job.entry) or {})
    if failure is None or failure.code is SlideFailureCode.NO_TISSUE:
        return "it saw no usable tissue"
    return failure.message.removesuffix(".")


def _describe_score_rows(job: SlideJob, gate_name: str, cohort: str) -> SlideRows:
    with np.load(job.entry.get_path(".npz")) as scores:
        row_count = len(scores["passed"])
    load_frames = partial(_iterate_score_frames, [job], gate_name, cohort)
    return SlideRows(job.slide_id, job.entry.key, row_count, load_frames)


def _iterate_score_frames(
    jobs: Sequence[SlideJob], gate_name: str, cohort: str
) -> Iterator[pl.DataFrame]:
    for job in jobs:
        with np.load(job.entry.get_path(".npz")) as scores:
            columns = {
                "x": scores["xy"][:, 0],
                "y": scores["xy"][:, 1],
                "extent_px": int(scores["extent"]),
                "probability": scores["probability"],
                "passed": scores["passed"],
            }
        yield pl.DataFrame(
            columns | {"gate": gate_name, "cohort": cohort, "slide_id": job.slide_id}
        )
