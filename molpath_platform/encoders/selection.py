"""Resolve the config's `encoder` and `encoder_preset`, and the stain default that follows them."""

import re
from collections.abc import Iterator
from pathlib import Path

from molpath_platform.config.manifest import Imported
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Tiles
from molpath_platform.encoders.plugin import find_encoder_plugin
from molpath_platform.encoders.presets import (
    NO_PRESET,
    PRESETS,
    UNTAGGED_PRESETS,
    find_preset_name,
)
from molpath_platform.encoders.settings import read_model_config, read_preprocessor_config
from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import format_suggestion

_STAIN_KEYS = {"stain", "stain_reference"}
_HUB_CACHE_PATTERN = re.compile(r"/models--[^/]+--([^/]+)/snapshots/\w+$")


def find_model_directory(root: Path, source: str) -> Path | None:
    """Return the directory that `source` names, relative to `root`, or None if it is a name."""
    directory = root / Path(source).expanduser()
    return directory if directory.is_dir() or source.startswith((".", "/", "~")) else None


def select_weights(root: Path, source: str, preset: str | None = None) -> Weights:
    """Return the weights that a config selects.

    Args:
        root: The project directory.
        source: A preset, a hub id or a directory.
        preset: A key of `PRESETS` or `NO_PRESET`. By default, the name in `source` selects it.
    """
    directory = find_model_directory(root, source)
    name = source
    if directory is not None:
        real_directory = directory.resolve()
        name = real_directory.name
        cache_match = _HUB_CACHE_PATTERN.search(real_directory.as_posix())
        names = (name, directory.name, cache_match[1] if cache_match else "")
        preset = preset or next(filter(None, map(find_preset_name, names)), None)
    # Equal weights must compare equal, whether or not their preset is spelt out.
    is_implied = preset == (find_preset_name(name) or NO_PRESET)
    return Weights(name, directory, preset=None if is_implied else preset)


def get_encoder_preset(config: Config, study: Study | None) -> str | None:
    """Return the `encoder_preset` that applies to `study`, or to the project if that is None."""
    if study is None:
        return config.encoder_preset
    if study.encoder_preset is not None:
        return study.encoder_preset
    if isinstance(study, Imported):
        if study.manifest.encoder_preset is not None:
            return study.manifest.encoder_preset
        preset = find_preset_name(study.manifest.encoder or "")
        return preset if preset in UNTAGGED_PRESETS else NO_PRESET
    return config.encoder_preset if study.encoder in (None, config.encoder) else None


def select_study_weights(root: Path, config: Config, study: Study | None) -> Weights:
    """Return the weights of `study`, or of the project if that is None."""
    source = study.encoder if study and study.encoder else config.encoder
    return select_weights(root, source, get_encoder_preset(config, study))


def is_stain_set(*sections: Tiles) -> bool:
    """Return whether one of the `tiles` sections chooses the stain normalisation."""
    return any(section.model_fields_set & _STAIN_KEYS for section in sections)


def resolve_project_tiles(root: Path, config: Config) -> Tiles:
    """Return the tiles of the cohorts in no study. A preset's default `stain` is `none`."""
    if is_stain_set(config.tiles) or not select_study_weights(root, config, None).preset_name:
        return config.tiles
    return config.tiles.model_copy(update={"stain": "none"})


def check_encoder_preset(root: Path, config: Config, study: Study | None) -> Iterator[str]:
    """Yield what is wrong with the `encoder_preset` of `study`, or of the project if it is None."""
    preset = get_encoder_preset(config, study)
    source = study.encoder if study and study.encoder else config.encoder
    directory = find_model_directory(root, source)
    if preset is not None and preset not in (NO_PRESET, *PRESETS):
        yield f"no preset {preset!r}. {format_suggestion(preset, [*PRESETS, NO_PRESET])}"
    elif preset in PRESETS and not directory and find_encoder_plugin(source, root):
        yield f"{source} is a plugin, which takes no preset. Remove this key."
    elif directory and not preset and not select_weights(root, source).preset_name:
        candidates = _find_likely_presets(directory)
        if candidates and not (study and study.model):
            yield (
                f"the files in {source} resemble those of a preset, which sets their input, "
                f"pooling and licence. Set this key to {' or '.join(candidates)}, or to "
                f"{NO_PRESET} for another model."
            )


def _find_likely_presets(directory: Path) -> list[str]:
    """Return the presets that a directory's model card names, or that its config suggests."""
    card_path = directory / "README.md"
    card = card_path.read_text("utf-8", "replace") if card_path.is_file() else ""
    # A card's example loads its model by a quoted id. Links to other models do not match.
    names = [
        name
        for name, preset in PRESETS.items()
        if re.search(rf"[\"':]{re.escape(preset.hub_id)}[\"']", card, re.IGNORECASE)
    ]
    config = read_model_config(directory)
    is_giant_dinov2 = config.get("model_type") == "dinov2" and config.get("use_swiglu_ffn")
    has_own_settings = "auto_map" in config or read_preprocessor_config(directory)
    return names or (["midnight"] if is_giant_dinov2 and not has_own_settings else [])
