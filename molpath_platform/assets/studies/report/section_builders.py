"""The functions that build a report's sections, in display order."""

from collections.abc import Callable, Iterable

from molpath_platform.assets.studies.report import (
    added_value_section,
    analysis_sections,
    calibration_section,
    comparison_sections,
    decision_sections,
    inclusion_section,
    patient_section,
    review_section,
    shift_section,
    slide_section,
    subgroup_section,
    target_sections,
    unused_section,
)
from molpath_platform.assets.studies.report.results import StudyResults, TargetResults
from molpath_platform.reports.content import Section

TARGET_SECTION_BUILDERS: tuple[Callable[[TargetResults], Iterable[Section]], ...] = (
    target_sections.build_result_sections,
    calibration_section.build_calibration_sections,
    added_value_section.build_added_value_sections,
    slide_section.build_slide_sections,
    subgroup_section.build_subgroup_sections,
    decision_sections.build_decision_sections,
    target_sections.build_member_sections,
    target_sections.build_method_sections,
)
"""Called for each target and variant that has a model, whatever its kind."""
STUDY_SECTION_BUILDERS: tuple[Callable[[StudyResults], Iterable[Section]], ...] = (
    added_value_section.build_added_value_summary,
    lambda study: analysis_sections.build_analysis_sections(study.context, study.name),
    patient_section.build_patient_sections,
    shift_section.build_shift_sections,
    comparison_sections.build_expression_sections,
    comparison_sections.build_comparison_sections,
    review_section.build_review_sections,
    inclusion_section.build_inclusion_sections,
    unused_section.build_unused_sections,
)
"""Called once, after the targets."""
