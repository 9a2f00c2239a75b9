"""The section of a report on reviews, and on the patients that they changed after a prediction."""

from collections.abc import Iterator

import polars as pl

from molpath_platform.assets.cohorts.reviews import REVIEWS
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.engine.steps import format_step_id
from molpath_platform.reports.content import Finding, ReportTable, Section
from molpath_platform.warehouse.schema import Row

_HEADER = ("Cohort", "Patient", "Slide", "Review", "Reason", "Reviewer", "Date", "After prediction")
_TITLE_BY_ACTION = {
    "exclude_slide": "Slide excluded",
    "exclude_region": "Region excluded",
    "keep_region": "Only a region kept",
    "flag_label": "Label flagged",
}
_NOTE_BY_STATUS = {
    "label_changed": ", then changed",
    "slide_missing": " (the slide is gone)",
    "slide_replaced": " (not applied: the slide was replaced)",
}
_BIAS_NOTE = (
    "Wrong calls get more scrutiny than right ones, so a change that follows a prediction tends to "
    "improve the metrics even when it is justified. Confirm the result on patients whom nobody "
    "reviewed."
)


def build_review_sections(study: StudyResults) -> Iterator[Section]:
    """Yield a section if any slide in the cohorts of `study` has a review."""
    step_ids = [format_step_id(REVIEWS, cohort_name) for cohort_name in study.study.cohorts]
    context = study.context
    frames = [context.read_table(id_, REVIEWS) for id_ in step_ids if context.records.get(id_)]
    if not any(map(len, frames)):
        return
    reviews = pl.concat(frames)
    is_relabelled = pl.col("changed_studies").list.contains(study.name)
    changes = reviews.filter((pl.col("status") == "applied") | is_relabelled)
    changed_count = changes["patient_id"].n_unique()
    unblinded_count = changes.filter("prediction_seen")["patient_id"].n_unique()
    flagged_count = reviews.filter(status="flagged")["patient_id"].n_unique()
    statement = (
        f"Reviews changed the slides or labels of {_format_patient_count(changed_count)}, "
        f"{unblinded_count:,} of them after their prediction was seen."
    )
    text = statement
    if flagged_count:
        text += f" The flagged label of {_format_patient_count(flagged_count)} is still used."
    rows = [_format_row(row) for row in reviews.iter_rows(named=True)]
    yield Section(
        "Reviews",
        text,
        [ReportTable("", _HEADER, rows, has_ids=True)],
        notices=[_BIAS_NOTE] if unblinded_count else [],
        findings=[Finding("Reviews", "warning" if unblinded_count else "info", statement)],
        methods=statement if changed_count else "",
    )


def _format_patient_count(count: int) -> str:
    return f"{count:,} {'patient' if count == 1 else 'patients'}"


def _format_row(row: Row) -> list[object]:
    return [
        row["cohort"],
        row["patient_id"],
        row["slide_id"],
        _TITLE_BY_ACTION[row["action"]] + _NOTE_BY_STATUS.get(row["status"], ""),
        row["reason"],
        row["reviewer"],
        f"{row['reviewed_at']:%Y-%m-%d}",
        "Yes" if row["prediction_seen"] else "No",
    ]
