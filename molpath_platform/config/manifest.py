"""Read the manifest of an exported model, and merge its settings into a study."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from molpath_platform.config.calibration import Calibration
from molpath_platform.config.fields import ConfigPath, StrictModel
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study, TopMutated
from molpath_platform.config.tiles import Gate, Nuclei, Tiles
from molpath_platform.errors import ConfigError
from molpath_platform.plugins import ENCODER_GROUP, find_plugin

MANIFEST_NAME = "manifest.json"
FORMAT_VERSION = 2
"""Only a manifest with `calibrations` has format 2, so that release 0.1.0 reads all others."""
_STUDY_KEYS = {"target", "classes", "slides", "method", "options"}
_HUB_ID = re.compile(r"(hf-hub:)?\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")


class TrainedGate(Gate):
    """A gate whose trained weights are part of an exported model."""

    train: tuple[str, ...] = ()
    files: dict[str, ConfigPath] = Field(min_length=1)
    """Weight file for each slide preparation."""


class Manifest(StrictModel):
    """Preprocessing settings and files of an exported model. Stored paths are relative."""

    format: Literal[1, 2] = 1
    version: str = Field(pattern=r"^\w+$")
    folder: ConfigPath
    simulated: bool
    seed: int
    study: dict[str, Any]
    tiles: Tiles
    encoder: str | None = None
    encoder_folder: ConfigPath | None = None
    encoder_preset: str | None = None
    """A preset or `none`. It is None in the exports of release 0.1.0."""
    nuclei: Nuclei
    gates: dict[str, TrainedGate] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)
    """Digest of each file, by relative path."""
    calibrations: tuple[Calibration, ...] = ()
    """What `calibrate_on` and `threshold` fitted, in order of application."""

    @field_validator("tiles", mode="before")
    @classmethod
    def _default_white_balance(cls, tiles: Any) -> Any:
        """Disable `white_balance` for stored settings that normalise stain and lack that key."""
        if isinstance(tiles, dict) and tiles.get("stain") != "none":
            return {"white_balance": False} | tiles
        return tiles

    @property
    def has_encoder_plugin(self) -> bool:
        """Return whether `encoder` is the `module:name` of a plugin."""
        name = self.encoder or ""
        return ":" in name and find_plugin(name, ENCODER_GROUP, None) is not None

    def select_encoder_plugin(self, recipient_encoders: Iterable[str | None]) -> str:
        """Return the value in `recipient_encoders` that names this model's encoder plugin.

        Args:
            recipient_encoders: Values of `encoder` in the recipient's own config.

        Raises:
            ConfigError: None of them names the plugin, which therefore must not be imported.
        """
        for name in filter(None, recipient_encoders):
            plugin = find_plugin(name, ENCODER_GROUP, None)
            if plugin and plugin.reference == self.encoder:
                return name
        raise ConfigError(
            f"The model in {self.folder} needs the encoder plugin {self.encoder}, which is code "
            "that the export does not contain. If you trust that code, install it or copy it to "
            f'the project, and add `encoder: "{self.encoder}"` to the study or to molpath.yaml.'
        )


class Imported(Study):
    """A study that applies an exported model."""

    manifest: Manifest
    declared: Study
    """The study as the config declares it, without the settings of `manifest`."""


def is_export_path(root: Path, model: str | None) -> bool:
    """Return whether `model` is a path relative to `root`, rather than a model version."""
    return model is not None and ("/" in model or (root / model).is_dir())


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest of an exported model.

    Args:
        directory: The output directory of `molpath export model`.

    Raises:
        ConfigError: The manifest is missing or invalid, has a newer format, or refers to a file
            outside `directory`.
    """
    try:
        document = json.loads((directory / MANIFEST_NAME).read_bytes())
        if document["format"] > FORMAT_VERSION:
            raise ConfigError(f"{directory} was exported by a newer MolPath. Upgrade to use it.")
        manifest = Manifest.model_validate(document, context={"root": directory})
        Study.model_validate(manifest.study | {"train": "any"})
        if not manifest.files or not manifest.study.keys() <= _STUDY_KEYS:
            raise ValueError
    except (OSError, KeyError, TypeError, ValueError, ValidationError) as error:
        state = "missing" if isinstance(error, OSError) else "damaged"
        raise ConfigError(
            f"{directory} is not a complete exported model: its {MANIFEST_NAME} is {state}. "
            "Specify a directory that `molpath export model` wrote."
        ) from None
    _check_paths(manifest, directory)
    return manifest


def _check_paths(manifest: Manifest, directory: Path) -> None:
    """Reject a manifest that would load a file outside `directory`, or one without a digest."""
    listed_paths = {directory / name for name in manifest.files}
    used_paths = [manifest.tiles.stain_reference, manifest.nuclei.weights]
    used_paths += (path for gate in manifest.gates.values() for path in gate.files.values())
    rejected: list[object] = [
        name for name in manifest.files if Path(name).is_absolute() or ".." in Path(name).parts
    ]
    rejected += (path for path in used_paths if path is not None and path not in listed_paths)
    if manifest.folder != directory:
        rejected.append(manifest.folder)
    if manifest.encoder_folder is not None:
        if manifest.encoder_folder not in {path.parent for path in listed_paths}:
            rejected.append(manifest.encoder_folder)
    elif manifest.encoder and not (
        manifest.has_encoder_plugin or _HUB_ID.fullmatch(manifest.encoder)
    ):
        rejected.append(manifest.encoder)
    if rejected:
        raise ConfigError(
            f"{directory / MANIFEST_NAME} names {rejected[0]}, which is not a file of this export. "
            "Ask for an unmodified copy."
        )


def format_override_error(study_name: str, key: str) -> str:
    """Format the message for a study that sets `key`, which its exported model determines."""
    return f"studies.{study_name}: an exported model is applied unchanged. Remove `{key}`."


def apply_manifest(config: Config, name: str, manifest: Manifest) -> Config:
    """Return a copy of `config` in which a study applies an exported model.

    Args:
        config: The project's config.
        name: Name of the study. Keys that it sets, such as `target` and `tiles`, take precedence.
        manifest: Manifest that supplies the method, input settings and gates.

    Raises:
        ConfigError: The study sets a key that cannot be overridden.
    """
    study = config.studies[name]
    gates = {f"{name}-{gate_name}": gate for gate_name, gate in manifest.gates.items()}
    exported_study = Study.model_validate(manifest.study | {"train": "any"})
    if "method" in study.model_fields_set and study.method != exported_study.method:
        raise ConfigError(
            f"studies.{name}.method: the model in {manifest.folder} uses {exported_study.method}, "
            f"not {study.method}."
        )
    if unsupported_keys := study.model_fields_set & {"gates", "init_from"}:
        raise ConfigError(format_override_error(name, min(unsupported_keys)))
    options = exported_study.options | study.options
    tiles = manifest.tiles.model_copy(update=dict(manifest.tiles) | {"gates": tuple(gates)})
    fields = {key: getattr(exported_study, key) for key in manifest.study}
    fields |= {"encoder": str(manifest.encoder_folder or manifest.encoder or "") or None}
    fields |= {key: getattr(study, key) for key in study.model_fields_set}
    if isinstance(study.target, TopMutated):  # The export has already selected the genes.
        fields["target"] = exported_study.target
    if manifest.has_encoder_plugin:
        fields["encoder"] = manifest.select_encoder_plugin([study.encoder or config.encoder])
    fields |= {
        "tiles": study.tiles.merge_with_defaults(tiles),
        "options": options,
        "manifest": manifest,
        "declared": study,
    }
    fields |= {"train": (), "apply": study.cohorts}
    studies = config.studies | {name: Imported.model_construct(**fields)}
    return config.model_copy(update={"studies": studies, "gates": config.gates | gates})
