"""Stepwise selection of a Cox model's covariates."""

from collections.abc import Mapping

import numpy as np

from molpath_platform.stats.cox_design import NO_EVENTS_REASON, Covariates, build_cox_design
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray


def select_stepwise(
    time: FloatArray,
    event: BoolArray,
    covariates: Covariates,
    references: Mapping[str, str],
    strata: IndexArray | None = None,
) -> list[str]:
    """Select covariates by AIC, in both directions from the full model.

    All the levels of a categorical covariate are added or removed together.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        covariates: (patients,) candidate columns by name.
        references: The reference level by covariate.
        strata: (patients,) the stratum indices, or None for one stratum.

    Returns:
        The selected names, in the order of `covariates`.
    """
    stratum_indices = np.zeros(len(time), np.intp) if strata is None else strata

    def compute_aic(names: frozenset[str]) -> float:
        columns = {name: values for name, values in covariates.items() if name in names}
        matrix, terms, rows = build_cox_design(event, columns, references, stratum_indices)
        risk_sets = RiskSets.from_outcomes(time[rows], event[rows], stratum_indices[rows])
        x = matrix[rows]
        parameter_count = x.shape[1] + sum(term.reason == NO_EVENTS_REASON for term in terms)
        _, log_likelihood = risk_sets.fit_coefficients(x / x.std(axis=0))
        return 2 * parameter_count - 2 * log_likelihood

    selected = frozenset(covariates)
    while True:
        neighbours = [selected ^ {name} for name in covariates]
        best = min([selected, *neighbours], key=compute_aic)
        if best == selected:
            return [name for name in covariates if name in selected]
        selected = best
