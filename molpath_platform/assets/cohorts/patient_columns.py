"""Store and load the clinical columns that a method's `patient_column_options` name."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import polars as pl

from molpath_platform.assets.plan import LABELS
from molpath_platform.cohorts.patients import ColumnNotFoundError, Patients, convert_to_text
from molpath_platform.config.studies import Study
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.methods.registry import METHODS, parse_options

LABELS_OPTION = "subtype"
"""The option whose single column is stored in the column of `labels` with the same name."""
TABLE_NAME = "_patient_columns"
"""The unpublished table of the `labels` step that holds the values of all other options."""
SCHEMA = pl.Schema(dict.fromkeys(("study", "patient_id", "option", "value"), pl.String))

type ColumnNames = str | Sequence[str] | None


def get_column_options(study: Study) -> tuple[str | None, dict[str, ColumnNames]]:
    """Return the column that LABELS_OPTION names in `study`, and the columns of other options."""
    options = parse_options(study)
    columns_by_option = {
        option: getattr(options, option) for option in METHODS[study.method].patient_column_options
    }
    if isinstance(columns_by_option.get(LABELS_OPTION), str | None):
        return columns_by_option.pop(LABELS_OPTION, None), columns_by_option
    return None, columns_by_option


def read_text_column(
    patients: Patients, column_name: str | None, *, is_required: bool
) -> list[str | None]:
    """Return a column's value for each patient as text.

    Args:
        patients: The patients to read.
        column_name: The column. None gives nulls.
        is_required: Whether a missing column raises ColumnNotFoundError. Otherwise it gives nulls.
    """
    if column_name:
        try:
            return list(convert_to_text(patients.get_column(column_name)))
        except ColumnNotFoundError:
            if is_required:
                raise
    return [None] * len(patients.frame)


def build_column_frame(
    study_name: str, study: Study, patients: Patients, *, is_required: bool
) -> pl.DataFrame:
    """Return a study's rows of TABLE_NAME, with JSON values.

    Args:
        study_name: The name of the study.
        study: The study, whose options name the columns.
        patients: The study's patients.
        is_required: Whether a missing column raises ColumnNotFoundError. Otherwise it gives nulls.
    """
    rows = []
    _, columns_by_option = get_column_options(study)
    for option, column_names in columns_by_option.items():
        values: Sequence[object]
        if isinstance(column_names, str | None):
            values = read_text_column(patients, column_names, is_required=is_required)
        else:
            columns = [
                read_text_column(patients, name, is_required=is_required) for name in column_names
            ]
            values = [[column[index] for column in columns] for index in range(len(patients.frame))]
        for patient_id, value in zip(patients.frame["patient_id"], values, strict=True):
            rows.append((study_name, patient_id, option, json.dumps(value)))
    return pl.DataFrame(rows, SCHEMA, orient="row")


def load_patient_columns(
    context: StepContext, study_name: str, cohort_name: str
) -> dict[str, dict[str, Any]]:
    """Return `Patient.columns` by patient id.

    Args:
        context: The context of a step that depends on the cohort's `labels` step.
        study_name: The name of the study.
        cohort_name: The name of the cohort.
    """
    study = context.project.config.studies[study_name]
    step_id = format_step_id(LABELS, cohort_name)
    _, columns_by_option = get_column_options(study)
    columns_by_patient: dict[str, dict[str, Any]] = defaultdict(dict)
    for option in METHODS[study.method].patient_column_options:
        if option in columns_by_option:
            frame = context.read_table(step_id, TABLE_NAME, study=study_name, option=option)
            values = [_decode_value(text) for text in frame["value"]]
        else:
            frame = context.read_table(step_id, "labels", study=study_name)
            values = frame[LABELS_OPTION].to_list()
        for patient_id, value in zip(frame["patient_id"], values, strict=True):
            columns_by_patient[patient_id][option] = value
    return columns_by_patient


def _decode_value(text: str) -> object:
    value = json.loads(text)
    return tuple(value) if isinstance(value, list) else value
