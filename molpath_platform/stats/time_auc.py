"""The time-dependent AUC of a marker, and the gain from adding it to a Cox model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from molpath_platform.stats.bootstrap import Estimate
from molpath_platform.stats.cox_design import Covariates, build_cox_design
from molpath_platform.stats.mean_roc import compute_mean_roc_curve
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray, compute_weighted_auc

type _RiskFunction = Callable[[FloatArray], FloatArray]
"""Maps the number of times that a resample has each patient to each patient's risk."""

_RIDGE = 0.1


@dataclass(frozen=True)
class _HorizonSample:
    """The cases and controls at one horizon. Each array has one value for each of them."""

    indices: IndexArray
    is_case: BoolArray
    weights: FloatArray
    """The inverse probability of censoring weight of a case, and 1 for a control."""
    strata: IndexArray | None

    @classmethod
    def from_outcomes(
        cls, time: FloatArray, event: BoolArray, horizon: float, strata: IndexArray | None
    ) -> _HorizonSample:
        is_case = event & (time < horizon)
        # At equal times events come first, so they are not at risk of censoring at that time.
        unique_times, time_indices = np.unique(time, return_inverse=True)
        censored_counts = np.bincount(time_indices, ~event)
        at_risk_counts = len(time) - np.cumsum(np.bincount(time_indices)) + censored_counts
        censoring_survival = np.cumprod(1 - censored_counts / np.maximum(at_risk_counts, 1))
        uncensored_probability = np.r_[1, censoring_survival][unique_times.searchsorted(time)]
        weights = np.where(is_case, 1 / uncensored_probability, 1)
        indices = np.flatnonzero(is_case | (time > horizon))
        used_strata = None if strata is None else strata[indices]
        return cls(indices, is_case[indices], weights[indices], used_strata)

    def compute_aucs(self, risk: FloatArray, counts: np.ndarray) -> FloatArray:
        """Return the AUC of `risk` (patients,) under each row of `counts`; NaN if undefined."""
        weights = counts[:, self.indices] * self.weights
        scores = risk[self.indices]
        if self.strata is None or not len(scores):
            return compute_weighted_auc(self.is_case, scores, weights)
        # With an offset, a pair from two strata is concordant if the case's stratum is the later.
        scores = scores + self.strata * (np.ptp(scores) + 1)
        cases = np.array([np.bincount(self.strata, row * self.is_case) for row in weights])
        controls = np.array([np.bincount(self.strata, row * ~self.is_case) for row in weights])
        pair_count = cases.sum(axis=1) * controls.sum(axis=1)
        concordant_count = compute_weighted_auc(self.is_case, scores, weights) * pair_count
        concordant_count -= (cases * (controls.cumsum(axis=1) - controls)).sum(axis=1)
        within_count = (cases * controls).sum(axis=1)
        return concordant_count / np.where(within_count > 0, within_count, np.nan)


def compute_time_auc(
    time: FloatArray,
    event: BoolArray,
    risk: FloatArray,
    horizon: float,
    strata: IndexArray | None = None,
) -> float | None:
    """Compute the cumulative/dynamic AUC, with inverse probability of censoring weights.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        risk: (patients,) predicted risk, higher for an earlier event.
        horizon: The evaluation time, in the unit of `time`.
        strata: (patients,) the stratum indices. Patients are compared within a stratum only.

    Returns:
        The AUC, or None if no event precedes `horizon` or no follow-up exceeds it.
    """
    sample = _HorizonSample.from_outcomes(time, event, horizon, strata)
    (area,) = sample.compute_aucs(risk, np.ones((1, len(time))))
    return float(area) if np.isfinite(area) else None


def compute_time_roc_curve(
    time: FloatArray, event: BoolArray, risk: FloatArray, horizon: float, strata: IndexArray | None
) -> FloatArray | None:
    """Return the `compute_mean_roc_curve` whose area is `compute_time_auc` of these arguments."""
    sample = _HorizonSample.from_outcomes(time, event, horizon, strata)
    used_strata = np.zeros_like(sample.indices) if sample.strata is None else sample.strata
    return compute_mean_roc_curve(sample.is_case, risk[sample.indices], used_strata, sample.weights)


def compute_fitted_risk(
    time: FloatArray, event: BoolArray, columns: Covariates, strata: IndexArray | None
) -> FloatArray:
    """Return each patient's risk in the Cox model of `columns` that `estimate_auc_gain` fits."""
    matrix = build_cox_design(event, columns, {}, strata).matrix
    return _fit_risk(RiskSets.from_outcomes(time, event, strata), matrix)(np.ones(len(time)))


def estimate_time_auc(
    time: FloatArray,
    event: BoolArray,
    risk: FloatArray,
    horizons: Sequence[float],
    strata: IndexArray | None = None,
    *,
    resamples: int = 1000,
    seed: int = 0,
) -> list[Estimate | None]:
    """Estimate the time-dependent AUC of fixed scores, with a bootstrap interval.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        risk: (patients,) predicted risk, higher for an earlier event.
        horizons: The evaluation times, in the unit of `time`.
        strata: (patients,) the stratum indices. Patients are compared within a stratum only.
        resamples: The number of bootstrap resamples of patients.
        seed: The random seed.

    Returns:
        An estimate for each horizon, or None where the AUC is undefined.
    """
    samples = [_HorizonSample.from_outcomes(time, event, horizon, strata) for horizon in horizons]
    aucs = _resample_aucs(samples, len(time), lambda _: risk, resamples, seed)
    return [_summarise_aucs(horizon_aucs, 0, is_fitted=False) for horizon_aucs in aucs]


def estimate_auc_gain(
    time: FloatArray,
    event: BoolArray,
    clinical: Covariates,
    marker: Covariates,
    horizons: Sequence[float],
    strata: IndexArray | None = None,
    *,
    resamples: int = 1000,
    seed: int = 0,
) -> list[dict[str, Estimate | None]]:
    """Estimate the time-dependent AUC of a Cox model without and with a marker.

    Both models are refitted to each bootstrap resample of the patients. A model's optimism is its
    mean AUC on the resamples less that on the original patients. It is subtracted, so that
    overfitting adds no gain.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        clinical: The covariates of both models.
        marker: The covariates of the combined model only.
        horizons: The evaluation times, in the unit of `time`.
        strata: (patients,) the stratum indices. Patients are compared within a stratum only.
        resamples: The number of bootstrap resamples of patients.
        seed: The random seed.

    Returns:
        For each horizon, the estimates `clinical`, `combined` and `gain`, or None where undefined.

    Raises:
        StudyError: A covariate has too many levels.
    """
    samples = [_HorizonSample.from_outcomes(time, event, horizon, strata) for horizon in horizons]
    risk_sets = RiskSets.from_outcomes(time, event, strata)
    model_aucs = []
    for columns in (clinical, {**clinical, **marker}):
        predict_risk = _fit_risk(risk_sets, build_cox_design(event, columns, {}, strata).matrix)
        # The same seed gives both models the same resamples.
        model_aucs.append(_resample_aucs(samples, len(time), predict_risk, resamples, seed))
    return [
        {
            "clinical": _summarise_aucs(clinical_aucs, 0, is_fitted=True),
            "combined": _summarise_aucs(combined_aucs, 0, is_fitted=True),
            "gain": _summarise_aucs(combined_aucs - clinical_aucs, -1, is_fitted=True),
        }
        for clinical_aucs, combined_aucs in zip(*model_aucs, strict=True)
    ]


def _fit_risk(risk_sets: RiskSets, x: FloatArray) -> _RiskFunction:
    """Fit a Cox model, and return its refit to a resample by one Newton step."""
    x = x / x.std(axis=0)
    beta, _ = risk_sets.fit_coefficients(x, _RIDGE)
    _, information = risk_sets.compute_score_and_information(x, beta)
    information += _RIDGE * np.eye(len(beta))
    influence = np.linalg.solve(information, risk_sets.compute_score_residuals(x, beta).T)
    return lambda counts: x @ (beta + influence @ (counts - 1))


def _resample_aucs(
    samples: Sequence[_HorizonSample],
    patient_count: int,
    predict_risk: _RiskFunction,
    resamples: int,
    seed: int,
) -> FloatArray:
    """Return (horizons, 1 + resamples, 2) AUCs, on the resample and on the original patients.

    The first resample is the original patients.
    """
    rng = np.random.default_rng(seed)
    aucs = np.empty((len(samples), 1 + resamples, 2))
    counts = np.ones((2, patient_count))
    for index in range(1 + resamples):
        risk = predict_risk(counts[0])
        aucs[:, index] = [sample.compute_aucs(risk, counts) for sample in samples]
        drawn_indices = rng.integers(patient_count, size=patient_count)
        counts[0] = np.bincount(drawn_indices, minlength=patient_count)
    return aucs


def _summarise_aucs(aucs: FloatArray, min_value: float, *, is_fitted: bool) -> Estimate | None:
    """Return the estimate, with the percentiles of the resamples centred on it."""
    value = aucs[0, 0]
    if not np.isfinite(value):
        return None
    resampled, original = aucs[1:][np.isfinite(aucs[1:, 0])].T
    if is_fitted:
        value -= (resampled - original).mean()
    limits = value + np.quantile(resampled - resampled.mean(), [0.025, 0.975], method="weibull")
    return Estimate(*np.clip([value, *limits], min_value, 1).tolist())
