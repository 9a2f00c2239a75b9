"""Kaplan-Meier curves, log-rank tests and cut-points, by R's conventions."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from molpath_platform.errors import StudyError
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform.stats.roc import Z_95, BoolArray, FloatArray, IndexArray, TestResult

_MIN_CUT_FRACTION = 0.1


@dataclass(frozen=True)
class SurvivalCurve:
    """A Kaplan-Meier curve at each distinct time. The field names are also table columns."""

    time: FloatArray
    at_risk: FloatArray
    events: FloatArray
    censored: FloatArray
    survival: FloatArray
    ci_low: FloatArray
    ci_high: FloatArray

    def compute_median(self) -> tuple[float | None, ...]:
        """Compute the median survival time and its two limits, each None if it is not reached."""
        curves = (self.survival, self.ci_low, self.ci_high)
        return tuple(self._find_median_time(values) for values in curves)

    def _find_median_time(self, values: FloatArray) -> float | None:
        reached_indices = np.flatnonzero(values < 0.5 + 1e-9)
        if not len(reached_indices):
            return None
        # If the curve equals 0.5 over an interval, the median is the midpoint of that interval.
        below_indices = np.flatnonzero(values < 0.5 - 1e-9)
        end_index = below_indices[0] if len(below_indices) else -1
        return float(self.time[reached_indices[0]] + self.time[end_index]) / 2


def fit_kaplan_meier(time: FloatArray, event: BoolArray) -> SurvivalCurve:
    """Fit a Kaplan-Meier curve, with Greenwood intervals on the log scale (lifelines uses log-log).

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
    """
    from lifelines import KaplanMeierFitter

    model = KaplanMeierFitter().fit(time, event)
    table = model.event_table[model.event_table["removed"] > 0]
    at_risk, events, censored = table[["at_risk", "observed", "censored"]].to_numpy(float).T
    survival = model.survival_function_.loc[table.index].to_numpy()[:, 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        margin = Z_95 * np.sqrt(np.cumsum(events / (at_risk * (at_risk - events))))
        margin[survival == 0] = np.nan
        ci_low = survival * np.exp(-margin)
        ci_high = np.minimum(survival * np.exp(margin), 1)
    times = table.index.to_numpy(float)
    return SurvivalCurve(times, at_risk, events, censored, survival, ci_low, ci_high)


def run_log_rank_test(
    time: FloatArray, event: BoolArray, groups: np.ndarray, strata: IndexArray | None = None
) -> tuple[TestResult, int]:
    """Run the log-rank test, and return it with its degrees of freedom.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        groups: (patients,) group labels.
        strata: (patients,) the stratum indices. Patients are compared within a stratum only.

    Raises:
        StudyError: There are no events, or no two groups are at risk together at an event.
    """
    if not event.any():
        raise StudyError("There are no events.")
    risk_sets = RiskSets.from_outcomes(time, event, strata)
    # This is the score test of a Cox model, with the hypergeometric variance for tied events.
    risk_sets = replace(risk_sets, tie_fractions=np.zeros(event.sum()))
    at_risk_counts = risk_sets.stratum_ends - risk_sets.tie_starts
    tie_corrections = (risk_sets.stratum_ends - risk_sets.tie_ends) / (at_risk_counts - 1).clip(1)
    indicators = (groups[:, None] == np.unique(groups)).astype(float)
    beta = np.zeros(indicators.shape[1])
    score, _ = risk_sets.compute_score_and_information(indicators, beta)
    _, variance = risk_sets.compute_score_and_information(indicators, beta, tie_corrections)
    eigenvalues, eigenvectors = np.linalg.eigh(variance)
    is_informative = eigenvalues > 1e-9 * event.sum()
    df = int(is_informative.sum())
    if not df:
        scope = "" if len(beta) == 1 or strata is None else " in each stratum"
        raise StudyError(f"There is only one group to compare{scope}.")
    chi2 = float(((score @ eigenvectors)[is_informative] ** 2 / eigenvalues[is_informative]).sum())
    return TestResult(chi2, float(stats.chi2.sf(chi2, df))), df


def find_optimal_cutpoint(
    time: FloatArray, event: BoolArray, values: FloatArray, strata: IndexArray | None = None
) -> tuple[float, TestResult]:
    """Find the cut-point with the maximal log-rank statistic.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        values: (patients,) the marker. The high group is `values > cutpoint`.
        strata: (patients,) the stratum indices. Patients are compared within a stratum only.

    Returns:
        The cut-point, and the statistic with Lausen and Schumacher's corrected p-value.

    Raises:
        StudyError: No cut-point leaves 10% of the patients in each group, or there are no events.
    """
    n = len(time)
    if strata is None:
        strata = np.zeros(n, np.intp)
    value_order = np.argsort(values, kind="stable")
    # The sum and the permutation variance of the log-rank scores of the lowest 1, 2, ... values.
    sums = np.zeros(n)
    variances = np.zeros(n)
    for stratum in np.flatnonzero(np.bincount(strata) > 1):
        is_member = strata == stratum
        scores = _compute_log_rank_scores(time[is_member], event[is_member])
        centred_scores = np.zeros(n)
        centred_scores[is_member] = scores - scores.mean()
        sums += np.cumsum(centred_scores[value_order])
        counts = np.cumsum(is_member[value_order])
        variances += counts * (len(scores) - counts) / len(scores) * scores.var(ddof=1)
    low_counts = np.flatnonzero(np.diff(values[value_order])) + 1
    min_count = np.floor(n * _MIN_CUT_FRACTION)
    max_count = np.floor(n * (1 - _MIN_CUT_FRACTION))
    is_allowed = (low_counts >= min_count) & (low_counts <= max_count)
    cut_indices = low_counts[is_allowed & (variances[low_counts - 1] > 0)] - 1
    if not len(cut_indices):
        raise StudyError(
            f"No cut-point leaves {_MIN_CUT_FRACTION:.0%} of the patients in each group, with an "
            "event to compare."
        )
    statistics = np.abs(sums[cut_indices]) / np.sqrt(variances[cut_indices])
    z = float(statistics.max())
    cutpoint = float(values[value_order][cut_indices[np.argmax(statistics)]])
    return cutpoint, TestResult(z, compute_cutpoint_p_value(z))


def compute_cutpoint_p_value(z: float) -> float:
    """Compute Lausen and Schumacher's p-value of `z`, the maximal statistic over cut-points."""
    if not z > 1:
        return 1.0
    density = stats.norm.pdf(z)
    log_odds = np.log((1 - _MIN_CUT_FRACTION) / _MIN_CUT_FRACTION)
    return float(min(4 * density / z + density * (z - 1 / z) * 2 * log_odds, 1))


def _compute_log_rank_scores(time: FloatArray, event: BoolArray) -> FloatArray:
    """Return (patients,) the log-rank scores, with maxstat's rule for tied times."""
    time_order = np.argsort(time, kind="stable")
    time_ranks = time[time_order].searchsorted(time, "right")
    cumulative_hazard = np.cumsum((event / (len(time) - time_ranks + 1))[time_order])
    return event - cumulative_hazard[time_ranks - 1]
