"""Build the graph of steps for a project's config, in dependency order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from molpath_platform.assets.analyses.associations import build_association_step
from molpath_platform.assets.analyses.survival import build_survival_step
from molpath_platform.assets.cohorts.clinical import build_clinical_step, build_patients_step
from molpath_platform.assets.cohorts.labelled_tiles import build_unused_tile_steps
from molpath_platform.assets.cohorts.labels import build_labels_step
from molpath_platform.assets.cohorts.molecular import build_gene_set_steps, build_molecular_steps
from molpath_platform.assets.cohorts.pam50 import build_pam50_steps
from molpath_platform.assets.cohorts.reviews import build_reviews_step
from molpath_platform.assets.cohorts.samples import build_unmatched_sample_steps
from molpath_platform.assets.cohorts.slides import build_slides_step
from molpath_platform.assets.encoders import build_encoder_step
from molpath_platform.assets.inputs.feature_files import build_feature_steps
from molpath_platform.assets.inputs.shared_reads import share_tile_reads
from molpath_platform.assets.inputs.steps import build_input_step
from molpath_platform.assets.plan import AssetPlan, format_association_key, format_survival_key
from molpath_platform.assets.studies.calibration import build_calibration_steps
from molpath_platform.assets.studies.comparisons import build_comparison_steps
from molpath_platform.assets.studies.covariate_steps import build_covariate_steps
from molpath_platform.assets.studies.expression_tests import build_expression_test_steps
from molpath_platform.assets.studies.metrics import build_metrics_step
from molpath_platform.assets.studies.model import build_model_step
from molpath_platform.assets.studies.predictions import build_predictions_step
from molpath_platform.assets.studies.report import build_report_step
from molpath_platform.assets.studies.report.project_page import build_project_report_steps
from molpath_platform.assets.studies.screen import build_gene_steps
from molpath_platform.assets.tiles.gates import build_gate_steps
from molpath_platform.assets.tiles.patches import build_patches_step
from molpath_platform.assets.tiles.stain import build_stain_step
from molpath_platform.assets.unused_keys import build_unused_key_steps
from molpath_platform.assets.user_definitions import DefinitionIndex
from molpath_platform.assets.warehouse.publish import append_final_steps
from molpath_platform.assets.warehouse.sql import SQL_GROUP, build_sql_steps
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.freshness import include_ancestors
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Step
from molpath_platform.engine.workers import InlineWorkers
from molpath_platform.methods.registry import resolve_study_name


def build_steps(project: Project, index: DefinitionIndex | None = None) -> dict[str, Step]:
    """Return every step of `project` by id, parents first.

    Each step reads its sources once, so that a run ends even while slides keep arriving.

    Args:
        project: The project.
        index: Its own definitions. By default, those that were last imported.
    """
    steps = [replace(step, sources=cache(step.sources)) for step in build_analysis_steps(project)]
    sql_models, sql_tests = build_sql_steps(project, steps)
    step_by_id = {step.id: step for step in (*steps, *sql_models)}
    return append_final_steps(project, step_by_id, sql_tests, index)


def build_analysis_steps(project: Project) -> list[Step]:
    """Return the steps of `project`, parents first, without the SQL models and the warehouse."""
    asset_plan = AssetPlan(project)
    return _sort_topologically(
        [
            *build_unused_key_steps(project.config, asset_plan),
            *_iter_cohort_steps(project),
            *share_tile_reads(_iter_slide_steps(project, asset_plan), asset_plan),
            *_iter_study_steps(project, asset_plan),
        ]
    )


def load_results(project: Project, step_id: str | None = None) -> StepContext:
    """Return a context that reads the last stored results without running any step.

    Args:
        project: The project to read.
        step_id: The step whose parents' results to load. By default, load those of all steps.
    """
    steps = {step.id: step for step in build_analysis_steps(project)}
    step = steps[step_id] if step_id else next(iter(steps.values()))
    record_ids = step.parents if step_id else steps
    records = {record_id: project.store.get_record(record_id) for record_id in record_ids}
    return StepContext(project, step, records, InlineWorkers())


def select_steps(
    project: Project, steps: dict[str, Step], studies: Sequence[str], cohorts: Sequence[str]
) -> dict[str, Step]:
    """Select the requested steps, their ancestors, and the SQL and result steps that follow.

    Args:
        project: The project that `steps` belong to.
        steps: All steps by id, parents first.
        studies: The values of `--study`. If empty, do not filter by study.
        cohorts: The values of `--cohort`. If empty, do not filter by cohort.
    """
    if not studies and not cohorts:
        return steps
    study_steps = _filter_by_study(project, steps, studies)
    requested_ids = [step.id for step in study_steps if not cohorts or step.cohort in cohorts]
    selected_ids = include_ancestors(steps, requested_ids)
    for step in steps.values():
        root_group = step.asset.group.split("/")[0]
        is_candidate = step in study_steps or root_group in (SQL_GROUP, "results")
        if (
            is_candidate
            and step.cohort is None
            and step.parents
            and selected_ids.issuperset(step.required)
        ):
            selected_ids.add(step.id)
    return {step_id: step for step_id, step in steps.items() if step_id in selected_ids}


def _filter_by_study(
    project: Project, steps: dict[str, Step], study_names: Sequence[str]
) -> list[Step]:
    """Return the steps of `study_names` and the analyses of their predictions, or all if empty."""
    if not study_names:
        return list(steps.values())
    config = project.config
    groups = {f"studies/{study_name}" for study_name in study_names}
    analysis_ids = {
        format_survival_key(name)
        for name, analysis in config.survival.items()
        if resolve_study_name(config, analysis.by) in study_names
    }
    analysis_ids |= {
        format_association_key(name)
        for name, analysis in config.associations.items()
        if resolve_study_name(config, analysis.by) in study_names
    }
    return [
        step for step in steps.values() if step.asset.group in groups or step.id in analysis_ids
    ]


def _sort_topologically(steps: list[Step]) -> list[Step]:
    """Keep the order of `steps`, but move each step's ancestors before it.

    This depth-first order determines the row order of the tables. `graphlib` sorts level by level,
    which gives a different order.
    """
    step_by_id = {step.id: step for step in steps}
    sorted_steps: dict[str, Step] = {}

    def visit_step(step: Step) -> None:
        if step.id not in sorted_steps:
            for parent_id in step.parents:
                visit_step(step_by_id[parent_id])
            sorted_steps[step.id] = step

    for step in steps:
        visit_step(step)
    return list(sorted_steps.values())


def _iter_cohort_steps(project: Project) -> Iterator[Step]:
    config = project.config
    study_cohort_names = {name for study in config.studies.values() for name in study.cohorts}
    for cohort_name, cohort in config.cohorts.items():
        yield build_clinical_step(project, cohort_name)
        yield from build_molecular_steps(project, cohort_name)
        yield from build_pam50_steps(project, cohort_name)
        if cohort.input_directory:
            yield build_slides_step(project, cohort_name)
        yield from build_unused_tile_steps(cohort_name, cohort)
        yield build_patients_step(project, cohort_name)
        yield from build_unmatched_sample_steps(cohort_name, cohort)
        has_labels = cohort_name in study_cohort_names
        if has_labels:
            yield build_labels_step(project, cohort_name)
        if cohort.input_directory:
            yield build_reviews_step(project, cohort_name, has_labels=has_labels)
    yield from build_gene_set_steps(project)


def _iter_slide_steps(project: Project, asset_plan: AssetPlan) -> Iterator[Step]:
    for slug, weights in asset_plan.encoders.items():
        yield build_encoder_step(project, slug, weights)
    yield from build_feature_steps(project, asset_plan)
    # A gate that is trained before a cohort is tiled can score the tiles as they are decoded.
    for gate_name in project.config.gates:
        yield from build_gate_steps(project, asset_plan, gate_name)
    for tiling, cohort_names in asset_plan.tiled_cohorts.items():
        for cohort_name in cohort_names:
            yield build_patches_step(project, tiling, asset_plan.tilings[tiling], cohort_name)
            yield build_stain_step(project, tiling, asset_plan.tilings[tiling], cohort_name)
    for input_spec in asset_plan.input_specs.values():
        for cohort_name in input_spec.studies_by_cohort:
            yield build_input_step(project, asset_plan, input_spec, cohort_name)


def _iter_study_steps(project: Project, asset_plan: AssetPlan) -> Iterator[Step]:
    config = project.config
    for study_name, study in config.studies.items():
        input_key = asset_plan.get_input_key(study_name)
        yield from build_gene_steps(project, study_name)
        yield build_model_step(project, study_name, asset_plan)
        yield from build_calibration_steps(project, study_name, input_key)
        for cohort_name in study.cohorts:
            yield build_predictions_step(project, study_name, cohort_name, input_key)
        input_spec = asset_plan.input_spec_by_study.get(study_name)
        tiling = input_spec.tiling if input_spec else None
        yield build_metrics_step(project, study_name, input_key, tiling)
        yield from build_covariate_steps(project, study_name)
        yield from build_expression_test_steps(project, study_name)
    for analysis_name in config.survival:
        yield build_survival_step(project, analysis_name)
    for analysis_name in config.associations:
        yield build_association_step(project, analysis_name)
    yield from build_comparison_steps(project)
    for study_name in config.studies:
        yield build_report_step(project, study_name, asset_plan)
    yield from build_project_report_steps(project)
