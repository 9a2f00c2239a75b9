"""The tables of a report page."""

import polars as pl

from molpath_platform.reports.content import Cell, Report, ReportTable, Section, Summary
from molpath_platform.reports.formatting import format_estimate
from molpath_platform.reports.metric_tables import build_member_tables
from molpath_platform.reports.page import render_page


def test_member_table_has_the_pooled_patient_metrics_of_a_survival_target():
    metrics = pl.DataFrame(
        {
            "variant": [None, "trees", "trees", "trees"],
            "level": ["patient", "patient", "patient", "slide"],
            "fold": [None, None, 0, None],
            "value": [0.8, 0.7, 0.1, 0.2],
            "metric": "c_index",
            "class": None,
            "cohort": "train",
            "split": "cv",
            "n": 40,
            "ci_low": None,
        }
    )
    (table,) = build_member_tables(metrics, [], "ensemble")
    assert table.caption == "train, cross-validated (n = 40)"
    assert table.header == ["Model", "Patients", "C-index"]
    assert table.rows == [["ensemble", 40, "0.80"], ["trees", 40, "0.70"]]


def test_numbers_have_no_negative_zero_or_ambiguous_dash():
    assert (
        format_estimate({"value": -0.001, "ci_low": -0.2, "ci_high": -0.0001})
        == "0.00 (-0.20 to 0.00)"
    )


def test_list_of_10000_patients_is_light_and_searchable(page, tmp_path):
    rows = [[Cell(f"P{index:05}", f"#{index}"), "<b>a</b>", "right"] for index in range(10_000)]
    table = ReportTable("", ["Patient", "Call", "Result"], rows, is_searchable=True)
    plugin_svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'
    sections = [Section("Patients", "", [table], {"A plugin's SVG": plugin_svg})]
    path = tmp_path / "list.html"
    path.write_text(render_page(Report("list", "", Summary(), sections), {}))
    assert path.stat().st_size < 1_000_000
    page.goto(path.as_uri())
    assert page.locator("tbody tr").count() == 1500
    assert "A plugin's SVG" in page.inner_text("figure")
    page.get_by_role("searchbox").fill("p09999 right")
    assert page.locator("tbody td").all_inner_texts() == ["P09999", "<b>a</b>", "right"]
    assert page.inner_text("output") == "1 of 10,000 rows"
