"""Export of a study's model as a self-contained directory without patient-level data."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from molpath_platform.assets.encoders import get_pinned_encoder, get_pinned_weights
from molpath_platform.assets.input_specs import EmbeddingSpec
from molpath_platform.assets.plan import AssetPlan, format_gate_key, format_study_key
from molpath_platform.assets.studies.calibration import is_calibration_available, load_calibrations
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.config.calibration import Calibration
from molpath_platform.config.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    Imported,
    Manifest,
    TrainedGate,
    read_manifest,
)
from molpath_platform.config.studies import TopMutated
from molpath_platform.config.tiles import Nuclei
from molpath_platform.encoders.plugin import EncoderPlugin
from molpath_platform.encoders.presets import NO_PRESET, PRESETS
from molpath_platform.encoders.weights import Weights, list_model_files
from molpath_platform.engine.context import StepContext
from molpath_platform.errors import ConfigError, DamagedFileError, format_suggestion
from molpath_platform.exports.model_card import NO_MODEL_REASON, render_model_card
from molpath_platform.files import compute_file_digest, write_json
from molpath_platform.integrity import try_file_digest
from molpath_platform.methods.registry import METHODS, resolve_study_tiles
from molpath_platform.nuclei.columns import BUNDLED_WEIGHTS_PATH
from molpath_platform.studies.examples import SLIDE_KEY_PREFIX
from molpath_platform.studies.model_store import load_model, load_verified_model, write_model
from molpath_platform.studies.roles import DISCOVERY, FINAL, SEEN, TEST

CARD_NAME = "MODEL_CARD.md"
_REDISTRIBUTABLE_LICENCES = ("MIT", "Apache-2.0")


def build_manifest(context: StepContext, study_name: str) -> Manifest:
    """Build the manifest of a study's current model, with paths into the project's store.

    Args:
        context: Read access to the project's results.
        study_name: A key of `studies` in the config.

    Raises:
        ConfigError: If the study does not exist or has no model for its current settings.
        DamagedFileError: If a stored model file fails verification.
    """
    project = context.project
    config = project.config
    if study_name not in config.studies:
        raise ConfigError(
            f"There is no study {study_name!r} in molpath.yaml. "
            f"{format_suggestion(study_name, config.studies)}"
        )
    study = config.studies[study_name]
    asset_plan = AssetPlan(project)
    if isinstance(study, Imported):
        calibrations = _require_calibrations(context, study_name, study.manifest.version)
        return study.manifest.model_copy(update={"calibrations": calibrations})
    record = context.records[format_study_key(study_name, "model")]
    input_prefix = f"parent:{asset_plan.get_input_key(study_name)}["
    if record is None or not (
        study.model or any(key.startswith(input_prefix) for key in record.inputs)
    ):
        raise ConfigError(
            f"Study {study_name} has no model of its present settings. Run `molpath run`."
        )
    model = load_verified_model(project.store.models / study_name / record.data["model_version"])
    input_spec = asset_plan.input_spec_by_study.get(study_name)
    if input_spec:
        tiles = asset_plan.tilings[input_spec.tiling].match_signature(model.contract)
    else:
        tiles = resolve_study_tiles(config, study).model_copy(update={"gates": ()})
    encoder, version = get_pinned_encoder(
        context, asset_plan, _get_encoder_slug(asset_plan, study_name)
    )
    if encoder and version != model.contract["weights"]:
        raise ConfigError(
            f"The encoder of {study_name} has changed since it was trained. Run `molpath run`."
        )
    gates = {gate: _load_trained_gate(context, gate) for gate in tiles.gates}
    uses_nuclei = {"nuclei", "regions"} & set(METHODS[model.method].inputs)
    study_settings = study.model_dump(include={"target", "classes", "slides"})
    if isinstance(study.target, TopMutated):
        study_settings["target"] = list(dict.fromkeys(target.name for target in model.targets))
    return Manifest(
        version=model.version,
        folder=model.directory,
        simulated=config.simulated,
        seed=config.seed,
        study=study_settings | {"method": model.method, "options": model.options},
        tiles=tiles,
        encoder=_format_pinned_name(encoder) if encoder else None,
        encoder_folder=encoder.directory if isinstance(encoder, Weights) else None,
        encoder_preset=(encoder.preset_name or NO_PRESET) if isinstance(encoder, Weights) else None,
        nuclei=Nuclei(
            per_slide=config.nuclei.per_slide,
            weights=(config.nuclei.weights or BUNDLED_WEIGHTS_PATH) if uses_nuclei else None,
        ),
        gates=gates,
        calibrations=_require_calibrations(context, study_name, model.version),
    )


def export_model(context: StepContext, study_name: str, output_directory: Path) -> str:
    """Export a study's current model and return its version.

    Args:
        context: Read access to the project's results.
        study_name: A key of `studies` in the config.
        output_directory: The destination. A previous export there is replaced once the new one
            is complete.

    Raises:
        ConfigError: If the study uses an imported model unchanged, or `output_directory` contains
            files that are not part of an export.
    """
    manifest = build_manifest(context, study_name)
    study = context.project.config.studies[study_name]
    if isinstance(study, Imported) and manifest == study.manifest:
        raise ConfigError(f"The model of {study_name} is exported already. Copy {manifest.folder}.")
    _require_replaceable(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".", dir=output_directory.parent
    ) as temporary_directory:
        staging_directory = Path(temporary_directory) / "new"
        if isinstance(study, Imported):
            manifest_json = _copy_export(manifest, staging_directory)
        else:
            manifest_json = _write_model_files(context, study_name, manifest, staging_directory)
        if manifest.calibrations:
            roles = load_model(staging_directory).read_roles()
            manifest_json["format"] = FORMAT_VERSION
            manifest_json["calibrations"] = [
                _format_calibration(calibration, roles) for calibration in manifest.calibrations
            ]
        write_json(staging_directory / MANIFEST_NAME, manifest_json)
        (staging_directory / CARD_NAME).write_text(
            render_model_card(context, study_name, read_manifest(staging_directory)), "utf-8"
        )
        if output_directory.exists():
            output_directory.rename(Path(temporary_directory) / "old")
        staging_directory.rename(output_directory)
    return manifest.version


def _require_calibrations(
    context: StepContext, study_name: str, model_version: str
) -> tuple[Calibration, ...]:
    if not is_calibration_available(context, study_name, model_version):
        raise ConfigError(
            f"Study {study_name} sets `calibrate_on` or `threshold`, but they have not been fitted "
            f"to model {model_version}. Run `molpath run`."
        )
    return load_calibrations(context, study_name)


def _write_model_files(
    context: StepContext, study_name: str, manifest: Manifest, output_directory: Path
) -> dict[str, Any]:
    """Write the final model and the files that it needs, and return their manifest."""
    _write_final_model(context, study_name, output_directory)
    manifest_json = _copy_dependencies(context, study_name, manifest, output_directory)
    files = sorted(path for path in output_directory.rglob("*") if path.is_file())
    manifest_json["files"] = {
        str(path.relative_to(output_directory)): compute_file_digest(path) for path in files
    }
    return manifest_json


def _copy_export(manifest: Manifest, output_directory: Path) -> dict[str, Any]:
    """Copy the files of an imported model, and return its manifest as it is stored."""
    for name, expected_digest in manifest.files.items():
        source = manifest.folder / name
        if try_file_digest(source) != expected_digest:
            raise DamagedFileError(source, "Copy the model's directory again.")
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        source.copy(output_directory / name)
    return dict(json.loads((manifest.folder / MANIFEST_NAME).read_bytes()))


def _format_calibration(calibration: Calibration, roles: list[dict[str, str]]) -> dict[str, Any]:
    """Return `calibration` as JSON, without patient ids and the slides that `roles` has as seen."""
    document: dict[str, Any] = calibration.model_dump(mode="json", exclude_none=True)
    for index, target in calibration.targets.items():
        # Sorted, since the order of the patients would otherwise show.
        fold_by_slide = {
            key: fold
            for key, fold in sorted(target.fold_by_identity.items())
            if key.startswith(SLIDE_KEY_PREFIX) and key not in roles[index]
        }
        document["targets"][str(index)]["fold_by_identity"] = fold_by_slide
        if not fold_by_slide:
            del document["targets"][str(index)]["folds"]
    return document


def _load_trained_gate(context: StepContext, gate_name: str) -> TrainedGate:
    """Verify the model files of a gate and return its manifest entry."""
    project = context.project
    model_key = format_gate_key(gate_name, "model")
    if damaged_file := project.store.find_damaged_file(context.get_record(model_key)):
        raise DamagedFileError(project.root / damaged_file)
    relative_paths = context.get_data(model_key)["models"]
    return TrainedGate(
        **project.config.gates[gate_name].model_dump(exclude={"train", "files"}),
        files={key: project.root / path for key, path in relative_paths.items()},
    )


def _get_encoder_slug(asset_plan: AssetPlan, study_name: str) -> str | None:
    input_spec = asset_plan.input_spec_by_study.get(study_name)
    return input_spec.encoder if isinstance(input_spec, EmbeddingSpec) else None


def _format_pinned_name(weights: Weights | EncoderPlugin) -> str:
    if isinstance(weights, EncoderPlugin) or not weights.revision:
        return weights.name
    return f"{weights.name.partition('@')[0]}@{weights.revision}"


def _require_replaceable(output_directory: Path) -> None:
    unrelated_files = {
        str(path.relative_to(output_directory))
        for path in output_directory.rglob("*")
        if not path.is_dir()
    }
    if MANIFEST_NAME in unrelated_files:
        unrelated_files -= {MANIFEST_NAME, CARD_NAME, *read_manifest(output_directory).files}
    if unrelated_files or output_directory.is_file():
        raise ConfigError(
            f"{output_directory} holds other files, which an export would replace. "
            "Choose a new or empty directory."
        )


def _write_final_model(context: StepContext, study_name: str, output_directory: Path) -> None:
    """Write the final model alone, with the digests of its training slides.

    Reasons and warnings are free text from a run and may name patients, so they are omitted.
    """
    model = load_current_model(context, study_name)
    targets = [
        replace(
            target,
            members={
                model_name: file
                for model_name, file in target.members.items()
                if model_name == FINAL
            },
            tables={},
            reason=target.reason and NO_MODEL_REASON,
            warnings=[],
        )
        for target in model.targets
    ]
    roles = [
        {
            identifier: SEEN
            for identifier, role in target_roles.items()
            if identifier.startswith(SLIDE_KEY_PREFIX) and role not in (TEST, DISCOVERY)
        }
        for target_roles in model.read_roles()
    ]
    files = {file: model.directory / file for target in targets for file in target.members.values()}
    write_model(replace(model, directory=output_directory, targets=targets), roles, files)


def _copy_dependencies(
    context: StepContext, study_name: str, manifest: Manifest, output_directory: Path
) -> dict[str, Any]:
    """Copy the files that the model needs, and return the manifest with relative paths."""

    def copy_file(source: Path | None, subdirectory: str, stem: str | None = None) -> str | None:
        """Copy `source` into `subdirectory`, renamed to `stem` if given; return the new path."""
        if source is None:
            return None
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        destination = (output_directory / subdirectory / source.name).with_stem(stem or source.stem)
        return str(source.copy(destination).relative_to(output_directory))

    manifest_json: dict[str, Any] = manifest.model_dump(mode="json", exclude={"calibrations"}) | {
        "folder": ".",
        "encoder_folder": None,
    }
    manifest_json["tiles"]["stain_reference"] = copy_file(
        manifest.tiles.stain_reference, "stain", "reference"
    )
    manifest_json["nuclei"] = {
        "per_slide": manifest.nuclei.per_slide,
        "weights": copy_file(manifest.nuclei.weights, "nuclei", "weights"),
    }
    for gate, trained_gate in manifest.gates.items():
        manifest_json["gates"][gate]["files"] = {
            key: copy_file(file, "gates") for key, file in trained_gate.files.items()
        }
    if manifest.encoder:
        asset_plan = AssetPlan(context.project)
        preset = PRESETS.get(manifest.encoder_preset or "")
        weights = get_pinned_weights(
            context, asset_plan, _get_encoder_slug(asset_plan, study_name)
        )[0]
        if preset and not preset.licence.startswith(_REDISTRIBUTABLE_LICENCES):
            manifest_json["encoder"] = (
                preset.hub_id if manifest.encoder_folder else manifest.encoder
            )
        elif weights is not None:
            manifest_json["encoder_folder"] = (
                f"encoder/{weights.name.partition('@')[0].rpartition('/')[2]}"
            )
            for file in list_model_files(weights.fetch_directory()):
                copy_file(file, manifest_json["encoder_folder"])
    return manifest_json
