"""The patients of one survival analysis or Cox model."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from molpath_platform.analyses.out_of_fold import TrainingLabels, compute_inflation
from molpath_platform.stats.folds import factorize_values
from molpath_platform.stats.partial_likelihood import compute_martingale_residuals
from molpath_platform.stats.roc import IndexArray

SITE = "site"


@dataclass(frozen=True)
class SurvivalData:
    """The outcomes and the covariates (patients,) of one analysis."""

    time: np.ndarray
    event: np.ndarray
    covariates: dict[str, pl.Series]
    """The `by` column first, without nulls; then the `adjust` columns, which may have nulls."""
    strata: dict[str, pl.Series] = field(default_factory=dict)
    sites: pl.Series | None = None
    """The sites, for the results that are stratified by them. Nulls form one site."""
    training_labels: dict[str, TrainingLabels] = field(default_factory=dict)
    """The labels behind each covariate that is an out-of-fold prediction."""

    @property
    def by_name(self) -> str:
        """Return the name of the `by` covariate."""
        return next(iter(self.covariates))

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Return the covariates as arrays."""
        return {name: values.to_numpy() for name, values in self.covariates.items()}

    @property
    def stratum_indices(self) -> IndexArray | None:
        """Return an index for each combination of the `strata` columns, or None without any."""
        if not self.strata:
            return None
        return factorize_values(list(zip(*self.strata.values(), strict=True)))

    def select_patients(self, is_selected: np.ndarray) -> SurvivalData:
        """Return the patients for whom `is_selected` (patients,) is true."""
        return SurvivalData(
            self.time[is_selected],
            self.event[is_selected],
            {name: values.filter(is_selected) for name, values in self.covariates.items()},
            {name: values.filter(is_selected) for name, values in self.strata.items()},
            None if self.sites is None else self.sites.filter(is_selected),
            {name: labels.select(is_selected) for name, labels in self.training_labels.items()},
        )

    def select_covariates(self, names: Collection[str]) -> SurvivalData:
        """Return the same patients with only the covariates in `names`."""
        covariates = {name: values for name, values in self.covariates.items() if name in names}
        return replace(self, covariates=covariates)

    def select_complete_cases(self) -> SurvivalData:
        """Return the patients who have a value of every covariate."""
        has_values = [values.is_not_null().to_numpy() for values in self.covariates.values()]
        return self.select_patients(np.all(has_values, axis=0))

    def stratify_by(self, names: Collection[str]) -> SurvivalData:
        """Return the same patients with the covariates in `names` moved to `strata`."""
        moved = {name: values for name, values in self.covariates.items() if name in names}
        kept = self.select_covariates(self.covariates.keys() - moved.keys())
        return replace(kept, strata=self.strata | moved)

    def stratify_by_site(self) -> SurvivalData | None:
        """Return the same patients stratified by site too.

        The result is None if there is only one site, or site is a covariate or stratum already.
        """
        if self.sites is None or self.sites.drop_nulls().n_unique() < 2:
            return None
        if SITE in map(str.casefold, (*self.covariates, *self.strata)):
            return None
        return replace(self, strata=self.strata | {SITE: self.sites})

    def compute_overlap(self, name: str) -> float:
        """Compute the overlap of the outcome with the labels behind the covariate `name`, or 0."""
        if name not in self.training_labels:
            return 0.0
        residuals = compute_martingale_residuals(self.time, self.event)
        return float(self.training_labels[name].compute_overlaps(residuals[:, None])[0])

    def compute_inflation(self, name: str, effect_z: float = 0) -> float:
        """Compute the variance inflation of the covariate `name`, at the effect `effect_z`."""
        return float(compute_inflation(self.compute_overlap(name), effect_z))
