"""Resolve a model's input size, normalisation and pooling from its files, without building it."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from molpath_platform.encoders.presets import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    PRESETS,
    UNTAGGED_PRESETS,
    Pooling,
    Rgb,
)
from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import ConfigError

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_SIGLIP_MEAN_AND_STD = (0.5, 0.5, 0.5)
_UNIT_STD = (1.0, 1.0, 1.0)
_DEFAULT_INPUT_PX = 224


@dataclass(frozen=True)
class EncoderSettings:
    """Describe how tiles are passed to a network, and how its output is pooled.

    Attributes:
        pooling: How the network's output becomes one vector.
        mean: Channel means that are subtracted, on a scale from 0 to 1.
        std: Channel standard deviations, on the same scale.
        input_px: The side of the network's input, or None to keep the size of the tiles.
        resize_px: The side to which tiles are resized before a centre crop to `input_px`.
        preset: The key in `PRESETS` that supplied the other fields.
    """

    pooling: Pooling
    mean: Rgb
    std: Rgb
    input_px: int | None
    resize_px: int | None = None
    preset: str | None = None

    def format_version(self, digest: str) -> str:
        """Return the version of the embeddings, given the `digest` of the model's files.

        Settings that release 0.1.0 did not apply add a tag, so that the models and cached
        embeddings of that release are never mixed with the different embeddings.
        """
        if self.preset is not None:
            return digest if self.preset in UNTAGGED_PRESETS else f"{digest}+{self.preset}"
        if self.pooling in ("projection", "pooler"):
            return f"{digest}+{self.pooling}"
        is_unnormalised = self.pooling != "head" and self.std == _UNIT_STD
        return f"{digest}+unnormalised" if is_unnormalised else digest


def read_model_config(directory: Path, file_name: str = "config.json") -> dict[str, Any]:
    """Return the object in a JSON file of a model, or an empty one if there is no such file.

    Raises:
        ConfigError: The file is not a JSON object.
    """
    path = directory / file_name
    try:
        config = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise ConfigError(f"encoder: {path} is not a JSON object. Download it again.")
    return config


def is_timm_config(config: dict[str, Any]) -> bool:
    """Return whether `config` is the `config.json` of timm, and not that of transformers."""
    return "architecture" in config


def read_preprocessor_config(directory: Path) -> dict[str, Any]:
    """Return the image settings of a transformers model, which are empty if it has none."""
    return read_model_config(directory, "preprocessor_config.json") or read_model_config(
        directory, "processor_config.json"
    ).get("image_processor", {})


def resolve_settings(weights: Weights, directory: Path) -> EncoderSettings:
    """Resolve the settings of `weights`, whose files are in `directory`.

    Raises:
        ConfigError: The files are invalid, or declare code that no preset replaces.
    """
    config = read_model_config(directory)
    preprocessor = read_preprocessor_config(directory)
    preset = PRESETS.get(weights.preset_name or "")
    has_remote_code = "auto_map" in config or "auto_map" in preprocessor
    if has_remote_code and not (preset and preset.transformers_class):
        raise ConfigError(
            f"encoder: {weights.name} has an `auto_map`, so it needs code of its own, which "
            "MolPath never runs. Without that code its embeddings would be wrong. If it is Hibou, "
            "set `encoder_preset` to hibou-b or hibou-l. Otherwise, load it in an encoder plugin."
        )
    if preset is not None:
        return EncoderSettings(
            preset.pooling,
            preset.mean,
            preset.std,
            preset.input_px,
            preset.resize_px,
            weights.preset_name,
        )
    try:
        if is_timm_config(config):
            return _resolve_timm_settings(config)
        return _resolve_transformers_settings(config, preprocessor, directory)
    except Exception as error:  # A field can have any type, and a weights file any content.
        raise build_loading_error(weights, error) from error


def build_loading_error(weights: Weights, cause: Exception) -> ConfigError:
    """Build the error for `weights` that are not a loadable model, with the text of `cause`."""
    detail = textwrap.shorten(str(cause), 500, placeholder=" ...")
    if weights.preset_name:
        advice = f"Check that these are the files of the preset {weights.preset_name}."
    else:
        advice = (
            f"If it is one of {', '.join(PRESETS)}, name it in `encoder_preset`. Otherwise, load "
            "it in an encoder plugin."
        )
    return ConfigError(
        f"encoder: {weights.name} cannot be loaded as a timm or transformers image model "
        f"({detail}). {advice}"
    )


def _resolve_timm_settings(config: dict[str, Any]) -> EncoderSettings:
    data_config = config.get("pretrained_cfg", config)
    arguments = config.get("model_args") or {}
    accepts_any_size = (
        not data_config.get("fixed_input_size")
        or arguments.get("dynamic_img_size")
        or arguments.get("use_naflex")
        or arguments.get("strict_img_size") is False
    )
    size = arguments.get("img_size") or data_config.get("input_size") or _DEFAULT_INPUT_PX
    input_px = size if isinstance(size, int) else size[-1]
    return EncoderSettings(
        "head",
        _parse_rgb(data_config.get("mean") or IMAGENET_MEAN),
        _parse_rgb(data_config.get("std") or IMAGENET_STD),
        None if accepts_any_size else input_px,
    )


def _resolve_transformers_settings(
    config: dict[str, Any], preprocessor: dict[str, Any], directory: Path
) -> EncoderSettings:
    model_type = config.get("model_type", "")
    pooling: Pooling
    mean = IMAGENET_MEAN
    std = IMAGENET_STD
    image_size = config.get("image_size")
    if "vision_config" in config or model_type.endswith("_vision_model"):
        architecture = "".join(config.get("architectures") or ())
        is_projected = "vision_config" in config or architecture.endswith("WithProjection")
        is_siglip = model_type.startswith("siglip")
        pooling = "projection" if is_projected and not is_siglip else "pooler"
        mean = _SIGLIP_MEAN_AND_STD if is_siglip else _CLIP_MEAN
        std = _SIGLIP_MEAN_AND_STD if is_siglip else _CLIP_STD
        image_size = (config.get("vision_config") or config).get("image_size", _DEFAULT_INPUT_PX)
    else:
        pooling = "class" if _has_class_token(directory) else "mean"
    if preprocessor.get("do_normalize") is False:
        preprocessor = preprocessor | {"image_mean": (0, 0, 0), "image_std": _UNIT_STD}
    size = preprocessor.get("crop_size") or preprocessor.get("size") or image_size
    return EncoderSettings(
        pooling,
        _parse_rgb(preprocessor.get("image_mean", mean)),
        _parse_rgb(preprocessor.get("image_std", std)),
        min(filter(None, size.values())) if isinstance(size, dict) else size,
    )


def _has_class_token(directory: Path) -> bool:
    from safetensors import safe_open

    names: list[str] = []
    for path in directory.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            names += file.keys()
    if not names:
        import torch

        for path in directory.glob("pytorch_model*.bin"):
            names += torch.load(path, map_location="meta", weights_only=True)
    return any(name.endswith(("cls_token", "class_embedding")) for name in names)


def _parse_rgb(values: Any) -> Rgb:
    red, green, blue = map(float, values)
    return red, green, blue
