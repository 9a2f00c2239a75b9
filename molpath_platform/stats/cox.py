"""Cox regression, with convergence checks and a test of proportional hazards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from molpath_platform.errors import StudyError, format_list
from molpath_platform.stats.cox_design import Covariates, CoxTerm, build_cox_design
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray, TestResult

MIN_EVENTS = 3
# Convergence limits, for the coefficient of a standardised column.
_MAX_STANDARD_ERROR = 25
_MAX_NEWTON_STEP = 0.01


class DivergenceError(StudyError):
    """A Cox model's likelihood has no finite maximum."""

    covariates: frozenset[str] = frozenset()
    """The covariates whose coefficients diverge."""


@dataclass(frozen=True)
class CoxFit:
    """A fitted Cox model."""

    terms: list[CoxTerm]
    log_likelihood: float
    aic: float
    concordance: float | None
    """Among pairs of patients of the same stratum. None if no pair is comparable."""
    proportionality: dict[str | None, tuple[TestResult, int]]
    """The test and its degrees of freedom, by covariate. The key None is the global test."""
    likelihood_ratios: dict[str, tuple[float, int]]
    """By covariate, the chi-square statistic of dropping it and its degrees of freedom."""


def fit_cox(
    time: FloatArray,
    event: BoolArray,
    covariates: Covariates,
    references: Mapping[str, str],
    strata: IndexArray | None = None,
) -> CoxFit:
    """Fit a Cox model, with Efron's method for ties.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        covariates: (patients,) columns by name.
        references: The reference level by covariate. The default is `select_cox_reference`.
        strata: (patients,) the stratum indices. Each stratum has its own baseline hazard.

    Raises:
        StudyError: There are too few events, or no term is estimable.
        DivergenceError: A hazard ratio is infinite.
    """
    if strata is None:
        strata = np.zeros(len(time), np.intp)
    design = build_cox_design(event, covariates, references, strata)
    x = design.matrix[design.is_included]
    time = time[design.is_included]
    event = event[design.is_included]
    strata = strata[design.is_included]
    if event.sum() < max(MIN_EVENTS, x.shape[1] + 1):
        raise StudyError(f"Too few events: {event.sum()} for {x.shape[1]} term(s).")
    if not x.shape[1]:
        raise StudyError(" ".join(f"{term.name}: {term.reason}" for term in design.terms))
    std = x.std(axis=0)
    x = x / std
    estimable_terms = [term for term in design.terms if term.reason is None]
    risk_sets = RiskSets.from_outcomes(time, event, strata)
    beta, log_likelihood = risk_sets.fit_coefficients(x)
    se = _compute_standard_errors(risk_sets, x, beta, estimable_terms)
    column_covariates = [term.covariate for term in estimable_terms]
    likelihood_ratios = {}
    for covariate in dict.fromkeys(column_covariates):
        is_kept = np.array(column_covariates) != covariate
        _, reduced_log_likelihood = risk_sets.fit_coefficients(x[:, is_kept])
        chi2 = max(2 * (log_likelihood - reduced_log_likelihood), 0)
        likelihood_ratios[covariate] = (chi2, int((~is_kept).sum()))
    transformed_time = _transform_time(time, event)[risk_sets.event_indices]
    return CoxFit(
        terms=_attach_estimates(design.terms, beta / std, se / std),
        log_likelihood=log_likelihood,
        aic=2 * len(estimable_terms) - 2 * log_likelihood,
        concordance=_compute_concordance(risk_sets, time, event, x @ beta, strata),
        proportionality=_run_proportionality_tests(
            risk_sets, x, beta, column_covariates, transformed_time
        ),
        likelihood_ratios=likelihood_ratios,
    )


def _compute_standard_errors(
    risk_sets: RiskSets, x: FloatArray, beta: FloatArray, terms: list[CoxTerm]
) -> FloatArray:
    """Return the standard errors, or raise DivergenceError unless `beta` is a finite maximum.

    A monotone likelihood flattens as a coefficient grows, so the optimiser stops without an error.
    The size of the next Newton step distinguishes that from a maximum.
    """
    step = se = np.full(len(beta), np.nan)
    with np.errstate(all="ignore"):
        score, information = risk_sets.compute_score_and_information(x, beta)
        if np.isfinite(information).all():
            eigenvalues, eigenvectors = np.linalg.eigh(information)
            covariance = eigenvectors / np.maximum(eigenvalues, 1e-12) @ eigenvectors.T
            step = covariance @ score
            se = np.sqrt(np.diag(covariance))
    has_converged = (np.abs(step) < _MAX_NEWTON_STEP) & (se < _MAX_STANDARD_ERROR)
    if diverged_terms := [terms[index] for index in np.flatnonzero(~has_converged)]:
        error = DivergenceError(
            f"The fit does not converge: {format_list(term.name for term in diverged_terms)} may "
            "order the events perfectly, so that the hazard ratio is infinite."
        )
        error.covariates = frozenset(term.covariate for term in diverged_terms)
        raise error
    return se


def _compute_concordance(
    risk_sets: RiskSets, time: FloatArray, event: BoolArray, risk: FloatArray, strata: IndexArray
) -> float | None:
    """Average Harrell's C over the strata, weighted by their numbers of comparable pairs."""
    from lifelines.utils import concordance_index

    longer_counts = risk_sets.stratum_ends - risk_sets.tie_ends
    pair_counts = np.bincount(strata[risk_sets.event_indices], longer_counts)
    if not pair_counts.any():
        return None
    concordant_count = 0.0
    for stratum in np.flatnonzero(pair_counts):
        rows = strata == stratum
        concordance = concordance_index(time[rows], -risk[rows], event[rows])
        concordant_count += pair_counts[stratum] * concordance
    return float(concordant_count / pair_counts.sum())


def _attach_estimates(
    terms: list[CoxTerm], coefficients: FloatArray, standard_errors: FloatArray
) -> list[CoxTerm]:
    """Return `terms` with the estimates assigned, in order, to those that have no `reason`."""
    estimates = zip(coefficients.tolist(), standard_errors.tolist(), strict=True)
    fitted_terms = []
    for term in terms:
        if term.reason is None:
            coefficient, se = next(estimates)
            term = replace(term, coefficient=coefficient, se=se)
        fitted_terms.append(term)
    return fitted_terms


def _transform_time(time: FloatArray, event: BoolArray) -> FloatArray:
    """Return (patients,) one less the Kaplan-Meier estimate just before each patient's time."""
    event_positions = np.flatnonzero(event[np.lexsort((~event, time))])
    survival = np.r_[1, np.cumprod(1 - 1 / (len(time) - event_positions))]
    return 1 - survival[np.sort(time[event]).searchsorted(time)]


def _run_proportionality_tests(
    risk_sets: RiskSets,
    x: FloatArray,
    beta: FloatArray,
    column_covariates: list[str],
    transformed_time: FloatArray,
) -> dict[str | None, tuple[TestResult, int]]:
    """Run the score test of `cox.zph` (R's survival 3), given `transformed_time` by event."""
    transformed_time = transformed_time - transformed_time.mean()
    score, cross_information = risk_sets.compute_score_and_information(x, beta, transformed_time)
    _, information = risk_sets.compute_score_and_information(x, beta)
    _, time_information = risk_sets.compute_score_and_information(x, beta, transformed_time**2)
    variance = (
        time_information - cross_information @ np.linalg.pinv(information) @ cross_information
    )
    tests = {}
    for covariate in (*dict.fromkeys(column_covariates), None):
        columns = [i for i, name in enumerate(column_covariates) if covariate in (name, None)]
        precision = np.linalg.pinv(variance[np.ix_(columns, columns)])
        chi2 = float(score[columns] @ precision @ score[columns])
        p = float(stats.chi2.sf(chi2, len(columns)))
        tests[covariate] = (TestResult(chi2, p), len(columns))
    return tests
