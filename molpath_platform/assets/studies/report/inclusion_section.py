"""The section of a report that accounts for each cohort's slides and patients."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from molpath_platform.assets.inputs.bags import read_input_table
from molpath_platform.assets.plan import LABELS, SLIDES, format_study_key
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.assets.tiles.patches import format_patches_key
from molpath_platform.engine.steps import format_step_id
from molpath_platform.reports.content import Finding, ReportTable, Section
from molpath_platform.reports.formatting import format_count
from molpath_platform.reports.inclusion import build_inclusion_table, find_drop_reasons
from molpath_platform.warehouse.schema import Row

_NO_REASON = "excluded by the method"


def build_inclusion_sections(study: StudyResults) -> Iterator[Section]:
    """Yield the counts of found, dropped and scored slides in each cohort of `study`."""
    tables = [_build_inclusion_table(study, cohort) for cohort in study.study.cohorts]
    counts = pl.concat(table.data for table in tables if table.data is not None)
    slide_counts = dict(counts.group_by("stage").agg(pl.sum("slides")).iter_rows())
    patient_count = study.patient_predictions["patient_id"].n_unique()
    text = (
        f"Scored: {format_count(slide_counts['scored'], 'slide')} of "
        f"{format_count(patient_count, 'patient')}."
    )
    if unscored_count := len(list_unscored_patients(study)):
        text += f" Not scored: {format_count(unscored_count, 'patient')}."
    if unfamiliar_count := slide_counts.get("unfamiliar"):
        text += f" Unlike the training slides: {format_count(unfamiliar_count, 'slide')}."
    if seen_count := slide_counts.get("seen"):
        text += f" Used in training, so not evaluated: {format_count(seen_count, 'slide')}."
    yield Section("Inclusion", tables=tables, findings=[Finding("Inclusion", "info", text)])


def list_unscored_patients(study: StudyResults) -> list[Row]:
    """Return the `patient_id`, `cohort` and `reason` of those with a slide but no prediction.

    Cohorts may share a directory, so a patient who is scored in any of them is omitted.
    """
    rows: dict[str, Row] = {}
    for cohort in study.study.cohorts:
        stages = _read_slide_stages(study, cohort)
        slides = (
            stages[0]
            .drop_nulls("patient_id")
            .join(study.patient_predictions, on="patient_id", how="anti")
        )
        reason_by_slide = find_drop_reasons(stages) if len(slides) else {}
        for patient_id, slide_ids in sorted(slides.group_by("patient_id").agg("slide_id").rows()):
            reasons = sorted({reason_by_slide.get(slide_id, _NO_REASON) for slide_id in slide_ids})
            rows.setdefault(
                patient_id,
                {"cohort": cohort, "patient_id": patient_id, "reason": "; ".join(reasons)},
            )
    return list(rows.values())


def _read_slide_stages(study: StudyResults, cohort: str) -> list[pl.DataFrame]:
    """Read the `stages` of `build_inclusion_table` for one `cohort` of `study`."""
    context = study.context
    slides = context.read_table(format_step_id(SLIDES, cohort), "slide_files")
    study_slides = context.read_table(
        format_step_id(LABELS, cohort), "study_slides", study=study.name
    )
    stages = [slides, study_slides.rename({"left_out": "reason"})]
    if input_spec := study.asset_plan.input_spec_by_study.get(study.name):
        patches_id = format_step_id(format_patches_key(input_spec.tiling), cohort)
        stages.append(slides.select("slide_id", reason="image_reason"))
        stages.append(context.read_table(patches_id, "slide_quality"))
    stages.append(read_input_table(context, study.asset_plan.get_input_key(study.name), cohort))
    return stages


def _build_inclusion_table(study: StudyResults, cohort: str) -> ReportTable:
    context = study.context
    predictions_id = format_step_id(format_study_key(study.name, "predictions"), cohort)
    predictions = context.read_table(predictions_id, "slide_predictions")
    labels = context.read_table(format_step_id(LABELS, cohort), "labels", study=study.name)
    stages = _read_slide_stages(study, cohort)
    table = build_inclusion_table(cohort, stages, predictions, labels)
    return replace(table, caption=study.display.get_name(cohort))
