"""Compute a row of `added_value` from the predictions of one evaluation set."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from molpath_platform.methods.common.linear import build_loss_function, fit_ridge_path
from molpath_platform.stats.added_value import compute_association_z, estimate_gain
from molpath_platform.stats.roc import FloatArray
from molpath_platform.studies.covariate_encoding import encode_covariates
from molpath_platform.studies.evaluation import encode_values, read_row_groups, select_first_repeat
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.ranking import CONCORDANCE_METRICS, compute_target_concordance
from molpath_platform.studies.stacking import (
    CLINICAL,
    COMBINED,
    read_covariates,
    read_image_outputs,
    read_outcomes,
)
from molpath_platform.warehouse.schema import Row

_MIN_PATIENTS = 10
# The prior precision of a standardised covariate's coefficient, which only prevents separation.
_PRIOR_PRECISION = 0.1
# Fitting one weight changes a concordance by about this multiple of its sampling variance.
_CONCORDANCE_RESOLUTION = 4.0


class _Performance(NamedTuple):
    """A metric of one model."""

    value: float
    influences: FloatArray
    """(patients,) each patient's first-order contribution to the error of `value`."""
    resolution: float
    """The second-order standard error of a gain over this model. It remains when the two agree."""


def get_gain_metric(target: TargetModel) -> str:
    """Return the name of the metric in which the added value of `target` is measured."""
    return CONCORDANCE_METRICS.get(target.kind, "r2")


def compute_added_value(
    target: TargetModel, image_rows: pl.DataFrame, variant_rows: Mapping[str, pl.DataFrame]
) -> Row:
    """Return the columns of `added_value` from `n` on, without `q`.

    Args:
        target: The image model.
        image_rows: Its labelled predictions of one evaluation set, as `predict_variants` takes.
        variant_rows: The same patients' rows of each result of `predict_variants`.
    """
    row: Row = {"n": len(select_first_repeat(image_rows))}
    if row["n"] < _MIN_PATIENTS:
        return row | {"reason": f"Fewer than {_MIN_PATIENTS} patients have a label."}
    image, clinical, combined = (
        _measure_performance(rows, target)
        for rows in (image_rows, variant_rows[CLINICAL], variant_rows[COMBINED])
    )
    if image is None or clinical is None or combined is None:
        return row | {"reason": "No two patients have outcomes that can be compared."}
    influences = combined.influences - clinical.influences
    gain = estimate_gain(
        combined.value - clinical.value,
        math.hypot(float(np.linalg.norm(influences)), clinical.resolution),
        _test_association(image_rows, target),
        read_row_groups(variant_rows[COMBINED]).is_out_of_fold,
    )
    return row | {
        "clinical": clinical.value,
        "image": image.value,
        "combined": combined.value,
        "difference": gain.value,
        "ci_low": gain.low,
        "ci_high": gain.high,
        "p": gain.p,
    }


def _measure_performance(rows: pl.DataFrame, target: TargetModel) -> _Performance | None:
    if target.kind != "number":
        concordance = compute_target_concordance(rows, target)
        if concordance is None:
            return None
        resolution = _CONCORDANCE_RESOLUTION * concordance.null_variance
        return _Performance(concordance.value, concordance.influences, resolution)
    values = read_outcomes(rows, target).values
    if not np.ptp(values):
        return None
    deviations = (values - values.mean()) ** 2
    errors = (rows["value"].to_numpy() - values) ** 2
    unexplained = float(errors.sum() / deviations.sum())
    terms = (unexplained * deviations - errors) / deviations.sum()
    influences = np.bincount(encode_values(rows["patient_id"]), terms)
    # Fitting one weight changes R² by the residual variance of about one patient.
    return _Performance(1 - unexplained, influences, 2 * max(unexplained, 1e-9) / len(influences))


def _test_association(rows: pl.DataFrame, target: TargetModel) -> float:
    """Test the image scores against the residuals of the covariates, refitted to these patients."""
    patients = select_first_repeat(rows).sort("patient_id")
    outcomes = read_outcomes(patients, target)
    # Even a rare level is adjusted for, so that an image cannot add by recognising it.
    matrix = encode_covariates(read_covariates(patients), len(patients), min_level_size=1)
    (model,) = fit_ridge_path(matrix, outcomes, np.array([_PRIOR_PRECISION / len(patients)]))
    _, gradient = build_loss_function(outcomes)(model(matrix))
    return compute_association_z(
        -gradient,
        read_image_outputs(rows, target),
        matrix,
        encode_values(rows["patient_id"]),
        read_row_groups(rows),
    )
