"""The terms and the design matrix of a Cox model with numeric and categorical covariates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from molpath_platform.errors import StudyError
from molpath_platform.stats.levels import select_cox_reference, sort_levels
from molpath_platform.stats.out_of_fold import estimate_effect
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray

type Covariates = Mapping[str, np.ndarray]
"""Columns without missing values. A float column is numeric; any other is categorical."""

NO_EVENTS_REASON = "No events at this level, so its hazard ratio cannot be estimated."
MAX_LEVELS = 50
_COLLINEAR_REASON = "Constant, or determined by the other terms or the strata."


@dataclass(frozen=True)
class CoxTerm:
    """A numeric covariate, or one level of a categorical covariate against its reference."""

    covariate: str
    level: str | None = None
    reference: str | None = None
    coefficient: float | None = None
    se: float | None = None
    reason: str | None = None
    """Set if the coefficient cannot be estimated."""

    @property
    def name(self) -> str:
        """Return `covariate`, or `covariate=level` for a categorical term."""
        return self.covariate if self.level is None else f"{self.covariate}={self.level}"

    def compute_summary(self, noise_weight: float = 0.0) -> dict[str, float | None]:
        """Compute the hazard ratio, its 95% interval and the Wald p-value, if the term has any.

        Args:
            noise_weight: The fraction of the correction for out-of-fold scores to apply.
        """
        if self.coefficient is None or self.se is None:
            return {}
        effect = estimate_effect(self.coefficient, self.se, noise_weight)
        with np.errstate(over="ignore"):
            ratios = np.exp(np.array([effect.value, effect.low, effect.high])).tolist()
        return {"hazard_ratio": ratios[0], "ci_low": ratios[1], "ci_high": ratios[2], "p": effect.p}


class CoxDesign(NamedTuple):
    """The inputs of a Cox model after dummy coding."""

    matrix: FloatArray
    """(patients, estimable terms), centred within each stratum."""
    terms: list[CoxTerm]
    """Every term. Those without a `reason` are the columns of `matrix`."""
    is_included: BoolArray
    """(patients,) false for a patient at a level, or in a stratum, without events."""


def build_cox_design(
    event: BoolArray,
    covariates: Covariates,
    references: Mapping[str, str],
    strata: IndexArray | None = None,
) -> CoxDesign:
    """Dummy-code covariates, and mark the terms that cannot be estimated.

    Args:
        event: (patients,) true for an event, false for censoring.
        covariates: (patients,) columns by name.
        references: The reference level by covariate. The default is `select_cox_reference`.
        strata: (patients,) the stratum indices, or None for one stratum.

    Raises:
        StudyError: A covariate has too many levels, or there are no events at its reference level.
    """
    candidates: list[tuple[CoxTerm, np.ndarray]] = []
    is_included = np.ones(len(event), bool)
    if not event.any():
        raise StudyError("There are no events.")
    for name, values in covariates.items():
        if values.dtype.kind == "f":
            candidates.append((CoxTerm(name), values))
            continue
        candidates += _encode_levels(name, values, event, references.get(name))
        # A level without events has a coefficient of minus infinity, so it is in no risk set.
        is_included &= np.isin(values, sorted(set(values[event])))
    if strata is None:
        strata = np.zeros(len(event), np.intp)
    # A stratum without events does not contribute to the likelihood.
    is_included &= np.isin(strata, strata[event])
    matrix = np.empty((len(event), 0))
    terms = []
    for term, column in candidates:
        if term.reason is None:
            centred = _centre_within_strata(column.astype(float), strata, is_included)
            extended_matrix = np.column_stack([matrix, centred])
            if _is_last_column_independent(extended_matrix[is_included]):
                matrix = extended_matrix
            else:
                term = replace(term, reason=_COLLINEAR_REASON)
        terms.append(term)
    return CoxDesign(matrix, terms, is_included)


def _encode_levels(
    name: str, values: np.ndarray, event: BoolArray, reference: str | None
) -> list[tuple[CoxTerm, np.ndarray]]:
    """Return a term and an indicator column for each level other than the reference."""
    levels = sort_levels(values)
    event_levels = set(values[event])
    if len(levels) > MAX_LEVELS:
        raise StudyError(f"{name} has {len(levels)} levels. Merge them with `recode`.")
    reference = reference or select_cox_reference(values, event)
    if reference not in event_levels:
        raise StudyError(f"Too few events: none at {name}={reference}, the reference level.")
    if len(levels) == 1:
        return [(CoxTerm(name), np.zeros(len(event)))]
    candidates = []
    for level in levels:
        if level != reference:
            reason = None if level in event_levels else NO_EVENTS_REASON
            candidates.append((CoxTerm(name, level, reference, reason=reason), values == level))
    return candidates


def _centre_within_strata(
    column: FloatArray, strata: IndexArray, is_included: BoolArray
) -> FloatArray:
    """Subtract the mean of each stratum's included patients. Rounding errors become exactly 0."""
    counts = np.maximum(np.bincount(strata, is_included), 1)
    centred = column - (np.bincount(strata, column * is_included) / counts)[strata]
    return np.where(np.abs(centred) > 1e-12 * np.abs(column).max(), centred, 0)


def _is_last_column_independent(matrix: FloatArray) -> bool:
    """Check that the last of the centred columns is not a linear function of the others."""
    rank = np.linalg.matrix_rank(matrix / (np.abs(matrix).max(axis=0) + 1e-300), rtol=1e-9)
    return bool(rank == matrix.shape[1])
