"""Widen the tests of an out-of-fold prediction against an outcome that resembles its target.

Each of two patients in different folds trains the model that scores the other. If the outcome is
the training label, that pair enters a test statistic twice, which doubles the variance under the
null hypothesis. For another outcome, the excess is proportional to its R² with the label, which
this module calls their overlap.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import stats

from molpath_platform.stats.out_of_fold import compute_variance_factor
from molpath_platform.stats.partial_likelihood import compute_martingale_residuals
from molpath_platform.stats.roc import BoolArray, FloatArray
from molpath_platform.warehouse.schema import Row


@dataclass(frozen=True)
class TrainingLabels:
    """The labels on which the fold models of an out-of-fold prediction were trained."""

    is_out_of_fold: BoolArray
    """(patients,) false for a patient who trained no model."""
    values: FloatArray
    """(patients, columns): class indicators, a number or a martingale residual. NaN if unknown."""

    @classmethod
    def from_predictions(cls, rows: pl.DataFrame) -> TrainingLabels:
        """Encode the labels of `patient_predictions` rows, given `time` and `event` for a risk."""
        is_out_of_fold = rows["split"].eq_missing("cv").to_numpy()
        label_column = rows["time" if "time" in rows else "label"]
        is_known = is_out_of_fold & label_column.is_not_null().to_numpy()
        labels = label_column.filter(is_known)
        if labels.is_empty():
            encoded = np.empty((0, 1))
        elif "time" in rows:
            events = rows["event"].filter(is_known).to_numpy()
            encoded = compute_martingale_residuals(labels.to_numpy(), events)[:, None]
        elif "value" in rows and rows["value"].count():
            encoded = labels.cast(pl.Float64, strict=False).to_numpy()[:, None]
        else:
            encoded = labels.to_dummies().to_numpy()
        values = np.full((len(rows), encoded.shape[1]), np.nan)
        values[is_known] = encoded
        return cls(is_out_of_fold, values)

    def select(self, rows: np.ndarray) -> TrainingLabels:
        """Return the labels of the patients that the mask or indices `rows` select."""
        return TrainingLabels(self.is_out_of_fold[rows], self.values[rows])

    def compute_overlaps(self, outcomes: FloatArray) -> FloatArray:
        """Compute (outcomes,) the fraction of each outcome's variance that the labels explain.

        Args:
            outcomes: (patients, outcomes). An out-of-fold patient whose label is unknown counts as
                fully explained.
        """
        is_known = self.is_out_of_fold & np.isfinite(self.values).all(axis=1)
        unknown_fraction = (self.is_out_of_fold & ~is_known).sum() / max(len(is_known), 1)
        overlaps = np.full(outcomes.shape[1], unknown_fraction)
        known_count = int(is_known.sum())
        if known_count < 2:
            return overlaps
        labels = self.values[is_known] - self.values[is_known].mean(axis=0)
        centred = outcomes[is_known] - outcomes[is_known].mean(axis=0)
        coefficients, _, rank, _ = np.linalg.lstsq(labels, centred)
        explained = ((labels @ coefficients) ** 2).sum(axis=0)
        residual = (centred**2).sum(axis=0) - explained
        # Subtract what `rank` unrelated columns would explain, as the adjusted R² does.
        explained -= residual * rank / max(known_count - 1 - int(rank), 1)
        total = np.where(np.ptp(outcomes, axis=0) > 0, len(outcomes) * outcomes.var(axis=0), np.inf)
        return np.clip(overlaps + explained.clip(0) / total, 0, 1)


def compute_inflation(overlap: float | FloatArray, effect_z: float = 0) -> FloatArray:
    """Compute the factor by which a test statistic's variance exceeds that of independent data.

    Args:
        overlap: The result of `TrainingLabels.compute_overlaps`, or 0 without out-of-fold values.
        effect_z: The effect in standard errors, for an interval. It is 0 for a test.
    """
    return 1 + np.asarray(overlap) * (compute_variance_factor(effect_z) - 1)


def correct_p_values(
    p: float | FloatArray, inflation: float | FloatArray, df: int = 1
) -> FloatArray:
    """Return the p-values of chi-square statistics with `df` that are divided by `inflation`."""
    return np.where(inflation == 1, p, stats.chi2.sf(stats.chi2.isf(p, df) / inflation, df))


def compute_overlap(labels: TrainingLabels | None, is_used: BoolArray, values: np.ndarray) -> float:
    """Compute the overlap of `labels` with the ranks of numbers, or the largest with a category.

    Args:
        labels: None if the other variable of the test is not an out-of-fold prediction.
        is_used: (patients,) true for those in the test.
        values: (patients,) numbers, or categories as objects.
    """
    if labels is None or not is_used.any():
        return 0.0
    values = values[is_used]
    if values.dtype == object:
        outcomes = (values[:, None] == np.unique(values)).astype(float)
    else:
        outcomes = stats.rankdata(values)[:, None]
    return float(labels.select(is_used).compute_overlaps(outcomes).max())


def correct_test_row(row: Row, overlap: float, df: int = 1) -> Row:
    """Return the `row` of a test with `df` degrees of freedom, with p-values for `overlap`."""
    if "p" not in row:
        return row
    inflation = float(compute_inflation(overlap))
    p_columns = [column for column in ("p", "fisher_p") if row.get(column) is not None]
    p_values = {column: float(correct_p_values(row[column], inflation, df)) for column in p_columns}
    return row | p_values | {"variance_inflation": inflation}
