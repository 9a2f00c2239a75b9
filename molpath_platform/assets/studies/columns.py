"""The step that reads and validates the columns of a study's `covariates` and `subgroups`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from molpath_platform.assets.cohorts.clinical import get_patient_parents, load_patients
from molpath_platform.assets.plan import LABELS, format_study_key
from molpath_platform.cohorts import study_columns
from molpath_platform.cohorts.columns import find_column_name
from molpath_platform.cohorts.patients import ColumnNotFoundError, Patients
from molpath_platform.cohorts.stages import group_stage
from molpath_platform.cohorts.study_columns import ColumnValue
from molpath_platform.cohorts.values import get_class_key
from molpath_platform.config.studies import Study, Subgroup
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, format_step_id
from molpath_platform.errors import ConfigError, InputError, MolPathError, format_list
from molpath_platform.files import compute_digest

ASSET_NAME = "columns"
COVARIATES = "_covariates"
"""The name of a table and of its facet. It has a JSON list for each patient of a usable cohort."""
SUBGROUPS = "_subgroups"
"""The name of a table and of its facet. It has each patient's level of each subgroup."""

_PATIENT_SCHEMA = {"cohort": pl.String(), "patient_id": pl.String()}
_COVARIATE_SCHEMA = pl.Schema(_PATIENT_SCHEMA | {"covariates": pl.String()})
_SUBGROUP_SCHEMA = pl.Schema(
    _PATIENT_SCHEMA | {"subgroup": pl.String(), "level": pl.String(), "level_index": pl.Int32()}
)
_MIN_PATIENTS_FOR_COPY = 20

type _ValuesByCohort = dict[str, list[ColumnValue]]


def build_columns_step(project: Project, study_name: str) -> Step:
    """Build the step that reads the columns of the study `study_name`. `molpath check` runs it."""
    study = project.config.studies[study_name]
    asset = Asset(
        format_study_key(study_name, ASSET_NAME),
        "Each patient's covariates and subgroups.",
        f"studies/{study_name}",
    )
    parents: dict[str, tuple[str, ...]] = {}
    for cohort_name in study.cohorts:
        parents |= get_patient_parents(project, cohort_name)
        parents[format_step_id(LABELS, cohort_name)] = (study_name,)
    settings = study.model_dump(include={"covariates", "subgroups", "train"})
    settings |= {"cohorts": study.cohorts, "outcome": study.outcome_columns}
    settings["is_pinned"] = bool(study.model)
    materialize = partial(_materialize_columns, study_name)
    return Step(asset, None, materialize, parents, settings, is_quick=True)


def _materialize_columns(study_name: str, context: StepContext) -> StepOutput:
    study = context.project.config.studies[study_name]
    labels = {
        name: context.read_table(format_step_id(LABELS, name), "labels", study=study_name)
        for name in study.cohorts
    }
    cohorts = {
        name: load_patients(context, name).select_subset(rows["patient_id"])
        for name, rows in labels.items()
        if not rows.is_empty()
    }
    reader = _ColumnReader(f"studies.{study_name}", study, cohorts)
    covariates = pl.DataFrame(
        list(reader.iter_covariate_rows(labels)), _COVARIATE_SCHEMA, orient="row"
    )
    level_rows = [row for subgroup in study.subgroups for row in reader.iter_level_rows(subgroup)]
    levels = pl.DataFrame(level_rows, _SUBGROUP_SCHEMA, orient="row")
    facets = {
        COVARIATES: compute_digest(covariates.rows(), reader.reasons),
        SUBGROUPS: compute_digest(levels.rows()),
    }
    return StepOutput(
        {COVARIATES: covariates, SUBGROUPS: levels},
        {"reasons": reader.reasons},
        facets,
        warnings=reader.warnings,
    )


@dataclass
class _ColumnReader:
    """Read columns from the cohorts of one study, and collect the warnings."""

    key: str
    """The study's config key, for messages."""
    study: Study
    cohorts: Mapping[str, Patients]
    warnings: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a cohort's covariates cannot be used, by its name. They hold no patient id."""

    def iter_covariate_rows(self, labels: Mapping[str, pl.DataFrame]) -> Iterator[tuple[str, ...]]:
        """Yield the rows of COVARIATES. `labels` has the study's rows of that table by cohort."""
        columns = [self._read_covariate(name, labels) for name in self.study.covariates]
        for cohort_name, patients in self.cohorts.items():
            if columns and cohort_name not in self.reasons:
                cohort_columns = (column[cohort_name] for column in columns)
                for patient_id, *values in zip(patients.ids, *cohort_columns, strict=True):
                    yield cohort_name, patient_id, json.dumps(values)

    def iter_level_rows(self, subgroup: Subgroup) -> Iterator[tuple[object, ...]]:
        """Yield the rows of SUBGROUPS for `subgroup`. Without the column, a level is missing."""
        values_by_cohort, errors = self._read_column(
            "subgroups", subgroup.column, is_numeric=bool(subgroup.cuts)
        )
        self.warnings += (f"{self.key}.subgroups: {error}" for error in errors.values())
        cuts = subgroup.cuts or study_columns.find_default_cuts(
            self._pool_reference(values_by_cohort)
        )
        all_values = [value for values in values_by_cohort.values() for value in values]
        levels = study_columns.assign_levels(all_values, cuts)
        for cohort_name, patients in self.cohorts.items():
            values = values_by_cohort.get(cohort_name, [None] * len(patients.ids))
            for patient_id, value in zip(patients.ids, values, strict=True):
                yield cohort_name, patient_id, subgroup.column, *levels[value]

    def _read_covariate(self, name: str, labels: Mapping[str, pl.DataFrame]) -> _ValuesByCohort:
        for patients in self.cohorts.values():
            self._check_not_outcome(patients, name)
        values_by_cohort, errors = self._read_column("covariates", name)
        for cohort_name, error in errors.items():
            if cohort_name in self.study.train and not self.study.model:
                raise type(error)(f"{self.key}.covariates: {error}")
            self.reasons.setdefault(cohort_name, f"The cohort has no usable values of {name}.")
            self.warnings.append(
                f"{self.key}.covariates: {error} Cohort {cohort_name} gets no added value."
            )
        keys_by_cohort: _ValuesByCohort = {
            cohort_name: [get_class_key(item) if isinstance(item, str) else item for item in values]
            for cohort_name, values in values_by_cohort.items()
        }
        reference = self._pool_reference(keys_by_cohort)
        for cohort_name, values in keys_by_cohort.items():
            problem = _describe_mismatch(values, reference)
            if problem and cohort_name not in self.study.train:
                self.warnings.append(
                    f"{self.key}.covariates: {name} in cohort {cohort_name} {problem}"
                )
            value_by_id = dict(zip(self.cohorts[cohort_name].ids, values, strict=True))
            for target_name in _find_copied_targets(value_by_id, labels[cohort_name]):
                self.warnings.append(
                    f"{self.key}.covariates: {name} determines {target_name} in cohort "
                    f"{cohort_name}, so the slides cannot add to it. Is it a copy of the target?"
                )
        return keys_by_cohort

    def _check_not_outcome(self, patients: Patients, name: str) -> None:
        """Reject a covariate that is an outcome column under another name, as a GDC suffix is."""
        column_names = patients.frame.columns
        column_name = find_column_name(name, column_names)
        outcome_names = (
            find_column_name(item, column_names) for item in self.study.outcome_columns
        )
        if column_name and column_name in outcome_names:
            raise ConfigError(
                f"{self.key}.covariates: {name} is the target's column {column_name}. Remove it."
            )

    def _read_column(
        self, config_key: str, name: str, *, is_numeric: bool = False
    ) -> tuple[_ValuesByCohort, dict[str, MolPathError]]:
        """Return the values of the cohorts that have the column `name`, and the others' errors.

        Raises:
            MolPathError: No cohort has usable values.
        """
        texts_by_cohort = {}
        errors: dict[str, MolPathError] = {}
        for cohort_name, patients in self.cohorts.items():
            try:
                texts = study_columns.read_column_texts(patients, name)
                if not any(texts):
                    raise InputError(
                        f"{name} is empty for the study's patients in {patients.source}."
                    )
                texts_by_cohort[cohort_name] = texts
            except (ColumnNotFoundError, InputError) as error:
                errors[cohort_name] = error
        reference_texts = self._pool_reference(texts_by_cohort)
        is_numeric = is_numeric or study_columns.is_numeric_column(name, reference_texts)
        values_by_cohort: _ValuesByCohort = {}
        for cohort_name, texts in texts_by_cohort.items():
            try:
                if is_numeric:
                    patients = self.cohorts[cohort_name]
                    values_by_cohort[cohort_name] = study_columns.parse_numbers(
                        patients, name, texts
                    )
                else:
                    study_columns.check_level_count(name, texts)
                    values_by_cohort[cohort_name] = list(texts)
            except InputError as error:
                errors[cohort_name] = error
        if errors and not values_by_cohort:
            first_error = next(iter(errors.values()))
            raise type(first_error)(f"{self.key}.{config_key}: {first_error}")
        return values_by_cohort, errors

    def _pool_reference[T](self, values_by_cohort: Mapping[str, Sequence[T]]) -> list[T]:
        """Concatenate the values of the training cohorts, or of all if none of those has any."""
        names = [name for name in self.study.train if name in values_by_cohort]
        return [value for name in names or values_by_cohort for value in values_by_cohort[name]]


def _describe_mismatch(values: Sequence[ColumnValue], reference: Sequence[ColumnValue]) -> str:
    """Describe how most of `values` are coded unlike `reference`, or return "" if they are not."""
    numbers = [value for value in values if isinstance(value, float)]
    if numbers:
        reference_numbers = [value for value in reference if isinstance(value, float)]
        low, median, high = min(reference_numbers), np.median(numbers), max(reference_numbers)
        if low <= median <= high:
            return ""
        return (
            f"has the median {median:g}, and the training values are {low:g} to {high:g}. Check "
            "that the units are the same."
        )
    known_levels = {group_stage(str(value)) for value in set(reference)}
    levels = [group_stage(value) for value in values if isinstance(value, str)]
    unseen_levels = [level for level in levels if level not in known_levels]
    if 2 * len(unseen_levels) <= len(levels):
        return ""
    examples = format_list(sorted(set(unseen_levels)))
    return (
        f"mostly has values that no training patient has ({examples}), which count as missing. "
        "Use `recode` to match the training cohorts."
    )


def _find_copied_targets(
    value_by_id: Mapping[str, ColumnValue], labels: pl.DataFrame
) -> Iterator[str]:
    """Yield each target in `labels` whose classes match the values of a covariate one to one."""
    for (target_name,), rows in labels.drop_nulls("label").group_by("target", maintain_order=True):
        pairs = [
            (value_by_id[patient_id], get_class_key(label))
            for patient_id, label in rows.select("patient_id", "label").iter_rows()
            if value_by_id[patient_id] is not None
        ]
        counts = {len(set(items)) for items in (pairs, *zip(*pairs, strict=True))}
        if (
            len(pairs) >= _MIN_PATIENTS_FOR_COPY
            and len(counts) == 1
            and 1 < min(counts) <= len(pairs) / 2
        ):
            yield str(target_name)
