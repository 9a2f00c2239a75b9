"""The `studies` section of `molpath.yaml`."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from molpath_platform.config.fields import OneOrMany, StrictModel
from molpath_platform.config.outcomes import Dates, Outcome
from molpath_platform.config.threshold import Threshold
from molpath_platform.config.tiles import Tiles

type TargetKind = Literal["classes", "number", "survival", "none"]

_BINS_EXAMPLE = "a column with its cut points, such as `{AGE: [50, 65]}`"


class Number(StrictModel):
    """A regression target."""

    numeric: str


class Subgroup(StrictModel):
    """A column whose levels, or whose numeric bins, are evaluated separately."""

    column: str
    cuts: OneOrMany[float] = ()
    """The ascending bin edges of a numeric column. A bin includes its lower edge."""


class TopMutated(StrictModel):
    """A screen, whose targets are the genes that are mutated in the most training patients."""

    top_mutated: int = Field(ge=1, le=500)
    exclude: OneOrMany[str] = ()


class Study(StrictModel):
    """A method, its target, and the cohorts that it is trained on and applied to."""

    method: str = "linear_probe"
    target: OneOrMany[str] | Outcome | Number | TopMutated = ()
    classes: OneOrMany[str] = ()
    train: OneOrMany[str] = ()
    apply: OneOrMany[str] = ()
    folds: int | str = Field(default=5, union_mode="left_to_right")
    """The fold count, or the name of the column that assigns each patient's fold."""
    repeats: int = Field(default=1, ge=1, le=100)
    """How many times the cross-validation is run, each time with other folds."""
    held_out: str | None = None
    split: Literal["patient", "site"] = "patient"
    slides: Literal["primary_ffpe", "primary", "all"] = "primary_ffpe"
    where: str | None = None
    baseline: OneOrMany[str] = ()
    covariates: OneOrMany[str] = ()
    """The clinical columns of the variants `clinical` and `combined`."""
    subgroups: tuple[Subgroup, ...] = ()
    coverage: float = Field(default=0.9, ge=0.5, lt=1)
    tiles: Tiles = Tiles()
    encoder: str | None = None
    encoder_preset: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    gates: OneOrMany[str] = ()
    init_from: str | None = None
    model: str | None = None
    calibrate_on: OneOrMany[str] = ()
    """The cohorts to whose labelled patients the final model's scores are recalibrated."""
    threshold: Threshold | None = None

    @property
    def cohorts(self) -> tuple[str, ...]:
        """Return the names in `train`, `apply` and `calibrate_on`, without duplicates."""
        return tuple(dict.fromkeys(self.train + self.apply + self.calibrate_on))

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        """Return the columns that hold the outcome. Those of a screen or of a list are omitted."""
        if isinstance(self.target, Outcome):
            time = self.target.time
            time_columns = time.end if isinstance(time, Dates) else time
            return (*time_columns, self.target.event or self.target.censored or "")
        if isinstance(self.target, Number):
            return (self.target.numeric,)
        return self.target if isinstance(self.target, tuple) and len(self.target) == 1 else ()

    @property
    def target_count(self) -> int:
        """Return the number of targets, which is 1 without a target. A screen may find fewer."""
        if isinstance(self.target, TopMutated):
            return self.target.top_mutated
        return max(len(self.target), 1) if isinstance(self.target, tuple) else 1

    @field_validator("target", mode="before")
    @classmethod
    def _parse_target(cls, target: Any) -> Any:
        if isinstance(target, dict) and target.keys() & TopMutated.model_fields.keys():
            return TopMutated.model_validate(target)
        if isinstance(target, dict):
            return (Number if "numeric" in target else Outcome).model_validate(target)
        return () if target == "none" else target

    @field_validator("subgroups", mode="before")
    @classmethod
    def _parse_subgroups(cls, entries: Any) -> tuple[Subgroup, ...]:
        subgroups: list[Subgroup] = []
        for entry in entries if isinstance(entries, list | tuple) else [entries]:
            if isinstance(entry, str):
                subgroups.append(Subgroup(column=entry))
            elif isinstance(entry, dict) and entry:
                subgroups += (_parse_bins(column, cuts) for column, cuts in entry.items())
            else:
                raise ValueError(f"use a column name or {_BINS_EXAMPLE}, not {entry!r}.")
        if len({subgroup.column.casefold() for subgroup in subgroups}) < len(subgroups):
            raise ValueError("lists a column twice. Remove the duplicate.")
        return tuple(subgroups)

    @field_validator("folds")
    @classmethod
    def _validate_fold_count(cls, folds: int | str) -> int | str:
        if isinstance(folds, int) and not 2 <= folds <= 100:
            raise ValueError("use 2 to 100 folds, or `held_out` for a fixed test set.")
        return folds

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if not self.train and not (self.model and self.cohorts):
            raise ValueError("needs `train`, the list of training cohorts.")
        if self.classes and (len(self.classes) < 2 or not isinstance(self.target, tuple)):
            raise ValueError("`classes` must list two or more values of a class target.")
        if self.threshold and isinstance(self.target, Outcome | Number):
            raise ValueError("`threshold` needs a target with classes.")
        if self.calibrate_on and isinstance(self.target, Outcome):
            raise ValueError("`calibrate_on` needs classes or a number, not a time to an event.")
        outcome_keys = {name.casefold() for name in self.outcome_columns}
        for name in self.covariates:
            if name.casefold() in outcome_keys:
                raise ValueError(f"{name} is in `target`, so it cannot be in `covariates` too.")
        if self.held_out and "folds" in self.model_fields_set:
            raise ValueError("set `folds` or `held_out`, not both.")
        if self.repeats > 1 and (self.held_out or isinstance(self.folds, str)):
            key = "held_out" if self.held_out else f"folds: {self.folds}"
            raise ValueError(
                f"`repeats` draws new folds for each repeat, but `{key}` fixes the split. Remove "
                "one of them."
            )
        return self


def _parse_bins(column: object, cuts: object) -> Subgroup:
    try:
        subgroup = Subgroup.model_validate({"column": str(column), "cuts": cuts})
    except ValidationError:
        subgroup = None
    if subgroup is None or not subgroup.cuts:
        raise ValueError(f"use {_BINS_EXAMPLE}, not `{{{column}: {cuts}}}`.")
    return subgroup.model_copy(update={"cuts": tuple(sorted(subgroup.cuts))})
