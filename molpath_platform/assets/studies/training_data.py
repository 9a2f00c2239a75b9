"""Load a study's training patients, and plan the data splits of each of its models."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from molpath_platform.assets.cohorts.labels import require_labels
from molpath_platform.assets.cohorts.patient_columns import load_patient_columns
from molpath_platform.assets.inputs.bags import load_bags
from molpath_platform.assets.plan import LABELS, PAM50, format_study_key
from molpath_platform.assets.studies.prior_training import (
    get_prior_training_parents,
    load_prior_training,
)
from molpath_platform.cohorts.patients import WILD_TYPE
from molpath_platform.cohorts.targets import get_target_names
from molpath_platform.cohorts.values import get_class_key, normalize_key
from molpath_platform.config.manifest import Imported
from molpath_platform.config.outcomes import Outcome
from molpath_platform.config.studies import Study, TargetKind
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import depend_on_whole, format_step_id
from molpath_platform.errors import ConfigError, MolPathError, StudyError
from molpath_platform.methods.base import Patient, Variant
from molpath_platform.methods.registry import METHODS, parse_options
from molpath_platform.studies.examples import Example, PriorTraining
from molpath_platform.studies.model_store import StoredModel, load_model
from molpath_platform.studies.variants import filter_variant_slides, map_variant_label

if TYPE_CHECKING:
    from molpath_platform.studies.splits import SplitPlan

_FROZEN = "frozen"


@dataclass(frozen=True)
class ModelPlan:
    """Describe the model of one target and variant, before it is fitted."""

    target: str | None
    kind: TargetKind
    variant: Variant
    split_plan: SplitPlan | None = None
    reason: str | None = None
    """Why the data cannot be split, if there is no split plan."""
    prior_training: PriorTraining = field(default_factory=PriorTraining)


def get_training_parents(
    project: Project, study_name: str, input_key: str
) -> dict[str, tuple[str, ...]]:
    """Return the parents that a step needs to load a study's training patients and plan its models.

    Args:
        project: The project that defines the study.
        study_name: The name of the study.
        input_key: The key of the study's input asset.
    """
    study = project.config.studies[study_name]
    parents = depend_on_whole(
        *(format_step_id(input_key, cohort_name) for cohort_name in study.train)
    )
    if "expression" in METHODS[study.method].inputs:
        for cohort_name in study.train:
            if project.config.cohorts[cohort_name].pam50:
                parents |= depend_on_whole(format_step_id(PAM50, cohort_name))
    parents |= get_prior_training_parents(project.config, study_name, input_key)
    for cohort_name in study.train:
        labels_id = format_step_id(LABELS, cohort_name)
        parents[labels_id] = (*parents.get(labels_id, ()), study_name)
    return parents


def load_current_model(context: StepContext, study_name: str) -> StoredModel:
    """Load the model version that the `model` step of study `study_name` last recorded.

    Raises:
        MolPathError: The directory of an imported model now holds another version.
    """
    version = context.get_data(format_study_key(study_name, "model"))["model_version"]
    study = context.project.config.studies[study_name]
    if not isinstance(study, Imported):
        return load_model(context.project.store.models / study_name / version)
    model = load_model(study.manifest.folder)
    if model.version != version:
        raise MolPathError(f"{model.directory} has been replaced. Run `molpath run`.")
    return rename_imported_target(study, model)


def rename_imported_target(study: Study, model: StoredModel) -> StoredModel:
    """Rename the target of `model` to the target column of `study`, if each has only one."""
    column_names = get_target_names(study)
    if len(column_names) > 1 or len({target.name for target in model.targets}) > 1:
        return model
    targets = [replace(target, name=column_names[0]) for target in model.targets]
    return replace(model, targets=targets)


def load_study_patients(
    context: StepContext, study_name: str, cohort_name: str, input_key: str
) -> list[Patient]:
    """Load a study's patients in one cohort, with their bags and the method's patient columns.

    Args:
        context: The context of a step that depends on the cohort's input and `labels` steps.
        study_name: The name of the study.
        cohort_name: The name of the cohort.
        input_key: The key of the study's input asset.
    """
    columns_by_patient = load_patient_columns(context, study_name, cohort_name)
    return [
        replace(patient, columns=columns_by_patient.get(patient.id, {}))
        for patient in load_bags(context, study_name, cohort_name, input_key)
    ]


def load_training_patients(
    context: StepContext, study_name: str, input_key: str
) -> dict[str, list[Patient]]:
    """Load the patients that the study's method accepts, by training cohort.

    Args:
        context: The context of a step that has the parents from `get_training_parents`.
        study_name: The name of the study.
        input_key: The key of the study's input asset.
    """
    study = context.project.config.studies[study_name]
    method = METHODS[study.method]
    options = parse_options(study)
    uses_wild_type = "wild_type" in method.inputs
    patients_by_cohort = {}
    for cohort_name in study.train:
        labels = context.read_table(format_step_id(LABELS, cohort_name), "labels", study=study_name)
        non_wild_type_ids = set(labels.filter(pl.col("label").ne_missing(WILD_TYPE))["patient_id"])
        profile_by_patient = {}
        if format_step_id(PAM50, cohort_name) in context.step.parents:
            calls = context.read_table(
                format_step_id(PAM50, cohort_name), "pam50_calls", is_used=True
            )
            profile_by_patient = {
                patient_id: tuple(profile)
                for patient_id, profile in calls.select("patient_id", "profile").iter_rows()
            }
        patients_by_cohort[cohort_name] = [
            replace(
                patient,
                expression=profile_by_patient.get(patient.id),
                is_all_wild_type=uses_wild_type and patient.id not in non_wild_type_ids,
            )
            for patient in load_study_patients(context, study_name, cohort_name, input_key)
            if not method.get_exclusion_reason(options, patient)
        ]
    return patients_by_cohort


def plan_models(
    context: StepContext, study_name: str, patients_by_cohort: dict[str, list[Patient]]
) -> Iterator[ModelPlan]:
    """Yield a model plan for each target of a study, and for each variant of that target.

    Args:
        context: The context of a step that has the parents from `get_training_parents`.
        study_name: The name of the study.
        patients_by_cohort: The patients of each training cohort.

    Raises:
        ConfigError: The method does not support a target's kind, or a `time_unit` is missing.
    """
    config = context.project.config
    study = config.studies[study_name]
    method = METHODS[study.method]
    kinds_by_cohort = [require_labels(context, study_name, name)["kinds"] for name in study.train]
    has_time_columns = isinstance(study.target, Outcome) and isinstance(study.target.time, tuple)
    has_time_units = all(config.cohorts[name].time_unit for name in study.train)
    if has_time_columns and len(study.train) > 1 and not has_time_units:
        raise ConfigError(
            f"studies.{study_name}: to pool times, set `time_unit` on each training cohort."
        )
    base_model = load_current_model(context, study.init_from) if study.init_from else None
    prior_training = load_prior_training(context, study_name, base_model)
    add_split_plan = partial(
        _add_split_plan, context, study_name, patients_by_cohort, prior_training
    )
    # Only the `labels` step knows the genes of a screen.
    screen_genes = require_labels(context, study_name, study.train[0]).get("genes")
    target_names = screen_genes or get_target_names(study)
    for target_name, *cohort_kinds in zip(target_names, *kinds_by_cohort, strict=True):
        kind = "number" if "number" in cohort_kinds else cohort_kinds[0]
        if kind not in method.targets:
            raise ConfigError(
                f"studies.{study_name}.target: {study.method} cannot predict a {kind} target."
            )
        variants = [Variant()]
        if method.fits_per_preparation:
            variants = _list_preparation_variants(patients_by_cohort)
        for variant in variants:
            main_plan = add_split_plan(ModelPlan(target_name, kind, variant))
            yield main_plan
            if main_plan.split_plan:
                classes = main_plan.split_plan.target.classes
                for method_variant in method.get_variants(parse_options(study), classes):
                    yield add_split_plan(ModelPlan(target_name, kind, method_variant))


def _list_preparation_variants(patients_by_cohort: dict[str, list[Patient]]) -> list[Variant]:
    """Return a variant for non-frozen slides and one for frozen slides, where each exist.

    The first variant is the main one, and is unnamed. Unknown preparation counts as non-frozen.
    """
    preparations = {
        bag.preparation
        for patients in patients_by_cohort.values()
        for patient in patients
        for bag in patient.slides
    }
    if preparations == {_FROZEN}:
        return [Variant(preparations=(_FROZEN,))]
    non_frozen_preparations = {None, "ffpe"} | (preparations - {_FROZEN})
    variants = [Variant(preparations=tuple(sorted(non_frozen_preparations, key=str)))]
    if _FROZEN in preparations:
        variants.append(Variant(_FROZEN, (_FROZEN,)))
    return variants


def _add_split_plan(
    context: StepContext,
    study_name: str,
    patients_by_cohort: dict[str, list[Patient]],
    prior_training: PriorTraining,
    plan: ModelPlan,
) -> ModelPlan:
    """Return `plan` with its split plan, or with the reason why the data cannot be split."""
    from molpath_platform.studies.splits import build_split_plan

    config = context.project.config
    study = config.studies[study_name]
    if plan.variant.versus_rest:
        study = study.model_copy(update={"classes": ()})
    try:
        examples = []
        for example in _build_examples(context, study_name, plan.target, patients_by_cohort):
            if patient := filter_variant_slides(plan.variant, example.patient):
                label = map_variant_label(plan.variant, example.label)
                examples.append(replace(example, patient=patient, label=label))
        split_plan = build_split_plan(examples, plan.kind, study, config.seed, prior_training)
    except StudyError as error:
        return replace(plan, reason=str(error))
    return replace(plan, split_plan=split_plan, prior_training=prior_training)


def _build_examples(
    context: StepContext,
    study_name: str,
    target_name: str | None,
    patients_by_cohort: dict[str, list[Patient]],
) -> list[Example]:
    """Join patients to their labels, and merge a patient who is in several cohorts."""
    example_by_key: dict[str, Example] = {}
    for cohort_name, patients in patients_by_cohort.items():
        labels = context.read_table(format_step_id(LABELS, cohort_name), "labels", study=study_name)
        row_by_patient = (
            labels.filter(pl.col("target").eq_missing(target_name))
            .select("patient_id", "label", "time", "event", "site", "given_fold", "held_out")
            .rows_by_key("patient_id", named=True, unique=True)
        )
        for patient in patients:
            example = Example(patient, cohort_name, **row_by_patient[patient.id])
            patient_key = normalize_key(patient.id)
            if patient_key in example_by_key:
                example = _merge_examples(example_by_key[patient_key], example)
            example_by_key[patient_key] = example
    return list(example_by_key.values())


def _merge_examples(first: Example, second: Example) -> Example:
    """Combine the slides of two examples of one patient. Raise StudyError if the labels differ."""
    outcomes = {
        (get_class_key(example.label or ""), example.time, example.event)
        for example in (first, second)
        if example.is_labelled
    }
    if len(outcomes) > 1:
        raise StudyError(
            f"Patient {second.patient.id} has different labels in {first.cohort} and "
            f"{second.cohort}. If they are two people, set `patient_prefix` on one cohort."
        )
    bag_by_digest = {
        bag.content_digest: bag for bag in (*first.patient.slides, *second.patient.slides)
    }
    merged_patient = replace(first.patient, slides=list(bag_by_digest.values()))
    return replace(first if first.is_labelled else second, patient=merged_patient)
