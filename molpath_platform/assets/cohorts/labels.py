"""Build the `labels` step, which selects each study's slides and reads its patients' labels."""

import json
from typing import Any

import polars as pl

from molpath_platform.assets.cohorts import patient_columns
from molpath_platform.assets.cohorts.clinical import (
    WHERE_EXCLUSION_REASON,
    get_cohort_settings,
    get_patient_parents,
    get_selection_settings,
    load_patients,
)
from molpath_platform.assets.cohorts.study_slides import (
    ConditionError,
    describe_excluded_slides,
    evaluate_study_condition,
    filter_included,
    select_study_slides,
)
from molpath_platform.assets.plan import LABELS, SLIDES, format_study_key
from molpath_platform.cohorts.patients import ColumnNotFoundError, Patients, convert_to_text
from molpath_platform.cohorts.targets import get_target_names, read_labels
from molpath_platform.config.studies import Study, TopMutated
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, format_step_id
from molpath_platform.errors import ConfigError, MolPathError, StudyError
from molpath_platform.files import compute_digest
from molpath_platform.warehouse.tables import TABLES
from molpath_platform.warehouse.unused_inputs import UnusedInputs, describe_unused_keys

ASSET = Asset(
    LABELS,
    "For each study: the slides that it uses, and each patient's label.",
    "cohorts",
    ("labels", "study_slides"),
    "3",
)
GENES_FACET = "genes"
"""The facet of a screen's `genes` step that covers the genes, but not their counts."""
# The config keys of a study that this step reads.
_STUDY_CONFIG_KEYS = {
    "target",
    "classes",
    "train",
    "folds",
    "held_out",
    "split",
    "slides",
    "where",
    "baseline",
}


def format_slides_facet(study_name: str) -> str:
    """Return the name of the facet that covers the ids of the slides used by `study_name`."""
    return f"{study_name}:slides"


def format_baseline_facet(study_name: str) -> str:
    """Return the name of the facet that covers the sites and `baseline` values of `study_name`."""
    return f"{study_name}:baseline"


def format_reasons_facet(study_name: str) -> str:
    """Return the name of the facet that covers the exclusion reasons of `study_name`."""
    return f"{study_name}:reasons"


def format_genes_key(study_name: str) -> str:
    """Return the key of the asset that selects the genes of the screen `study_name`."""
    return format_study_key(study_name, "genes")


def build_labels_step(project: Project, cohort_name: str) -> Step:
    """Build the step that labels cohort `cohort_name` for every study that uses it."""
    settings = get_cohort_settings(project.config.cohorts[cohort_name], "time_unit", "date_order")
    parents = get_patient_parents(project, cohort_name)
    for study_name, study in _find_studies(project, cohort_name).items():
        if isinstance(study.target, TopMutated):
            parents[format_genes_key(study_name)] = (GENES_FACET,)
        labels_column, columns_by_option = patient_columns.get_column_options(study)
        settings[f"studies.{study_name}"] = (
            study.model_dump(include=_STUDY_CONFIG_KEYS),
            bool(study.model),
            labels_column,
        )
        if columns_by_option:
            settings[f"studies.{study_name}.options"] = columns_by_option
    return Step(ASSET, cohort_name, _materialize_labels, parents, settings, is_quick=True)


def require_labels(context: StepContext, study_name: str, cohort_name: str) -> dict[str, Any]:
    """Return a study's label metadata, or raise the error that the `labels` step recorded for it.

    The error is deferred to here so that it does not fail the cohort's other studies.

    Args:
        context: The context of a step that depends on the cohort's `labels` step.
        study_name: The name of the study.
        cohort_name: The name of the cohort.

    Returns:
        A dictionary whose `kinds` lists each target's kind. The list is empty unless the cohort
        trains the study's model. That of a screen also has `genes`, the names of its targets.
    """
    return _raise_deferred_error(context.get_data(format_step_id(LABELS, cohort_name))[study_name])


def _find_studies(project: Project, cohort_name: str) -> dict[str, Study]:
    studies = project.config.studies
    return {name: study for name, study in studies.items() if cohort_name in study.cohorts}


def _materialize_labels(context: StepContext) -> StepOutput:
    cohort_name = context.cohort
    all_patients = load_patients(context, cohort_name)
    slides = context.read_table(format_step_id(SLIDES, cohort_name), "slide_files", status="ok")
    label_frames = []
    slide_frames = []
    column_frames = []
    metadata_by_study: dict[str, Any] = {}
    facets: dict[str, str] = {}
    warnings: list[str] = []
    unused: list[UnusedInputs] = []
    for study_name, study in _find_studies(context.project, cohort_name).items():
        labels = pl.DataFrame(schema=TABLES["labels"].schema)
        study_slides = pl.DataFrame(schema=TABLES["study_slides"].schema)
        column_frame = pl.DataFrame(schema=patient_columns.SCHEMA)
        try:
            study_slides = select_study_slides(study_name, study, all_patients, slides)
            unused += describe_excluded_slides(study_name, study_slides)
            patients = all_patients.select_subset(filter_included(study_slides)["patient_id"])
            column_frame = patient_columns.build_column_frame(
                study_name, study, patients, is_required=_is_training_cohort(study, cohort_name)
            )
            genes = _get_screen_genes(context, study_name)
            labels, metadata = _read_study_labels(study_name, study, patients, genes, warnings)
            unused.append(_find_unmatched_classes(study_name, study, cohort_name, labels))
        except MolPathError as error:
            prefix = "" if isinstance(error, ConditionError) else f"studies.{study_name}: "
            metadata = {"problem": f"{prefix}{error}", "exit_status": error.exit_status}
            warnings.append(f"Study {study_name} will fail. {error}")
        id_columns = {"study": pl.lit(study_name), "cohort": pl.lit(cohort_name)}
        labels = TABLES["labels"].conform_frame(labels.with_columns(**id_columns))
        study_slides = TABLES["study_slides"].conform_frame(study_slides.with_columns(**id_columns))
        if "problem" not in metadata:
            _guard_labels(context, study_name, labels, study_slides)
        label_frames.append(labels)
        slide_frames.append(study_slides)
        metadata_by_study[study_name] = metadata
        facets |= _compute_facets(study_name, study, labels, study_slides, metadata)
        if f"studies.{study_name}.options" in context.step.settings:
            column_frames.append(column_frame)
            facets[study_name] = compute_digest(facets[study_name], column_frame.rows())
    tables = {"labels": iter(label_frames), "study_slides": iter(slide_frames)}
    if column_frames:
        tables[patient_columns.TABLE_NAME] = iter(column_frames)
    return StepOutput(tables, metadata_by_study, facets, warnings=warnings, unused=unused)


def _get_screen_genes(context: StepContext, study_name: str) -> list[str]:
    """Return the genes of the study `study_name`, or an empty list if it is not a screen."""
    key = format_genes_key(study_name)
    if key not in context.step.parents:
        return []
    return list(_raise_deferred_error(context.get_data(key))["genes"])


def _raise_deferred_error(metadata: dict[str, Any]) -> dict[str, Any]:
    """Raise the error that `metadata` records. If it has none, return it."""
    if "problem" not in metadata:
        return metadata
    if metadata["exit_status"] == ConfigError.exit_status:
        raise ConfigError(metadata["problem"])
    raise StudyError(metadata["problem"])


def _is_training_cohort(study: Study, cohort_name: str) -> bool:
    return cohort_name in study.train and not study.model


def _find_unmatched_classes(
    study_name: str, study: Study, cohort_name: str, labels: pl.DataFrame
) -> UnusedInputs:
    """Name the `classes` that no patient has, if `cohort_name` is the only training cohort."""
    names = []
    if study.classes and study.train == (cohort_name,) and not study.model:
        used_names = set(labels["label"])
        names = [name for name in study.classes if name not in used_names]
    keys = (f"studies.{study_name}.classes.{name}" for name in names)
    return describe_unused_keys(keys, "No training patient has this value.")


def _compute_facets(
    study_name: str,
    study: Study,
    labels: pl.DataFrame,
    study_slides: pl.DataFrame,
    metadata: dict[str, Any],
) -> dict[str, str]:
    """Return a study's facet digests. The facet `study_name` covers what training reads."""
    included_slides = filter_included(study_slides)
    training_labels = labels.drop("baseline", "unlabelled")
    if study.split != "site":
        training_labels = training_labels.drop("site")
    return {
        study_name: compute_digest(training_labels.rows(), included_slides.rows(), metadata),
        format_slides_facet(study_name): compute_digest(included_slides["slide_id"].to_list()),
        format_baseline_facet(study_name): compute_digest(labels.select("site", "baseline").rows()),
        format_reasons_facet(study_name): compute_digest(
            labels["unlabelled"].to_list(), study_slides.rows()
        ),
    }


def _guard_labels(
    context: StepContext, study_name: str, labels: pl.DataFrame, study_slides: pl.DataFrame
) -> None:
    """Apply the input loss guard to slides that lost a label. `slides` guards missing slides."""
    previous_labels = context.read_previous_table("labels")
    previous_slides = context.read_previous_table("study_slides")
    previous_pairs = set()
    if previous_labels is not None and previous_slides is not None:
        if format_genes_key(study_name) in context.step.parents:
            # A gene that leaves a screen is not a loss of input.
            previous_labels = previous_labels.join(labels, on="target", how="semi")
        previous_pairs = _list_labelled_slides(
            previous_labels.filter(study=study_name), previous_slides.filter(study=study_name)
        )
    slides = context.read_table(format_step_id(SLIDES, context.cohort), "slide_files")
    is_usable = pl.col("reason").fill_null(WHERE_EXCLUSION_REASON) == WHERE_EXCLUSION_REASON
    usable_ids = set(slides.filter(is_usable)["slide_id"])
    lost_pairs = previous_pairs - _list_labelled_slides(labels, study_slides)
    cohort = context.project.config.cohorts[context.cohort]
    context.guard_against_loss(
        {slide_id for slide_id, _ in lost_pairs} & usable_ids,
        len({slide_id for slide_id, _ in previous_pairs}),
        f"slides of study {study_name} have lost their label or been left out",
        scope=(context.step.settings[f"studies.{study_name}"], get_selection_settings(cohort)),
    )


def _list_labelled_slides(labels: pl.DataFrame, study_slides: pl.DataFrame) -> set[tuple[str, ...]]:
    """Return the (slide_id, target) pairs that a study uses with a label."""
    labelled_rows = labels.filter(pl.col("label").is_not_null() | pl.col("time").is_not_null())
    labelled_slides = filter_included(study_slides).join(labelled_rows, on="patient_id")
    return set(labelled_slides.select("slide_id", "target").iter_rows())


def _read_study_labels(
    study_name: str, study: Study, patients: Patients, genes: list[str], warnings: list[str]
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Return a row per patient and target, and the label metadata. Append to `warnings`."""
    is_training = _is_training_cohort(study, patients.name)
    shared_columns = _read_shared_columns(study_name, study, patients, is_training=is_training)
    frames = []
    target_kinds = []
    for target_name in genes or get_target_names(study):
        try:
            labels = read_labels(patients, study, target_name)
        except ColumnNotFoundError:
            if is_training:
                raise
            frame = patients.frame.select("patient_id", unlabelled=pl.lit("no such column"))
        else:
            if labels.mismatch and is_training:
                raise StudyError(labels.mismatch)
            if labels.mismatch:
                warnings.append(f"{study_name}: {labels.mismatch}")
            frame = labels.frame
            target_kinds.append(labels.kind)
        frames.append(frame.with_columns(*shared_columns, target=pl.lit(target_name, pl.String)))
    metadata: dict[str, Any] = {"kinds": target_kinds if is_training else []}
    if genes:
        metadata["genes"] = genes
    return pl.concat(frames, how="diagonal_relaxed"), metadata


def _read_shared_columns(
    study_name: str, study: Study, patients: Patients, *, is_training: bool
) -> list[pl.Series]:
    """Return the columns of `labels` that are the same for every target."""
    columns = [patients.frame["site"], _encode_baseline(study, patients, is_required=is_training)]
    labels_column, _ = patient_columns.get_column_options(study)
    values = patient_columns.read_text_column(patients, labels_column, is_required=is_training)
    columns.append(pl.Series(patient_columns.LABELS_OPTION, values, pl.String))
    if not is_training:
        return columns
    if study.split == "site":
        patients.check_conflicts("site")
    if isinstance(study.folds, str):
        columns.append(
            pl.Series("given_fold", convert_to_text(patients.get_column(study.folds)), pl.String)
        )
    if study.held_out:
        config_key = f"studies.{study_name}.held_out"
        is_held_out = evaluate_study_condition(study.held_out, config_key, patients)
        columns.append(is_held_out.alias("held_out"))
    return columns


def _encode_baseline(study: Study, patients: Patients, *, is_required: bool) -> pl.Series:
    """Return each patient's `baseline` covariates as JSON, or nulls if a column is missing."""
    covariates = {}
    for column_name in study.baseline:
        try:
            covariates[column_name] = patients.get_covariate(column_name).to_list()
        except ColumnNotFoundError:
            if is_required:
                raise
    if not study.baseline or len(covariates) != len(study.baseline):
        return pl.Series("baseline", [None] * len(patients.frame), pl.String)
    json_rows = [
        json.dumps(dict(zip(covariates, values, strict=True)))
        for values in zip(*covariates.values(), strict=True)
    ]
    return pl.Series("baseline", json_rows, pl.String)
