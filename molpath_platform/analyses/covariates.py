"""The covariates of an analysis, and the account of the patients for whom one is missing."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from molpath_platform.errors import format_list
from molpath_platform.warehouse.schema import Row

if TYPE_CHECKING:
    from molpath_platform.analyses.out_of_fold import TrainingLabels

MISSING = "missing"
NO_PREDICTION = "no_prediction"
NO_SAMPLE = "no_sample"
SEEN = "seen"
_CAUSE_DESCRIPTIONS = {
    MISSING: "blank",
    NO_PREDICTION: "without a prediction",
    NO_SAMPLE: "without a sample",
    SEEN: "seen by the model in training",
}


@dataclass(frozen=True)
class Covariate:
    """A column or a study's prediction. Every series has one value for each patient."""

    values: pl.Series
    missing_causes: pl.Series
    """MISSING, NO_PREDICTION, NO_SAMPLE or SEEN. It applies only where `values` is null."""
    missing_spellings: pl.Series
    """The table's text where that is a missing-value marker, and otherwise null."""
    training_labels: TrainingLabels | None = None
    """Set if any of the values is an out-of-fold prediction."""

    @classmethod
    def from_values(cls, values: pl.Series, missing_cause: str) -> Covariate:
        """Build a covariate whose null `values` all have `missing_cause`, and no spelling."""
        causes = pl.repeat(missing_cause, len(values), eager=True)
        return cls(values, causes, causes.clear(len(values)))

    @property
    def is_seen(self) -> pl.Series:
        """Return whether each value is omitted because the model was trained on the patient."""
        return self.values.is_null() & (self.missing_causes == SEEN)


def list_exclusions(
    covariates: Mapping[str, Covariate], patient_ids: list[str], is_candidate: np.ndarray
) -> list[Row]:
    """Return a row of `analysis_exclusions` for each missing value.

    Args:
        covariates: The covariates by their names in the config.
        patient_ids: The patients of `covariates`.
        is_candidate: (patients,) false for those who are excluded whatever their covariates.
    """
    rows = []
    for name, covariate in covariates.items():
        frame = pl.DataFrame(
            {
                "patient_id": pl.Series(patient_ids, dtype=pl.String),
                "cause": covariate.missing_causes,
                "spelling": covariate.missing_spellings,
            }
        )
        frame = frame.filter(covariate.values.is_null().to_numpy() & is_candidate)
        rows += frame.with_columns(column_name=pl.lit(name)).to_dicts()
    return rows


def describe_exclusions(rows: list[Row], scopes: Mapping[str, str], total_count: int) -> list[str]:
    """Return a sentence for each column, which counts its missing values by spelling.

    Args:
        rows: The result of `list_exclusions`.
        scopes: By column, what a patient without a value is left out of.
        total_count: The number of candidate patients.
    """
    messages = []
    for name, scope in scopes.items():
        column_rows = [row for row in rows if row["column_name"] == name]
        if not column_rows:
            continue
        counts = Counter(
            repr(row["spelling"]) if row["spelling"] else _CAUSE_DESCRIPTIONS[row["cause"]]
            for row in column_rows
        )
        details = format_list(f"{count:,} {cause}" for cause, count in counts.most_common())
        message = (
            f"Left {len(column_rows):,} of {total_count:,} patients out of {scope}, because they "
            f"have no {name}: {details}."
        )
        if any("applicable" in spelling.lower() for spelling in counts):
            message += " If that is a category of its own, `recode` it to another name."
        messages.append(message)
    return messages
