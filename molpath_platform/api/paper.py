"""Export a study's figures, tables and texts for a manuscript."""

from dataclasses import dataclass
from pathlib import Path

from molpath_platform.api.parameters import ParameterError, require_name
from molpath_platform.api.results import ProjectResults
from molpath_platform.assets.graph import build_analysis_steps, load_results
from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.studies.report.builder import build_study_report
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.engine.freshness import (
    StepState,
    describe_causes,
    include_ancestors,
    make_plan,
)
from molpath_platform.errors import ConfigError
from molpath_platform.exports.destination import require_not_input
from molpath_platform.exports.paper.checklist import build_checklist
from molpath_platform.exports.paper.directory import write_export_directory
from molpath_platform.exports.paper.files import PaperFiles
from molpath_platform.exports.paper.flow import build_flow_figure
from molpath_platform.exports.paper.identifiers import IdRedactor, collect_ids
from molpath_platform.exports.paper.population import load_population
from molpath_platform.exports.paper.table_one import build_table_one


@dataclass(frozen=True)
class PaperExport:
    """Describe an export for a manuscript."""

    directory: Path
    files: list[Path]
    omitted: list[str]
    """The titles of the figures and tables that were left out, because they may hold ids."""
    is_simulated: bool
    warnings: list[str]
    """The analyses and comparisons that are not current, with the causes."""


def export_paper(
    results: ProjectResults, study_name: str, directory: Path, *, with_ids: bool
) -> PaperExport:
    """Write the files of one study. `Project.export_paper` documents the parameters."""
    require_name("study", study_name, results.config.studies, "study")
    if not isinstance(with_ids, bool):
        raise ParameterError("with_ids", f"expected True or False, not {with_ids!r}.")
    require_not_input(results.project.root, results.config, directory)
    report_key = format_study_key(study_name, "report")
    warnings = _check_freshness(results, study_name, report_key)
    context = load_results(results.project, report_key)
    report = build_study_report(context, study_name, reads_slides=False)
    study = StudyResults(context, study_name, reads_slides=False)
    populations = [load_population(study, cohort) for cohort in study.study.cohorts]
    groups = [group for population in populations for group in population.groups]
    files = PaperFiles(None if with_ids else IdRedactor(collect_ids(results.context)))
    files.add_report(
        report,
        build_table_one(study, results.context, groups),
        build_flow_figure(study, populations),
        build_checklist(study, report, populations),
    )
    paths = [directory / name for name in files.content_by_name]
    for parent in {path.parent for path in paths}:
        require_not_input(results.project.root, results.config, parent)
    write_export_directory(directory, files.content_by_name)
    return PaperExport(directory, sorted(paths), files.omitted_titles, report.simulated, warnings)


def _check_freshness(results: ProjectResults, study_name: str, report_key: str) -> list[str]:
    """Refuse results that are not current, since the methods text describes the present config.

    Returns:
        A warning for each optional part of the report that is not current.
    """
    steps = {step.id: step for step in build_analysis_steps(results.project)}
    report_step = steps[report_key]
    ancestor_ids = include_ancestors(steps, report_step.parents)
    ancestors = {step.id: step for step in steps.values() if step.id in ancestor_ids}
    plan = make_plan(ancestors, results.project.store)
    warnings = []
    for step_id in report_step.parents:
        if plan[step_id].state == StepState.CURRENT:
            continue
        cause = describe_causes(ancestors, plan, step_id) or ""
        if step_id in report_step.required:
            raise ConfigError(
                f"The results of study {study_name} are not current, so the methods text might not "
                f"describe them. Run `molpath run`. {cause}"
            )
        warnings.append(f"{step_id} is not current. {cause}")
    return warnings
