"""The time-dependent AUCs of one survival analysis, as rows of `time_auc`."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from molpath_platform.analyses.cox_models import CoxModel
from molpath_platform.analyses.survival_data import SurvivalData
from molpath_platform.errors import StudyError
from molpath_platform.stats.bootstrap import Estimate
from molpath_platform.stats.cox import MIN_EVENTS
from molpath_platform.stats.time_auc import (
    compute_fitted_risk,
    compute_time_roc_curve,
    estimate_auc_gain,
    estimate_time_auc,
)
from molpath_platform.warehouse.schema import Row

_NO_AUC_REASON = "Too few events before the horizon, or too few patients followed past it."
# A small gain is quadratic in the marker's effect, so its resamples already overstate its spread.
# In simulations, the whole out-of-fold correction gave 99% coverage, and none of it gave 93%.
_GAIN_EXCESS_FRACTION = 0.25


def compute_time_auc_rows(
    data: SurvivalData,
    full_model: CoxModel,
    horizons: Mapping[float, float],
    *,
    resamples: int = 1000,
    seed: int = 0,
) -> list[Row]:
    """Return the rows of `time_auc`: the AUC of `by` alone, and its gain over `adjust`.

    Args:
        data: The patients' outcomes, covariates and strata.
        full_model: The result of `fit_model` for `data`.
        horizons: Each horizon in the unit of `data.time`, by its value in years.
        resamples: The number of bootstrap resamples of patients.
        seed: The random seed.
    """
    if not horizons:
        return []
    rows: list[Row] = []
    if data.covariates[data.by_name].dtype.is_numeric():
        rows += _compute_marker_rows(data, horizons, resamples, seed)
    if len(data.covariates) > 1:
        rows += compute_model_rows(full_model, horizons, resamples, seed)
    elif not rows:
        # Categories have no order, so their AUC is that of a Cox model of them.
        model_rows = compute_model_rows(full_model, horizons, resamples, seed)
        rows += (row | {"model": "by"} for row in model_rows if row["model"] == "combined")
    return sorted(rows, key=lambda row: row["horizon_years"])


def compute_time_roc_rows(
    data: SurvivalData,
    full_model: CoxModel,
    horizons: Mapping[float, float],
    auc_rows: Iterable[Row],
) -> Iterator[Row]:
    """Yield a row of `time_roc_curves` for each of `auc_rows` that is a model's AUC.

    The other arguments are those of `compute_time_auc_rows`, which returned `auc_rows`.
    """
    for row in auc_rows:
        if row.get("auc") is None or row["model"] == "gain":
            continue
        by_column = data.covariates[data.by_name]
        if row["model"] == "by" and by_column.dtype.is_numeric():
            model_data = data
            risk = by_column.to_numpy()
        else:
            model_data = full_model.data
            columns = model_data.columns
            if row["model"] == "clinical":
                del columns[data.by_name]
            risk = compute_fitted_risk(
                model_data.time, model_data.event, columns, model_data.stratum_indices
            )
        horizon = horizons[row["horizon_years"]]
        curve = compute_time_roc_curve(
            model_data.time, model_data.event, risk, horizon, model_data.stratum_indices
        )
        if curve is not None:
            key_columns = {"horizon_years": row["horizon_years"], "model": row["model"]}
            yield key_columns | {"sensitivities": curve.tolist()}


def compute_model_rows(
    model: CoxModel, horizons: Mapping[float, float], resamples: int, seed: int
) -> Iterator[Row]:
    """Yield each horizon's `clinical`, `combined` and `gain`. See `compute_time_auc_rows`."""
    data = model.data
    clinical = data.columns
    marker = {data.by_name: clinical.pop(data.by_name)}
    reason = _NO_AUC_REASON
    horizon_estimates: list[dict[str, Estimate | None]] = [{} for _ in horizons]
    if data.event.sum() >= 2 * MIN_EVENTS:
        try:
            horizon_estimates = estimate_auc_gain(
                data.time,
                data.event,
                clinical,
                marker,
                list(horizons.values()),
                data.stratum_indices,
                resamples=resamples,
                seed=seed,
            )
        except StudyError as error:
            reason = str(error)
    clinical_inflation = _compute_max_inflation(model, clinical)
    gain_inflation = _compute_max_inflation(model, data.covariates)
    for years, estimates in zip(horizons, horizon_estimates, strict=True):
        # The marker's excess variance reaches the combined AUC only through the gain.
        gain_fraction = _compute_variance_fraction(estimates.get("gain"), estimates.get("combined"))
        inflations = {
            "clinical": clinical_inflation,
            "combined": clinical_inflation + gain_fraction * (gain_inflation - clinical_inflation),
            "gain": 1 + _GAIN_EXCESS_FRACTION * (gain_inflation - 1),
        }
        for name, inflation in inflations.items():
            row = {"horizon_years": years, "model": name} | _count_at_horizon(data, horizons[years])
            estimate = estimates.get(name)
            if estimate is None:
                yield row | {"reason": reason}
            elif name == "gain":
                p = model.compute_likelihood_ratio_p(data.by_name)
                yield row | _widen_interval(estimate, inflation, -1) | {"p": p}
            else:
                yield row | _widen_interval(estimate, inflation, 0)


def _compute_variance_fraction(part: Estimate | None, whole: Estimate | None) -> float:
    """Return the squared ratio of the widths of two intervals, and at most 1."""
    if part is None or whole is None:
        return 1.0
    part_width, whole_width = np.diff(np.array([[part.low, part.high], [whole.low, whole.high]]))[
        :, 0
    ]
    return float(part_width / whole_width) ** 2 if part_width < whole_width else 1.0


def _compute_marker_rows(
    data: SurvivalData, horizons: Mapping[float, float], resamples: int, seed: int
) -> Iterator[Row]:
    """Yield each horizon's AUC of the values of a numeric `by`."""
    estimates = estimate_time_auc(
        data.time,
        data.event,
        data.covariates[data.by_name].to_numpy(),
        list(horizons.values()),
        data.stratum_indices,
        resamples=resamples,
        seed=seed,
    )
    for years, estimate in zip(horizons, estimates, strict=True):
        row = {"horizon_years": years, "model": "by"} | _count_at_horizon(data, horizons[years])
        if estimate is None:
            yield row | {"reason": _NO_AUC_REASON}
        else:
            yield row | _widen_interval(estimate, data.compute_inflation(data.by_name), 0)


def _compute_max_inflation(model: CoxModel, names: Iterable[str]) -> float:
    """Return the largest variance inflation of the covariates `names`, at their fitted effects."""
    inflations = [1.0]
    for name in names:
        chi2, df = model.fit.likelihood_ratios.get(name, (0, 0)) if model.fit else (0, 0)
        inflations.append(model.data.compute_inflation(name, np.sqrt(max(chi2 - df, 0))))
    return max(inflations)


def _widen_interval(estimate: Estimate, inflation: float, min_value: float) -> Row:
    margins = np.sqrt(inflation) * (np.array([estimate.low, estimate.high]) - estimate.value)
    ci_low, ci_high = np.clip(estimate.value + margins, min_value, 1).tolist()
    return {"auc": estimate.value, "ci_low": ci_low, "ci_high": ci_high}


def _count_at_horizon(data: SurvivalData, horizon: float) -> Row:
    is_case = data.event & (data.time < horizon)
    return {"cases": int(is_case.sum()), "at_risk": int((data.time > horizon).sum())}
