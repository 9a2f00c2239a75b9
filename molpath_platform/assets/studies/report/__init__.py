"""The step that writes a study's HTML report."""

from dataclasses import replace
from functools import partial

from molpath_platform.assets.cohorts.labels import format_reasons_facet
from molpath_platform.assets.cohorts.reviews import REVIEWS
from molpath_platform.assets.cohorts.samples import UNMATCHED_SAMPLES
from molpath_platform.assets.plan import (
    CLINICAL,
    LABELS,
    PATIENTS,
    SLIDES,
    AssetPlan,
    format_study_key,
)
from molpath_platform.assets.studies.calibration import get_calibration_parents
from molpath_platform.assets.studies.covariate_steps import list_result_step_ids
from molpath_platform.assets.studies.expression_tests import build_expression_test_steps
from molpath_platform.assets.studies.report.project_page import (
    get_analysis_settings,
    get_project_page_name,
    list_analysis_ids,
)
from molpath_platform.assets.tiles.patches import format_patches_key
from molpath_platform.assets.unused_keys import build_unused_key_steps
from molpath_platform.config.cohorts import MOLECULAR_KEYS
from molpath_platform.config.schema import Config
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.warehouse import unused_inputs


def build_report_step(project: Project, name: str, asset_plan: AssetPlan) -> Step:
    """Build the report step of a study.

    Args:
        project: The project that defines the study.
        name: The study name.
        asset_plan: The project's asset plan.
    """
    config = project.config
    input_spec = asset_plan.input_spec_by_study.get(name)
    study = config.studies[name]
    asset_keys = [
        SLIDES,
        LABELS,
        asset_plan.get_input_key(name),
        format_study_key(name, "predictions"),
    ]
    if input_spec:
        asset_keys.append(format_patches_key(input_spec.tiling))
    optional_parents = [
        *list_analysis_ids(config, name),
        *(step.id for step in build_expression_test_steps(project, name)),
        *(format_step_id(REVIEWS, cohort) for cohort in study.cohorts),
        *list_result_step_ids(config, name),
        "comparisons",
    ]
    parents = depend_on_whole(
        format_study_key(name, "model"), format_study_key(name, "metrics"), *optional_parents
    )
    parents["comparisons"] = (name,)
    parents |= get_calibration_parents(name, study)
    parents |= depend_on_whole(
        *(format_step_id(key, cohort) for key in asset_keys for cohort in study.cohorts)
    )
    parents |= {
        format_step_id(LABELS, cohort): (name, format_reasons_facet(name))
        for cohort in study.cohorts
    }
    table_parents = _get_table_parents(config, name)
    optional_parents += table_parents.keys() - parents.keys()
    parents = table_parents | parents
    parents |= depend_on_whole(*(step.id for step in build_unused_key_steps(config, asset_plan)))
    settings = {
        "study": study.model_dump(exclude={"tiles", "encoder", "manifest"}),
        "simulated": config.simulated,
        "project page": get_project_page_name(config),
        **get_analysis_settings(config, name),
    }
    description = f"The verdict, results, patients and methods in one page: reports/{name}.html."
    asset = Asset(
        format_study_key(name, "report"),
        description,
        "results",
        code_version="2",
        kinds=("matplotlib",),
    )
    return Step(
        asset,
        None,
        partial(_materialize_report, name),
        parents,
        settings,
        optional=frozenset(optional_parents),
    )


def _get_table_parents(config: Config, study_name: str) -> dict[str, tuple[str, ...]]:
    """Return the steps that read the tables of a study's cohorts, for their unused inputs."""
    step_ids: list[str] = []
    for name in config.studies[study_name].cohorts:
        cohort = config.cohorts[name]
        keys = [key for key in MOLECULAR_KEYS if getattr(cohort, key)]
        if keys:
            keys.append(UNMATCHED_SAMPLES)
        step_ids += (format_step_id(key, name) for key in (CLINICAL, PATIENTS, *keys))
    return dict.fromkeys(step_ids, (unused_inputs.TABLE_NAME,))


def _materialize_report(name: str, context: StepContext) -> StepOutput:
    from molpath_platform.assets.studies.report.builder import build_study_report
    from molpath_platform.assets.studies.report.writer import write_report

    report = build_study_report(context, name)
    project_url = f"{get_project_page_name(context.project.config)}.html"
    output = write_report(context, report, name, project_url)
    summary = report.summary
    # The project page lists these, and must hold no patient id.
    listing = {
        "result": "\n".join(
            f"{headline.label}: {headline.value}"
            + (f" ({headline.detail})" if headline.detail else "")
            for headline in summary.headlines
        ),
        "verdict": summary.verdict,
        "status": summary.status,
        "simulated": report.simulated,
    }
    return replace(output, data=output.data | listing)
