"""Read each patient's label for a study's target."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from molpath_platform.cohorts.outcomes import get_days_per_unit, read_outcome
from molpath_platform.cohorts.patients import ColumnNotFoundError, Patients, convert_to_text
from molpath_platform.cohorts.values import get_class_key
from molpath_platform.config.outcomes import Outcome
from molpath_platform.config.studies import Number, Study, TargetKind, TopMutated
from molpath_platform.errors import format_list

# Without `classes`, a numeric column with more distinct values than this is a regression target.
_MAX_NUMERIC_CLASSES = 10


@dataclass(frozen=True)
class Labels:
    """One cohort's labels for one target."""

    kind: TargetKind
    frame: pl.DataFrame
    """`patient_id`, `unlabelled` (a reason), and either `label`, or `time` in days and `event`."""
    mismatch: str | None = None
    """An error message, set if the cohort has values but none is in the study's `classes`."""


def get_target_names(study: Study) -> list[str | None]:
    """Return the column name of each target of `study`, or `[None]` if it has no target.

    The list is empty for a screen, whose genes depend on the data.
    """
    if isinstance(study.target, TopMutated):
        return []
    if isinstance(study.target, Outcome):
        return [study.target.event or study.target.censored]
    if isinstance(study.target, Number):
        return [study.target.numeric]
    return [*study.target] or [None]


def read_labels(patients: Patients, study: Study, target_name: str | None) -> Labels:
    """Read the labels of one target.

    Args:
        patients: The patients to label.
        study: Supplies `target` and `classes`.
        target_name: An element of `get_target_names(study)`, or a gene of a screen. If it is None,
            the result has only the `patient_id` column.

    Raises:
        ColumnNotFoundError: The cohort does not have the target's column.
        InputError: The column has invalid or conflicting values.
    """
    id_frame = patients.frame.select("patient_id")
    if target_name is None:
        return Labels("none", id_frame)
    if isinstance(study.target, Outcome):
        unit_days = get_days_per_unit(patients, study.target) or 1
        frame = read_outcome(patients, study.target).rename({"left_out": "unlabelled"})
        return Labels("survival", frame.with_columns(pl.col("time") * unit_days))
    column = _get_target_column(patients, study, target_name)
    is_regression = isinstance(study.target, Number) or (
        column.dtype.is_numeric()
        and not study.classes
        and column.drop_nulls().n_unique() > _MAX_NUMERIC_CLASSES
    )
    values = convert_to_text(column)
    labels = values
    mismatch = None
    if study.classes:
        class_by_key = {get_class_key(class_name): class_name for class_name in study.classes}
        labels = [value and class_by_key.get(get_class_key(value)) for value in values]
        if any(values) and not any(labels):
            mismatch = format_class_mismatch(study.classes, target_name, patients.name, values)
    reasons = [
        _get_unlabelled_reason(label, value) for label, value in zip(labels, values, strict=True)
    ]
    frame = id_frame.with_columns(
        label=pl.Series(labels, dtype=pl.String), unlabelled=pl.Series(reasons, dtype=pl.String)
    )
    return Labels("number" if is_regression else "classes", frame, mismatch)


def format_class_mismatch(
    classes: Sequence[str], target_name: str | None, cohort_name: str, values: list[str | None]
) -> str:
    """Format the error message for a cohort in which no target value is one of the classes.

    Args:
        classes: The class names of the study or model.
        target_name: The name of the target column.
        cohort_name: The name of the cohort.
        values: The cohort's values in that column, None where missing.
    """
    distinct_values = sorted({value for value in values if value})
    return (
        f"The classes ({format_list(classes)}) match none of the values of {target_name} in cohort "
        f"{cohort_name} ({format_list(distinct_values)}). Correct `classes`, or `recode` "
        "the cohort's "
        "values."
    )


def _get_unlabelled_reason(label: str | None, value: str | None) -> str | None:
    if label:
        return None
    return f"{value} is not in `classes`" if value else "no value"


def _get_target_column(patients: Patients, study: Study, target_name: str) -> pl.Series:
    if isinstance(study.target, Number):
        return patients.get_numeric_column(target_name)
    if isinstance(study.target, TopMutated) and patients.mutations is not None:
        # A clinical column may have the name of a gene, such as AR or MET.
        return patients.get_mutation_status(target_name)
    try:
        return (
            patients.get_column(target_name)
            if study.classes
            else patients.get_covariate(target_name)
        )
    except ColumnNotFoundError:
        # In a list of genes, a gene with no variant is all wild type and must not fail the study.
        if patients.mutations is not None and study.target_count > 1:
            return patients.get_mutation_status(target_name)
        raise
