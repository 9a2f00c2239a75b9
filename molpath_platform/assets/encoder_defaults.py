"""Check the studies' encoder presets, and apply the defaults that depend on them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from molpath_platform.config.manifest import Imported
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.encoders.presets import NO_PRESET, UNTAGGED_PRESETS
from molpath_platform.encoders.selection import (
    check_encoder_preset,
    get_encoder_preset,
    is_stain_set,
    select_study_weights,
)
from molpath_platform.engine.store import Store
from molpath_platform.errors import MolPathError
from molpath_platform.methods.base import Method
from molpath_platform.methods.registry import METHODS, parse_options
from molpath_platform.studies.model_store import load_model


def check_encoder_presets(
    config: Config, root: Path, method_by_study: Mapping[str, Method]
) -> Iterator[str]:
    """Yield a message for each `encoder_preset` that is invalid, or is needed and absent."""
    studies = {
        name: config.studies[name]
        for name, method in method_by_study.items()
        if _uses_encoder(method)
    }
    is_inherited = any(not (study.encoder or study.model) for study in studies.values())
    if config.encoder_preset or is_inherited or not config.studies:
        yield from (f"encoder_preset: {text}" for text in check_encoder_preset(root, config, None))
    for name, study in studies.items():
        if study.encoder or study.encoder_preset:
            for text in check_encoder_preset(root, config, study):
                yield f"studies.{name}.encoder_preset: {text}"


def apply_encoder_defaults(config: Config, store: Store) -> Config:
    """Return `config` with `stain: none` for each study of a preset that sets no stain.

    The makers of the presets train and apply them on unnormalised tiles. A pinned model keeps
    the stain and the preset with which it was trained.
    """
    studies = {
        name: _apply_study_defaults(config, store, name, study)
        for name, study in config.studies.items()
    }
    return config.model_copy(update={"studies": studies})


def _uses_encoder(method: Method) -> bool:
    return "embeddings" in method.inputs and not {"pixels", "regions"} & set(method.inputs)


def _apply_study_defaults(config: Config, store: Store, name: str, study: Study) -> Study:
    method = METHODS[study.method]
    if isinstance(study, Imported) or not _uses_encoder(method):
        return study
    preset = select_study_weights(store.root, config, study).preset_name
    if preset is None:
        return study
    version = study.model or method.get_base_model_version(parse_options(study))
    signature = _load_signature(store.models / name / version) if version else {}
    updates: dict[str, Any] = {}
    if not is_stain_set(config.tiles, method.tiles, study.tiles):
        stain = signature.get("stain") or "none"
        updates["tiles"] = study.tiles.model_copy(update={"stain": stain})
    is_tag_expected = preset not in UNTAGGED_PRESETS and not get_encoder_preset(config, study)
    if is_tag_expected and "+" not in signature.get("weights", "+"):
        updates["encoder_preset"] = NO_PRESET
    return study.model_copy(update=updates)


def _load_signature(model_directory: Path) -> dict[str, Any]:
    """Return a stored model's input signature. The model's step reports an unreadable model."""
    try:
        return load_model(model_directory).contract
    except MolPathError, OSError:
        return {}
