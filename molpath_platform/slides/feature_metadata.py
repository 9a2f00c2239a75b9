"""Interpret what TRIDENT, STAMP, CLAM and Slideflow record about the tiles of a feature file."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

STAMP_SETTINGS_NAME = "info.json"
SLIDEFLOW_SETTINGS_NAME = "bags_config.json"
_MAX_SETTINGS_BYTES = 1_000_000
_MAX_TILE_SIZE_RATIO = 1.1
_NOMINAL_MPP_AT_1X = 10
_STAMP_1_TILE_PX = 224
_STAMP_1_TILE_UM = 256
_MICRON_UNITS = ("um", "µm", "μm", "micron", "microns")
_PIXEL_UNITS = ("px", "pixel", "pixels")
_ENCODER_AFFIX_PATTERN = re.compile(
    r"^(.*/)?(stamp-extract-[\d._-]+_)?((mahmood|xiyuewang|prov)[-_])?|[-_@][0-9a-f]{8,64}$"
)
# Both sides are without punctuation. The feature count tells the two poolings of Virchow apart.
_ENCODER_ALIASES = {
    "univ1": "uni",
    "univ2": "uni2",
    "uni2h": "uni2",
    "conchv1": "conch",
    "conchv15": "conch15",
    "virchowfull": "virchow",
    "virchowv1": "virchow",
    "virchowv2": "virchow2",
}


@dataclass(frozen=True)
class FeatureMetadata:
    """Describe how the tiles of a feature file were cut. A field that is not stated is None."""

    encoder: str | None = None
    tile_um: float | None = None
    """A tile's side. If the file states a magnification, 20x counts as 0.5 µm/px."""
    extent_px: float | None = None
    """A tile's side in level-0 pixels."""
    um_per_unit: float | None = None
    """The unit of the coordinates, or None if they are level-0 pixels."""
    has_known_unit: bool = True
    is_centred: bool = False
    """Whether the coordinates are of the tiles' centres, and not of their top-left corners."""
    may_be_transposed: bool = False
    """Whether the tool may have written (y, x), as STAMP 1 does for a slide in its cache."""
    slide_size_px: tuple[float, float] | None = None
    """The width and height of the slide that the tiles were cut from."""


def parse_attributes(attributes: Mapping[str, Any]) -> FeatureMetadata:
    """Parse the HDF5 `attributes` of a file, its features and its coordinates, merged."""

    def get_number(name: str, index: int = 0) -> float | None:
        return _parse_positive_number(attributes.get(name), index)

    encoder = _parse_text(attributes.get("encoder")) or _parse_text(attributes.get("extractor"))
    unit = (_parse_text(attributes.get("unit")) or "").lower()
    if unit in _MICRON_UNITS or (not unit and get_number("tile_size_um")):
        # STAMP 2.1 renamed `tile_size`.
        tile_um = get_number("tile_size_um") or get_number("tile_size")
        return FeatureMetadata(encoder, tile_um, um_per_unit=1)
    metadata = FeatureMetadata(
        encoder, get_number("tile_size_um"), has_known_unit=not unit or unit in _PIXEL_UNITS
    )
    patch_px = get_number("patch_size")
    if patch_px and (magnification := get_number("target_magnification")):  # TRIDENT
        metadata = replace(metadata, tile_um=patch_px * _NOMINAL_MPP_AT_1X / magnification)
    extent_px = get_number("patch_size_level0")
    width_px = get_number("level0_width")
    height_px = get_number("level0_height")
    if patch_px and not extent_px and (downsample := get_number("downsample")):  # CLAM
        extent_px = patch_px * downsample
        if downsample == 1:
            width_px = get_number("level_dim")
            height_px = get_number("level_dim", 1)
    slide_size_px = (width_px, height_px) if width_px and height_px else None
    return replace(metadata, extent_px=extent_px, slide_size_px=slide_size_px)


def has_stamp_1_grid(coordinates: np.ndarray, *, is_marked: bool) -> bool:
    """Return whether `coordinates` lie on the grid of STAMP 1, whose files state no unit.

    Args:
        coordinates: The file's coordinates, (tiles, 2).
        is_marked: Whether the file has STAMP 1's `augmented` dataset. If not, two tiles must be
            adjacent on the grid, which is how STAMP itself recognises these files.
    """
    gaps = np.diff(np.sort(coordinates, axis=0), axis=0)
    is_on_grid = not (coordinates % _STAMP_1_TILE_PX).any()
    return is_on_grid and (is_marked or _STAMP_1_TILE_PX in gaps)


def build_stamp_1_metadata(encoder: str | None, directory: Path) -> FeatureMetadata:
    """Describe a file of STAMP 1, whose coordinates are pixels of a downscaled slide.

    Args:
        encoder: The encoder that the file names.
        directory: The file's directory, whose `info.json` has any tile size but the default.
    """
    settings = _read_settings(directory / STAMP_SETTINGS_NAME)
    tile_um = _parse_positive_number(settings.get("microns")) or _STAMP_1_TILE_UM
    return FeatureMetadata(
        encoder, tile_um, um_per_unit=tile_um / _STAMP_1_TILE_PX, may_be_transposed=True
    )


def read_slideflow_metadata(directory: Path) -> FeatureMetadata:
    """Describe the `.pt` files in `directory` by Slideflow's `bags_config.json`, if it has one."""
    settings = _read_settings(directory / SLIDEFLOW_SETTINGS_NAME)
    extractor = settings.get("extractor")
    class_path = str(extractor.get("class", "")) if isinstance(extractor, dict) else ""
    encoder = class_path.rpartition(".")[2].removesuffix("Features")
    # `tile_um` is a size, or a magnification such as `20x`.
    size_text = str(settings.get("tile_um")).lower()
    tile_um = _parse_positive_number(size_text)
    tile_px = _parse_positive_number(settings.get("tile_px"))
    magnification = _parse_positive_number(size_text.removesuffix("x"))
    if not tile_um and tile_px and magnification:
        tile_um = tile_px * _NOMINAL_MPP_AT_1X / magnification
    return FeatureMetadata(encoder or None, tile_um)


def get_encoder_key(name: str | None) -> str | None:
    """Return what is equal in all tools' names of the encoder `name`, or None if it is unknown."""
    # Earlier releases stored a name of type bytes as its repr.
    text = re.sub(r"^b'(.*)'$", r"\1", name or "").casefold()
    key = re.sub(r"[\W_]", "", _ENCODER_AFFIX_PATTERN.sub("", text))
    return None if key in ("", "none") else _ENCODER_ALIASES.get(key, key)


def is_different_encoder(name: str | None, other_name: str | None) -> bool:
    """Return whether both encoder names are known, and denote different models."""
    key = get_encoder_key(name)
    other_key = get_encoder_key(other_name)
    return bool(key and other_key) and key != other_key


def is_different_tile_size(tile_um: float | None, other_tile_um: float | None) -> bool:
    """Return whether both tile sides are known, and differ by more than 10%."""
    if not tile_um or not other_tile_um:
        return False
    return max(tile_um / other_tile_um, other_tile_um / tile_um) > _MAX_TILE_SIZE_RATIO


def _read_settings(path: Path) -> dict[str, Any]:
    """Read the JSON object in `path`. A missing file, or one of another kind, has no settings."""
    try:
        with path.open("rb") as file:
            settings = json.loads(file.read(_MAX_SETTINGS_BYTES))
    except FileNotFoundError, ValueError:
        return {}
    return settings if isinstance(settings, dict) else {}


def _parse_text(value: object) -> str | None:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None if text in ("", "None") else text  # TRIDENT stores None as text.


def _parse_positive_number(value: Any, index: int = 0) -> float | None:
    """Parse the item `index` of `value`, which may be a number, text or an array."""
    try:
        number = float(np.ravel(value)[index])
    except TypeError, ValueError, IndexError:
        return None
    return number if 0 < number < math.inf else None
