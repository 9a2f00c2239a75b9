"""The typed result of `Model.predict`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

if TYPE_CHECKING:
    from molpath_platform.studies.cohort_shift import CohortShift

_SCHEMA: dict[str, Any] = {
    "slide": pl.String,
    "slide_id": pl.String,
    "target": pl.String,
    "variant": pl.String,
    "model_version": pl.String,
    "split": pl.String,
    "predicted": pl.String,
    "confidence": pl.Float64,
    "prediction_set": pl.List(pl.String),
    "risk": pl.Float64,
    "value": pl.Float64,
    "unfamiliar": pl.Boolean,
    "cohort_shifted": pl.Boolean,
    "is_part": pl.Boolean,
    "n_tiles": pl.Int64,
    "mpp": pl.Float64,
    "scored_as": pl.String,
    "standard_error": pl.Float64,
    "share_read": pl.Float64,
    "heat_map": pl.String,
    "reason": pl.String,
    "simulated": pl.Boolean,
}
_OPTIONAL_KEYS = ("standard_error", "share_read", "heat_map", "reason")


@dataclass(frozen=True, kw_only=True)
class SlidePrediction:
    """Hold the prediction for one slide, target and variant, or the `reason` that there is none.

    The fields from `target` to `unfamiliar` are those of the table `patient_predictions`.
    """

    slide: Path
    slide_id: str
    target: str | None = None
    variant: str | None = None
    model_version: str | None = None
    split: str | None = None
    predicted: str | None = None
    confidence: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    """The probability of each class."""
    prediction_set: list[str] | None = None
    risk: float | None = None
    value: float | None = None
    unfamiliar: bool | None = None
    cohort_shifted: bool | None = None
    """Whether the scored slides, together, differ from the training data. None if unknown."""
    is_part: bool = False
    """Whether the variant is an ensemble member of the main model."""
    n_tiles: int | None = None
    mpp: float | None = None
    scored_as: str | None = None
    """The id of the slide that was read. For a duplicate, it is that of the first copy."""
    standard_error: float | None = None
    """The sampling error of the scores, relative to reading every tile."""
    share_read: float | None = None
    """The fraction of the tiles that was read."""
    details: dict[str, Any] = field(default_factory=dict)
    """The fields that the method adds."""
    heat_map: Path | None = None
    reason: str | None = None
    simulated: bool = False
    """Whether the model was trained on simulated data."""

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `molpath predict --json` prints."""
        names = ["slide", "slide_id", "reason", "simulated"] if self.reason else list(vars(self))
        row: dict[str, Any] = {}
        for name in names:
            value = getattr(self, name)
            if name == "details":
                row |= {key: detail for key, detail in value.items() if key not in names}
            elif value is not None or name not in _OPTIONAL_KEYS:
                row[name] = str(value) if isinstance(value, Path) else value
        return row


@dataclass(frozen=True)
class PredictionResult:
    """Hold the predictions for some slides. It can be iterated and indexed like `rows`."""

    rows: list[SlidePrediction]
    warnings: list[str]
    """Warnings, such as that the model is not current, or that the slides are shifted."""
    shift: CohortShift | None = None
    """The test of all of the slides, as one cohort, against the training patients."""

    def __iter__(self) -> Iterator[SlidePrediction]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> SlidePrediction:
        return self.rows[index]

    def to_polars(self) -> pl.DataFrame:
        """Return the rows as a frame, with a column `score_CLASS` per class and one per detail."""
        rows = [row.to_dict() for row in self.rows]
        for row in rows:
            row |= {f"score_{name}": score for name, score in row.pop("scores", {}).items()}
        names = dict.fromkeys([*_SCHEMA, *(name for row in rows for name in row)])
        return pl.DataFrame(
            [
                pl.Series(name, [row.get(name) for row in rows], _SCHEMA.get(name), strict=False)
                for name in names
            ]
        )
