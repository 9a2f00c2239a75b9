"""The `survival` and `associations` sections of `molpath.yaml`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from molpath_platform.config.fields import OneOrMany, StrictModel
from molpath_platform.config.outcomes import Outcome


class Grouping(StrictModel):
    """A partition of a cohort's patients by a column or by a study's predictions."""

    cohort: str
    by: str
    target: str | None = None
    """The target whose prediction is used, if the study in `by` has multiple targets."""
    where: str | None = None
    within: OneOrMany[str] = ()
    reference: dict[str, str] = Field(default_factory=dict)

    @property
    def covariates(self) -> tuple[str, ...]:
        """Return the name of every column or study that the analysis refers to."""
        return (self.by, *self.within)


class Association(Grouping):
    """Tests of molecular and clinical differences between patient groups."""

    columns: OneOrMany[str] = ()
    outcomes: OneOrMany[str] = ()
    test: Literal["edger", "edger_exact", "wilcoxon"] = "edger"
    fold_change: float = Field(default=1.5, ge=1)
    fdr: float = Field(default=0.05, gt=0, lt=1)

    @property
    def covariates(self) -> tuple[str, ...]:
        return (*super().covariates, *self.columns, *self.outcomes)


class Analysis(Outcome, Grouping):
    """A survival analysis of patient groups."""

    adjust: OneOrMany[str] = ()
    strata: OneOrMany[str] = ()
    cut: Literal["median", "optimal"] = "median"
    stepwise: bool = False
    horizons_years: OneOrMany[Annotated[float, Field(gt=0)]] = ()

    @property
    def covariates(self) -> tuple[str, ...]:
        return (*super().covariates, *self.adjust, *self.strata)

    @model_validator(mode="after")
    def _validate_strata(self) -> Self:
        term_keys = {name.casefold() for name in (self.by, *self.adjust)}
        for name in self.strata:
            if name.casefold() in term_keys:
                raise ValueError(f"{name} is in `strata`, so it cannot be in `by` or `adjust` too.")
        return self
