"""Load clinical tables as `Patients` without running a project."""

import csv
import gzip
import io

import xlsxwriter

from molpath_platform.cohorts.clinical import read_clinical
from molpath_platform.cohorts.patients import Patients, assemble_patients
from molpath_platform.config.cohorts import Cohort

CSV_NAME = "clinical.csv"
SAVED_FORMS = ("original", "excel", "windows", "utf16", "semicolons", "title_rows")


def read_patients(*paths, **cohort_settings) -> Patients:
    """Read and join the clinical tables at `paths`."""
    cohort = Cohort(clinical=list(paths), **cohort_settings)
    clinical = read_clinical(cohort)
    frame = assemble_patients(clinical.patients["patient_id"], clinical.patients, {}, cohort)
    return Patients("test", cohort, frame, clinical.conflicts, None, clinical.missing_spellings)


def parse_patients(directory, content, **cohort_settings) -> Patients:
    """Write `content` (str or bytes) to `directory / CSV_NAME` and read it as a clinical table."""
    path = directory / CSV_NAME
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_patients(path, **cohort_settings)


def write_workbook(path, **rows_by_sheet):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in rows_by_sheet.items():
            worksheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                worksheet.write_row(index, 0, row)
    return path


def list_unused(entries):
    """Return the (kind, item) of each unused input."""
    return [(entry.kind, item) for entry in entries for item in entry.items]


def save_table(path, rows, form="original"):
    """Write `rows` as the tab-separated file `path`, or in another of `SAVED_FORMS` beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if form != "original":
        path = path.with_name(path.name.removesuffix(".gz"))
        width = max(map(len, rows))
        rows = [[*row, *[""] * (width - len(row))] for row in rows]
    if form == "excel":
        return write_workbook(path.with_suffix(".xlsx"), Sheet1=rows)
    if form == "title_rows":
        rows = [["Downloaded in May"], [], *rows]
    if form == "semicolons":
        path = path.with_suffix(".csv")
        rows = [
            [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row]
            for row in rows
        ]
    text = io.StringIO()
    line_ending = "\n" if form == "original" else "\r\n"
    separator = ";" if form == "semicolons" else "\t"
    csv.writer(text, delimiter=separator, lineterminator=line_ending).writerows(rows)
    content = text.getvalue().encode({"windows": "utf-8-sig", "utf16": "utf-16"}.get(form, "utf-8"))
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path
