"""The `tiles`, `nuclei` and `gates` sections of `molpath.yaml`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from molpath_platform.config.fields import ConfigPath, Mpp, OneOrMany, StrictModel


class Tiles(StrictModel):
    """Settings for tiling, tile filtering and stain normalisation."""

    size_px: int = Field(default=224, ge=16, le=4096)
    mpp: Mpp = 0.5
    stain: Literal["macenko", "reinhard", "vahadane", "none"] = "macenko"
    stain_reference: ConfigPath | None = None
    white_balance: bool = True
    """Whether stain normalisation first divides the pixels by the slide's white point."""
    apply_icc: bool = False
    """Whether to convert pixels to sRGB with the slide's ICC profile, before all else."""
    min_tissue: float = Field(default=0.5, ge=0, le=1)
    max_per_slide: int | None = Field(default=None, ge=1)
    min_nuclei_per_mm2: float | None = Field(default=None, ge=0)
    min_colour_variance: float = Field(default=0, ge=0)
    require_he: bool = True
    """Whether to set aside slides that look like immunohistochemistry."""
    pen_circles: Literal["ignore", "prefer", "require"] = "ignore"
    """Whether to keep only circled tissue. `prefer` keeps all tissue of a slide with no circle."""
    gates: OneOrMany[str] = ()
    regions: OneOrMany[str] = ()
    """Annotated regions to keep: by default any; `all` keeps the tissue outside them too."""

    @property
    def has_white_balance(self) -> bool:
        """Return whether tiles are white-balanced. With `stain: none`, they never are."""
        return self.white_balance and self.stain != "none"

    def match_signature(self, signature: Mapping[str, Any]) -> Tiles:
        """Return a copy with the `white_balance` of a stored model's input `signature`."""
        if signature.get("stain", "none") == "none":
            return self
        return self.model_copy(update={"white_balance": "white_balance" in signature})

    def merge_with_defaults(self, defaults: Tiles) -> Tiles:
        """Return a copy of `defaults`, overridden by the explicitly set fields of this model."""
        overrides = {key: getattr(self, key) for key in self.model_fields_set}
        return defaults.model_copy(update=overrides)


class Nuclei(StrictModel):
    """Settings for nucleus segmentation and sampling."""

    cohorts: OneOrMany[str] = ()
    """Cohorts to measure even if no study requires their nuclei."""
    per_slide: Annotated[int, Field(ge=100)] | Literal["all"] = Field(
        default=2000, union_mode="left_to_right"
    )
    weights: ConfigPath | None = None
    tiles: Tiles = Tiles()

    @property
    def resolved_tiles(self) -> Tiles:
        """Return `tiles` with the defaults for nucleus segmentation.

        By default, a sample covers at least 1 mm² and assumes 32 nuclei per tile.
        """
        if self.per_slide == "all":
            defaults = Tiles(size_px=256, mpp=0.5, min_tissue=0.05)
        else:
            defaults = Tiles(size_px=256, mpp=0.5, max_per_slide=max(64, self.per_slide // 32))
        return self.tiles.merge_with_defaults(defaults)


class Gate(StrictModel):
    """A tile classifier that filters the tiles of a study."""

    kind: Literal["tissue", "tumour"]
    train: OneOrMany[str] = ()
    """The cohorts with examples. A tissue gate without any is the built-in one."""
    keep: OneOrMany[str] = ()
    threshold: float | None = Field(default=None, gt=0, lt=1)
    size_px: int = Field(default=360, ge=16, le=1024)
    mpp: Mpp = 0.5
    folds: int = Field(default=5, ge=2, le=20)
    options: dict[str, Any] = Field(default_factory=dict)

    @field_validator("kind", mode="before")
    @classmethod
    def _normalize_spelling(cls, kind: Any) -> Any:
        return "tumour" if kind == "tumor" else kind
