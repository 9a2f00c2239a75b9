"""Compute a study's `subgroup_metrics`."""

from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.studies import columns
from molpath_platform.assets.studies.metrics import load_scored_patients
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.cohorts.values import get_class_key
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import StepOutput
from molpath_platform.studies.evaluation import filter_labelled, iter_evaluation_sets
from molpath_platform.studies.subgroups import add_heterogeneity_q_values, compute_subgroup_rows
from molpath_platform.warehouse.schema import Row


def evaluate_subgroups(context: StepContext, study_name: str) -> StepOutput:
    """Evaluate the main model of each target of the study `study_name` in each subgroup."""
    config = context.project.config
    study = config.studies[study_name]
    threshold_key = get_class_key(study.threshold.class_name) if study.threshold else ""
    model = load_current_model(context, study_name)
    levels = context.read_table(format_study_key(study_name, columns.ASSET_NAME), columns.SUBGROUPS)
    rows: list[Row] = []
    for target in model.targets:
        if not target.members or target.kind == "none" or target.variant.name:
            continue
        id_columns = {"study": study_name, "model_version": model.version} | target.id_columns
        positive_class = {get_class_key(name): name for name in target.classes}.get(threshold_key)
        patients = filter_labelled(load_scored_patients(context, study_name, target), target)
        for scope, scope_rows in iter_evaluation_sets(patients, study.train):
            for (name,), subgroup_levels in levels.group_by("subgroup", maintain_order=True):
                predictions = scope_rows.join(
                    subgroup_levels, on=("cohort", "patient_id"), maintain_order="left"
                )
                for row in compute_subgroup_rows(predictions, target, config.seed, positive_class):
                    rows.append(id_columns | scope | {"subgroup": name} | row)
    add_heterogeneity_q_values(rows)
    return StepOutput({"subgroup_metrics": rows}, {"model_version": model.version})
