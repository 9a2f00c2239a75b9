"""The first section of a report: whether the scored cohorts are like the training patients."""

from collections.abc import Iterator

import polars as pl

from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import format_list
from molpath_platform.reports.content import Finding, ReportTable, Section
from molpath_platform.reports.formatting import format_p_value
from molpath_platform.reports.verdict import SHIFT
from molpath_platform.warehouse.schema import Row

_HEADER = ("Cohort", "Patients tested", "Distance", "Spread ratio", "p", "Result")
_MIN_PATIENTS_FOR_POWER = 10
_SHIFT_ADVICE = (
    "The model's accuracy, probabilities and prediction sets may not hold for a shifted cohort, "
    "even where no slide is unfamiliar. Another tissue, stain, scanner or mix of classes can cause "
    "this. Rely only on metrics from labelled patients of the same cohort."
)
_LEGEND = (
    "The distance is between the mean features of the cohort and of the training patients, in "
    "units of one patient's distance from the mean. The spread ratio compares the patients' "
    "distances from the training mean with those of held-out training patients."
)


def build_shift_sections(study: StudyResults) -> Iterator[Section]:
    """Yield the verdict on each cohort of `study` that has patients outside the training."""
    asset_key = format_study_key(study.name, "predictions")
    rows = pl.concat(
        study.context.read_table(format_step_id(asset_key, cohort_name), "cohort_shift")
        for cohort_name in study.study.cohorts
    ).filter(pl.col("n") > 0)
    if rows.is_empty():
        return
    rows = rows.with_columns(cohort=pl.Series(list(map(study.display.get_name, rows["cohort"]))))
    table = ReportTable(
        "", _HEADER, [_format_row(row) for row in rows.iter_rows(named=True)], data=rows
    )
    section = Section("Cohort shift", tables=[table], findings=[_assess_shift(rows)])
    if rows["p"].count():
        section.text = _LEGEND
        section.methods = (
            "Each scored cohort's features were tested for a shift in mean or spread from those of "
            "the training patients."
        )
    if rows["is_shifted"].any():
        section.title = "Warning: cohort shift"
        section.notices = [_SHIFT_ADVICE]
    yield section


def _assess_shift(rows: pl.DataFrame) -> Finding:
    if names := rows.filter("is_shifted")["cohort"].to_list():
        text = (
            f"Cohort shift: the patients of {format_list(names)} differ from the training "
            "patients, "
            "so accuracy and probabilities may not hold for them."
        )
        return Finding(SHIFT, "warning", text)
    if names := rows.drop_nulls("reason")["cohort"].to_list():
        text = f"Not tested: it is unknown whether {format_list(names)} is like the training data."
        return Finding(SHIFT, "info", text)
    text = f"No difference from the training patients was detected in {format_list(rows['cohort'])}"
    if (rows["n"] < _MIN_PATIENTS_FOR_POWER).any():
        return Finding(SHIFT, "info", f"{text}, but so few patients can hide a large one.")
    return Finding(SHIFT, "pass", f"{text}.")


def _format_row(row: Row) -> list[object]:
    if row["reason"]:
        return [row["cohort"], f"{row['n']:,}", None, None, None, row["reason"]]
    result = "Shifted" if row["is_shifted"] else "No shift detected"
    if not row["is_shifted"] and row["n"] < _MIN_PATIENTS_FOR_POWER:
        result += ", but so few patients can hide a large one"
    numbers = (f"{row[column]:.2f}" for column in ("distance", "spread_ratio"))
    return [row["cohort"], f"{row['n']:,}", *numbers, format_p_value(row["p"]), result]
