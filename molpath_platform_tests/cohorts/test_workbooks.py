"""Workbooks with several sheets, and with cells far outside their table."""

import zipfile

import pytest
import xlsxwriter

from molpath_platform.cohorts.clinical import read_clinical
from molpath_platform.cohorts.links import read_slide_table
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import ConfigError, InputError
from molpath_platform_tests.cohorts.helpers import list_unused, read_patients, write_workbook


def build_rows(first_index, count):
    return [["Patient", "age"], *([f"P{index}", 40] for index in range(first_index, count))]


@pytest.fixture
def workbook_path(tmp_path):
    return write_workbook(
        tmp_path / "lab.xlsx",
        Notes=[["Exported in May"]],
        Discovery=build_rows(0, 30),
        Validation=[["Second hospital"], *build_rows(30, 50)],
        Slides=[["patient", "slide"], ["P1", "a.svs"]],
        Empty=[],
    )


def test_other_sheets_are_named_with_the_key_that_selects_them(workbook_path):
    clinical = read_clinical(Cohort(clinical=workbook_path))
    assert len(clinical.patients) == 30
    reasons = {entry.items[0]: entry.reason for entry in clinical.unused if entry.items}
    assert reasons.keys() == {"Notes", "Validation", "Slides"}
    assert "Discovery (30 rows) is read, not Validation (20 rows)" in reasons["Validation"]
    assert "`sheets: [Discovery, Validation]`" in reasons["Validation"]


@pytest.mark.parametrize(
    ("sheets", "count"), [("validation", 20), (["Discovery", "Validation"], 50)]
)
def test_sheets_key_selects_one_or_several(workbook_path, sheets, count):
    assert read_patients(workbook_path, sheets=sheets).get_column("age").count() == count


def test_unknown_sheet_is_a_config_error(workbook_path):
    with pytest.raises(ConfigError, match="Did you mean 'Validation'"):
        read_patients(workbook_path, sheets=["Discovery", "Validaton"])


def test_one_workbook_holds_the_patient_and_slide_tables(workbook_path, tmp_path):
    cohort = Cohort(slides=tmp_path, clinical=workbook_path, slide_table=workbook_path)
    assert read_slide_table(cohort)["a"].patient_id == "P1"
    assert {item for _, item in list_unused(read_clinical(cohort).unused)} == {
        "Notes",
        "Validation",
    }


def test_slide_table_stacks_the_selected_sheets(tmp_path):
    path = write_workbook(
        tmp_path / "slides.xlsx",
        A=[["slide", "patient"], ["a", "P1"]],
        B=[["Patient", "Slide"], ["P2", "b"]],
    )
    links = read_slide_table(Cohort(slides=tmp_path, slide_table=path, sheets=["A", "B"]))
    assert {key: link.patient_id for key, link in links.items()} == {"a": "P1", "b": "P2"}


@pytest.mark.parametrize("cell", ["AZ1048576", "XFD1048576", "XFD2000"])
def test_distant_cell_is_named_before_the_sheet_is_loaded(tmp_path, cell):
    path = tmp_path / "stray.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        for name in ("Formatted", "Stray"):
            worksheet = workbook.add_worksheet(name)
            for index, row in enumerate(build_rows(0, 20)):
                worksheet.write_row(index, 0, row)
            worksheet.write(cell, "x" * (name == "Stray"), workbook.add_format({"bold": True}))
    assert len(read_patients(path).ids) == 20
    with pytest.raises(InputError, match=f"sheet Stray: .* Delete cell {cell} "):
        read_patients(path, sheets="Stray")


@pytest.mark.parametrize("has_stray_cell", [False, True])
def test_repeated_rows_of_an_ods_file_are_measured(tmp_path, has_stray_cell):
    def format_cell(text):
        content = f"<text:p>{text}</text:p>"
        return f'<table:table-cell office:value-type="string">{content}</table:table-cell>'

    padding = '<table:table-cell table:number-columns-repeated="999"/>'
    rows = [
        f"<table:table-row>{format_cell('patient')}{format_cell('grade')}</table:table-row>",
        f"<table:table-row>{format_cell('P1')}{format_cell('G2')}</table:table-row>",
        f'<table:table-row table:number-rows-repeated="999997">{padding}</table:table-row>',
        f"<table:table-row>{padding}{format_cell('x') * has_stray_cell}</table:table-row>",
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    path = tmp_path / "clinical.ods"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{"".join(rows)}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    if has_stray_cell:
        with pytest.raises(InputError, match="Delete cell ALL1000000"):
            read_patients(path)
    else:
        assert read_patients(path).get_column("grade").to_list() == ["G2"]
