"""The settings of a method's input that must be equal in training and prediction."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.project import Project
from molpath_platform.errors import ConfigError, format_list
from molpath_platform.slides.feature_metadata import is_different_encoder, is_different_tile_size


@dataclass(frozen=True)
class InputSignature:
    """Describe how a cohort's input was produced. A field that does not apply is None.

    Model versions hash the JSON, so the names and the order of the fields are fixed.
    """

    size_px: int | None = None
    mpp: float | None = None
    stain: str | None = None
    stain_reference: str | None = None
    """The fingerprint of the reference image."""
    encoder: str | None = None
    weights: str | None = None
    """The version of the encoder's weights."""
    input_px: int | None = None
    segmentation: str | None = None
    """The fingerprint of the segmentation weights, or `label images`."""
    n_features: int | None = None
    """None if the cohort has no usable slide."""
    region_size_px: int | None = None
    region_mpp: float | None = None
    region_segmentation: str | None = None
    apply_icc: bool | None = None
    """True or None, so that the signatures without it keep their hash."""
    white_balance: bool | None = None
    """True or None, like `apply_icc`."""
    tile_um: float | None = None
    """The tile side that feature files state. It is compared only if both signatures have one."""

    @classmethod
    def from_tiles(cls, project: Project, tiles: Tiles) -> Self:
        """Create the part of a signature that `tiles` determines."""
        reference_sources = project.fingerprint_sources(tiles.stain_reference)
        reference_fingerprint = next(iter(reference_sources.values()), None)
        return cls(
            tiles.size_px,
            tiles.mpp,
            tiles.stain,
            reference_fingerprint,
            apply_icc=tiles.apply_icc or None,
            white_balance=tiles.has_white_balance or None,
        )

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Parse a stored signature.

        Raises:
            ConfigError: `document` has a key that is not a field.
        """
        if unknown_keys := document.keys() - {field.name for field in fields(cls)}:
            raise ConfigError(
                f"The model's input has the unknown setting {format_list(sorted(unknown_keys))}. "
                "It may be from a newer MolPath. Upgrade to use it."
            )
        return cls(**document)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which omits the fields that do not apply."""
        nullable_keys = {"encoder", "n_features"}
        if self.size_px is not None:
            nullable_keys.add("stain_reference")
        return {
            key: value
            for key, value in asdict(self).items()
            if value is not None or key in nullable_keys
        }

    def require_match(self, actual: InputSignature, message_prefix: str) -> None:
        """Check that a cohort's input was produced with the settings of this signature.

        Args:
            actual: The cohort's signature. It is accepted if the cohort has no usable slide.
            message_prefix: The start of the error message.

        Raises:
            ConfigError: The signatures differ.
        """
        if actual.n_features is None:
            return
        expected_values = asdict(self)
        actual_values = asdict(actual)
        differing_keys = [
            key
            for key in sorted(expected_values)
            if key not in ("encoder", "tile_um") and expected_values[key] != actual_values[key]
        ]
        has_same_weights = self.weights is not None and self.weights == actual.weights
        if not has_same_weights and is_different_encoder(self.encoder, actual.encoder):
            differing_keys.insert(0, "encoder")
        if is_different_tile_size(self.tile_um, actual.tile_um):
            differing_keys.append("tile_um")
        if differing_keys:
            details = "; ".join(
                f"{key} is {actual_values[key]}, not {expected_values[key]}"
                for key in differing_keys
            )
            advice = "Give it the same `tiles`, `encoder` or features."
            if (actual.weights or "").startswith(f"{self.weights}+"):
                advice = "The encoder is now applied as its makers specify. Train the model again."
            if actual.mpp is None and set(differing_keys) <= {"encoder", "tile_um"}:
                advice = (
                    "Extract its features with the same encoder, magnification and tile size. If "
                    "its files misstate these, set `feature_encoder` or `feature_tile_um` on the "
                    "cohort."
                )
            raise ConfigError(f"{message_prefix}: {details}. {advice}")
