"""The patient flow diagram: from each cohort's files to the patients that were analysed."""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from molpath_platform.assets.studies.report.inclusion_section import build_inclusion_sections
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.exports.paper.population import CohortPopulation
from molpath_platform.reports.content import ReportFigure
from molpath_platform.reports.figures.flow_diagram import FlowBox, draw_flow_diagram
from molpath_platform.reports.formatting import format_count

_SCHEMA = {
    "cohort": pl.String,
    "stage": pl.String,
    "detail": pl.String,
    "patients": pl.Int64,
    "slides": pl.Int64,
}
_CAPTION = (
    "A slide is counted at the first check that it fails, and a patient is excluded with their "
    "last slide. A patient is analysed if they have a label for at least one target."
)

type _Count = tuple[str, str | None, int | None, int | None]
"""The `stage`, `detail`, `patients` and `slides` of one row of the source data."""


def build_flow_figure(study: StudyResults, populations: Sequence[CohortPopulation]) -> ReportFigure:
    """Build the diagram of `populations`, which has one item for each cohort of `study`."""
    inclusion = pl.concat(
        table.data
        for section in build_inclusion_sections(study)
        for table in section.tables
        if table.data is not None
    )
    rows: list[tuple[object, ...]] = []
    columns = []
    for population in populations:
        counts = list(_iter_counts(inclusion.filter(cohort=population.cohort), population))
        title = study.display.get_name(population.cohort)
        rows += ((title, *count) for count in counts)
        columns.append(list(_iter_boxes(title, counts)))
    return ReportFigure(
        f"Patient flow: {study.display.get_name(study.name)}",
        partial(draw_flow_diagram, columns),
        pl.DataFrame(rows, _SCHEMA, orient="row"),
        caption=_CAPTION,
    )


def _iter_counts(inclusion: pl.DataFrame, population: CohortPopulation) -> Iterator[_Count]:
    patient_count, slide_count = inclusion.filter(stage="found").select("patients", "slides").row(0)
    yield "found", None, patient_count, slide_count
    if slide_count > population.slide_count:
        lost_patient_count = patient_count - population.patient_count
        yield "excluded", None, lost_patient_count, slide_count - population.slide_count
        for reason, count in inclusion.filter(stage="dropped").select("reason", "slides").rows():
            yield "excluded", reason, None, count
    yield "usable", None, population.patient_count, population.slide_count
    for reason, count in population.omitted_counts.items():
        yield "not analysed", reason, count, None
    for group in population.groups:
        is_labelled = group.labels["label"].count() or group.labels["time"].count()
        detail = group.split_title if is_labelled else f"{group.split_title}, without labels"
        yield "analysed", detail, len(group.patient_ids), group.slide_count


def _iter_boxes(cohort_title: str, counts: Sequence[_Count]) -> Iterator[FlowBox]:
    lines_by_stage: dict[str, list[str]] = {}
    for stage, detail, patient_count, slide_count in counts:
        amounts = ", ".join(
            format_count(count, noun)
            for count, noun in ((patient_count, "patient"), (slide_count, "slide"))
            if count is not None
        )
        line = f"{detail[0].upper()}{detail[1:].rstrip('.')}: {amounts}" if detail else amounts
        lines_by_stage.setdefault(stage, []).append(line)
    yield FlowBox([cohort_title, *lines_by_stage["found"]])
    if "excluded" in lines_by_stage:
        total, *reasons = lines_by_stage["excluded"]
        yield FlowBox([f"Excluded: {total}", *reasons], is_exclusion=True)
        yield FlowBox(["With usable slides", *lines_by_stage["usable"]])
    if "not analysed" in lines_by_stage:
        yield FlowBox(["Not analysed", *lines_by_stage["not analysed"]], is_exclusion=True)
    yield FlowBox(["Analysed", *lines_by_stage.get("analysed", ["0 patients"])])
