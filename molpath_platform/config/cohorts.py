"""The `cohorts` section of `molpath.yaml`."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from molpath_platform.config.fields import ConfigPath, Mpp, OneOrMany, StrictModel

DAYS_PER_UNIT = {"days": 1.0, "weeks": 7.0, "months": 30.4375, "years": 365.25}
MOLECULAR_KEYS = ("mutations", "expression", "counts")
"""The keys that take one file of all samples, or a directory with a file for each."""


class Pam50(StrictModel):
    """Settings for nearest-centroid subtyping from gene expression."""

    centroids: ConfigPath
    scaling_from: str | None = None


class Cohort(StrictModel):
    """The data sources of a cohort, and the settings for parsing them."""

    slides: ConfigPath | None = None
    features: ConfigPath | None = None
    feature_encoder: str | None = None
    """The encoder of the feature files, which overrides the name that they state."""
    feature_tile_um: float | None = Field(default=None, ge=1, le=100_000)
    """The side of the feature files' tiles, which overrides the side that they state."""
    clinical: OneOrMany[ConfigPath] = ()
    slide_table: ConfigPath | None = None
    sheets: OneOrMany[str] = ()
    """The sheets to read in those workbooks of `clinical` and `slide_table` that have any."""
    mutations: ConfigPath | None = None
    expression: ConfigPath | None = None
    counts: ConfigPath | None = None
    sample_sheet: OneOrMany[ConfigPath] = ()
    """GDC sample sheets, in addition to those in a directory of per-sample files."""
    annotations: ConfigPath | None = None
    labelled_tiles: ConfigPath | None = None
    nucleus_labels: ConfigPath | None = None
    pam50: Pam50 | None = None
    patient_column: str | None = None
    patient_pattern: str | None = None
    patient_prefix: str = ""
    site_column: str | None = None
    """The column of hospitals, which replaces the site code of a TCGA barcode."""
    mpp: Mpp | None = None
    time_unit: Literal["days", "weeks", "months", "years"] | None = None
    date_order: Literal["day_first", "month_first"] | None = None
    rename: dict[str, str] = Field(default_factory=dict)
    recode: dict[str, dict[str, str | None]] = Field(default_factory=dict)
    group_stages: OneOrMany[str] = ()
    """Columns whose substages, such as `Stage IIIA`, are reduced to the main stage."""
    where: str | None = None
    schedule: str = "0 2 * * *"

    @property
    def input_directory(self) -> Path | None:
        """Return the directory of slides or feature files, or None if there is neither."""
        return self.slides or self.features

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        if not self.features and (self.feature_encoder or self.feature_tile_um):
            raise ValueError("`feature_encoder` and `feature_tile_um` need `features`.")
        if self.labelled_tiles and (self.input_directory or not self.mpp):
            raise ValueError("`labelled_tiles` requires `mpp`, and a cohort without slides.")
        if self.pam50 and not self.expression:
            raise ValueError("`pam50` needs `expression`.")
        molecular_source = self.mutations or self.expression or self.counts
        if not (self.input_directory or self.clinical or self.labelled_tiles or molecular_source):
            raise ValueError("needs a source of data: `slides`, `features` or `clinical`.")
        return self

    @field_validator("patient_pattern")
    @classmethod
    def _validate_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"is not a regular expression ({error}).") from None
        return pattern
