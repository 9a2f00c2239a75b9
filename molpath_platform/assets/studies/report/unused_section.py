"""The section of a report that lists the inputs that were supplied but are not used."""

from collections.abc import Iterator

import polars as pl

from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.engine.steps import WHOLE
from molpath_platform.reports.content import ReportTable, Section
from molpath_platform.warehouse.unused_inputs import TABLE_NAME, summarize_unused

_HEADER = ("Cohort", "Kind", "Source", "Count", "Items and reason")


def build_unused_sections(study: StudyResults) -> Iterator[Section]:
    """Yield a section with the `unused_inputs` rows of the report's parents, if there are any."""
    context = study.context
    frames = [
        context.read_table(step_id, TABLE_NAME)
        for step_id, facets in context.step.parents.items()
        if {WHOLE, TABLE_NAME} & set(facets)
        and (record := context.records[step_id])
        and TABLE_NAME in record.tables
    ]
    if not frames:
        return
    rows = [
        [cohort, kind, source, f"{item_count:,}", f"{examples}: {reason}" if examples else reason]
        for (cohort,), frame in pl.concat(frames).group_by("cohort", maintain_order=True)
        for kind, source, item_count, examples, reason in summarize_unused(frame)
    ]
    text = f"These inputs were supplied but are not used. The table {TABLE_NAME} names them."
    yield Section("Unused inputs", text, [ReportTable("", _HEADER, rows, has_ids=True)])
