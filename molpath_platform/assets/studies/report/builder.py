"""Assemble a study's sections, summary and methods text into its report."""

from dataclasses import replace

from molpath_platform.assets.studies.report.methods_text import build_methods_paragraphs
from molpath_platform.assets.studies.report.results import StudyResults, TargetResults
from molpath_platform.assets.studies.report.section_builders import (
    STUDY_SECTION_BUILDERS,
    TARGET_SECTION_BUILDERS,
)
from molpath_platform.assets.studies.report.summary import build_summary
from molpath_platform.engine.context import StepContext
from molpath_platform.reports.content import Report, Section


def build_study_report(
    context: StepContext, study_name: str, *, reads_slides: bool = True
) -> Report:
    """Build the content of a study's report. It draws no figure and writes no file.

    Args:
        context: A context that can read the parents of the study's report step.
        study_name: The study's key in the config.
        reads_slides: Whether to render galleries and heat maps from the slides.
    """
    study = StudyResults(context, study_name, reads_slides=reads_slides)
    sections_by_target = {target: _build_target_sections(target) for target in study.targets}
    study_sections = [section for build in STUDY_SECTION_BUILDERS for section in build(study)]
    main_sections = [sections_by_target[target] for target in study.main_targets]
    summary = build_summary(study, main_sections, study_sections)
    sections = [section for sections in sections_by_target.values() for section in sections]
    sections += study_sections
    model = study.model
    subtitle = f"{model.method} · model {model.version} · trained {model.trained_at[:10]}"
    methods = build_methods_paragraphs(study, sections)
    title = study.display.get_name(study_name)
    return Report(title, subtitle, summary, sections, methods, study.simulated)


def _build_target_sections(results: TargetResults) -> list[Section]:
    target = results.target
    sections = [Section(results.title, f"No model. {target.reason}", has_ids=True)]
    if target.members:
        sections = [section for build in TARGET_SECTION_BUILDERS for section in build(results)]
    is_collapsed = results.study.is_screen or target.variant.versus_rest is not None
    return [
        replace(section, subject=target.title, is_collapsed=is_collapsed) for section in sections
    ]
