"""Build the steps that a study has if it sets `covariates` or `subgroups`."""

from collections.abc import Iterator
from functools import partial

from molpath_platform.assets.cohorts.labels import format_baseline_facet
from molpath_platform.assets.plan import LABELS, format_study_key
from molpath_platform.assets.studies import columns
from molpath_platform.config.schema import Config
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id

ADDED_VALUE = "added_value"
SUBGROUPS = "subgroups"
_ADDED_VALUE_TABLES = (
    "added_value",
    "patient_predictions",
    "repeat_predictions",
    "patient_scores",
    "metrics",
    "confusion",
)


def list_result_step_ids(config: Config, study_name: str) -> list[str]:
    """Return the ids of the steps with the added value and the subgroups of `study_name`."""
    study = config.studies[study_name]
    settings = {ADDED_VALUE: study.covariates, SUBGROUPS: study.subgroups}
    return [format_study_key(study_name, name) for name, value in settings.items() if value]


def build_covariate_steps(project: Project, study_name: str) -> Iterator[Step]:
    """Yield the steps that the `covariates` and `subgroups` of the study `study_name` need."""
    study = project.config.studies[study_name]
    if not study.covariates and not study.subgroups:
        return
    columns_step = columns.build_columns_step(project, study_name)
    yield columns_step
    predictions_key = format_study_key(study_name, "predictions")
    parents = depend_on_whole(
        format_study_key(study_name, "model"),
        *(format_step_id(predictions_key, cohort_name) for cohort_name in study.cohorts),
    )
    label_facets = (study_name, format_baseline_facet(study_name))
    parents |= {format_step_id(LABELS, name): label_facets for name in study.cohorts}
    settings: dict[str, object] = {"seed": project.config.seed, "train": study.train}
    if study.covariates:
        asset = Asset(
            format_study_key(study_name, ADDED_VALUE),
            "Models of the covariates alone and with the slides, and the gain from the slides.",
            f"studies/{study_name}",
            _ADDED_VALUE_TABLES,
            code_version="2",
            kinds=("scipy",),
        )
        yield Step(
            asset,
            None,
            partial(_materialize_added_value, study_name),
            parents | {columns_step.id: (columns.COVARIATES,)},
            settings | {"covariates": study.covariates, "model": study.model},
        )
    if study.subgroups:
        asset = Asset(
            format_study_key(study_name, SUBGROUPS),
            "Metrics in each subgroup of patients, with tests of heterogeneity.",
            f"studies/{study_name}",
            ("subgroup_metrics",),
            code_version="2",
            kinds=("scipy",),
        )
        materialize = partial(_materialize_subgroups, study_name)
        subgroup_parents = parents | {columns_step.id: (columns.SUBGROUPS,)}
        settings["positive_class"] = study.threshold and study.threshold.class_name
        yield Step(asset, None, materialize, subgroup_parents, settings)


def _materialize_added_value(study_name: str, context: StepContext) -> StepOutput:
    from molpath_platform.assets.studies.added_value import AddedValueEvaluator

    return AddedValueEvaluator(context, study_name).build_output()


def _materialize_subgroups(study_name: str, context: StepContext) -> StepOutput:
    from molpath_platform.assets.studies.subgroups import evaluate_subgroups

    return evaluate_subgroups(context, study_name)
