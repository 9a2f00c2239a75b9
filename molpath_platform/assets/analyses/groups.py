"""The patients, covariates and subgroups of a survival or association analysis."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from molpath_platform.analyses.covariates import MISSING, NO_PREDICTION, SEEN, Covariate
from molpath_platform.assets.analyses.training_labels import load_training_labels
from molpath_platform.assets.cohorts.clinical import get_patient_parents, load_patients
from molpath_platform.assets.plan import LABELS, SLIDES, format_study_key
from molpath_platform.assets.studies.held_out import load_held_out
from molpath_platform.cohorts.filters import evaluate_condition
from molpath_platform.cohorts.patients import Patients, convert_to_text
from molpath_platform.config.analyses import Grouping
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import depend_on_whole, format_step_id
from molpath_platform.errors import ConfigError, format_suggestion
from molpath_platform.methods.base import Method
from molpath_platform.methods.registry import METHODS, resolve_study_name

_MAX_SUBGROUP_COUNT = 12


def get_grouping_parents(project: Project, analysis: Grouping) -> dict[str, tuple[str, ...]]:
    """Return the facets that an analysis's step reads, by parent step id.

    Args:
        project: The loaded project.
        analysis: The analysis's settings. Each study among its covariates adds a parent.
    """
    prediction_step_ids = []
    study_names = set()
    for covariate_name in analysis.covariates:
        if study_name := resolve_study_name(project.config, covariate_name):
            asset_key = format_study_key(study_name, "predictions")
            prediction_step_ids.append(format_step_id(asset_key, analysis.cohort))
            study_names.add(study_name)
    parents = get_patient_parents(project, analysis.cohort) | depend_on_whole(*prediction_step_ids)
    if study_names:
        parents[format_step_id(LABELS, analysis.cohort)] = tuple(sorted(study_names))
    return parents


def load_analysis_patients(context: StepContext, analysis: Grouping, config_key: str) -> Patients:
    """Load the patients of `analysis.cohort` that satisfy `analysis.where`.

    In a cohort with slides, a patient is selected if any of their slides satisfies the condition.

    Args:
        context: The context of the analysis's step.
        analysis: The analysis's settings.
        config_key: The location of `analysis` in the config, for error messages.
    """
    patients = load_patients(context, analysis.cohort)
    if not analysis.where:
        return patients
    slides = None
    if patients.cohort.input_directory:
        slides = context.read_table(format_step_id(SLIDES, analysis.cohort), "slide_files")
        slides = slides.filter(pl.col("patient_id").is_in(patients.ids))
    is_match = evaluate_condition(analysis.where, f"{config_key}.where", patients, slides)
    candidates = patients.frame if slides is None else slides
    return patients.select_subset(candidates["patient_id"].filter(is_match))


def load_covariates(
    context: StepContext, analysis: Grouping, patients: Patients
) -> dict[str, Covariate]:
    """Load every covariate of an analysis, in the order of `patients`.

    Args:
        context: The context of the analysis's step.
        analysis: The analysis's settings. A covariate is a clinical column, a gene, a study, or
            `study.table` for a study's groups.
        patients: The analysis's patients.

    Returns:
        The covariates by name. One that refers to a study without predictions yet is omitted.

    Raises:
        ConfigError: A `within` covariate has more than 12 levels.
    """
    covariates = {}
    for name in dict.fromkeys(analysis.covariates):
        if study_name := resolve_study_name(context.project.config, name):
            table_name = name.partition(".")[2]
            if covariate := _load_prediction(context, analysis, patients, study_name, table_name):
                covariates[name] = covariate
        else:
            covariates[name] = _load_column(analysis, patients, name)
    for name in filter(covariates.__contains__, analysis.within):
        level_count = covariates[name].values.drop_nulls().n_unique()
        if level_count > _MAX_SUBGROUP_COUNT:
            raise ConfigError(
                f"`within: {name}` has {level_count} values, and the maximum is "
                f"{_MAX_SUBGROUP_COUNT}. Merge values with `recode`."
            )
    return covariates


def describe_exploratory_groups(
    context: StepContext, analysis: Grouping, patients: Patients
) -> str | None:
    """Return a warning if the study in `analysis.by` found no stable groups, and otherwise None.

    A method reports that by `is_exploratory` in a patient table that has its best cut.

    Args:
        context: The context of the analysis's step.
        analysis: The analysis's settings.
        patients: The analysis's patients.
    """
    config = context.project.config
    study_name = resolve_study_name(config, analysis.by)
    if not study_name:
        return None
    for table_name, table in METHODS[config.studies[study_name].method].patient_tables.items():
        if "is_exploratory" not in table.schema:
            continue
        rows = _load_study_rows(context, analysis, patients, study_name, table_name)
        if rows is not None and rows["is_exploratory"].any():
            best_cut_name = f"{study_name}.{table_name}"
            hint = (
                "" if analysis.by == best_cut_name else f" `by: {best_cut_name}` has its best cut."
            )
            return (
                f"Exploratory: study {study_name} found no stable groups. A difference between the "
                f"groups of a cut is no evidence that they are distinct subtypes.{hint}"
            )
    return None


def load_biomarker_levels(
    context: StepContext, analysis: Grouping, patients: Patients
) -> np.ndarray | None:
    """Load the biomarker levels of the study named by `analysis.by`.

    A method supplies them by declaring a patient table with a list column named `profile`.

    Args:
        context: The context of the analysis's step.
        analysis: The analysis's settings.
        patients: The analysis's patients.

    Returns:
        A (patients, biomarkers) array with NaN for patients without a profile, or None if
        `analysis.by` is not a study or no patient has a profile.
    """
    study_name = resolve_study_name(context.project.config, analysis.by)
    if not study_name:
        return None
    table_name = _find_profile_table(METHODS[context.project.config.studies[study_name].method])
    if table_name is None:
        return None
    rows = _load_study_rows(context, analysis, patients, study_name, table_name)
    if rows is None:
        return None
    has_profile = rows["profile"].is_not_null().to_numpy()
    if not has_profile.any():
        return None
    profiles = np.array(rows["profile"].drop_nulls().to_list())
    levels = np.full((len(rows), profiles.shape[1]), np.nan)
    levels[has_profile] = profiles
    return levels


def iterate_subgroups(
    analysis_name: str, analysis: Grouping, covariates: Mapping[str, Covariate]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield all patients, then the patients at each level of each `within` covariate.

    Args:
        analysis_name: The analysis's key in the config.
        analysis: The analysis's settings.
        covariates: The result of `load_covariates`.

    Yields:
        The subgroup's name, such as `os[ER=positive]`, and its boolean (patients,) mask.
    """
    yield analysis_name, np.ones(len(covariates[analysis.by].values), bool)
    for name in dict.fromkeys(analysis.within):
        values = np.array(convert_to_text(covariates[name].values), object)
        for level in sorted(set(values) - {None}):
            yield f"{analysis_name}[{name}={level}]", values == level


def _load_column(analysis: Grouping, patients: Patients, name: str) -> Covariate:
    column = patients.get_covariate(name)
    # A numeric column with an entry in `reference` is treated as categorical.
    if name.casefold() in map(str.casefold, analysis.reference):
        column = pl.Series(convert_to_text(column), dtype=pl.String)
    spellings = patients.get_missing_spellings(name)
    return replace(Covariate.from_values(column, MISSING), missing_spellings=spellings)


def _load_prediction(
    context: StepContext, analysis: Grouping, patients: Patients, study_name: str, table_name: str
) -> Covariate | None:
    """Load a study's prediction, or the groups in its table `table_name` if that is not empty."""
    rows = _load_study_rows(context, analysis, patients, study_name, "patient_predictions")
    if rows is None:
        return None
    if not table_name:
        # The kind of target determines which of these columns is populated.
        values = max((rows[name] for name in ("predicted", "risk", "value")), key=pl.Series.count)
    elif (
        group_rows := _load_study_rows(context, analysis, patients, study_name, table_name)
    ) is not None:
        values = group_rows["group_name"]
    else:
        return None
    causes = rows.select(pl.when("is_seen").then(pl.lit(SEEN)).otherwise(pl.lit(NO_PREDICTION)))
    spellings = pl.Series([None] * len(rows), dtype=pl.String)
    labels = load_training_labels(context, study_name, analysis.cohort, rows)
    return Covariate(values, causes.to_series(), spellings, labels)


def _find_profile_table(method: Method) -> str | None:
    """Return the name of the first patient table of `method` with a numeric list `profile`."""
    for table_name, table in method.patient_tables.items():
        dtype = table.schema.get("profile")
        if "patient_id" in table.schema and isinstance(dtype, pl.List) and dtype.inner.is_numeric():
            return table_name
    return None


def _load_study_rows(
    context: StepContext, analysis: Grouping, patients: Patients, study_name: str, table_name: str
) -> pl.DataFrame | None:
    """Left-join the main variant's held-out rows to `patients`, and add `is_seen`.

    The result is None if the study has no such table yet.
    """
    parent_id = format_step_id(format_study_key(study_name, "predictions"), analysis.cohort)
    record = context.records[parent_id]
    if record is None or table_name not in record.tables:
        return None
    held_out = load_held_out(context, study_name, analysis.cohort, table_name)
    is_selected = pl.col("variant").is_null()
    study = context.project.config.studies[study_name]
    if study.target_count > 1:
        # A screen's genes are known only once it has run, so the config's checks cannot see them.
        names = (
            pl.concat([held_out.rows["target"], held_out.seen["target"]])
            .unique(maintain_order=True)
            .to_list()
        )
        if not isinstance(study.target, tuple) and names and analysis.target not in names:
            raise ConfigError(
                f"`target`: study {study_name} has no predictions of {analysis.target!r}. "
                f"{format_suggestion(str(analysis.target), names)}"
            )
        is_selected &= pl.col("target") == analysis.target
    seen_ids = held_out.seen.filter(is_selected)["patient_id"].to_list()
    return patients.frame.select("patient_id", is_seen=pl.col("patient_id").is_in(seen_ids)).join(
        held_out.rows.filter(is_selected), on="patient_id", how="left", maintain_order="left"
    )
