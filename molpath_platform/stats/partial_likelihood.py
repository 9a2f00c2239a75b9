"""Cox's partial likelihood on arrays, for the repeated fits of resampling and tuning."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from molpath_platform.stats.roc import BoolArray, FloatArray, IndexArray

_MAX_ITERATIONS = 50
_MAX_STEP_HALVINGS = 30
_LOSS_TOLERANCE = 1e-9


@dataclass(frozen=True)
class RiskSets:
    """The patients at risk at each event, with Efron's correction for tied events."""

    order: np.ndarray
    """(patients,) indices sorted by stratum and time. At equal times, events are first."""
    event_positions: np.ndarray
    """(events,) the position of each event in `order`."""
    tie_starts: np.ndarray
    """(events,) the position in `order` of the first event at the same time."""
    tie_ends: np.ndarray
    """(events,) the position in `order` after the last event at the same time."""
    tie_fractions: FloatArray
    """(events,) the fraction of the tied events that Efron's method removes from the risk set."""
    stratum_ends: np.ndarray
    """(events,) the position in `order` after the last patient of the event's stratum."""
    stratum_slices: list[slice]
    """The positions in `order` of each stratum."""

    @classmethod
    def from_outcomes(
        cls, time: FloatArray, event: BoolArray, strata: IndexArray | None = None
    ) -> RiskSets:
        """Build the risk sets.

        Args:
            time: (patients,) follow-up times.
            event: (patients,) true for an event, false for censoring.
            strata: (patients,) the stratum indices. A risk set has patients of one stratum only.
        """
        if strata is None:
            strata = np.zeros(len(time), np.intp)
        # One key orders the patients by stratum and then by time.
        keys = strata * len(time) + np.sort(time).searchsorted(time)
        order = np.lexsort((~event, keys))
        event_positions = np.flatnonzero(event[order])
        event_keys = keys[order][event_positions]
        tie_starts = keys[order].searchsorted(event_keys)
        tie_counts = np.searchsorted(event_keys, event_keys, "right")
        tie_counts -= np.searchsorted(event_keys, event_keys)
        tie_fractions = (event_positions - tie_starts) / tie_counts
        stratum_ends = strata[order].searchsorted(strata[order][event_positions], "right")
        tie_ends = tie_starts + tie_counts
        bounds = [0, *(np.flatnonzero(np.diff(strata[order])) + 1).tolist(), len(time)]
        slices = [slice(*pair) for pair in pairwise(bounds)]
        return cls(
            order, event_positions, tie_starts, tie_ends, tie_fractions, stratum_ends, slices
        )

    @cached_property
    def later_positions(self) -> np.ndarray:
        """Return (events,) `tie_ends`, or the patient count where that is the stratum's end."""
        return np.where(self.tie_ends < self.stratum_ends, self.tie_ends, len(self.order))

    @cached_property
    def event_indices(self) -> np.ndarray:
        """Return (events,) the patient index of each event."""
        return self.order[self.event_positions]

    def sum_per_event(self, patient_values: np.ndarray) -> np.ndarray:
        """Sum values over the risk set of each event.

        Args:
            patient_values: (patients, ...). The result is (events, ...).
        """
        sorted_values = patient_values[self.order]
        tail_sums = np.zeros((len(self.order) + 1, *sorted_values.shape[1:]))
        # One sum over all strata would lose the small hazards of a stratum to another's large ones.
        for positions in self.stratum_slices:
            tail_sums[positions] = np.cumsum(sorted_values[positions][::-1], axis=0)[::-1]
        fractions = self.tie_fractions.reshape(-1, *[1] * (patient_values.ndim - 1))
        later_sums = tail_sums[self.later_positions]
        return (1 - fractions) * tail_sums[self.tie_starts] + fractions * later_sums

    def sum_per_patient(self, event_values: FloatArray) -> FloatArray:
        """Sum values over the risk sets that contain each patient: `sum_per_event` transposed.

        Args:
            event_values: (events,). The result is (patients,).
        """
        bin_count = len(self.order) + 1
        steps = np.bincount(self.tie_starts, (1 - self.tie_fractions) * event_values, bin_count)
        steps += np.bincount(self.later_positions, self.tie_fractions * event_values, bin_count)
        sums = np.empty(len(self.order))
        for positions in self.stratum_slices:
            sums[self.order[positions]] = np.cumsum(steps[positions])
        return sums

    def compute_loss(self, log_risk: FloatArray) -> tuple[float, FloatArray]:
        """Compute the negative log partial likelihood and its gradient (patients,).

        Args:
            log_risk: (patients,) the linear predictor.
        """
        log_risk = np.maximum(log_risk - log_risk.max(), -500)
        hazard = np.exp(log_risk)
        event_indices = self.event_indices
        hazard_sums = self.sum_per_event(hazard)
        gradient = hazard * self.sum_per_patient(1 / hazard_sums)
        gradient[event_indices] -= 1
        return float(np.log(hazard_sums).sum() - log_risk[event_indices].sum()), gradient

    def compute_score_and_information(
        self, x: FloatArray, beta: FloatArray, event_weights: FloatArray | float = 1.0
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the score vector (terms,) and the information matrix (terms, terms).

        Args:
            x: (patients, terms) the design matrix.
            beta: (terms,) the coefficients.
            event_weights: (events,) or a scalar, which multiplies each event's contribution.
        """
        log_risk = x @ beta
        hazard = np.exp(log_risk - log_risk.max())
        hazard_sums = self.sum_per_event(hazard)
        weights = np.broadcast_to(event_weights, hazard_sums.shape)
        expected_x = self.sum_per_event(hazard[:, None] * x) / hazard_sums[:, None]
        information = x.T * (hazard * self.sum_per_patient(weights / hazard_sums)) @ x
        information -= expected_x.T * weights @ expected_x
        return weights @ (x[self.event_indices] - expected_x), information

    def compute_score_residuals(self, x: FloatArray, beta: FloatArray) -> FloatArray:
        """Compute each patient's contribution to the score vector, as (patients, terms).

        Args:
            x: (patients, terms) the design matrix.
            beta: (terms,) the coefficients.
        """
        log_risk = x @ beta
        hazard = np.exp(log_risk - log_risk.max())
        hazard_sums = self.sum_per_event(hazard)
        expected_x = self.sum_per_event(hazard[:, None] * x) / hazard_sums[:, None]
        residuals = -self.compute_loss(log_risk)[1][:, None] * x
        residuals[self.event_indices] -= expected_x
        for index, column in enumerate(expected_x.T):
            residuals[:, index] += hazard * self.sum_per_patient(column / hazard_sums)
        return residuals

    def fit_coefficients(self, x: FloatArray, ridge: float = 0.0) -> tuple[FloatArray, float]:
        """Maximise the likelihood by Newton's method, until it stops improving.

        The result is finite even if the likelihood has no maximum.

        Args:
            x: (patients, terms) the design matrix, with standardised columns.
            ridge: The penalty on half of the squared coefficients.

        Returns:
            The coefficients (terms,), and the penalised log likelihood.
        """
        beta = np.zeros(x.shape[1])
        loss, _ = self.compute_loss(x @ beta)
        with np.errstate(all="ignore"):
            for _ in range(_MAX_ITERATIONS):
                score, information = self.compute_score_and_information(x, beta)
                if not np.isfinite(information).all():
                    break
                information += ridge * np.eye(len(beta))
                step = np.linalg.lstsq(information, score - ridge * beta)[0]
                previous_loss = loss
                for halving_count in range(_MAX_STEP_HALVINGS):
                    trial = beta + step / 2**halving_count
                    trial_loss = self.compute_loss(x @ trial)[0] + ridge * trial @ trial / 2
                    if np.isfinite(trial_loss) and trial_loss <= loss + _LOSS_TOLERANCE:
                        beta = trial
                        loss = float(trial_loss)
                        break
                if previous_loss - loss < _LOSS_TOLERANCE:
                    break
        return beta, -loss


def compute_martingale_residuals(
    time: FloatArray, event: BoolArray, strata: IndexArray | None = None
) -> FloatArray:
    """Compute each patient's observed less expected events, in a model without covariates.

    Args:
        time: (patients,) follow-up times.
        event: (patients,) true for an event, false for censoring.
        strata: (patients,) the stratum indices, or None for one stratum.
    """
    return -RiskSets.from_outcomes(time, event, strata).compute_loss(np.zeros(len(time)))[1]
