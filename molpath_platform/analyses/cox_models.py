"""The Cox models of one survival analysis, as rows of `cox_terms`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

from molpath_platform.analyses.survival_data import SurvivalData
from molpath_platform.cohorts.patients import convert_to_text
from molpath_platform.cohorts.values import get_class_key
from molpath_platform.errors import ConfigError, StudyError, format_suggestion
from molpath_platform.stats.cox import CoxFit, DivergenceError, fit_cox
from molpath_platform.stats.cox_design import MAX_LEVELS
from molpath_platform.stats.cox_selection import select_stepwise
from molpath_platform.stats.levels import select_cox_reference
from molpath_platform.warehouse.schema import Row

SITE_MODEL_NAMES = {"univariate": "site_stratified", "adjusted": "adjusted_site_stratified"}
"""The name of each model that is fitted again within sites, and the name of that second model."""

_MAX_SPARSE_LEVELS = 12
_MIN_EVENTS_PER_LEVEL = 10


@dataclass(frozen=True)
class References:
    """The reference levels of an analysis, by covariate. All its models share them."""

    configured: Mapping[str, str]
    defaults: Mapping[str, str]

    @classmethod
    def resolve(cls, data: SurvivalData, requested: Mapping[str, str]) -> References:
        """Choose the reference level of each categorical covariate.

        Args:
            data: All the patients of the analysis.
            requested: The analysis's `reference`.

        Raises:
            ConfigError: `requested` names an unknown column or level.
        """
        names_by_key = {name.casefold(): name for name in data.covariates}
        configured = {}
        for requested_name, level in requested.items():
            name = names_by_key.get(requested_name.casefold())
            if name is None:
                raise ConfigError(f"`reference`: {requested_name} is not in `by` or `adjust`.")
            texts = convert_to_text(data.covariates[name])
            levels = {get_class_key(text): text for text in texts if text}
            if get_class_key(level) in levels:
                configured[name] = levels[get_class_key(level)]
            elif levels:
                raise ConfigError(
                    f"`reference`: {name} has no level {level!r}. "
                    f"{format_suggestion(level, levels.values())}"
                )
        defaults = {}
        for name, values in data.covariates.items():
            if values.count() and not values.dtype.is_numeric():
                events = data.event[values.is_not_null().to_numpy()]
                defaults[name] = select_cox_reference(values.drop_nulls().to_numpy(), events)
        return cls(configured, defaults)

    def select_levels(self, data: SurvivalData) -> dict[str, str]:
        """Return the levels that apply to `data`: a default one only if it has events there."""
        levels = {}
        for name, values in data.columns.items():
            if name in self.configured and self.configured[name] in values:
                levels[name] = self.configured[name]
            elif name in self.defaults and self.defaults[name] in values[data.event]:
                levels[name] = self.defaults[name]
        return levels


@dataclass(frozen=True)
class CoxModel:
    """A fitted model, or the reason that the fit failed."""

    data: SurvivalData
    """The complete cases, with the covariates and strata that the model has."""
    fit: CoxFit | None
    reason: str | None = None
    sparse_names: tuple[str, ...] = ()
    """The covariates that became strata."""

    def compute_likelihood_ratio_p(self, name: str) -> float | None:
        """Test whether the covariate `name` improves the model. None if it has no estimate."""
        if self.fit is None or name not in self.fit.likelihood_ratios:
            return None
        chi2, df = self.fit.likelihood_ratios[name]
        return float(stats.chi2.sf(chi2 / self.data.compute_inflation(name), df))

    def build_rows(self, model_name: str) -> Iterator[Row]:
        """Yield a row for each term, or a row with a `reason` for a covariate without any."""
        model_columns = {
            "model": model_name,
            "n": len(self.data.time),
            "events": int(self.data.event.sum()),
            "strata": list(self.data.strata) or None,
        }
        if self.fit is None:
            for name in self.data.covariates:
                yield model_columns | {"term": name, "covariate": name, "reason": self.reason}
        else:
            yield from (model_columns | row for row in self._build_term_rows(self.fit))
        for name in self.sparse_names:
            reason = (
                f"{name} has too few events per level for hazard ratios, so the model is adjusted "
                "for it by stratification."
            )
            yield model_columns | {"term": name, "covariate": name, "reason": reason}

    def _build_term_rows(self, fit: CoxFit) -> Iterator[Row]:
        for term in fit.terms:
            row: Row = {
                "term": term.name,
                "covariate": term.covariate,
                "reference": term.reference,
                "reason": term.reason,
                "c_index": fit.concordance,
            }
            if term.se is not None:
                row |= term.compute_summary(self.data.compute_overlap(term.covariate))
                row["variance_inflation"] = self.data.compute_inflation(term.covariate)
                row["lr_p"] = self.compute_likelihood_ratio_p(term.covariate)
                row["ph_p"] = fit.proportionality[term.covariate][0].p
            yield row


def fit_model(data: SurvivalData, references: References) -> CoxModel:
    """Fit a model to the complete cases of `data`.

    A categorical covariate other than the first becomes a stratum if it has many levels with few
    events, or an infinite hazard ratio. The other terms are then still adjusted for it.

    Args:
        data: The patients, with the covariates of the model.
        references: The analysis's reference levels.
    """
    data = data.select_complete_cases()
    sparse_names = _find_sparse_covariates(data)
    while True:
        model_data = data.stratify_by(sparse_names)
        try:
            fit = fit_cox(
                data.time,
                data.event,
                model_data.columns,
                references.select_levels(model_data),
                model_data.stratum_indices,
            )
        except StudyError as error:
            diverged_names = error.covariates if isinstance(error, DivergenceError) else ()
            names = [name for name in _list_adjusting_factors(model_data) if name in diverged_names]
            if not names:
                return CoxModel(model_data, None, str(error), tuple(sparse_names))
            sparse_names += names
        else:
            return CoxModel(model_data, fit, None, tuple(sparse_names))


def compute_cox_rows(
    data: SurvivalData, full_model: CoxModel, references: References, *, stepwise: bool
) -> list[Row]:
    """Return the rows of `cox_terms`: univariate, adjusted, stepwise and site-stratified.

    Args:
        data: The patients of the analysis.
        full_model: The result of `fit_model` for `data`.
        references: The analysis's reference levels.
        stepwise: Whether to fit the stepwise model.
    """
    data_by_model = {"univariate": data.select_covariates([data.by_name])}
    if len(data.covariates) == 1:
        rows = list(full_model.build_rows("univariate"))
    else:
        data_by_model["adjusted"] = data
        rows = []
        for name in full_model.data.covariates:
            rows += fit_model(data.select_covariates([name]), references).build_rows("univariate")
        rows += full_model.build_rows("adjusted")
        if stepwise and full_model.fit:
            rows += _compute_stepwise_rows(full_model.data, references)
    for model_name, model_data in data_by_model.items():
        if site_data := model_data.stratify_by_site():
            site_rows = fit_model(site_data, references).build_rows(SITE_MODEL_NAMES[model_name])
            rows += (row for row in site_rows if row["covariate"] == data.by_name)
    return rows


def _compute_stepwise_rows(data: SurvivalData, references: References) -> Iterator[Row]:
    selected_names = select_stepwise(
        data.time, data.event, data.columns, references.select_levels(data), data.stratum_indices
    )
    if selected_names:
        model = fit_model(data.select_covariates(selected_names), references)
        yield from model.build_rows("stepwise")
    reason = "Dropped by stepwise selection."
    for name in data.covariates:
        if name not in selected_names:
            yield {"model": "stepwise", "term": name, "covariate": name, "reason": reason}


def _list_adjusting_factors(data: SurvivalData) -> list[str]:
    """Return the categorical covariates other than the first."""
    _, *names = data.covariates
    return [name for name in names if not data.covariates[name].dtype.is_numeric()]


def _find_sparse_covariates(data: SurvivalData) -> list[str]:
    max_level_count = np.clip(
        data.event.sum() // _MIN_EVENTS_PER_LEVEL, _MAX_SPARSE_LEVELS, MAX_LEVELS
    )
    names = _list_adjusting_factors(data)
    return [name for name in names if data.covariates[name].n_unique() > max_level_count]
