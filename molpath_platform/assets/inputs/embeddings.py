"""Build the `embeddings` assets, which embed the tiles of slides."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from molpath_platform.assets.encoders import get_pinned_encoder
from molpath_platform.assets.input_specs import EmbeddingSpec
from molpath_platform.assets.inputs.signature import InputSignature
from molpath_platform.assets.inputs.tiled_slides import get_input_parents, iterate_tiled_slides
from molpath_platform.assets.plan import (
    AssetPlan,
    format_encoder_key,
)
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole
from molpath_platform.errors import SlideFailure
from molpath_platform.files import compute_digest
from molpath_platform.tasks.embeddings import embed_tiles
from molpath_platform.tasks.results import EmbeddingResult, FeatureResult
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import describe_set_aside_slides

_VERSION = "1"


def build_embeddings_step(
    asset_plan: AssetPlan, input_spec: EmbeddingSpec, tiles: Tiles, cohort: str
) -> Step:
    """Build the step that embeds the tiles of a cohort's slides.

    Args:
        asset_plan: The project's asset plan.
        input_spec: The encoder, tiling and scales.
        tiles: The tiling's configuration.
        cohort: The cohort's name.
    """
    slug = input_spec.encoder
    encoder_name = asset_plan.encoders[slug].name
    build_jobs = partial(build_embedding_jobs, asset_plan, input_spec)

    def materialize_embeddings(context: StepContext) -> StepOutput:
        jobs = build_jobs(context)
        common_columns = {"cohort": cohort, "tiling": input_spec.tiling, "encoder": encoder_name}
        rows = []
        results = context.process_slides(jobs, EmbeddingResult, uses_network=True)
        for job, result in zip(jobs, results, strict=True):
            relative_path = context.project.store.get_relative_path(job.entry.get_path(".h5"))
            rows.append(build_embedding_row(job, result, relative_path) | common_columns)
        _, weights_version = get_pinned_encoder(context, asset_plan, slug)
        signature = replace(
            InputSignature.from_tiles(context.project, tiles),
            encoder=encoder_name,
            weights=weights_version,
        )
        paths = [context.project.root / row["file"] for row in rows if "file" in row]
        return build_embedding_output(rows, signature, paths)

    asset = Asset(
        input_spec.key,
        f"An embedding of each normalised tile by {encoder_name}, for the slides that studies use.",
        f"tiles/{input_spec.tiling}",
        ("embeddings",),
        _VERSION,
        ("pytorch",),
    )
    return Step(
        asset,
        cohort,
        materialize_embeddings,
        get_input_parents(input_spec, cohort) | depend_on_whole(format_encoder_key(slug)),
        estimate=lambda context: context.estimate_work(build_jobs(context)),
    )


def build_embedding_jobs(
    asset_plan: AssetPlan, input_spec: EmbeddingSpec, context: StepContext
) -> list[SlideJob[EmbeddingResult]]:
    """Build the jobs of the step of `context`, which computes `input_spec` of `asset_plan`."""
    tiles = asset_plan.tilings[input_spec.tiling]
    weights, weights_version = get_pinned_encoder(context, asset_plan, input_spec.encoder)
    settings = {
        "size_px": tiles.size_px,
        "mpp": tiles.mpp,
        "scales": input_spec.scales,
        "weights_version": weights_version,
    }
    jobs = []
    for slide, stain_cache_key, arguments in iterate_tiled_slides(context, input_spec, tiles):
        # Entries with the same prefix differ only in their tiles, and so can share embeddings.
        prefix = compute_digest(_VERSION, stain_cache_key, settings)
        entry = context.project.get_cache_entry(
            "embeddings", f"{prefix}-{arguments['patches'].key[:12]}"
        )
        arguments |= settings | {"weights": weights}
        jobs.append(SlideJob(slide.slide_id, slide.path, entry, embed_tiles, arguments))
    return jobs


def build_embedding_row(
    job: SlideJob, result: FeatureResult | SlideFailure, relative_path: str
) -> Row:
    """Build the row of `embeddings` for `job`, whose features are in `relative_path`."""
    if isinstance(result, SlideFailure):
        return {"slide_id": job.slide_id} | result.to_columns()
    return {
        "slide_id": job.slide_id,
        "encoder": result.encoder,
        "n_tiles": result.n_tiles,
        "n_features": len(result.mean),
        "mean": result.mean,
        "content": result.content,
        "file": relative_path,
    }


def build_embedding_output(
    rows: list[Row], signature: InputSignature, paths: list[Path]
) -> StepOutput:
    """Build the output for the `rows` of `embeddings`, whose files in the store are `paths`."""
    feature_count = next((row["n_features"] for row in rows if "reason" not in row), None)
    return StepOutput(
        {"embeddings": rows},
        replace(signature, n_features=feature_count).to_json(),
        files=paths,
        unused=describe_set_aside_slides(rows),
    )
