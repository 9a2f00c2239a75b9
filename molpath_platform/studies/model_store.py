"""Store models as JSON and safetensors in content-addressed directories, without pickle."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from molpath_platform.config.studies import TargetKind
from molpath_platform.errors import ConfigError, DamagedFileError, InputError
from molpath_platform.files import compute_digest, compute_file_digest, write_bytes, write_json
from molpath_platform.integrity import (
    read_checked_json,
    read_rebuildable_json,
    try_file_digest,
    write_checked_json,
)
from molpath_platform.methods.base import Variant
from molpath_platform.methods.registry import METHODS, format_unnamed_plugin_error
from molpath_platform.studies.roles import FINAL, parse_repeat

FORMAT_VERSION = 2
VERSION_CHARS = 12
MODEL_NAME = "model.json"
ROLES_NAME = "roles.json"
DIGESTS_NAME = "digests.json"
INNER_SCORES_NAME = "inner_scores.parquet"
_RESTORE_ADVICE = "Restore it from a copy."
# The fields of `StoredModel` that its version hashes, and all that model.json stores, in order.
_HASHED_FIELDS = ("method", "options", "contract", "targets")
_STORED_FIELDS = (*_HASHED_FIELDS, "trained_at", "version")


@dataclass(frozen=True)
class TargetModel:
    """Describe the fitted models of one target and variant. The field names are stored."""

    name: str | None
    kind: TargetKind
    variant: Variant
    classes: list[str] = field(default_factory=list)
    n_patients: int = 0
    members: dict[str, str] = field(default_factory=dict)
    """The safetensors file name, by model key: `FINAL`, or a result of `format_model_key`."""
    tables: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each of the method's tables, the Parquet file name by model key."""
    reason: str | None = None
    """Why no model was fitted, if `members` is empty."""
    warnings: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        """Return the display name of the target and its variant."""
        name = self.name or "groups"
        return f"{name} ({self.variant.name})" if self.variant.name else name

    @property
    def repeat_count(self) -> int:
        """Return the number of cross-validation repeats, which is 1 without cross-validation."""
        return 1 + max(map(parse_repeat, self.members), default=0)

    @property
    def fold_count(self) -> int:
        """Return the number of fold models in one repeat."""
        return len(self.members.keys() - {FINAL}) // self.repeat_count

    @property
    def id_columns(self) -> dict[str, Any]:
        """Return the column values that identify this target's rows in a table."""
        return {"target": self.name, "variant": self.variant.name}

    @property
    def row_filter(self) -> pl.Expr:
        """Return the filter expression that selects this target's rows in a table."""
        return pl.all_horizontal(
            pl.col(key).eq_missing(value) for key, value in self.id_columns.items()
        )


@dataclass(frozen=True)
class StoredModel:
    """Describe one version of a study's model: its directory and the content of model.json."""

    directory: Path
    method: str
    options: dict[str, Any]
    contract: dict[str, Any]
    """The signature of the input that the model requires."""
    targets: list[TargetModel]
    trained_at: str
    version: str

    @property
    def files(self) -> list[Path]:
        """Return the path of each of the model's files, except digests.json."""
        file_names: list[str] = []
        for target in self.targets:
            for file_name_by_model_key in (target.members, *target.tables.values()):
                file_names += file_name_by_model_key.values()
        return [
            self.directory / name for name in (MODEL_NAME, ROLES_NAME, *dict.fromkeys(file_names))
        ]

    @property
    def inner_scores_path(self) -> Path:
        """Return the path of the table of `studies.inner_scores`, which a model may lack."""
        return self.directory / INNER_SCORES_NAME

    @property
    def private_files(self) -> list[Path]:
        """Return the existing files that are neither part of the version nor exported."""
        return [self.inner_scores_path] if self.inner_scores_path.exists() else []

    def read_roles(self) -> list[dict[str, str]]:
        """Read, for each target, the training role of each patient and slide identity key."""
        try:
            return json.loads((self.directory / ROLES_NAME).read_bytes())
        except ValueError:
            raise DamagedFileError(self.directory / ROLES_NAME, _RESTORE_ADVICE) from None


def save_model(
    study_directory: Path,
    *,
    method: str,
    options: dict[str, Any],
    contract: dict[str, Any],
    targets: list[TargetModel],
    roles: list[dict[str, str]],
    files: Mapping[str, Path],
) -> StoredModel:
    """Store a model in a directory named by its content hash, repairing any existing copy.

    Args:
        study_directory: The study's directory of model versions.
        method: The method's name.
        options: The method's options.
        contract: The signature of the input that the model requires.
        targets: The description of each target's fitted models.
        roles: For each target, the role of each patient and slide.
        files: For each file name that `targets` use, the file to copy.
    """
    metadata: dict[str, Any] = {"method": method, "options": options, "contract": contract}
    metadata["targets"] = [asdict(target) for target in targets]
    version = _compute_version(metadata, roles, files)
    directory = study_directory / version
    trained_at = _read_training_time(directory)
    model = StoredModel(directory, method, options, contract, targets, trained_at, version)
    write_model(model, roles, files)
    write_model_digests(model)
    return load_model(directory)


def load_model(directory: Path) -> StoredModel:
    """Return the model in `directory`, without reading its weights."""
    path = directory / MODEL_NAME
    try:
        metadata = json.loads(path.read_bytes())
        if metadata.pop("format") > FORMAT_VERSION:
            raise ConfigError(f"{path} was written by a newer MolPath. Upgrade to use it.")
        if metadata["method"] not in METHODS:
            raise ConfigError(format_unnamed_plugin_error(path, metadata["method"]))
        targets = [
            TargetModel(**target | {"variant": Variant(**target["variant"])})
            for target in metadata.pop("targets")
        ]
        metadata.setdefault("version", directory.name)
        model = StoredModel(directory, targets=targets, **metadata)
        outside_paths = [file for file in model.files if file.parent != directory]
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(path, _RESTORE_ADVICE) from error
    if outside_paths:
        raise InputError(
            f"{path} names {outside_paths[0]}, which is outside the model's directory."
        )
    return model


def load_verified_model(directory: Path) -> StoredModel:
    """Return the project's model in `directory`. Raise DamagedFileError unless it is intact."""
    try:
        stored_digests = read_checked_json(directory / DIGESTS_NAME)
    except DamagedFileError:
        raise DamagedFileError(directory / DIGESTS_NAME, "Delete it, and run again.") from None
    for name, expected_digest in (stored_digests or {}).get("files", {}).items():
        if try_file_digest(directory / name) != expected_digest:
            raise DamagedFileError(directory / name, _RESTORE_ADVICE)
    model = load_model(directory)
    if not stored_digests:
        _check_version(model)
        with suppress(OSError):  # A read-only project can still predict and export.
            write_model_digests(model)
    return model


def write_model(model: StoredModel, roles: list[dict[str, str]], files: Mapping[str, Path]) -> None:
    """Write a model into its directory. model.json is written last, and marks it as complete.

    Args:
        model: The model's description.
        roles: For each target, the role of each patient and slide.
        files: For each file name that the targets use, the file to copy.
    """
    write_json(model.directory / ROLES_NAME, roles)
    for name, path in files.items():
        write_bytes(model.directory / name, path.read_bytes())
    metadata = {key: value for key, value in asdict(model).items() if key in _STORED_FIELDS}
    write_json(model.directory / MODEL_NAME, {"format": FORMAT_VERSION} | metadata)


def write_model_digests(model: StoredModel) -> None:
    """Record the digests of the files of `model`, and a second copy of its training time."""
    digests = {
        path.name: compute_file_digest(path) for path in (*model.files, *model.private_files)
    }
    write_checked_json(
        model.directory / DIGESTS_NAME, {"trained_at": model.trained_at, "files": digests}
    )


def _compute_version(
    metadata: dict[str, Any], roles: list[dict[str, str]], files: Mapping[str, Path]
) -> str:
    digests = {name: compute_file_digest(path) for name, path in files.items()}
    return compute_digest(metadata, roles, digests)[:VERSION_CHARS]


def _check_version(model: StoredModel) -> None:
    """Verify a model that has no stored digests by its version, which is a hash of its content."""
    files: dict[str, Path] = {}
    for target in model.targets:
        for model_key, model_file_name in target.members.items():
            table_file_names = [names.get(model_key) for names in target.tables.values()]
            for file_name in (model_file_name, *table_file_names):
                if file_name:
                    files[file_name] = model.directory / file_name
    stored_metadata = json.loads((model.directory / MODEL_NAME).read_bytes())
    metadata = {key: stored_metadata[key] for key in _HASHED_FIELDS}
    for path in model.files:
        if not path.exists():
            raise DamagedFileError(path, _RESTORE_ADVICE)
    if _compute_version(metadata, model.read_roles(), files) != model.version:
        raise DamagedFileError(model.directory, _RESTORE_ADVICE)


def _read_training_time(directory: Path) -> str:
    """Return when the version in `directory` was first stored, or now if it is new."""
    for name in (DIGESTS_NAME, MODEL_NAME):
        if trained_at := read_rebuildable_json(directory / name).get("trained_at"):
            return str(trained_at)
    return datetime.now(UTC).replace(tzinfo=None).isoformat(timespec="milliseconds")
