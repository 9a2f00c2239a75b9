"""The step that fetches an encoder, and pins its weights."""

from dataclasses import asdict, replace

from molpath_platform.assets.plan import (
    AssetPlan,
    format_encoder_key,
)
from molpath_platform.encoders.plugin import EncoderPlugin
from molpath_platform.encoders.presets import PRESETS
from molpath_platform.encoders.settings import resolve_settings
from molpath_platform.encoders.weights import Weights, list_model_files
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput
from molpath_platform.files import compute_digest

_VERSION = "2"


def build_encoder_step(project: Project, slug: str, weights: Weights | EncoderPlugin) -> Step:
    """Build the step that fetches and fingerprints `weights`, under the asset key of `slug`."""
    if isinstance(weights, EncoderPlugin):
        return _build_plugin_step(slug, weights)

    def materialize_encoder(context: StepContext) -> StepOutput:
        record = project.store.get_record(context.step.id)
        is_pinned = record is not None and record.data["encoder"] == weights.name
        revision = record.data["revision"] if record and is_pinned else None
        directory = replace(weights, revision=revision).fetch_directory()
        settings = resolve_settings(weights, directory)
        digest = compute_digest(
            settings.preset, project.fingerprint_sources(*list_model_files(directory))
        )
        row = {
            "encoder": weights.name,
            "revision": None if weights.directory else directory.name,
            "weights": settings.format_version(digest),
        }
        licence = PRESETS[settings.preset].licence if settings.preset else None
        return StepOutput({"encoders": [row | asdict(settings) | {"licence": licence}]}, row)

    def fingerprint_sources() -> dict[str, str]:
        return (
            project.fingerprint_sources(*list_model_files(weights.directory))
            if weights.directory
            else {}
        )

    description = (
        f"The weights of {weights.name}. A hub model is pinned to the commit first fetched."
    )
    asset = Asset(
        format_encoder_key(slug), description, "encoders", ("encoders",), _VERSION, ("pytorch",)
    )
    return Step(
        asset,
        None,
        materialize_encoder,
        settings={"encoder": weights.name, "preset": weights.preset_name},
        sources=fingerprint_sources,
        is_quick=bool(weights.directory),
    )


def _build_plugin_step(slug: str, encoder: EncoderPlugin) -> Step:
    def materialize_plugin(context: StepContext) -> StepOutput:
        model = encoder.load_model()
        row = {"encoder": encoder.name, "revision": None, "weights": encoder.compute_version(model)}
        settings = {
            "pooling": "plugin",
            "input_px": model.input_px,
            "mean": list(map(float, model.mean)),
            "std": list(map(float, model.std)),
        }
        # Only an import reveals the declared files, so the record tracks them, not `sources`.
        return StepOutput({"encoders": [row | settings]}, row, files=encoder.list_files(model))

    description = f"The version of the plugin {encoder.name}: its source, weights and files."
    asset = Asset(
        format_encoder_key(slug), description, "encoders", ("encoders",), _VERSION, ("pytorch",)
    )
    return Step(
        asset,
        None,
        materialize_plugin,
        settings={"encoder": encoder.name},
        sources=lambda: {encoder.name: encoder.plugin.compute_source_digest()},
    )


def get_pinned_encoder(
    context: StepContext, asset_plan: AssetPlan, slug: str | None
) -> tuple[Weights | EncoderPlugin | None, str]:
    """Get the encoder `slug`, pinned to the revision or the version that its asset recorded.

    Returns:
        The encoder and its version, or `(None, "")` if `slug` is None or the encoder is not
        materialised.
    """
    if slug is None or context.records[format_encoder_key(slug)] is None:
        return None, ""
    encoder = asset_plan.encoders[slug]
    metadata = context.get_data(format_encoder_key(slug))
    if isinstance(encoder, EncoderPlugin):
        return replace(encoder, version=metadata["weights"]), metadata["weights"]
    return replace(encoder, revision=metadata["revision"]), metadata["weights"]


def get_pinned_weights(
    context: StepContext, asset_plan: AssetPlan, slug: str | None
) -> tuple[Weights | None, str]:
    """Return the result of `get_pinned_encoder`, with None for a plugin, which has no `Weights`."""
    encoder, version = get_pinned_encoder(context, asset_plan, slug)
    return (encoder if isinstance(encoder, Weights) else None), version
