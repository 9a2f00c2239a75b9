"""The searchable list of a study's patients, including those who were not scored."""

from collections.abc import Iterator, Sequence

import polars as pl

from molpath_platform.assets.studies.report.inclusion_section import list_unscored_patients
from molpath_platform.assets.studies.report.results import StudyResults, TargetResults
from molpath_platform.cohorts.patients import MUTANT
from molpath_platform.paths import format_viewer_url
from molpath_platform.reports.content import Cell, ReportTable, Section
from molpath_platform.reports.formatting import SPLIT_TITLES, format_number, format_probability
from molpath_platform.studies.roles import SEEN
from molpath_platform.warehouse.schema import Row

_PATIENT_KEY = ["cohort", "patient_id"]
_RIGHT = Cell("right", status="pass")
_WRONG = Cell("wrong", status="fail")


def build_patient_sections(study: StudyResults) -> Iterator[Section]:
    """Yield a list for each of a few targets, or one list that summarises many."""
    predictions = study.patient_predictions
    targets = [results for results in study.main_targets if results.target.members]
    if study.is_screen:
        tables = [_build_screen_table(study, targets, predictions)]
    else:
        tables = [
            _build_target_table(results, predictions.filter(results.target.row_filter))
            for results in targets
        ]
    tables.append(_build_unscored_table(study))
    text = "Search by id, or by any other word of a row, such as a class or a cohort."
    if any(study.config.cohorts[cohort].slides for cohort in study.study.cohorts):
        text += " An id opens the slide viewer while `molpath view` or `molpath ui` is running."
    yield Section("Patients", text, tables)


def _build_id_cells(study: StudyResults, row: Row, target_name: str | None = None) -> Row:
    cohort, patient_id = row["cohort"], row["patient_id"]
    url = None
    if study.config.cohorts[cohort].slides:
        url = format_viewer_url(
            study=study.name, target=target_name, cohort=cohort, patient_id=patient_id
        )
    return {
        "Patient": Cell(patient_id, url) if url else patient_id,
        "Cohort": study.display.get_name(cohort),
        "Set": SPLIT_TITLES.get(row.get("split", ""), row.get("split")),
    }


def _build_list(caption: str, rows: Sequence[Row], note: str = "") -> ReportTable:
    """Build a searchable table of `rows`, which have the same keys, without its empty columns."""
    header = [heading for heading in rows[0] if any(row[heading] for row in rows)] if rows else []
    cells = [[row[heading] or "" for heading in header] for row in rows]
    return ReportTable(caption, header, cells, note=note, has_ids=True, is_searchable=True)


def _build_target_table(results: TargetResults, predictions: pl.DataFrame) -> ReportTable:
    target = results.target
    outcomes = results.read_prediction_table("labels").select(*_PATIENT_KEY, "time", "event")
    thresholds = results.patients.filter(repeat=0).select(*_PATIENT_KEY, "thresholds")
    patients = predictions.join(outcomes, on=_PATIENT_KEY, how="left").join(
        thresholds, on=_PATIENT_KEY, how="left"
    )
    is_evaluated = pl.col("label").is_in(target.classes) & (pl.col("split") != SEEN)
    patients = patients.with_columns(
        is_wrong=pl.when(is_evaluated).then(pl.col("label") != pl.col("predicted"))
    )
    patients = patients.sort(~pl.col("is_wrong").fill_null(False), *_PATIENT_KEY)
    rows = []
    for row in patients.iter_rows(named=True):
        notes = ["unfamiliar slide"] if row["unfamiliar"] else []
        if len(row["prediction_set"] or ()) > 1:
            notes.append(
                "unsure: "
                f"{' or '.join(results.class_titles[name] for name in row['prediction_set'])}"
            )
        cells = _build_id_cells(results.study, row, target.name) | _format_prediction(results, row)
        rows.append(cells | {"Notes": "; ".join(notes)})
    note = "Wrong calls are listed first." if patients["is_wrong"].any() else ""
    return _build_list(results.title if target.name else "", rows, note)


def _format_prediction(results: TargetResults, row: Row) -> Row:
    titles = results.class_titles
    kind = results.target.kind
    if kind == "none":
        return {"Group": titles.get(row["predicted"], row["predicted"])}
    if kind == "number":
        true_value = row["label"] and format_number(float(row["label"]))
        return {"True": true_value, "Predicted": format_number(row["value"])}
    if kind == "survival":
        has_outcome = row["time"] is not None
        return {
            "Risk (SD)": format_number(row["risk"], 2),
            "Follow-up": has_outcome and results.format_time(row["cohort"], row["time"]),
            "Outcome": has_outcome and ("event" if row["event"] else "censored"),
        }
    heading, probability = "Probability of the call", row["confidence"]
    threshold = None
    if len(titles) == 2:
        (index,) = results.plotted_indices
        name = results.classes[index]
        threshold = row["thresholds"] and row["thresholds"][index]
        heading = f"Probability of {titles[name]}"
        probability = probability if row["predicted"] == name else 1 - probability
    return {
        "True": titles.get(row["label"], row["label"]),
        "Call": titles[row["predicted"]],
        heading: format_probability(probability),
        "Threshold": format_number(threshold, 2),
        "Result": {True: _WRONG, False: _RIGHT, None: None}[row["is_wrong"]],
    }


def _build_screen_table(
    study: StudyResults, targets: Sequence[TargetResults], predictions: pl.DataFrame
) -> ReportTable:
    """Build one row per patient, which names the targets that are positive or wrongly called."""
    frames = []
    for results in targets:
        classes = results.classes
        title = pl.lit(results.title)
        call = pl.format("{}: {}", title, pl.col("predicted").replace(results.class_titles))
        if len(classes) == 2:
            positive = classes[results.plotted_indices[0]]
            call = pl.when(predicted=positive).then(title if positive == MUTANT else call)
        is_wrong = (
            pl.col("label").is_in(list(classes))
            & (pl.col("label") != pl.col("predicted"))
            & (pl.col("split") != SEEN)
        )
        rows = predictions.filter(results.target.row_filter)
        frames.append(
            rows.select(
                *_PATIENT_KEY, "split", "unfamiliar", call=call, wrong=pl.when(is_wrong).then(title)
            )
        )
    patients = (
        pl.concat(frames)
        .group_by(_PATIENT_KEY)
        .agg(
            pl.col("split").first(),
            pl.col("unfamiliar").any(),
            pl.col("call", "wrong").str.join(", "),
        )
        .sort(_PATIENT_KEY)
    )
    table_rows = [
        _build_id_cells(study, row)
        | {
            "Positive calls": row["call"],
            "Wrong calls": row["wrong"],
            "Notes": row["unfamiliar"] and "unfamiliar slide",
        }
        for row in patients.iter_rows(named=True)
    ]
    return _build_list(
        "", table_rows, "The table patient_predictions has every call and probability."
    )


def _build_unscored_table(study: StudyResults) -> ReportTable:
    rows = [
        _build_id_cells(study, row) | {"Reason": row["reason"]}
        for row in list_unscored_patients(study)
    ]
    return _build_list("Not scored", rows)
